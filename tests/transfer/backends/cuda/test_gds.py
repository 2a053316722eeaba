"""GPU ↔ disk. The stand-in's memory is the host's, so NIXL's POSIX backend can play the part of GDS there."""

import os
import threading
import types
from collections import defaultdict

import numpy as np
import pytest
import torch

from blockmgr import IntegrityError, LayoutConfig, StorageError, TransferEngine, driver
from blockmgr.layouts.file import HEADER_BYTES, slot_bytes
from blockmgr.transfer import trial
from blockmgr.transfer.backends.cuda import cufile, gds
from blockmgr.transfer.testing import Seeded, checksum, fill
from blockmgr.transfer.testing.standin import StandIn
from blockmgr.transfer.testing.strategies import LayoutSpec

pytest.importorskip("nixl")

CONFIG = LayoutConfig(9, 5, 2, 16, 3 * 41, torch.bfloat16, 3)
IDS = list(range(4))
STAGED = (("CUDA copy", "POSIX write"), ("POSIX read", "CUDA copy"))
DIRECT = (("CUDA copy", "GDS write"), ("GDS read", "CUDA copy"))


@pytest.fixture
def disk(tmp_path):
    return LayoutSpec(CONFIG, "block outer page head dim", "disk").build(tmp_path)


@pytest.fixture
def with_gds(disk, monkeypatch):
    if not disk._storage.direct:
        pytest.skip("needs a file system with O_DIRECT")
    monkeypatch.setattr(cufile, "BACKEND", "POSIX")
    monkeypatch.setattr(cufile, "SEGMENT", "DRAM_SEG")
    monkeypatch.setattr(cufile, "MAX_REQUESTS", 3)
    with StandIn(gds=True), TransferEngine(staging_bytes=512 << 10) as engine:
        yield engine


def on_gpu():
    kv = LayoutSpec(CONFIG, "outer block head page dim", "device").build()
    fill(kv, Seeded(1))
    return kv


def round_trip(engine, disk):
    kv = on_gpu()
    out = engine.copy(kv, IDS, disk, IDS[::-1]).wait()
    back = engine.copy(disk, IDS[::-1], kv, range(4, 8), by_layer=True).wait()
    assert back.verified
    assert checksum(kv, range(4, 8)) == checksum(kv, IDS) == checksum(disk, IDS[::-1])
    return (out.route.hops, back.route.hops), back.route.why


def test_the_route_is_gds_or_says_why_not(engine, disk):
    hops, why = round_trip(engine, disk)
    assert (hops, why.split()[:2]) in [(DIRECT, ["GDS", "passed"]), (STAGED, ["GDS", "is"])]


def test_gds_writes_the_same_file_as_the_host_does(with_gds, disk, tmp_path):
    assert round_trip(with_gds, disk)[0] == DIRECT
    kv, host = on_gpu(), LayoutSpec(CONFIG, "block outer page head dim", "system").build()
    with_gds.copy(kv, [8], disk, [0], layers=range(1, 3)).wait()
    assert with_gds.copy(disk, IDS, host, IDS).wait().verified
    assert checksum(host, [0], range(1, 3)) == checksum(kv, [8], range(1, 3))
    assert checksum(host, [0], range(3, 5)) == checksum(kv, [3], range(3, 5))
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("at", [7, CONFIG.block_bytes + 20, slot_bytes(CONFIG) - 1], ids=["data", "seal", "padding"])
def test_damage_is_found_through_gds(with_gds, disk, at):
    round_trip(with_gds, disk)
    with open(disk._storage.path, "r+b") as file:
        file.seek(HEADER_BYTES + slot_bytes(CONFIG) + at)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))
    with pytest.raises(IntegrityError) as caught:
        with_gds.copy(disk, IDS, on_gpu(), range(4, 8)).wait()
    assert caught.value.blocks == [5]


def test_a_failed_gds_request_fails_its_copy_and_the_next_is_staged(with_gds, disk, monkeypatch):
    round_trip(with_gds, disk)
    with monkeypatch.context() as patch:
        patch.setattr(cufile, "complete", lambda *_: 1 / 0)
        with pytest.raises(StorageError, match="backend failed"):
            with_gds.copy(disk, IDS, on_gpu(), IDS).wait()
    hops, why = round_trip(with_gds, disk)
    assert hops == (DIRECT[0], STAGED[1])
    assert "an earlier request failed" in why


@pytest.mark.parametrize("write", [True, False])
def test_a_request_that_nixl_counts_as_done_though_it_failed_leaves_no_older_block(with_gds, disk, monkeypatch, write):
    kv, transfer = on_gpu(), cufile.GdsChannel.transfer
    with_gds.copy(kv, IDS, disk, IDS, background=True).wait()
    with_gds.copy(disk, IDS, kv, IDS, background=True).wait()  # One thread, whose buffer now holds these slots.
    fill(kv, Seeded(2))
    if not write:
        with_gds.copy(kv, IDS, disk, IDS).wait()
    monkeypatch.setattr(
        cufile.GdsChannel, "transfer", lambda self, fd, *ios, **way: transfer(self, fd, *(io[:-1] for io in ios), **way)
    )
    src, dst = (kv, disk) if write else (disk, kv)
    with pytest.raises(StorageError, match="undone"):
        with_gds.copy(src, IDS, dst, IDS, background=True).wait()
    assert with_gds.copy(src, IDS, dst, IDS).wait().route.hops == STAGED[not write]
    assert checksum(kv, IDS) == checksum(disk, IDS)


def lose_page(monkeypatch, offset, write):
    """As NIXL does when it counts as done the request that holds this offset of the file."""
    transfer = cufile.GdsChannel.transfer

    def lossy(channel, fd, *ios, **way):
        cut = [
            (at + start, first + start, min(size - start, cufile.REQUEST_BYTES))
            for at, first, size in zip(*ios, strict=True)
            for start in range(0, size, cufile.REQUEST_BYTES)
        ]
        kept = [io for io in cut if way["write"] != write or not io[1] <= offset < io[1] + io[2]]
        transfer(channel, fd, *np.array(kept).T, **way)

    monkeypatch.setattr(cufile.GdsChannel, "transfer", lossy)


@pytest.mark.parametrize("write", [True, False])
@pytest.mark.parametrize(("layers", "request_bytes"), [(range(1), 16 << 20), (range(5), 8192)], ids=["layer", "cut"])
def test_a_lost_request_that_holds_no_seal_shows_without_verifying(
    with_gds, disk, monkeypatch, write, layers, request_bytes
):
    kv = on_gpu()
    with_gds.copy(kv, IDS, disk, IDS).wait()
    fill(kv, Seeded(2))
    monkeypatch.setattr(cufile, "REQUEST_BYTES", request_bytes)
    lose_page(monkeypatch, HEADER_BYTES + 2 * slot_bytes(CONFIG), write)
    src, dst = (kv, disk) if write else (disk, kv)
    with pytest.raises(StorageError, match="undone"):
        with_gds.copy(src, IDS, dst, IDS, layers=layers, verify=False).wait()
    assert with_gds.copy(src, IDS, dst, IDS, layers=layers, verify=False).wait().route.hops == STAGED[not write]
    assert checksum(kv, IDS, layers) == checksum(disk, IDS, layers)


def test_a_write_whose_reading_of_the_slot_fails_is_staged_next_time(with_gds, disk, monkeypatch):
    kv = on_gpu()
    with_gds.copy(kv, IDS, disk, IDS).wait()
    lose_page(monkeypatch, HEADER_BYTES + slot_bytes(CONFIG) - 1, write=False)
    with pytest.raises(StorageError, match="undone"):
        with_gds.copy(kv, IDS, disk, IDS, layers=range(1)).wait()
    assert with_gds.copy(kv, IDS, disk, IDS, layers=range(1)).wait().route.hops == STAGED[0]


def test_a_gpu_that_filled_up_after_the_trial_fails_one_copy_and_the_next_is_staged(with_gds, disk, monkeypatch):
    kv = on_gpu()
    with_gds.warmup(kv, disk)
    monkeypatch.setattr(cufile, "_idle", defaultdict(list))  # As if other workers had taken the trials' buffers.
    driver.active().cu.refusals["cuMemAlloc"] = "OUT_OF_MEMORY"
    with pytest.raises(StorageError, match="no buffer on the GPU"):
        with_gds.copy(kv, IDS, disk, IDS).wait()
    route = with_gds.copy(kv, IDS, disk, IDS).wait().route
    assert route.hops == STAGED[0] and "no buffer on the GPU" in route.why
    assert checksum(kv, IDS) == checksum(disk, IDS)


def test_the_probes_trials_are_the_engines_own_copies(with_gds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(uuid="1"))
    assert trial.attempt("cuda:1") == {"failure": None, "uuid": "GPU-1"}
    assert trial.attempt("GDS") == {"failure": None}
    with StandIn(gds=True) as other:
        monkeypatch.setattr(cufile.GdsChannel, "transfer", lambda *_, **__: 1 / 0)
        assert trial.attempt("GDS") == {"failure": "its trial failed: division by zero"}
        other.bindings.refusals["cuModuleLoadData"] = "NO_BINARY_FOR_GPU"
        assert "NO_BINARY_FOR_GPU" in trial.attempt("cuda:1")["failure"]


def test_only_a_descriptor_that_cufile_may_still_use_stays_open(with_gds, disk, monkeypatch):
    def descriptors():
        return sum(os.path.realpath(f"/proc/self/fd/{fd}") == path for fd in os.listdir("/proc/self/fd"))

    path = os.path.realpath(disk._storage.path)
    before = descriptors()
    round_trip(with_gds, disk)
    assert descriptors() == before
    monkeypatch.setattr(cufile, "complete", lambda *_: 1 / 0)
    with pytest.raises(StorageError, match="backend failed"):
        with_gds.copy(disk, [0], on_gpu(), [0]).wait()
    assert descriptors() == before + 1


def test_a_gds_plugin_that_cannot_start_leads_to_staging(with_gds, disk, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the plugin may start here")
    monkeypatch.setattr(cufile, "BACKEND", "GDS")
    hops, why = round_trip(with_gds, disk)
    assert hops == STAGED
    assert "GDS is not runnable: its trial failed" in why


def test_a_trial_that_moves_nothing_leads_to_staging(with_gds, disk, monkeypatch):
    monkeypatch.setattr(cufile.GdsChannel, "transfer", lambda *_, **__: None)
    hops, why = round_trip(with_gds, disk)
    assert hops == STAGED
    assert "moved other bytes" in why


def test_a_trial_that_hangs_leads_to_staging(with_gds, disk, monkeypatch):
    thaw = threading.Event()
    monkeypatch.setattr(gds, "TRIAL_SECONDS", 0.05)
    monkeypatch.setattr(gds, "_attempt", lambda *_: thaw.wait())
    try:
        hops, why = round_trip(with_gds, disk)
    finally:
        thaw.set()
    assert hops == STAGED
    assert "did not end within 0.05 s" in why
