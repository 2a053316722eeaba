"""What a flood of stores costs a small load and a busy Python thread, and what such a thread costs the manager."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from blockmgr.bench.busy_engine import compare_beside_busy_threads, python_step
from blockmgr.bench.harness import Bench
from blockmgr.bench.real_kv import kv_values
from blockmgr.bench.results import Measurement, Target
from blockmgr.bench.shapes import SMOLLM2
from blockmgr.bench.workload import VerifiedCopy, Workload
from blockmgr.layouts import PhysicalLayout
from blockmgr.transfer.engine import TransferEngine

STORE_BYTES = 128 << 20
_STORES_QUEUED = 2
_LOADS = 200
_PAUSE_SECONDS = 0.002
_STEPS = 100


def run(bench: Bench) -> None:
    stored, loaded = Workload(SMOLLM2, SMOLLM2.blocks_in(bench.size(STORE_BYTES))), Workload(SMOLLM2, 1)
    with ExitStack() as stack:

        def on_disk(job: Workload, name: str) -> PhysicalLayout:
            shaped = PhysicalLayout.builder(job.host.config).fully_contiguous()
            return stack.enter_context(closing(shaped.allocate_disk(bench.directory / name).build()))

        tiers = {"host": (stored.host, loaded.host), "disk": (on_disk(stored, "stored"), on_disk(loaded, "loaded"))}
        engine = stack.enter_context(TransferEngine())
        engine.warmup(*tiers["disk"])
        for name, (store_to, load_from) in tiers.items():
            engine.copy(loaded.kv, loaded.kv_ids, load_from, loaded.slots).wait()
            load = VerifiedCopy(engine, load_from, loaded.slots, loaded.kv, loaded.kv_ids)
            _measure(bench, name, _Flood(engine, stored, store_to), load)
    compare_beside_busy_threads(bench, kv_values(bench))


class _Flood:
    """Keeps background stores queued, and notes the rate at which they end."""

    def __init__(self, engine: TransferEngine, job: Workload, tier: PhysicalLayout) -> None:
        half = len(job.slots) // _STORES_QUEUED
        self._stores = [
            (job.kv, job.kv_ids[n * half : (n + 1) * half], tier, job.slots[n * half : (n + 1) * half])
            for n in range(_STORES_QUEUED)
        ]
        self._engine = engine
        # The first write to a file, and a thread's first NIXL agent, are not what is being measured.
        for store in self._stores:
            engine.copy(*store, background=True).wait()

    @contextmanager
    def running(self, rates: list[float]) -> Iterator[None]:
        stop = threading.Event()
        with ThreadPoolExecutor(1) as feeder:
            rate = feeder.submit(self._feed, stop)
            try:
                yield
            finally:
                stop.set()
            rates.append(rate.result())

    def _feed(self, stop: threading.Event) -> float:
        start, nbytes = time.perf_counter(), 0
        queued = deque((store, self._engine.copy(*store, background=True)) for store in self._stores)
        while queued:
            store, handle = queued.popleft()
            nbytes += handle.wait().nbytes
            if not stop.is_set():
                queued.append((store, self._engine.copy(*store, background=True)))
        return nbytes / (time.perf_counter() - start) / 1e9


def _measure(bench: Bench, tier: str, flood: _Flood, load: VerifiedCopy) -> None:
    """Each probe runs alone and then behind the flood, turn about."""
    for case, probe, statistic, count, pause, target in (
        (f"p99 of one block loaded from {tier}", load, _p99, _LOADS, _PAUSE_SECONDS, Target(3)),
        (f"a step of a busy Python thread, stores to {tier}", python_step, np.mean, _STEPS, 0.0, None),
    ):
        idle, behind, rates = [], [], list[float]()
        for repeat in range(bench.repeats):
            bench.progress(case, repeat / bench.repeats)
            calls = 3 if bench.quick else count
            idle.append(1e6 * float(statistic(_times(probe, calls, pause))))
            with flood.running(rates):
                behind.append(1e6 * float(statistic(_times(probe, calls, pause))))
        rows = [Measurement("behind stores", "ours", tuple(behind)), Measurement("idle", "peer", tuple(idle))]
        bench.record(case, rows, unit="µs", target=target)
        rate = Measurement("background stores", "other", tuple(rates))
        beside = "those loads" if probe is load else "that thread"
        bench.record(f"stores to {tier}, beside {beside}", [rate], unit="GB/s", higher_is_better=True)


def _times(call: Callable[[], object], calls: int, pause: float) -> list[float]:
    times = []
    for _ in range(calls):
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _p99(times: list[float]) -> float:
    return float(np.percentile(times, 99))
