import json
import os

import pytest
import torch
from safetensors.torch import save_file

from blockmgr import ConfigError, FormatError, RefitError, StorageError
from blockmgr.weights import Source
from tests.weights import assert_same, blank, parts, weights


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
    receiver = job.receiver(live, mapping={"w": Source("proj").transpose()})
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
    refused("https://example.invalid/model", ConfigError, "file:///")
    refused("file://relative/path", ConfigError, "three slashes")
    refused(folder / "absent.safetensors", StorageError, "absent")
    refused(file, RefitError, "nobody published 'embed'")
    index.write_text('{"weight_map": {"w": "../other.safetensors"}}')
    refused(folder, FormatError, "outside")
    index.write_text("{")
    refused(folder, FormatError, "not a safetensors index")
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


def test_a_file_replaced_with_its_size_and_date_kept_gets_another_identity(job, tmp_path):
    receiver, file, identities = job.receiver(blank(weights())), tmp_path / "model.safetensors", set()
    for seed in range(2):
        save_file(weights(seed), tmp_path / "next")
        os.utime(tmp_path / "next", (0, 0))
        (tmp_path / "next").replace(file)
        identities.add(receiver.load(file).identity)
    assert len(identities) == 2
