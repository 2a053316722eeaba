"""GPU ↔ disk. The stand-in's memory is the host's, so NIXL's POSIX backend can play the part of GDS there."""

import ctypes
import os
import threading
import types
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import pytest
import torch
from cuda.bindings import cufile as bindings

from blockmgr import IntegrityError, LayoutConfig, StorageError, TransferEngine, driver
from blockmgr.layouts.file import HEADER_BYTES, slot_bytes
from blockmgr.transfer import trial
from blockmgr.transfer.backends.cuda import compatibility, cufile, gds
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


class Counters:
    """What we ask of cuFile, in its real structures. `path` is the one that its requests take."""

    def __init__(self):
        self.stats_level3_dtype = bindings.stats_level3_dtype
        self.path, self.level, self.allows_compatibility, self.requests = "nvfs", 0, True, Counter()

    def counting(self, complete):
        def counted(*request):
            complete(*request)
            self.requests.update(["total", self.path] if self.level == 3 else [])

        return counted

    def get_stats_level(self):
        return self.level

    def set_stats_level(self, level):
        self.level = level

    def stats_start(self):
        assert self.level

    def get_stats_l3(self, address):
        raw = (ctypes.c_char * self.stats_level3_dtype.itemsize).from_address(address)
        for path, count in self.requests.items():
            np.frombuffer(raw, self.stats_level3_dtype)["per_gpu_stats"][f"n_{path}_reads"][0, 1] = count

    def driver_get_properties(self, address):
        ctypes.c_uint32.from_address(address + 28).value = 2 * self.allows_compatibility


@pytest.fixture
def counters():
    return Counters()


@pytest.fixture
def with_gds(disk, counters, monkeypatch):
    if not disk._storage.direct:
        pytest.skip("needs a file system with O_DIRECT")
    monkeypatch.setattr(cufile, "BACKEND", "POSIX")
    monkeypatch.setattr(cufile, "SEGMENT", "DRAM_SEG")
    monkeypatch.setattr(compatibility, "library", lambda: counters)
    monkeypatch.setattr(cufile, "complete", counters.counting(cufile.complete))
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


def test_a_write_whose_reading_of_the_slot_fails_is_staged_next_time(with_gds, disk, monkeypatch):
    kv = on_gpu()
    with_gds.copy(kv, IDS, disk, IDS).wait()
    monkeypatch.setattr(cufile, "complete", lambda *_: 1 / 0)
    with pytest.raises(StorageError, match="backend failed"):
        with_gds.copy(kv, IDS, disk, IDS, layers=range(1)).wait()
    assert with_gds.copy(kv, IDS, disk, IDS, layers=range(1)).wait().route.hops == STAGED[0]


@pytest.mark.parametrize(
    ("path", "counts", "allowed", "hops", "why"),
    [
        ("p2p", True, True, DIRECT, "passed"),
        ("posix", True, True, STAGED, "compatibility mode"),
        ("posix", False, True, STAGED, "allow_compat_mode"),
        ("nvfs", False, False, DIRECT, "passed"),
    ],
)
def test_the_route_says_gds_only_if_cufile_skipped_host_memory(
    with_gds, disk, counters, path, counts, allowed, hops, why
):
    counters.path, counters.allows_compatibility = path, allowed
    if not counts:
        counters.get_stats_level = mock.Mock(side_effect=RuntimeError("function cuFileGetStatsLevel is not found"))
    taken, reason = round_trip(with_gds, disk)
    assert (taken, counters.level) == (hops, 0)
    assert why in reason


def test_a_cufile_that_takes_only_short_requests_leads_to_staging(with_gds, disk, monkeypatch):
    transfer = cufile.GdsChannel.transfer

    def short_only(channel, fd, at, offsets, sizes, write):
        if sizes.max() > 16384:
            raise StorageError("too long")
        transfer(channel, fd, at, offsets, sizes, write=write)

    monkeypatch.setattr(cufile.GdsChannel, "transfer", short_only)
    assert round_trip(with_gds, disk)[0] == STAGED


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
    monkeypatch.setattr(cufile, "BACKEND", "GDS_MT")
    hops, why = round_trip(with_gds, disk)
    assert hops == STAGED
    assert "GDS is not runnable: its trial failed" in why


def test_a_trial_that_moves_nothing_leads_to_staging(with_gds, disk, counters, monkeypatch):
    counters.allows_compatibility = False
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
