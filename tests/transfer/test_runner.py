"""Native copies that are cancelled, timed out and closed at random moments, from several threads, on real files."""

import contextlib
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from blockmgr import BlockManager, IntegrityError, LayoutConfig, PhysicalLayout, TransferCancelledError, TransferEngine
from blockmgr.transfer.engine import resources_of
from blockmgr.transfer.kernels import _host

BLOCKS = 24
CONFIG = LayoutConfig(BLOCKS, 8, 2, 16, 512, torch.bfloat16, 4)  # 256 KiB a block, so that copies have helpers.


def serve(engine, path, seed):
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    truth = torch.randn(BLOCKS, 8, 2, 16, 4, 128, generator=generator).bfloat16()
    truth.view(torch.int16)[::5].random_(generator=generator)  # These do not pack.
    live = truth.clone()
    kv = PhysicalLayout.builder(CONFIG).fully_contiguous().wrap(live).build()
    tiers = {"host_bytes": "4MiB" if seed % 2 else 0, "disk_dir": path / str(seed), "disk_bytes": "16MiB"}
    with BlockManager(kv, model="m", weight_version=1, engine=engine, **tiers) as cache:

        def outcome(handle):
            if chance.random() < 0.4:
                time.sleep(chance.random() / 300)
                handle.cancel()
            handle.wait_released(60)
            with contextlib.suppress(TransferCancelledError):
                return handle.wait()
            return 0

        loaded = 0
        for turn in range(20):
            live.copy_(truth)
            keys = cache.keys(range(16 * BLOCKS), salt=turn)
            outcome(cache.store(keys, range(BLOCKS)))
            live.zero_()
            timeout = chance.choice([None, None, chance.random() / 300])
            count = outcome(cache.load(keys, range(BLOCKS), by_layer=chance.random() < 0.5, timeout=timeout))
            assert torch.equal(live[:count].view(torch.int16), truth[:count].view(torch.int16))
            loaded += count
        cache.check_integrity()
        assert not cache.stats()["disk_corrupt_blocks"]
        return loaded


@pytest.mark.parametrize("staging", ["2MiB", "256MiB"])
def test_whatever_is_stopped_the_rest_arrives_right_and_nothing_stays_held(tmp_path, staging):
    with TransferEngine(staging_bytes=staging, threads=3) as engine, ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(lambda seed: serve(engine, tmp_path, seed), range(3)))
    assert not resources_of(engine).jobs and not resources_of(engine).staging.in_use


def test_thousands_of_small_scattered_reads_do_not_overfill_nixls_queue(tmp_path):
    count = 4200  # A first layer lies apart from its seals, so each block takes two requests.
    shaped = PhysicalLayout.builder(LayoutConfig(count, 3, 2, 8, 128, torch.bfloat16, 1)).fully_contiguous()
    host, disk = shaped.allocate_system().build(), shaped.allocate_disk(tmp_path / "blocks").build()
    blocks, slots = range(count), random.Random(0).sample(range(count), count)
    with TransferEngine() as engine:
        engine.copy(host, blocks, disk, slots).wait()
        assert engine.copy(disk, slots, host, blocks, layers=range(1)).wait().verified


def test_a_large_block_is_read_in_parts_and_damage_in_any_of_them_is_noticed(tmp_path):
    config = LayoutConfig(2, 7, 2, 64, 4096, torch.bfloat16, 8)
    truth = torch.randn(2, 7, 2, 64, 8, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    shaped, live = PhysicalLayout.builder(config).fully_contiguous(), truth.clone()
    host, disk = shaped.wrap(live).build(), shaped.allocate_disk(tmp_path / "blocks").build()
    with TransferEngine() as engine, open(tmp_path / "blocks", "r+b", buffering=0) as file:
        digests = engine.copy(host, [0, 1], disk, [0, 1]).wait().digests
        for expect in (None, digests, list(digests)):
            live.zero_()
            assert engine.copy(disk, [0, 1], host, [0, 1], expect=expect).wait().verified and live.equal(truth)
        for layer in range(7):
            at = disk._storage.shape.slot_offset(1) + layer * config.layer_bytes + 100
            right = os.pread(file.fileno(), 1, at)
            os.pwrite(file.fileno(), bytes([right[0] ^ 1]), at)
            with pytest.raises(IntegrityError) as raised:
                engine.copy(disk, [0, 1], host, [0, 1]).wait()
            assert list(raised.value.blocks) == [1]
            os.pwrite(file.fileno(), right, at)


def test_a_copy_runs_to_its_end_while_the_caller_keeps_the_gil(tmp_path, monkeypatch):
    shaped = PhysicalLayout.builder(LayoutConfig(16, 8, 2, 64, 1024, torch.bfloat16, 8)).fully_contiguous()
    host, other = shaped.allocate_system().build(), shaped.allocate_system().build()
    disk, usual, copies = shaped.allocate_disk(tmp_path / "blocks").build(), sys.getswitchinterval(), []
    with TransferEngine() as engine:
        submit = (native := resources_of(engine).native).submit
        monkeypatch.setattr(native, "submit", lambda job, copy, queue: copies.append(copy) or submit(job, copy, queue))
        for src, dst in [(host, other), (host, disk), (disk, host)]:
            engine.copy(src, range(16), dst, range(16)).wait()  # A thread needs the GIL to start.
            copies.clear()
            sys.setswitchinterval(600)
            try:
                handle, deadline = engine.copy(src, range(16), dst, range(16)), time.monotonic() + 60
                while not _host.state(copies[0].handle)[2]:
                    assert time.monotonic() < deadline
            finally:
                sys.setswitchinterval(usual)
            handle.wait()
