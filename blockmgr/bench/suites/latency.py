"""What the engine costs when there is little to do: one small block, no work at all, and the memory that it holds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Measurement, Role, Target
from blockmgr.bench.shapes import SMOLLM2
from blockmgr.bench.workload import VerifiedCopy, Workload
from blockmgr.layouts import PhysicalLayout
from blockmgr.transfer.engine import TransferEngine

PAYLOAD = 1 << 30
_CALLS = 500
_TRANSFERS = 16


def run(bench: Bench) -> None:
    _one_block(bench)
    job = Workload(SMOLLM2, SMOLLM2.blocks_in(bench.size(PAYLOAD)))
    disk = PhysicalLayout.builder(job.host.config).fully_contiguous().allocate_disk(bench.directory / "blocks").build()
    before = _reset_peak_memory()
    with closing(disk), TransferEngine() as engine:
        bench.progress("staging memory", 0.5)
        parts = [(job.kv_ids[n::_TRANSFERS], job.slots[n::_TRANSFERS]) for n in range(min(_TRANSFERS, len(job.slots)))]
        for write in [engine.copy(job.kv, blocks, disk, slots) for blocks, slots in parts]:
            write.wait()
        for read in [engine.copy(disk, slots, job.kv, blocks) for blocks, slots in parts]:
            read.wait()
        if before is None:
            bench.skip("staging memory", "this system does not let a process reset its peak memory")
        else:
            growth = Measurement("blockmgr", "ours", ((_peak_memory() - before) / (1 << 20),))
            case = f"peak memory added by {job.nbytes / (1 << 20):,.0f} MiB in flight"
            bench.record(case, [growth], unit="MiB", target=Target(256, None))
        _ten_times(bench, engine, job, disk)
        _idle(bench)


def _one_block(bench: Bench) -> None:
    job = Workload(SMOLLM2, 1)
    other = Workload(SMOLLM2, 1)
    other.fill_host()
    calls = 10 if bench.quick else _CALLS

    def typical(name: str, role: Role, call: Callable[[], object]) -> Contender:
        return Contender(name, role, partial(_median_seconds, call, calls), check=job.check_host, self_timed=True)

    with TransferEngine() as engine:
        for case, source, ids, tensor in (
            ("one SmolLM2 block, scattered", job.kv, job.kv_ids, job.scattered[:, :, job.kv_ids[0]]),
            ("one SmolLM2 block, contiguous", other.host, other.slots, other.packed[0]),
        ):
            verified = VerifiedCopy(engine, source, ids, job.host, job.slots)
            job.check_host()
            ours = typical("blockmgr, verified", "ours", verified)
            bare = typical("torch, copy_", "peer", partial(job.packed[0].copy_, tensor))
            bench.compare(case, [ours, bare], unit="µs", target=Target(5))


def _median_seconds(call: Callable[[], object], calls: int) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _ten_times(bench: Bench, engine: TransferEngine, job: Workload, disk: PhysicalLayout) -> None:
    """Time grows linearly if one large copy takes no longer than ten of a tenth of its size."""
    tenth = max(len(job.slots) // 10, 1)
    parts = [slice(start, start + tenth) for start in range(0, len(job.slots), tenth)]
    for tier, source in (("disk", disk), ("host", job.host)):
        engine.copy(job.kv, job.kv_ids, source, job.slots).wait()
        whole = VerifiedCopy(engine, source, job.slots, job.kv, job.kv_ids)
        tenths = [VerifiedCopy(engine, source, job.slots[part], job.kv, job.kv_ids[part]) for part in parts]
        contenders = [
            Contender("in one copy", "ours", whole),
            Contender("in tenths", "peer", partial(_one_by_one, tenths)),
        ]
        bench.compare(f"{job.nbytes >> 20:,} MiB from {tier}", contenders, nbytes=job.nbytes, target=Target(0.9))


def _one_by_one(copies: list[VerifiedCopy]) -> None:
    for copy in copies:
        copy()


def _idle(bench: Bench) -> None:
    """The CPU time of the whole process, while an engine that has used the disk has nothing to do."""
    seconds, shares = 0.05 if bench.quick else 1.0, []
    for n in range(3):
        bench.progress("idle engine", n / 3)
        start, used = time.perf_counter(), time.process_time()
        time.sleep(seconds)
        shares.append(100 * (time.process_time() - used) / (time.perf_counter() - start))
    share = Measurement("blockmgr", "ours", tuple(shares))
    bench.record("idle engine", [share], unit="% of a core", target=Target(1, None))


def _reset_peak_memory() -> int | None:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _peak_memory()


def _peak_memory() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
