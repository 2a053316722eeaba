import json
import os
import random
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from blockmgr import ConfigError, fingerprint
from blockmgr.weights.fingerprint import sampled_name
from tests.blockmgr.cache.rig import make_cache, make_kv
from tests.blockmgr.weights.hub import download

FILES = ["model.safetensors", "config.json", "params.json", "modeling.py", "experts/0.safetensors", "scales.npz"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model/experts").mkdir(parents=True)
    for name in FILES:
        (tmp_path / "model" / name).write_bytes(
            random.Random(name).randbytes((9 << 20) + 1 if name == FILES[0] else 99)
        )
        os.utime(tmp_path / "model" / name, ns=(0, 0))
    return tmp_path / "model"


def sharded(*listed):
    index = json.dumps({"weight_map": dict(enumerate(listed))}).encode()
    return {"second.safetensors": b"more", "model.safetensors.index.json": index}


def test_a_copy_has_the_same_name_whatever_its_times_and_notes(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "README.md").write_text("notes")
    (copy / ".git").mkdir()
    (copy / ".git/HEAD").write_text("main")
    with make_cache(make_kv(), disk=8, path=copy / "kv"):
        pass
    (copy / "experts/up").symlink_to("..")
    assert fingerprint(copy) == fingerprint(str(folder))
    assert fingerprint(shutil.copyfile(folder / FILES[0], tmp_path / "renamed")) == fingerprint(folder / FILES[0])


def test_any_changed_byte_gives_another_name_though_size_and_time_stay(folder):
    names = [fingerprint(folder)]
    for name, offset in [*((name, 50) for name in FILES), (FILES[0], 70_000), (FILES[0], 9 << 20)]:
        with open(folder / name, "r+b") as file:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
        os.utime(folder / name, ns=(0, 0))
        names.append(fingerprint(folder))
    with open(folder / FILES[0], "ab") as file:
        file.write(b"\0")
    names.append(fingerprint(folder))
    (folder / "experts/0.safetensors").rename(folder / "experts/1.safetensors")
    names.append(fingerprint(folder))
    assert len(set(names)) == len(names)


def test_a_folder_that_is_merely_called_blobs_is_read(tmp_path):
    (tmp_path / "blobs").mkdir()
    names = set()
    for content in (b"a", b"b"):
        (tmp_path / "blobs/model.safetensors").write_bytes(content)
        names.add(fingerprint(tmp_path / "blobs"))
    assert len(names) == 2


def test_a_hub_model_has_one_name_wherever_it_was_downloaded_or_copied(tmp_path):
    name = fingerprint(download(tmp_path / "here"))
    unused = dict.fromkeys(["tokenizer.json", "LICENSE", "original/consolidated.pth"], b"unused")
    copy = shutil.copytree(download(tmp_path / "there", **unused), tmp_path / "copy", copy_function=shutil.copyfile)
    assert name == fingerprint("org/name", download_dir=tmp_path / "there") == fingerprint(copy)
    others = [{"weights": b"other"}, *({file: b"new"} for file in FILES[1:])]
    others += [sharded("model.safetensors"), sharded("second.safetensors")]
    names = [name, *(fingerprint(download(tmp_path / str(index), **other)) for index, other in enumerate(others))]
    assert len(set(names)) == len(names)


def test_a_download_is_read_only_if_it_was_written_since(tmp_path):
    name = fingerprint(snapshot := download(tmp_path / "hub"))
    weights = snapshot / "model.safetensors"
    weights.write_bytes(b"tuned")
    for later, expected in [(0, name), (1, fingerprint(download(tmp_path / "tuned", b"tuned")))]:
        os.utime(weights, ns=(0, weights.lstat().st_mtime_ns + later))
        assert fingerprint(snapshot) == expected


def test_names_are_those_under_which_blocks_were_stored(folder, tmp_path):
    assert fingerprint(download(tmp_path / "hub")) == "e788d699032049ef547c4027ab40dca6d6c4aa84753b3369bbddee33ea318d9c"
    shards = download(tmp_path / "shards", **sharded("model.safetensors", "second.safetensors"))
    assert fingerprint(shards) == "bd5179dd81a7df4f2a25939ab857ab120e233a4df505818d8a4028c7a7d008dd"
    assert sampled_name(folder) == "c8c17c6d638efd546b7b8024ec46ccfe7a34d4e86b06c0fcf6868e43b65cfe02"
    assert fingerprint(folder) == "a9079d9a2f8267e537e86fbd9ec1ae58d916ac86f9d1b044f8cf857cd4287d83"
    assert (
        fingerprint({"weight": torch.arange(6.0)}) == "ecf376a6b7d99358956cc031fba1a0487f1f892c77f5963c40583c510e926d01"
    )


@pytest.mark.parametrize("view", [lambda model: model, torch.nn.Module.state_dict], ids=["module", "state dict"])
def test_tensors_are_named_by_parameters_and_buffers(view):
    model = torch.nn.BatchNorm1d(4)
    names = [fingerprint(view(model))]
    assert fingerprint(view(torch.nn.BatchNorm1d(4))) == names[0]
    for tensor in model.state_dict().values():
        tensor.view(-1)[-1] += 1
        names.append(fingerprint(view(model)))
    names.append(fingerprint(view(model.double())))
    assert len(set(names)) == 7


def test_a_module_is_also_named_by_how_its_adapters_are_applied():
    def adapted(alpha):
        torch.manual_seed(0)
        config = LoraConfig(target_modules=["0"], lora_alpha=alpha, init_lora_weights=False)
        return get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config)

    model = adapted(8)
    with model.disable_adapter():
        disabled = fingerprint(model)
    assert fingerprint(model) == fingerprint(adapted(8))
    assert len({fingerprint(model), fingerprint(adapted(16)), disabled}) == 3


@pytest.mark.filterwarnings("ignore")  # This kind of quantisation is deprecated.
def test_weights_that_are_packed_outside_the_parameters_are_not_overlooked():
    model = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 4))
    with pytest.raises(ConfigError, match="packed"):
        fingerprint(torch.ao.quantization.quantize_dynamic(model))


@pytest.mark.parametrize(
    "model", ["s3://bucket/model", "org/never-downloaded", "", {}, {"step": 3}, torch.nn.Linear(2, 2, device="meta")]
)
def test_what_cannot_be_read_must_be_named_by_its_user(model, tmp_path):
    for unreadable in (model, tmp_path):
        with pytest.raises(ConfigError, match="weight_version"):
            fingerprint(unreadable, download_dir=tmp_path)
