import os
import random
import shutil

import pytest
import torch

from blockmgr import ConfigError, fingerprint
from blockmgr.weights.fingerprint import sampled_name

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


def download(cache, blob, more=()):
    root = cache / "models--org--name"
    for part in ("blobs", "refs", "snapshots/abc"):
        (root / part).mkdir(parents=True)
    (root / "refs/main").write_text("abc")
    (root / "snapshots/abc/config.json").write_text("{}")
    (root / "blobs" / (blob * 64)).write_bytes(b"weights")
    for name in ("model.safetensors", *more):
        (root / "snapshots/abc" / name).parent.mkdir(exist_ok=True)
        (root / "snapshots/abc" / name).symlink_to(root / "blobs" / (blob * 64))
    return fingerprint("org/name", download_dir=cache)


def test_a_copy_has_the_same_name_whatever_its_times_and_notes(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "README.md").write_text("notes")
    (copy / ".git").mkdir()
    (copy / ".git/HEAD").write_text("main")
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


def test_a_hub_model_has_one_name_wherever_it_was_downloaded(tmp_path):
    name = download(tmp_path / "here", "1")
    assert name == download(tmp_path / "there", "1", ["tokenizer.json", "original/consolidated.pth"])
    others = [("2", []), ("1", ["experts/0.safetensors"]), ("1", ["modeling.py"])]
    assert name not in [download(tmp_path / str(index), *other) for index, other in enumerate(others)]


def test_names_are_those_under_which_blocks_were_stored(folder, tmp_path):
    assert download(tmp_path / "hub", "1") == "a548819ce33c2490f0dbbbc4607b965dd514308b5db893ba9a56acf6d633d04b"
    assert sampled_name(folder) == "c8c17c6d638efd546b7b8024ec46ccfe7a34d4e86b06c0fcf6868e43b65cfe02"
    assert fingerprint(folder) == "cd1a31f8ee10baadc73ffadc5655a33061301f61e6da1e23a4fbbb571932bb96"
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


@pytest.mark.parametrize(
    "model", ["s3://bucket/model", "org/never-downloaded", "", {}, {"step": 3}, torch.nn.Linear(2, 2, device="meta")]
)
def test_what_cannot_be_read_must_be_named_by_its_user(model, tmp_path):
    for unreadable in (model, tmp_path):
        with pytest.raises(ConfigError, match="weight_version"):
            fingerprint(unreadable, download_dir=tmp_path)
