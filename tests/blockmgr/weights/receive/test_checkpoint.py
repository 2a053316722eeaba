import json
import os
import shutil
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from blockmgr import ConfigError, FormatError, RefitError, StorageError
from blockmgr.weights import LocalShard, Source
from blockmgr.weights.receive import checkpoint
from tests.weights import assert_same, blank, common_error, groups, parts, together, weights


@pytest.fixture
def folder(tmp_path):
    """A checkpoint in two files, beside one that its index does not name."""
    folder, tensors = tmp_path / "my ckpt é", weights()
    folder.mkdir()
    homes = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == file}, folder / file, {"format": "pt"})
    save_file(weights(1), folder / "consolidated.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


@pytest.mark.parametrize("staging", ["host", "in_place"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_rank_loads_only_its_own_slices(job, folder, staging, axis):
    live = parts(blank(weights()), axis, 1, 3)
    receiver = job.receiver(live, staging=staging)
    update = receiver.load(folder.as_uri())
    assert_same(live, parts(weights(), axis, 1, 3))
    assert update.nbytes == sum(getattr(each, "tensor", each).nbytes for each in live.values())
    assert (update.origin, update.verified, receiver.verify()) == ("checkpoint", False, False)


def test_one_file_is_loaded_through_the_mapping_and_gets_its_own_identity(job, folder):
    live = {"w": torch.zeros(40, 24, dtype=torch.bfloat16)}
    receiver = job.receiver(live, mapping={"w": Source("proj").transpose()}, skip="*")
    first = receiver.load(folder / "consolidated.safetensors", version=3)
    assert_same(live, {"w": weights(1)["proj"].T})
    assert receiver.version == 3
    assert receiver.load(folder, version=3).identity != first.identity


def test_a_bad_checkpoint_leaves_the_weights_alone(job, folder):
    live = weights(5)
    receiver = job.receiver(live)

    def refused(url, error, complaint):
        with pytest.raises(error, match=complaint):
            receiver.load(url)
        assert_same(live, weights(5))
        assert receiver.usable

    index, file = folder / "model.safetensors.index.json", folder / "part-1.safetensors"
    refused("https://example.invalid/model", ConfigError, "file://")
    refused("file://relative/path", ConfigError, "three slashes")
    refused(folder / "absent.safetensors", StorageError, "absent")
    refused(file, RefitError, "nobody published 'embed'")
    index.write_text('{"weight_map": {"w": "../other.safetensors"}}')
    refused(folder, FormatError, "outside")
    index.write_text("{")
    refused(folder, FormatError, "not a safetensors index.*line 1 column 2")
    index.unlink()
    refused(folder, RefitError, "in another file")
    file.write_bytes(file.read_bytes()[:-1])
    refused(file, FormatError, "not a whole safetensors file")


def test_a_file_that_is_cut_short_after_prepare_is_noticed(job, folder):
    receiver = job.receiver(blank(weights()), staging="in_place")
    receiver.prepare(checkpoint=folder)
    (folder / "part-0.safetensors").write_bytes(b"")
    with pytest.raises(StorageError, match="changed"):
        receiver.commit()
    assert not receiver.usable


@pytest.mark.parametrize("staging", ["host", "in_place"])
@pytest.mark.parametrize("call", ["pread", "preadv"])
def test_a_file_that_is_cut_short_in_the_middle_of_a_read_is_a_typed_error(job, folder, monkeypatch, staging, call):
    receiver, read = job.receiver(blank(weights()), staging=staging), getattr(os, call)

    def late(descriptor, *arguments):
        os.truncate(f"/proc/self/fd/{descriptor}", 0)
        return read(descriptor, *arguments)

    monkeypatch.setattr(os, call, late)
    with pytest.raises(StorageError, match=r"part-0\.safetensors changed while"):
        receiver.load(folder)
    assert receiver.usable


@settings(max_examples=40)
@given(st.data())
def test_any_box_is_read_in_chunks_and_without_the_long_gaps_in_it(new_job, tmp_path, data):
    shape = data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=3))
    cuts = [sorted(data.draw(st.tuples(st.integers(0, size), st.integers(0, size)))) for size in shape]
    full, gap = torch.rand(shape), data.draw(st.sampled_from([0, 1 << 20]))
    wanted = full[tuple(slice(*cut) for cut in cuts)]
    live = {"w": LocalShard(torch.zeros_like(wanted), [start for start, _ in cuts], shape), "v": torch.zeros(shape)}
    save_file({"w": full, "v": -full}, tmp_path / "model.safetensors")
    with (
        new_job() as job,
        mock.patch.multiple(checkpoint, CHUNK_BYTES=data.draw(st.sampled_from([64, 256, 8192])), _GAP_BYTES=gap),
        mock.patch.object(os, "preadv", wraps=os.preadv) as reads,
    ):
        receiver = job.receiver(live, staging=(staging := data.draw(st.sampled_from(["host", "in_place"]))))
        receiver.load(tmp_path / "model.safetensors")
        receiver.verify()
    assert_same(live, {"w": wanted, "v": -full})
    passes = 1 if staging == "host" else 2
    assert gap or sum(len(call.args[1][0]) for call in reads.call_args_list) == passes * (wanted.nbytes + full.nbytes)


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"w": 3},
        {"w": {"dtype": "F32", "shape": [2], "data_offsets": [4, 12]}},
        {"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}},
        {"w": {"dtype": "F32", "shape": [-2, -1], "data_offsets": [0, 8]}},
        {"w": {"dtype": "F32", "shape": [2.0], "data_offsets": [0, 8]}},
        {"w": {"dtype": "F4", "shape": [16, 1], "data_offsets": [0, 8]}},
        {"w": {"dtype": "F6_E2M3", "shape": [8], "data_offsets": [0, 8]}},
        {name: {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} for name in "vw"},
    ],
)
def test_a_header_that_does_not_describe_its_file_is_refused(tmp_path, header):
    text = json.dumps(header).encode()
    (tmp_path / "a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(FormatError, match=r"a\.safetensors"):
        checkpoint.Checkpoint(tmp_path)


@pytest.mark.parametrize("name", checkpoint._DTYPES.values())
def test_every_dtype_is_read_as_the_safetensors_library_reads_it(job, tmp_path, name):
    dtype, file = getattr(torch, name), tmp_path / "model.safetensors"
    data = (torch.arange(96) % (2 if dtype is torch.bool else 96)).to(torch.uint8)
    save_file({"w": data.view(3, 32).view(dtype), "none": torch.empty(0, 2, dtype=dtype)}, file)
    expected, loaded = load_file(file), {}
    job.receiver(loader=loaded.update).load(file)
    assert {key: (t.dtype, t.shape) for key, t in loaded.items()} == {
        k: (t.dtype, t.shape) for k, t in expected.items()
    }
    assert torch.equal(loaded["w"].view(torch.uint8), expected["w"].view(torch.uint8))


@pytest.mark.parametrize("indexed", [True, False])
def test_hidden_files_in_a_directory_are_ignored(job, folder, indexed):
    if not indexed:
        for name in ("model.safetensors.index.json", "consolidated.safetensors"):
            (folder / name).unlink()
    for file in list(folder.iterdir()):
        file.with_name(f"._{file.name}").write_bytes(bytes(4096))
    live = blank(weights())
    job.receiver(live).load(folder)
    assert_same(live, weights())


def test_an_index_that_names_a_directory_is_refused_and_nothing_stays_open(tmp_path):
    (tmp_path / "part").mkdir()
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "part"}}')
    with pytest.raises(StorageError, match="part"):
        checkpoint.Checkpoint(tmp_path)
    assert str(tmp_path / "part") not in [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]


def test_ranks_may_load_copies_of_a_checkpoint_but_not_different_ones(job, folder, tmp_path):
    lives = [parts(weights(5), 0, rank, 2) for rank in range(2)]
    receivers = [job.receiver(live, group=group) for live, group in zip(lives, groups(2), strict=True)]

    def load(*paths):
        return lambda rank, receiver: receiver.load(paths[rank], version=1).identity

    error = common_error(load(folder, folder / "consolidated.safetensors"), receivers)
    assert isinstance(error, RefitError)
    assert "disagree on the contents of the checkpoint" in str(error)
    assert_same(lives[0], parts(weights(5), 0, 0, 2))

    save_file(weights(), tmp_path / "whole.safetensors")
    copies = [folder, shutil.copytree(folder, tmp_path / "copy"), tmp_path / "whole.safetensors"]
    identities = [set(together(load(folder, copy), receivers)) for copy in copies]
    assert identities == [{job.receiver(blank(weights())).load(copies[1]).identity}] * 3
    assert_same(lives[1], parts(weights(), 0, 1, 2))


@pytest.mark.parametrize("staging", ["host", "in_place"])
@pytest.mark.parametrize("rows", [((0, 512), (0, 512)), ((0, 400), (300, 512))], ids=["replicas", "overlapping"])
def test_copies_that_differ_anywhere_in_what_two_ranks_read_are_refused(job, tmp_path, staging, rows):
    good, bad = torch.ones(512, 64), torch.ones(512, 64)
    bad[350, 7] = 0
    for rank, tensor in enumerate((good, bad)):
        save_file({"w": tensor}, tmp_path / f"{rank}.safetensors")
    lives = [{"w": LocalShard(torch.zeros(end - start, 64), (start, 0), (512, 64))} for start, end in rows]
    receivers = [job.receiver(live, group=group, staging=staging) for live, group in zip(lives, groups(2), strict=True)]
    error = common_error(lambda rank, receiver: receiver.load(tmp_path / f"{rank}.safetensors", version=1), receivers)
    assert isinstance(error, RefitError)
    assert "'w'" in str(error)
    assert not any(live["w"].tensor.any() for live in lives)
    save_file({"w": good}, tmp_path / "1.safetensors")
    together(lambda rank, receiver: receiver.load(tmp_path / f"{rank}.safetensors", version=1), receivers)
    assert all(live["w"].tensor.all() for live in lives)


def test_a_stage_that_loads_alone_is_named_for_the_stages_before_it_too(job, tmp_path):
    receiver, identities = job.receiver({"late": torch.zeros(2)}, skip=["early"]), set()
    for seed in range(2):
        save_file({"early": torch.ones(2) * seed, "late": torch.ones(2)}, tmp_path / f"{seed}.safetensors")
        identities.add(receiver.load(tmp_path / f"{seed}.safetensors", version=1).identity)
    assert len(identities) == 2


def test_a_file_replaced_with_its_size_and_date_kept_gets_another_identity(job, tmp_path):
    receiver, file, identities = job.receiver(blank(weights())), tmp_path / "model.safetensors", set()
    for seed in range(2):
        save_file(weights(seed), tmp_path / "next")
        os.utime(tmp_path / "next", (0, 0))
        (tmp_path / "next").replace(file)
        identities.add(receiver.load(file).identity)
    assert len(identities) == 2
