"""Which driver calls a copy makes, and what becomes of it when they fail. Only the stand-in can tell."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from blockmgr import ConfigError, DeviceError, LayoutConfig, TransferCancelledError, TransferEngine
from blockmgr.transfer.backends.cuda import tuning
from blockmgr.transfer.testing import Seeded, checksum, fill
from blockmgr.transfer.testing.strategies import LayoutSpec

WHOLE, KV_FIRST = "block layer outer page head dim", "outer block page head dim"
SMALL = LayoutConfig(64, 8, 2, 4, 64, torch.bfloat16, 2)
LARGE = LayoutConfig(6, 2, 2, 16, 8192, torch.bfloat16, 1)  # A block is 1 MiB.
MOVES = ("cuLaunchKernel", "cuMemcpyAsync", "cuMemcpyBatchAsync")


@pytest.fixture
def engine(standin):
    with TransferEngine(staging_bytes=8 << 20) as engine:
        yield engine


@pytest.fixture
def driver(standin):
    return standin.bindings


def pair(config, source, target, order=WHOLE):
    src = LayoutSpec(config, order, source).build()
    fill(src, Seeded(1))
    return src, LayoutSpec(config, WHOLE, target).build()


def moves(driver):
    return tuple(driver.calls[name] for name in MOVES)


def test_a_thousand_pieces_are_one_launch_on_a_few_sms(engine, driver, monkeypatch):
    kv, host = pair(SMALL, "device", "pinned", KV_FIRST)
    engine.copy(kv, range(64), host, range(63, -1, -1)).wait()
    assert moves(driver) == (1, 0, 0)
    assert driver.last_arguments["cuLaunchKernel"][1] == 2
    monkeypatch.setenv("BLOCKMGR_COPY_SMS", "5")
    engine.copy(host, range(64), kv, range(64)).wait()
    assert driver.last_arguments["cuLaunchKernel"][1] == 5
    monkeypatch.setenv("BLOCKMGR_COPY_SMS", "all")
    with pytest.raises(ConfigError, match="BLOCKMGR_COPY_SMS is 'all'"):
        engine.copy(host, [0], kv, [0]).wait()


@pytest.mark.parametrize(
    ("source", "target", "verify", "version", "calls"),
    [
        ("pinned", "device", True, None, (1, 0, 1)),
        ("pinned", "device", False, None, (0, 0, 1)),
        ("device", "pinned", False, None, (0, 0, 1)),
        ("device", "pinned", True, None, (1, 0, 0)),
        ("pinned", "device", False, 12040, (0, 2, 0)),
    ],
)
def test_long_runs_go_to_the_copy_engines_merged_and_batched(engine, driver, source, target, verify, version, calls):
    driver.version = version or driver.version
    src, dst = pair(LARGE, source, target)
    engine.copy(src, [0, 1, 4], dst, [2, 3, 0], verify=verify).wait()
    assert moves(driver) == calls
    if batch := driver.last_arguments.get("cuMemcpyBatchAsync"):
        assert batch[4][0].flags == driver.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE
    assert checksum(dst, [2, 3, 0]) == checksum(src, [0, 1, 4])


@pytest.mark.parametrize(("group_bytes", "launches"), [(1, 8), (3000, 2), (8 << 20, 1)])
def test_thin_layers_share_a_launch_and_its_event(standin, engine, driver, monkeypatch, group_bytes, launches):
    monkeypatch.setitem(tuning.forced, "layer_group_bytes", group_bytes)
    host, kv = pair(SMALL, "pinned", "device")
    handle, model = engine.copy(host, [0], kv, [0], by_layer=True), standin.stream()
    for layer in SMALL.layers:
        handle.stream_wait(model, layer)
        model.synchronize()
        assert checksum(kv, [0], layer) == checksum(host, [0], layer)
    assert moves(driver) == (launches, 0, 0)


SCATTERED = LayoutConfig(16, 8, 2, 16, 512, torch.bfloat16, 1)  # A block is 256 KiB, in pieces of 16.


def scattered_pair(source, target):
    src, dst = (LayoutSpec(SCATTERED, KV_FIRST if on == "device" else WHOLE, on).build() for on in (source, target))
    fill(src, Seeded(1))
    return src, dst


@pytest.mark.parametrize(("source", "target"), [("pinned", "device"), ("device", "pinned")])
def test_no_kernel_crosses_the_bus_with_blocks_that_are_whole_on_the_host(engine, driver, source, target):
    src, dst = scattered_pair(source, target)
    engine.warmup(src, dst)
    driver.calls.clear()
    engine.copy(src, range(16), dst, range(15, -1, -1)).wait()
    assert moves(driver) in [(1, 1, 0), (1, 0, 1)]
    assert not driver.calls["cuMemAlloc"] and not driver.calls["cuStreamCreateWithPriority"]
    assert checksum(dst, range(15, -1, -1)) == checksum(src)


@pytest.mark.parametrize(
    ("config", "order", "locked", "buffers"),
    [
        (SCATTERED, WHOLE, True, 4),
        (SCATTERED, WHOLE, False, 0),
        (SCATTERED, "block outer page head dim", True, 0),
        (LARGE, "block outer page head dim", True, 4),
    ],
    ids=["whole blocks", "not locked", "thin layers", "thick layers"],
)
def test_warmup_takes_scratch_only_if_a_copy_can_use_it(engine, driver, config, order, locked, buffers):
    if not locked:
        driver.refusals["cuMemHostRegister"] = "OUT_OF_MEMORY"
    engine.warmup(LayoutSpec(config, KV_FIRST, "device").build(), LayoutSpec(config, order, "pinned").build())
    assert driver.calls["cuMemAlloc"] == buffers


def test_a_full_gpu_is_asked_for_scratch_once_and_the_kernel_does_without(engine, driver):
    src, dst = scattered_pair("device", "pinned")
    driver.refusals["cuMemAlloc"] = "OUT_OF_MEMORY"
    for _ in range(2):
        engine.copy(src, range(16), dst, range(16)).wait()
    assert (moves(driver), driver.calls["cuMemAlloc"]) == ((2, 0, 0), 1)
    assert checksum(dst) == checksum(src)


def test_a_pool_too_large_for_one_registration_is_locked_in_parts(engine, driver, monkeypatch):
    monkeypatch.setattr("blockmgr.driver.gpu._MAX_REGISTERED_BYTES", 3 << 19)
    driver.registration_limit = 2 << 20
    host, kv = scattered_pair("pinned", "device")
    assert driver.calls["cuMemHostRegister"] == 3 and "not page-locked" not in repr(host)
    engine.copy(host, range(16), kv, range(16)).wait()  # The engines refuse this run, which spans them all.
    assert checksum(kv) == checksum(host)
    engine.close()
    del host
    gc.collect()
    assert driver.calls["cuMemHostUnregister"] == 3


def test_a_batch_for_the_copy_engines_is_bounded(engine, driver, monkeypatch):
    monkeypatch.setattr("blockmgr.driver.gpu._MAX_BATCH", 2)
    src, dst = pair(LARGE, "pinned", "device")
    engine.copy(src, range(5), dst, range(4, -1, -1), verify=False).wait()
    assert moves(driver) == (0, 0, 3)
    assert checksum(dst, range(4, -1, -1)) == checksum(src, range(5))


def test_what_a_copy_engine_damages_does_not_verify(engine, driver, monkeypatch):
    src, dst = pair(LARGE, "pinned", "device")
    digests = engine.copy(src, [0], dst, [0]).wait().digests
    copy = driver._copy
    monkeypatch.setattr(driver, "_copy", lambda dsts, srcs, sizes, stream: copy(dsts, srcs, [sizes[0] - 64], stream))
    assert engine.copy(src, [0], dst, [1]).wait().digests != digests


def test_the_kernel_steps_in_when_the_engines_refuse(engine, driver):
    driver.refusals["cuMemcpyBatchAsync"] = "INVALID_VALUE"
    src, dst = pair(LARGE, "pinned", "device")
    engine.copy(src, [0, 4], dst, [2, 0], verify=False).wait()
    assert checksum(dst, [2, 0]) == checksum(src, [0, 4])


@pytest.mark.parametrize("other", ["pinned", "system", "disk"])
def test_after_warmup_a_copy_loads_allocates_and_registers_nothing(engine, driver, tmp_path, other):
    if other == "disk":
        pytest.importorskip("nixl")
    kv, there = LayoutSpec(SMALL, KV_FIRST, "device").build(), LayoutSpec(SMALL, WHOLE, other).build(tmp_path)
    engine.warmup(kv, there)
    driver.calls.clear()
    engine.copy(kv, range(64), there, range(64)).wait()
    engine.copy(there, range(64), kv, range(64), by_layer=True).wait()
    slow = ("cuModuleLoadData", "cuMemHostAlloc", "cuMemAlloc", "cuMemHostRegister", "cuStreamCreateWithPriority")
    assert not [name for name in slow if driver.calls[name]]


def test_steady_copies_take_no_more_events_or_buffers(engine, driver):
    kv, host = pair(SMALL, "device", "pinned")
    for _ in range(200):
        engine.copy(kv, [0], host, [0]).wait()
    assert driver.calls["cuEventCreate"] < 20
    assert driver.calls["cuMemHostAlloc"] == 1
    assert not driver.thread.contexts


def test_a_capturing_stream_is_refused_and_other_copies_leave_the_capture_alone(standin, engine, driver):
    kv, host = pair(SMALL, "device", "pinned")
    capturing = standin.stream()
    capturing.capturing = True
    handle = engine.copy(kv, [0], host, [0])
    with pytest.raises(ConfigError, match="capturing a CUDA graph"):
        handle.stream_wait(capturing)
    with pytest.raises(ConfigError, match="capturing a CUDA graph"):
        engine.copy(kv, [1], host, [1], stream=capturing).wait()
    handle.wait()
    assert not driver.spoiled_capture


@pytest.mark.parametrize("target", ["pinned", "system"])
@pytest.mark.parametrize("call", ["cuLaunchKernel", "cuEventRecord", "cuEventSynchronize", "cuModuleLoadData"])
def test_a_failed_call_ends_the_copy_and_releases_it(engine, driver, call, target):
    kv, host = pair(SMALL, "device", target)
    driver.refusals[call] = "UNKNOWN"
    handle = engine.copy(kv, [0], host, [0], by_layer=True)
    with pytest.raises(DeviceError, match=f"{call} failed with CUDA_ERROR_UNKNOWN"):
        handle.wait()
    handle.wait_released(60)
    del driver.refusals[call]
    for stream in driver.streams.values():
        stream.synchronize()
    engine.copy(kv, [1], host, [1]).wait()
    assert checksum(host, [1]) == checksum(kv, [1])


def test_a_fault_on_the_gpu_fails_the_copies_in_flight(standin, engine):
    kv, host = pair(SMALL, "device", "pinned")
    go = threading.Event()
    standin.enqueue(None, lambda: go.wait() and 1 / 0)
    handle = engine.copy(kv, [0], host, [0])
    go.set()
    with pytest.raises(DeviceError, match="LAUNCH_FAILED"):
        handle.wait()


def test_closing_with_a_copy_held_back_cancels_it_and_keeps_its_memory(standin, monkeypatch):
    monkeypatch.setattr("blockmgr.transfer.resources.RELEASE_SECONDS", 0.05)
    kv, host = pair(SMALL, "device", "pinned")
    before, go, engine = checksum(host, [0]), threading.Event(), TransferEngine()
    standin.enqueue(None, go.wait)
    handle = engine.copy(kv, [0], host, [0])
    engine.close(cancel=True)
    with pytest.raises(TransferCancelledError):
        handle.wait()
    assert not handle.released()
    go.set()
    handle.wait_released(60)
    assert checksum(host, [0]) == before


def test_staging_that_cannot_be_locked_costs_a_copy_and_nothing_else(engine, driver, tmp_path, caplog):
    pytest.importorskip("nixl")
    kv, _ = pair(SMALL, "device", "system")
    disk = LayoutSpec(SMALL, WHOLE, "disk").build(tmp_path)
    driver.refusals["cuMemHostRegister"] = "OUT_OF_MEMORY"
    engine.copy(kv, [0, 1], disk, [0, 1]).wait()
    assert engine.copy(disk, [0, 1], kv, [2, 3]).wait().verified
    assert checksum(kv, [2, 3]) == checksum(kv, [0, 1])
    assert "staging is not page-locked" in caplog.text


def test_many_threads_copy_both_ways_at_once(engine):
    kv, host = pair(SMALL, "device", "pinned", KV_FIRST)
    wanted = checksum(kv, range(8))

    def round_trips(block):
        for _ in range(5):
            out = engine.copy(kv, [block], host, [block]).wait()
            engine.copy(host, [block], kv, [block + 8], expect=out.digests, by_layer=True).wait()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(round_trips, range(8)))
    assert checksum(kv, range(8, 16)) == wanted
