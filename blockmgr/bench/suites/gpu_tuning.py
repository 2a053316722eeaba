"""Each number by which a GPU copy chooses its way, swept, beside what warm-up chose."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from unittest import mock

from blockmgr.bench.gpu_workload import GpuWorkload
from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Measurement
from blockmgr.layouts import PhysicalLayout
from blockmgr.layouts.device import usable
from blockmgr.transfer.backends.cuda import calibration, tuning
from blockmgr.transfer.backends.cuda.tuning import NEVER
from blockmgr.transfer.engine import TransferEngine

PAYLOAD = 256 << 20
_MIB = 1 << 20


def run(bench: Bench) -> None:
    device = usable(None)
    with TransferEngine() as engine:
        for shape in bench.shapes:
            job = GpuWorkload(engine, device, shape, shape.blocks_in(bench.size(PAYLOAD)))
            for offload in (True, False):
                case, copy = f"{'offload' if offload else 'onboard'}, {shape.name}", partial(job.copy, offload)
                counts = [count for count in (2, 4, 8, 12, 16, 24, 32) if count <= job.gpu.sms]
                _sweep(bench, job, "bus_sms", f"{case}, the kernel alone", copy, counts, piece_bytes=NEVER)
                _sweep(bench, job, "local_sms", case, copy, [max(job.gpu.sms // share, 1) for share in (16, 8, 4, 1)])
        _thresholds(bench, job)


def _thresholds(bench: Bench, job: GpuWorkload) -> None:
    speeds = [
        Measurement(f"{size:,}", "other", (calibration.PAYLOAD_BYTES / timing.total / 1e9,))
        for size, timing in calibration.measure(job.gpu).by_piece.items()
    ]
    case = f"piece_bytes, the copy engines by piece; {tuning.tuning_of(job.gpu).piece_bytes:,} was chosen"
    bench.record(case, speeds, unit="GB/s", higher_is_better=True)
    for mib in (1, 4, 16):
        blocks = min(job.shape.blocks_in(mib * _MIB), len(job.ids))
        small = partial(job.copy, False, blocks)
        _sweep(bench, job, "packed_bytes", f"onboard of {mib} MiB", small, [0, NEVER], blocks, piece_bytes=_MIB // 4)
    sizes, onboard = [mib * _MIB for mib in (1, 4, 16, 64, 256)], partial(job.copy, False)
    _sweep(bench, job, "batch_bytes", "onboard", onboard, sizes[1:])
    _sweep(bench, job, "layer_group_bytes", "onboard by layer", partial(onboard, by_layer=True), sizes[:-1])
    whole = PhysicalLayout.builder(job.host.config).fully_contiguous().allocate_device(job.device).build()

    def contiguous() -> None:
        job.engine.copy(job.host, job.slots, whole, job.slots, expect=job.digests).wait()

    _sweep(bench, job, "segment_bytes", "onboard of contiguous blocks", contiguous, sizes[:-1])


def _sweep(
    bench: Bench,
    job: GpuWorkload,
    field: str,
    case: str,
    copy: Callable[[], None],
    values: Iterable[int],
    blocks: int | None = None,
    **others: int,
) -> None:
    """Every copy is compared with the blocks' digests, and raises if they differ."""

    def run_with(value: int) -> None:
        with mock.patch.dict(tuning.forced, {**others, field: value}):
            copy()

    chosen = getattr(tuning.tuning_of(job.gpu), field)
    contenders = [Contender(f"{chosen:,}, as chosen", "ours", partial(run_with, chosen))] + [
        Contender("never" if value == NEVER else f"{value:,}", "other", partial(run_with, value))
        for value in dict.fromkeys(values)
    ]
    bench.compare(f"{field}, {case}", contenders, nbytes=len(job.ids[:blocks]) * job.shape.block_bytes)
