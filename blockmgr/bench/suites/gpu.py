"""Scattered blocks between a GPU and pinned memory, what that costs a running matmul, and the sleep kernel."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from blockmgr import driver
from blockmgr.bench.gpu_workload import GpuWorkload, pinned
from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Measurement, Target
from blockmgr.bench.shapes import Shape
from blockmgr.layouts.device import allocate, synchronize, usable
from blockmgr.transfer.engine import TransferEngine
from blockmgr.transfer.testing.sleep import CudaSleep, measure_tick

PAYLOAD = 512 << 20
OURS, INDEXING = "blockmgr, verified", "torch, indexing per layer"


def run(bench: Bench) -> None:
    device = usable(None)
    with TransferEngine() as engine:
        for shape in bench.shapes:
            job = GpuWorkload(engine, device, shape, shape.blocks_in(bench.size(PAYLOAD)))
            for offload in (True, False):
                _one_way(bench, f"{'offload' if offload else 'onboard'}, {shape.name}", job, offload)
            _both_ways(bench, shape, job)
            _beside_a_matmul(bench, shape, job)
    _sleeps(bench, device)


def _one_way(bench: Bench, case: str, job: GpuWorkload, offload: bool) -> None:
    layers, outer, capacity, words = job.scattered.shape
    rows = (torch.tensor(job.ids)[:, None] + torch.arange(layers * outer) * capacity).flatten()
    size, on_gpu = 8 * words, rows.to(job.scattered.device)
    flat, packed = job.scattered.view(-1, words), job.packed.view(-1, words)

    def by_layer() -> None:
        for n, layer in enumerate(job.scattered):
            if offload:
                job.packed[:, n] = layer[:, job.index].transpose(0, 1)
            else:
                layer[:, job.index] = job.packed[:, n].to(layer.device).transpose(0, 1)
        synchronize(job.device)

    def at_once() -> None:
        if offload:
            packed.copy_(flat.index_select(0, on_gpu), non_blocking=True)
        else:
            flat.index_copy_(0, on_gpu, packed.to(flat.device, non_blocking=True))
        synchronize(job.device)

    host = list(range(packed.data_ptr(), packed.data_ptr() + job.nbytes, size))
    ways = {
        OURS: lambda: job.copy(offload),
        "a copy call per piece": job.pieces(host, (flat.data_ptr() + rows * size).tolist(), size, offload),
        INDEXING: by_layer,
        "torch, one index op through GPU scratch": at_once,
    }
    contenders = [
        Contender(name, "ours" if name == OURS else "peer", way, before=lambda: job.wipe(offload), check=job.check)
        for name, way in ways.items()
    ]
    spare = pinned(job.nbytes, job.device), allocate(job.nbytes, job.device)
    limit = job.pieces([spare[0].data_ptr()], [spare[1].data_ptr()], job.nbytes, offload)
    contenders.append(Contender("one flat cudaMemcpyAsync", "limit", limit))
    found = bench.compare(case, contenders, nbytes=job.nbytes, target=Target(0.9, "limit"))
    two = [one for one in found.measurements if one.name in (OURS, INDEXING)]
    bench.record(f"{case}, against indexing", two, unit="GB/s", higher_is_better=True, target=Target(2, INDEXING))


def _both_ways(bench: Bench, shape: Shape, job: GpuWorkload) -> None:
    other = GpuWorkload(job.engine, job.device, shape, len(job.ids))

    def together() -> None:
        for handle in (job.start(offload=True), other.start(offload=False)):
            handle.wait()

    def in_turn() -> None:
        job.copy(offload=True)
        other.copy(offload=False)

    contenders = [
        Contender(OURS, "ours", together, check=job.check),
        Contender("one after the other", "other", in_turn),
    ]
    bench.compare(f"both ways, {shape.name}", contenders, nbytes=2 * job.nbytes)


def _beside_a_matmul(bench: Bench, shape: Shape, job: GpuWorkload) -> None:
    size, count = (64, 2) if bench.quick else (8192, 100)
    left, right, out = torch.randn(3, size, size, dtype=torch.bfloat16, device=job.scattered.device)

    def multiply() -> float:
        start = time.perf_counter()
        for _ in range(count):
            torch.matmul(left, right, out=out)
        synchronize(job.device)
        return time.perf_counter() - start

    def keep_copying(offload: bool, started: threading.Event, stop: threading.Event) -> float:
        """Returns GB/s, since a copy that is starved slows nothing down."""
        start, done = time.perf_counter(), 1
        try:
            ahead = job.start(offload)
        finally:
            started.set()
        while not stop.is_set():  # With one always queued, the bus never rests.
            behind, ahead = ahead, job.start(offload)
            behind.wait()
            done += 1
        ahead.wait()
        return done * job.nbytes / (time.perf_counter() - start) / 1e9

    multiply()
    rows, rates = [], []
    with ThreadPoolExecutor(1) as thread:
        for offload in (True, False):
            name, slowdowns, speeds = f"blockmgr, {'offloading' if offload else 'onboarding'}", [], []
            for _ in range(bench.repeats):
                alone, started, stop = multiply(), threading.Event(), threading.Event()
                copying = thread.submit(keep_copying, offload, started, stop)
                try:
                    started.wait()
                    slowdowns.append(100 * (multiply() / alone - 1))
                finally:
                    stop.set()
                speeds.append(copying.result())
            rows.append(Measurement(name, "ours", tuple(slowdowns)))
            rates.append(Measurement(name, "ours", tuple(speeds)))
    bench.record(f"slowdown of a matmul, {shape.name}", rows, unit="%", target=Target(5, None))
    bench.record(f"copies beside that matmul, {shape.name}", rates, unit="GB/s", higher_is_better=True)


def _sleeps(bench: Bench, device: int) -> None:
    sleep, gpu = CudaSleep(device), driver.active().gpu(device)

    def timed(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        synchronize(device)
        return time.perf_counter() - start

    def excess(seconds: float) -> float:
        """Back to back, so that the host's wake-up at the end counts for little."""
        count = round((0.01 if bench.quick else 0.1) / seconds)

        def queue() -> None:
            for _ in range(count):
                sleep.launch(seconds)

        return 100 * (timed(queue) / (count * seconds) - 1)

    repeats = range(bench.repeats)
    rows = [Measurement(f"CudaSleep, {ms} ms", "ours", tuple(excess(ms / 1e3) for _ in repeats)) for ms in (1, 10)]
    bench.record("sleep: longer than asked", rows, unit="%", target=Target(2, None))
    calibration = Measurement("CudaSleep", "ours", tuple(1e3 * timed(lambda: measure_tick(gpu)) for _ in repeats))
    bench.record("sleep: calibration", [calibration], unit="ms", target=Target(100, None))
