"""Each promise about order, with a stream held back so that a missing wait shows. Each is also run without its wait."""

import contextlib
import gc
import itertools
import threading
import weakref

import pytest
import torch

from blockmgr import (
    ConfigError,
    IntegrityError,
    LayoutConfig,
    PhysicalLayout,
    TransferCancelledError,
    TransferEngine,
    TransferTimeoutError,
    driver,
)
from blockmgr.driver import Event, Gpu
from blockmgr.layouts import device
from blockmgr.transfer.backends.cuda import CudaBackend, blocking
from blockmgr.transfer.backends.cuda.gates import EventGate, FlagGates
from blockmgr.transfer.backends.cuda.launch import Launch, Queue
from blockmgr.transfer.backends.cuda.scratch import Scratch
from blockmgr.transfer.tensors import digest
from blockmgr.transfer.testing import Constant, Seeded, fill
from blockmgr.transfer.testing.sleep import CudaSleep
from blockmgr.transfer.testing.strategies import LayoutSpec
from tests.oracle import contents

CONFIG = LayoutConfig(2, 3, 2, 4, 64, torch.uint8, 2)
OLD, NEW = 1, 2
# A loaded machine may need a longer hold before a race shows.
HOLDS = (0.05, 0.2, 0.8, 3.2)


def blocks(storage, byte, directory=None, config=CONFIG):
    if storage == "disk":
        pytest.importorskip("nixl")
    layout = LayoutSpec(config, "block layer outer page head dim", storage).build(directory)
    fill(layout, Constant(byte))
    return layout


def holds(layout, byte):
    return bool((contents(layout)[0] == byte).all())


def overwrite(layout):
    return lambda: [layout.view(layer).fill_(NEW) for layer in layout.config.layers]


def held_stream(gpu, seconds):
    stream = gpu.stream()
    CudaSleep().launch(seconds, stream)
    return stream


def nothing(*_):
    return None


def passes(scenario, seconds):
    passed = scenario(seconds)
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # Work that was left on a stream must not find its memory lent to the next scenario.
    return passed


def depends_on(scenario, owner, name, replacement=nothing):
    """The scenario fails once `owner.name` is taken out, and passes with it under the very same hold."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, replacement)
        seconds = next((seconds for seconds in HOLDS if not passes(scenario, seconds)), None)
    assert seconds is not None, f"the test passes without {name}, so it proves nothing"
    assert passes(scenario, seconds)


def eventually(scenario):
    """For what must happen while a stream is held: only too short a hold can hide it."""
    assert any(passes(scenario, seconds) for seconds in HOLDS)


@pytest.mark.parametrize("target", ["pinned", "device", "system", "disk"])
@pytest.mark.parametrize("given", ["current", "stream", "handle"])
def test_a_copy_reads_what_the_stream_wrote_before_it(gpu, engine, tmp_path, target, given):
    def read_after_write(seconds):
        kv, dst = blocks("device", OLD), blocks(target, 0, tmp_path)
        stream = None if given == "current" else gpu.stream()
        CudaSleep().launch(seconds, stream)
        gpu.enqueue(stream, overwrite(kv))
        engine.copy(kv, [0], dst, [0], stream=stream.cuda_stream if given == "handle" else stream).wait()
        return holds(dst, NEW)

    depends_on(
        read_after_write, *((Event, "hold") if target in ("pinned", "device") else (CudaBackend, "wait_for_producer"))
    )


def test_a_copy_within_the_host_follows_the_stream_that_it_is_given(gpu, engine):
    def read_after_write(seconds):
        kv, pinned, dst = blocks("device", NEW), blocks("pinned", OLD), blocks("system", 0)
        engine.warmup(kv, pinned)
        stream = held_stream(gpu, seconds)
        offload = engine.copy(kv, [0], pinned, [0], stream=stream)
        offload.stream_wait(stream)
        engine.copy(pinned, [0], dst, [0], stream=stream).wait()
        offload.wait()
        return holds(dst, NEW)

    depends_on(read_after_write, device, "synchronize")


def test_the_copy_engines_also_start_after_the_stream(gpu, engine):
    config = LayoutConfig(1, 1, 1, 1, 1 << 20, torch.uint8)

    def read_after_write(seconds):
        kv, host = blocks("device", OLD, config=config), blocks("pinned", 0, config=config)
        stream = held_stream(gpu, seconds)
        gpu.enqueue(stream, overwrite(kv))
        engine.copy(kv, [0], host, [0], stream=stream, verify=False).wait()
        return holds(host, NEW)

    depends_on(read_after_write, Event, "hold")


def test_a_load_does_not_overwrite_blocks_that_the_stream_still_reads(gpu, engine):
    def write_after_read(seconds):
        kv, host, seen = blocks("device", OLD), blocks("pinned", NEW), blocks("device", 0)
        stream = held_stream(gpu, seconds)
        gpu.enqueue(stream, lambda: [seen.view(layer).copy_(kv.view(layer)) for layer in CONFIG.layers])
        engine.copy(host, [0], kv, [0], stream=stream).wait()
        stream.synchronize()
        return holds(seen, OLD) and holds(kv, NEW)

    depends_on(write_after_read, Event, "hold")


def test_a_copy_between_two_gpus_follows_the_current_stream_of_each(gpu, engine):
    if gpu.count() < 2:
        pytest.skip("needs two GPUs")

    def read_after_write(seconds):
        kv = blocks("device", OLD)
        other = PhysicalLayout.builder(CONFIG).fully_contiguous().allocate_device(1).build()
        CudaSleep().launch(seconds)
        gpu.enqueue(None, overwrite(kv))
        engine.copy(kv, [0], other, [0]).wait()
        return holds(other, NEW)

    depends_on(read_after_write, CudaBackend, "wait_for_producer")


def test_a_digest_follows_the_current_stream(gpu):
    def read_after_write(seconds):
        kv = blocks("device", OLD)
        CudaSleep().launch(seconds)
        gpu.enqueue(None, overwrite(kv))
        return digest(kv.view(2)) == digest(torch.full(kv.view(2).shape, NEW, dtype=torch.uint8))

    depends_on(read_after_write, blocking, "synchronize")


def test_a_stream_that_waits_for_an_offload_may_reuse_its_blocks(gpu, engine):
    def reuse_after_offload(seconds):
        kv, host, model = blocks("device", OLD), blocks("pinned", 0), gpu.stream()
        handle = engine.copy(kv, [0], host, [0], stream=held_stream(gpu, seconds))
        handle.stream_wait(model)
        gpu.enqueue(model, overwrite(kv))
        handle.wait()
        model.synchronize()
        return holds(host, OLD)

    depends_on(reuse_after_offload, EventGate, "__call__")


def test_a_handle_ends_only_when_the_gpu_is_done(gpu, engine):
    def done_means_landed(seconds):
        kv, host = blocks("device", OLD), blocks("pinned", 0)
        engine.copy(kv, [0], host, [0], stream=held_stream(gpu, seconds), verify=False).wait()
        landed = holds(host, OLD)
        for launch in unfinished:
            launch.event.wait()
        return landed

    unfinished = []
    depends_on(done_means_landed, Launch, "finish", lambda launch: unfinished.append(launch) or [])


def reads_new_layers(gpu, handle, model, kv, seen):
    for layer in CONFIG.layers:
        handle.stream_wait(model, layer)
        gpu.enqueue(model, lambda layer=layer: seen.view(layer).copy_(kv.view(layer)))
    model.synchronize()
    handle.wait()
    return holds(seen, NEW)


def slow_layers(patch, seconds):
    """Hold the engine's own stream back before each launch."""
    sleep, kernel = CudaSleep(), Launch.kernel

    def delayed(launch, pairs, stream):
        sleep.launch(seconds, int(stream.handle))
        kernel(launch, pairs, stream)

    patch.setattr(Launch, "kernel", delayed)


def test_a_stream_reads_each_layer_only_after_it_arrived(gpu, engine):
    def layer_by_layer(seconds):
        kv, host, seen, model = blocks("device", OLD), blocks("pinned", NEW), blocks("device", 0), gpu.stream()
        with pytest.MonkeyPatch.context() as patch:
            slow_layers(patch, seconds)
            handle = engine.copy(host, [0], kv, [0], by_layer=True)
        return reads_new_layers(gpu, handle, model, kv, seen)

    depends_on(layer_by_layer, EventGate, "__call__")
    one_early = lambda gate, stream, layer, call=EventGate.__call__: call(gate, stream, max(layer - 1, 0))  # noqa: E731
    depends_on(layer_by_layer, EventGate, "__call__", one_early)


def test_compute_on_the_first_layer_overlaps_the_loading_of_the_last(gpu, engine):
    def overlaps(seconds):
        kv, host, model = blocks("device", OLD), blocks("pinned", NEW), gpu.stream()
        with pytest.MonkeyPatch.context() as patch:
            slow_layers(patch, seconds)
            handle = engine.copy(host, [0], kv, [0], by_layer=True)
        handle.stream_wait(model, 0)
        model.synchronize()
        handle.wait_layer(0)
        early = bool((kv.view(2)[0].cpu() == OLD).all()) and not handle.done()
        handle.wait()
        return early

    eventually(overlaps)


@pytest.mark.parametrize("slow", ["kernel", "engines"])
@pytest.mark.parametrize(("source", "target"), [("pinned", "device"), ("device", "pinned")])
def test_scratch_is_drained_only_when_full_and_filled_only_when_drained(
    gpu, engine, small_scratch, source, target, slow
):
    config, ids = LayoutConfig(6, 3, 2, 4, 64, torch.uint8, 2), [3, 0, 5, 1, 4, 2]
    small_scratch(config.block_bytes)
    owner, name = (Launch, "kernel") if slow == "kernel" else (Gpu, "copy")
    sleep, step, seeds = CudaSleep(), getattr(owner, name), itertools.count()

    def two_copies(seconds):
        def delayed(*args):
            held.append(args[-1])
            sleep.launch(seconds / 4, int(args[-1].handle))
            step(*args)

        src, dst, held = blocks(source, 0, config=config), blocks(target, 0, config=config), []
        fill(src, Seeded(next(seeds)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, delayed)
            handles = [engine.copy(src, rows, dst, rows) for rows in (ids[:3], ids[3:])]
        for handle in handles:
            handle.wait()
        arrived = torch.equal(contents(src), contents(dst))
        for stream in held:  # Without the wait, a held stream outlives its copy, and must not find the blocks freed.
            driver.active().gpu(0).call("cuStreamSynchronize", stream.handle)
        return arrived

    depends_on(two_copies, Event, "hold")


def test_two_threads_never_share_the_scratch(gpu, engine, small_scratch):
    small_scratch(CONFIG.block_bytes)
    kernel, seeds = Launch.kernel, itertools.count()

    def second_cuts_in(seconds):
        host, kv, handles = blocks("pinned", 0), blocks("device", 0), []
        fill(host, Seeded(next(seeds)))
        second = threading.Thread(target=lambda: handles.append(engine.copy(host, [1], kv, [1])))

        def drain(*args):
            if threading.current_thread() is not second:
                second.start()
                second.join(seconds)
            kernel(*args)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Launch, "kernel", drain)
            handles.append(engine.copy(host, [0], kv, [0]))
            second.join()
        for handle in handles:
            handle.wait()
        return torch.equal(contents(host), contents(kv))

    depends_on(second_cuts_in, Scratch, "lock", contextlib.nullcontext())


def test_neither_a_copy_nor_a_wait_for_it_blocks_the_host_or_the_other_direction(gpu, engine):
    def both_ways(seconds):
        kv, host, model, idle = blocks("device", OLD), blocks("pinned", NEW), gpu.stream(), gpu.stream()
        engine.warmup(kv, host)
        offload = engine.copy(kv, [1], host, [1], stream=held_stream(gpu, seconds))
        offload.stream_wait(model)
        engine.copy(host, [0], kv, [0], stream=idle).wait()
        overtook = bool((host.view(0)[1] == NEW).all())
        offload.wait()
        return overtook

    eventually(both_ways)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Queue, "stream", lambda queue, gpu, **_: gpu.stream("one for all"))
        assert not both_ways(HOLDS[0])


@pytest.mark.parametrize("source", ["pinned", "system"])
@pytest.mark.parametrize("ending", ["cancel", "timeout"])
def test_a_copy_that_ends_early_writes_nothing_once_it_is_released(gpu, engine, source, ending):
    def reuse_after_release(seconds):
        kv, host = blocks("device", OLD), blocks(source, NEW)
        stream = held_stream(gpu, seconds)
        handle = engine.copy(host, [0], kv, [0], stream=stream, timeout=seconds / 4 if ending == "timeout" else None)
        if ending == "cancel":
            handle.cancel()
        try:
            handle.wait()
        except (TransferCancelledError, TransferTimeoutError):
            handle.wait_released(60)
            stream.synchronize()
            engine.copy(host, [1], kv, [1]).wait()  # It queues behind whatever was left.
            return holds(kv, OLD)
        return False

    eventually(reuse_after_release)
    if source == "pinned":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Launch, "stop", nothing)
            assert not reuse_after_release(HOLDS[0])


def test_blocks_of_a_cancelled_copy_are_not_released_while_an_engine_may_write_them(gpu, engine):
    config = LayoutConfig(2, 1, 1, 1, 1 << 20, torch.uint8)

    def cancel_in_flight(seconds):
        kv, host = blocks("device", 0, config=config), blocks("pinned", OLD, config=config)
        handle = engine.copy(host, [0], kv, [0], stream=held_stream(gpu, seconds), verify=False)
        handle.cancel()
        handle.wait_released(60)
        fill(kv, Constant(NEW))
        for launch in unfinished:
            launch.event.wait()
        return holds(kv, NEW)

    unfinished = []
    depends_on(cancel_in_flight, Launch, "finish", lambda launch: unfinished.append(launch) or [])


@pytest.mark.parametrize("ending", ["cancel", "timeout", "damage"])
def test_a_waiting_stream_is_let_go_however_the_copy_ends(gpu, engine, ending):
    kv, host, model = blocks("device", OLD), blocks("pinned", NEW), gpu.stream()
    wrong = engine.copy(kv, [1], host, [1]).wait().digests
    options = {"expect": wrong, "by_layer": True, "timeout": 0.05 if ending == "timeout" else None}
    handle = engine.copy(host, [0], kv, [0], stream=held_stream(gpu, 0.2), **options)
    with pytest.raises((TransferCancelledError, TransferTimeoutError, IntegrityError)):
        handle.stream_wait(model, 2)
        if ending == "cancel":
            handle.cancel()
        handle.wait()
    model.synchronize()
    handle.wait_released(60)


def test_tensors_stay_alive_until_the_copy_ends_and_no_longer(gpu, engine):
    tensor, host = gpu.tensor(torch.full((2, 3, 2, 4, 64), OLD, dtype=torch.uint8)), blocks("pinned", 0)
    kv = PhysicalLayout.builder(CONFIG).fully_contiguous().wrap(tensor).build()
    view = weakref.ref(kv.view(0))
    handle = engine.copy(kv, [0], host, [0], stream=held_stream(gpu, 0.2))
    del kv, tensor
    gc.collect()
    assert view() is not None or handle.released()
    gpu.tensor(torch.full((2, 3, 2, 4, 64), NEW, dtype=torch.uint8))  # The allocator would hand the memory out again.
    handle.wait()
    assert holds(host, OLD)
    engine.close()
    gc.collect()
    assert view() is None


@pytest.mark.parametrize("source", ["system", "disk"])
def test_a_wait_for_a_staged_copy_is_kept_on_the_host(gpu, engine, tmp_path, source):
    kv, src = blocks("device", OLD), blocks(source, NEW, tmp_path)
    engine.copy(src, [0], kv, [0], stream=held_stream(gpu, 0.05), by_layer=True).stream_wait(gpu.stream(), 2)
    assert holds(kv, NEW)


@pytest.fixture
def parking(gpu, monkeypatch):
    monkeypatch.setenv("BLOCKMGR_STREAM_FLAGS", "1")
    with TransferEngine(staging_bytes=1 << 20) as engine:
        engine.warmup(blocks("device", 0), blocks("system", 0))
        yield engine


def test_with_stream_flags_a_stream_waits_for_a_staged_copy(gpu, parking):
    def layer_by_layer(seconds):
        kv, host, seen, model = blocks("device", OLD), blocks("system", NEW), blocks("device", 0), gpu.stream()
        seen.view(0).copy_(kv.view(0))  # Loading torch's kernel behind a parked stream would stall the copy.
        handle = parking.copy(host, [0], kv, [0], stream=held_stream(gpu, seconds), by_layer=True)
        return reads_new_layers(gpu, handle, model, kv, seen)

    depends_on(layer_by_layer, FlagGates, "gate", lambda *_: nothing)


def test_with_stream_flags_the_host_goes_on_and_a_cancel_lets_the_stream_go(gpu, parking):
    def parked(seconds):
        kv, host, model = blocks("device", OLD), blocks("system", NEW), gpu.stream()
        handle = parking.copy(host, [0], kv, [0], stream=held_stream(gpu, seconds))
        for _ in range(40):  # More than one page of flags.
            handle.stream_wait(model)
        cancelled = handle.cancel()
        model.synchronize()
        handle.wait_released(60)
        return cancelled

    eventually(parked)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_after_warmup_a_copy_may_run_while_a_graph_is_captured(gpu, engine):
    kv, host, other = blocks("device", OLD), blocks("pinned", 0), gpu.stream()
    counter, graph = torch.zeros(1, device="cuda").add_(0), torch.cuda.CUDAGraph()
    engine.warmup(kv, host)
    with torch.cuda.graph(graph):
        counter.add_(1)
        engine.copy(kv, [0], host, [0], stream=other).wait()
        with pytest.raises(ConfigError, match="capturing a CUDA graph"):
            engine.copy(kv, [1], host, [1]).wait()
    graph.replay()
    assert counter.item() == 1
    assert holds(host, OLD)


@pytest.mark.parametrize("stream", ["default", -1, 35, 1 << 64, torch.Stream("cpu")], ids=repr)
def test_what_is_no_stream_is_refused(gpu, engine, stream):
    kv, host = blocks("device", OLD), blocks("pinned", 0)
    with pytest.raises(ConfigError, match=r"stream is .*; pass a torch"):
        engine.copy(kv, [0], host, [0], stream=stream).wait()
    assert holds(host, 0)


def test_a_copy_follows_a_stream_of_torchs_generic_kind(gpu, engine, monkeypatch):
    kv, host, held = blocks("device", OLD), blocks("pinned", 0), held_stream(gpu, HOLDS[0])
    ids = {"stream_id": getattr(held, "stream_id", 35), "device_index": 0, "device_type": 1}
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "Stream", lambda **given: held if given == ids else None)
    gpu.enqueue(held, overwrite(kv))
    engine.copy(kv, [0], host, [0], stream=torch.Stream(**ids)).wait()
    assert holds(host, NEW)
