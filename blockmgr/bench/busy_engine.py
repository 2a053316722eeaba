"""The block manager beside a Python thread that never lets go of the GIL, and beside an equally busy thread in C."""

from __future__ import annotations

import hashlib
import itertools
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Target
from blockmgr.bench.shapes import SMOLLM2
from blockmgr.bench.workload import Workload
from blockmgr.cache.manager import BlockManager
from blockmgr.errors import IntegrityError
from blockmgr.runtime.handle import TransferHandle

_REQUEST_BYTES = 128 << 20
_REQUESTS = 4
_ROUNDS = 2


def python_step() -> None:
    """A few milliseconds that never let go of the GIL, as an engine's scheduler does not."""
    total = 0
    for number in range(100_000):
        total += number


def _c_step() -> None:
    """As busy, but without the GIL. Neither touches memory to speak of."""
    hashlib.pbkdf2_hmac("sha256", b"", b"", 50_000)


def compare_beside_busy_threads(bench: Bench, values: torch.Tensor) -> None:
    job = Workload(SMOLLM2, _REQUESTS * SMOLLM2.blocks_in(bench.size(_REQUEST_BYTES)), values)
    budget, directory = job.nbytes + job.nbytes // 32, bench.directory / "busy"
    tiers: dict[str, dict[str, Any]] = {
        "host": {"host_bytes": budget},
        "disk": {"disk_dir": directory, "disk_bytes": budget},
    }
    for tier, options in tiers.items():
        with BlockManager(job.kv, model="bench", weight_version=1, **options) as cache:
            requests = _Requests(cache, job)
            for verb, start, check in (
                ("stores to", requests.store, None),
                ("loads from", requests.load, job.check_kv),
            ):
                for in_flight, how in ((_REQUESTS, "four at a time"), (1, "one at a time")):
                    work = partial(requests.run, start, in_flight)
                    contenders = [
                        Contender(name, role, partial(beside, step, work), check=check, self_timed=True)  # type: ignore[arg-type]
                        for name, role, step in (("beside Python", "ours", python_step), ("beside C", "limit", _c_step))
                    ]
                    case = f"BlockManager {verb} {tier}, {how}"
                    bench.compare(case, contenders, nbytes=_ROUNDS * job.nbytes, target=Target(0.8, "limit"))
        job.fill_kv()
    shutil.rmtree(directory)


class _Requests:
    """Owns the keys of a few requests, which fill the tier. Each store is under new keys, and evicts."""

    def __init__(self, cache: BlockManager, job: Workload) -> None:
        self._cache, self._blocks, self._salts = cache, len(job.kv_ids) // _REQUESTS, itertools.count()
        self._ids = [job.kv_ids[n * self._blocks : (n + 1) * self._blocks] for n in range(_REQUESTS)]
        self._keys: list[list[bytes]] = [[] for _ in self._ids]

    def store(self, request: int) -> TransferHandle[int]:
        self._keys[request] = self._cache.bind([b"%d" % next(self._salts) for _ in range(self._blocks)])
        return self._cache.store(self._keys[request], self._ids[request])

    def load(self, request: int) -> TransferHandle[int]:
        return self._cache.load(self._keys[request], self._ids[request])

    def run(self, start: Callable[[int], TransferHandle[int]], in_flight: int) -> None:
        handles, moved = deque[TransferHandle[int]](), 0
        for request in _ROUNDS * list(range(_REQUESTS)):
            handles.append(start(request))
            if len(handles) == in_flight:
                moved += handles.popleft().wait()
        moved += sum(handle.wait() for handle in handles)
        if moved != (wanted := _ROUNDS * _REQUESTS * self._blocks):
            raise IntegrityError(f"the manager moved {moved} of {wanted} blocks")


def beside(step: Callable[[], None], work: Callable[[], None]) -> float:
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            step()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(spin)
        try:
            start = time.perf_counter()
            work()
            return time.perf_counter() - start
        finally:
            stop.set()
