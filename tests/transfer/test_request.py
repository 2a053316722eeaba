"""Bad input is refused before a byte moves."""

import copy
import dataclasses

import numpy as np
import pytest
import torch

from blockmgr import (
    BlockIdError,
    ClosedError,
    ConfigError,
    Digest,
    LayoutConfig,
    LayoutError,
    PhysicalLayout,
    TransferEngine,
    UnavailableError,
    probe,
)
from blockmgr.transfer.capabilities.machine import Machine
from blockmgr.transfer.capabilities.rules import judge
from blockmgr.transfer.testing import Seeded, checksum, fill, guard_blocks

CONFIG = LayoutConfig(8, 3, 2, 4, 16, torch.float16, 2)


def host(seed=0, **changes):
    layout = PhysicalLayout.builder(dataclasses.replace(CONFIG, **changes)).fully_contiguous().allocate_system().build()
    fill(layout, Seeded(seed))
    return layout


def disk(path):
    return PhysicalLayout.builder(CONFIG).fully_contiguous().allocate_disk(path).build()


@pytest.mark.parametrize(
    ("src_ids", "dst_ids", "message"),
    [
        ([0, 8], [0, 1], r"source block 8 \(position 1\) is out of range"),
        ([0, 1], [0, -1], "destination block -1"),
        ([0, 2**70], [0, 1], "out of range"),
        (range(10**15), [0], "source block 8"),
        ([0, 1.5], [0, 1], "1.5 .* not a whole number"),
        (torch.tensor([0.0]), [0], "not a whole number"),
        (np.array([True]), [0], "not a whole number"),
        ([[0, 1]], [0], "not a whole number"),
        ([0, 1, 2], [5, 3, 5], r"block 5 appears twice \(positions 0 and 2\)"),
        ([0, 1], [0], "2 source ids and 1 destination ids"),
        (3, [0], "pass a list"),
        ({1, 2}, [0, 1], "pass a list"),
        (b"\0", [0], "pass a list"),
    ],
)
def test_bad_ids(engine, src_ids, dst_ids, message):
    dst = host(2)
    with guard_blocks(dst, range(8)), pytest.raises(BlockIdError, match=message):
        engine.copy(host(1), src_ids, dst, dst_ids)


@pytest.mark.parametrize("form", [tuple, iter, np.uint8, torch.tensor, lambda ids: list(torch.tensor(ids))])
def test_ids_come_in_any_usual_form(engine, form):
    src, dst = host(1), host(2)
    engine.copy(src, form([3, 3]), dst, form([7, 0])).wait()
    assert checksum(dst, [7, 0]) == checksum(src, [3, 3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": torch.bfloat16}, "dtype torch.float16 .* torch.bfloat16"),
        ({"page_size": 8, "outer_dim": 1}, "outer_dim"),
        ({"page_size": 8}, "page_size"),
        ({"num_layers": 2}, "layers in the model"),
        ({"num_heads": 4}, "heads in the model"),
        ({"inner_dim": 32}, "head dim"),
    ],
)
def test_unlike_layouts_name_the_field(engine, change, message):
    with pytest.raises(LayoutError, match=message):
        engine.copy(host(), [0], host(**change), [0])


def test_shards_with_nothing_in_common(engine):
    with pytest.raises(LayoutError, match="share nothing"):
        engine.copy(host(total_heads=4), [0], host(first_head=2, total_heads=4), [0])


@pytest.mark.parametrize(
    "layers", [range(4), range(0), range(0, 3, 2), [0, 2], [], -1, slice(-1, None), 1.0, "0", True]
)
def test_bad_layers(engine, layers):
    with pytest.raises(LayoutError, match="layers is"):
        engine.copy(host(), [0], host(), [0], layers=layers)


@pytest.mark.parametrize("layers", [range(1, 3), slice(1, None), [1, 2], np.array([1, 2])])
def test_layers_come_in_any_usual_form(engine, layers):
    assert engine.copy(host(), [0], host(), [0], layers=layers).wait().digests._region.layers == range(1, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"expect": []},
        {"expect": Digest()},
        {"expect": ["00"]},
        {"expect": [Digest()], "verify": False},
        *({"timeout": value} for value in (-1, float("nan"), "5", True)),
    ],
)
def test_bad_options(engine, options):
    dst = host(2)
    with guard_blocks(dst, [0]), pytest.raises(ConfigError):
        engine.copy(host(1), [0], dst, [0], **options)


def test_digests_of_some_layers_cannot_vouch_for_all(engine):
    digests = engine.copy(host(), [0], host(), [0], layers=0).wait().digests
    with pytest.raises(ConfigError, match="expect covers layers 0-0"):
        engine.copy(host(), [0], host(), [0], expect=digests)


def test_overlap_is_found_through_any_alias(engine, tmp_path):
    memory = torch.rand(3, 2, 12, 4, 2, 8).half()
    shape = PhysicalLayout.builder(CONFIG).layer_separate("outer block page head dim")
    low, high = shape.wrap(list(memory[:, :, :8])).build(), shape.wrap(list(memory[:, :, 4:])).build()
    same_file = disk(tmp_path / "f"), disk(tmp_path / "f")
    for src, src_ids, dst, dst_ids in [
        (low, [0, 1], low, [1, 2]),
        (low, [0, 5], high, [1, 7]),
        (same_file[0], [2], same_file[1], [2]),
    ]:
        with guard_blocks(dst, range(8)), pytest.raises(BlockIdError, match="cannot write what it reads"):
            engine.copy(src, src_ids, dst, dst_ids)
    engine.copy(low, [1, 4], high, [1, 4]).wait()
    assert torch.equal(memory[:, :, [5, 8]], memory[:, :, [1, 4]])


def test_an_unfinished_builder_is_not_a_layout(engine):
    with pytest.raises(LayoutError, match=r"\.build\(\)"):
        engine.copy(host(), [0], PhysicalLayout.builder(CONFIG).fully_contiguous().allocate_system(), [0])


def test_a_closed_engine_or_file(tmp_path):
    file = disk(tmp_path / "f")
    file.close()
    with TransferEngine() as engine, pytest.raises(ClosedError):
        engine.copy(host(), [0], file, [0]).wait()
    with pytest.raises(ClosedError, match="engine is closed"):
        engine.copy(host(), [0], host(), [0])
    engine.close()


@pytest.mark.parametrize("options", [{"staging_bytes": 100}, {"threads": 0}, {"require": ["NFS"]}])
def test_bad_engine_options(options):
    with pytest.raises(ConfigError):
        TransferEngine(**options)


def test_without_nixl_disk_says_so_and_memory_works(tmp_path):
    capabilities = judge(Machine(packages=frozenset()))
    with pytest.raises(UnavailableError, match="POSIX"):
        TransferEngine(capabilities=capabilities, require=["posix"])
    with TransferEngine(capabilities=capabilities) as engine:
        assert engine.copy(host(), [0], host(), [0]).wait().nbytes == CONFIG.block_bytes
        with pytest.raises(UnavailableError, match="nixl"):
            engine.copy(host(), [0], disk(tmp_path / "f"), [0])
    TransferEngine(require=["POSIX"]).close()


@pytest.mark.parametrize(
    "move",
    [
        torch.Tensor.share_memory_,
        lambda tensor: tensor.untyped_storage().resize_(0),
        lambda tensor: setattr(tensor, "data", tensor.clone()),
        lambda tensor: tensor.set_(tensor.clone()),
    ],
)
def test_a_layout_whose_memory_moved_is_refused(engine, move):
    tensors = [torch.zeros(8, 128, dtype=torch.float16) for _ in range(3)]
    wrapped = PhysicalLayout.builder(CONFIG).layer_separate().wrap(tensors).build()
    move(tensors[1])
    for src, dst in ((host(), wrapped), (wrapped, host())):
        with pytest.raises(LayoutError, match="wrap it again"):
            engine.copy(src, [0], dst, [0])


def test_a_layout_cannot_be_cloned_with_its_addresses():
    with pytest.raises(LayoutError, match="export"):
        copy.deepcopy(host())


def test_a_masked_cpu_does_not_copy():
    with (
        TransferEngine(capabilities=probe(mask="cpu", trials=False)) as engine,
        pytest.raises(UnavailableError, match="cpu"),
    ):
        engine.copy(host(), [0], host(), [0])
