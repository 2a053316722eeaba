"""A disk layout checks itself: damage of any kind is an error, never a hit."""

import dataclasses
import errno
import fcntl
import gc
import itertools
import os
import shutil
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import (
    CapacityError,
    Digest,
    DiskFullError,
    IntegrityError,
    LayoutConfig,
    PhysicalLayout,
    StorageError,
    TransferEngine,
)
from blockmgr.layouts.file import slot_bytes
from blockmgr.transfer.backends import posix
from blockmgr.transfer.testing import Seeded, Sequential, checksum, fill
from tests.blockmgr.cache.rig import until
from tests.oracle import contents
from tests.processes import Child
from tests.stalls import intercept_disk

CONFIG = LayoutConfig(4, 3, 2, 5, 2 * 101, torch.float16, 2)
SLOT, ALL = slot_bytes(CONFIG), range(4)
GOLDEN = Path(__file__).parent / "golden" / "blocks-v1.bin"


def shape(config=CONFIG):
    return PhysicalLayout.builder(config).fully_contiguous()


def host(config=CONFIG, seed=1):
    layout = shape(config).allocate_system().build()
    fill(layout, Seeded(seed))
    return layout


@pytest.fixture
def path(tmp_path):
    return tmp_path / "blocks"


@pytest.fixture
def disk(engine, path):
    layout = shape().allocate_disk(path).build()
    engine.copy(host(), ALL, layout, ALL).wait()
    return layout


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(4096 + offset)
        file.write(data)


def flip(path, offset, bit=0):
    overwrite(path, offset, bytes([path.read_bytes()[4096 + offset] ^ 1 << bit]))


def bad_blocks(engine, disk, **options):
    try:
        assert engine.copy(disk, ALL, host(seed=2), [3, 2, 1, 0], **options).wait().verified
    except IntegrityError as error:
        return sorted(3 - block for block in error.blocks)
    return []


@given(
    block=st.integers(0, 3),
    at=st.integers(0, SLOT - 1) | st.integers(CONFIG.block_bytes - 8, CONFIG.block_bytes + 112),
    bit=st.integers(0, 7),
)
def test_any_flipped_bit_of_a_slot_names_its_block(engine, disk, path, block, at, bit):
    flip(path, block * SLOT + at, bit)
    assert bad_blocks(engine, disk) == [block]
    flip(path, block * SLOT + at, bit)
    assert bad_blocks(engine, disk) == []


def test_a_read_of_some_layers_checks_exactly_those(engine, disk, path):
    flip(path, 2 * SLOT + CONFIG.layer_bytes)
    assert [bad_blocks(engine, disk, layers=layer) for layer in range(3)] == [[], [2], []]


def test_zeroed_moved_and_unwritten_slots_do_not_verify(engine, disk, path, tmp_path):
    overwrite(path, 0, bytes(SLOT))
    overwrite(path, 2 * SLOT, path.read_bytes()[4096 + SLOT :][:SLOT])
    assert bad_blocks(engine, disk) == [0, 2]
    assert bad_blocks(engine, shape().allocate_disk(tmp_path / "new").build()) == [0, 1, 2, 3]


def test_a_block_of_zeros_that_was_written_verifies(engine, disk):
    engine.copy(shape().allocate_system().build(), ALL, disk, ALL).wait()
    assert bad_blocks(engine, disk) == []


def test_the_right_bytes_under_another_tag_do_not_verify(engine, disk):
    tags = np.arange(8, dtype=np.uint64).reshape(4, 2) + 100
    engine.copy(host(), ALL, disk, ALL, _tags=tags).wait()
    assert bad_blocks(engine, disk, _tags=tags) == []
    tags[1, 0] ^= np.uint64(1)
    tags[3] = tags[3, ::-1]
    assert bad_blocks(engine, disk, _tags=tags) == [1, 3]


def test_expect_catches_a_slot_that_is_whole_but_stale(engine, disk):
    digests = engine.copy(host(), ALL, host(), ALL).wait().digests
    engine.copy(host(seed=9), [1], disk, [1]).wait()
    assert bad_blocks(engine, disk, expect=digests) == [1]


@pytest.mark.parametrize("by_layer", [False, True])
def test_a_block_that_failed_on_its_way_in_is_not_sealed(engine, path, by_layer):
    config = LayoutConfig(4, 2, 2, 16, 4096, torch.float16)
    src, disk = host(config), shape(config).allocate_disk(path).build()
    expect = [Digest.fromhex(d.hex()) for d in engine.copy(src, ALL, host(config), ALL).wait().digests]
    src.view(0)[1, 0, 0, 0, 0] = 7
    for ends, options in (((src, ALL, disk, ALL), {"expect": expect}), ((disk, ALL, src, ALL), {})):
        with pytest.raises(IntegrityError) as caught:
            engine.copy(*ends, by_layer=by_layer, **options).wait()
        assert caught.value.blocks == [1]


def test_an_unverified_copy_between_disks_does_not_launder_damage(engine, disk, path, tmp_path):
    flip(path, SLOT)
    other = shape().allocate_disk(tmp_path / "other").build()
    assert not engine.copy(disk, ALL, other, ALL, verify=False).wait().verified
    assert bad_blocks(engine, other) == [1]


@pytest.mark.parametrize("layer", [0, 7])
def test_damage_in_a_block_larger_than_staging_is_not_sealed_on_another_disk(path, tmp_path, layer):
    config = LayoutConfig(1, 8, 2, 16, 256, torch.float16)
    disk, other = (shape(config).allocate_disk(each).build() for each in (path, tmp_path / "other"))
    with TransferEngine(staging_bytes="64 KiB") as engine:
        engine.copy(host(config), [0], disk, [0]).wait()
        flip(path, layer * config.layer_bytes)
        for src, dst in ((disk, other), (other, host(config))):
            with pytest.raises(IntegrityError):
                engine.copy(src, [0], dst, [0]).wait()


def test_a_write_of_some_layers_keeps_other_writers_out_of_all_its_slots(engine, disk, path, monkeypatch):
    locked = []

    def is_locked(slot):
        with open(path, "r+b") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, SLOT, 4096 + slot * SLOT)
            except BlockingIOError:
                return True
        return False

    intercept_disk(monkeypatch, lambda _: locked.append([slot for slot in ALL if is_locked(slot)]))
    engine.copy(host(), [0, 1, 2], disk, [2, 3, 1], layers=1).wait()
    assert locked == [[1, 2, 3]] * 2  # While they are read, and while they are written back.
    assert not any(map(is_locked, ALL))


def test_layers_written_at_once_into_shared_sectors_all_survive(engine, disk):
    src = host(seed=3)
    for handle in [engine.copy(src, ALL, disk, ALL, layers=layer) for layer in range(3)]:
        handle.wait()
    assert checksum(disk) == checksum(src)
    assert bad_blocks(engine, disk) == []


def test_a_file_truncated_while_open(engine, disk, path):
    os.truncate(path, 4096 + 3 * SLOT + 100)
    for src, dst in ((disk, host()), (host(), disk)):
        with pytest.raises(StorageError, match="truncated"):
            engine.copy(src, ALL, dst, ALL).wait()
    with pytest.raises(StorageError, match="truncated"):
        checksum(disk, [3])


def test_a_file_truncated_under_a_read_and_the_engine_goes_on(engine, disk, path, monkeypatch):
    whole = path.read_bytes()
    with monkeypatch.context() as patch:
        intercept_disk(patch, lambda _: os.truncate(path, 4096 + SLOT))
        with pytest.raises(StorageError, match="truncated"):
            engine.copy(disk, ALL, host(), ALL).wait()
    path.write_bytes(whole)
    assert [bad_blocks(engine, disk) for _ in range(8)] == [[]] * 8


def test_a_layer_too_large_for_staging_names_the_way_out(path):
    config = LayoutConfig(1, 1, 2, 16, 4096, torch.float16)
    with TransferEngine(staging_bytes="64 KiB") as engine, pytest.raises(CapacityError, match="staging_bytes"):
        engine.copy(host(config), [0], shape(config).allocate_disk(path).build(), [0]).wait()


def test_without_direct_io_or_fallocate_it_works_and_says_so(engine, path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    real = fcntl.fcntl
    monkeypatch.setattr(os, "posix_fallocate", refuse)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, op, arg=0: refuse() if arg & os.O_DIRECT else real(fd, op, arg))
    disk = shape().allocate_disk(path).build()
    assert "buffered" in engine.copy(host(), ALL, disk, ALL).wait().route.why
    assert bad_blocks(engine, disk) == []


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system is not permitted")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_when_allocating_and_when_writing(engine, small_disk, monkeypatch):
    config = LayoutConfig(8, 2, 2, 16, 1024, torch.float16)
    with pytest.raises(DiskFullError, match="free some space"):
        shape(config).allocate_disk(small_disk / "blocks").build()
    assert not os.listdir(small_disk)
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: None)  # As on file systems that only promise the space.
    disk = shape(config).allocate_disk(small_disk / "blocks").build()
    with pytest.raises(DiskFullError):
        engine.copy(host(config), range(8), disk, range(8)).wait()
    engine.copy(host(config), [5], disk, [0]).wait()
    assert engine.copy(disk, [0], host(config), [0]).wait().verified


def test_the_golden_file_opens_and_is_what_this_release_writes(engine, path, tmp_path):
    config = LayoutConfig(2, 2, 2, 3, 10, torch.bfloat16, 2, first_layer=1, total_layers=4)
    wanted, loaded = host(config), host(config)
    fill(wanted, Sequential())
    assert (
        engine.copy(shape(config).allocate_disk(shutil.copy(GOLDEN, path)).build(), [0, 1], loaded, [0, 1])
        .wait()
        .verified
    )
    assert torch.equal(contents(loaded), contents(wanted))
    engine.copy(wanted, [0, 1], shape(config).allocate_disk(tmp_path / "new").build(), [0, 1]).wait()
    assert (tmp_path / "new").read_bytes() == GOLDEN.read_bytes()


@pytest.mark.parametrize("split", ["heads", "layers"])
def test_two_openers_that_write_parts_of_the_same_blocks_lose_nothing(engine, disk, path, split):
    parts = [dataclasses.replace(CONFIG, num_heads=1, inner_dim=101, first_head=head, total_heads=2) for head in (0, 1)]
    if split == "layers":
        parts = [dataclasses.replace(CONFIG, num_layers=1, first_layer=layer, total_layers=3) for layer in range(3)]
    files = [shape().allocate_disk(path).build() for _ in parts]
    for seed in range(10, 30):
        shards = [host(part, seed) for part in parts]
        for handle in [engine.copy(shard, ALL, file, ALL) for shard, file in zip(shards, files, strict=True)]:
            handle.wait()
        assert checksum(disk) == checksum(host(seed=seed))
        assert bad_blocks(engine, disk) == []


def test_a_block_larger_than_staging_is_sealed_only_when_whole_and_right(path, monkeypatch):
    config = LayoutConfig(1, 8, 2, 16, 256, torch.float16)
    disk, back = shape(config).allocate_disk(path).build(), host(config)
    with TransferEngine(staging_bytes="64 KiB") as engine:
        old = Digest.fromhex(engine.copy(host(config, 1), [0], disk, [0]).wait().digests[0].hex())
        assert engine.copy(disk, [0], back, [0], expect=[old]).wait().verified
        with pytest.raises(IntegrityError):
            engine.copy(host(config, 2), [0], disk, [0], expect=[old]).wait()
        with pytest.raises(IntegrityError):
            engine.copy(disk, [0], back, [0]).wait()

        engine.copy(host(config, 1), [0], disk, [0]).wait()
        writes = itertools.count()

        def fail_after_one_write(request):
            if request.write and next(writes):
                raise StorageError("the disk broke")

        intercept_disk(monkeypatch, fail_after_one_write)
        with pytest.raises(StorageError):
            engine.copy(host(config, 2), [0], disk, [0]).wait()
        with pytest.raises(IntegrityError):
            engine.copy(disk, [0], back, [0]).wait()


def test_a_deleted_file_takes_no_more_writes(engine, disk, path):
    path.unlink()
    for attempt in (disk.flush, lambda: engine.copy(host(), ALL, disk, ALL).wait()):
        with pytest.raises(StorageError, match="deleted"):
            attempt()


@pytest.mark.parametrize("cancel", [False, True])
def test_a_read_leaves_no_cycle_that_keeps_its_file_open(disk, cancel):
    descriptor = weakref.ref(disk._storage.borrow())
    gc.disable()
    try:
        with TransferEngine() as engine:
            handle = engine.copy(disk, ALL, host(), ALL)
            handle.cancel() if cancel else handle.wait()
        disk.close()
        until(lambda: descriptor() is None)
    finally:
        gc.enable()


class WithoutNixlC:
    """A process whose NIXL was pruned to what its Python bindings link to."""

    def round_trip(self, path):
        patch, said = pytest.MonkeyPatch(), []
        patch.setattr(posix, "c_library", lambda: f"{path}/libnixl_capi.so")
        patch.setattr(posix._log, "warning", lambda text, error: said.append(text % error))
        with TransferEngine() as engine:
            disk, back = shape().allocate_disk(path).build(), host(seed=2)
            engine.copy(host(), ALL, disk, ALL).wait()
            engine.copy(host(), ALL, disk, ALL, layers=1).wait()
            assert engine.copy(disk, ALL, back, ALL).wait().verified
            flip(path, SLOT)
            return torch.equal(contents(back), contents(host())), bad_blocks(engine, disk), said


def test_files_work_where_nixl_lacks_its_c_library_and_the_log_says_so_once(path):
    with Child(WithoutNixlC) as child:
        equal, bad, (said,) = child.round_trip(path)
    assert (equal, bad) == (True, [1])
    assert "libnixl_capi.so" in said
