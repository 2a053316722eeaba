"""Measure, once for each GPU, the numbers that depend on it, on its bus and on its host."""

from __future__ import annotations

import logging
import time
from typing import NamedTuple

import numpy as np

from blockmgr.driver import Gpu
from blockmgr.errors import BlockmgrError
from blockmgr.layouts.device import allocate, synchronize
from blockmgr.transfer.backends.cuda import launch, tuning
from blockmgr.transfer.backends.cuda.launch import Direction, End, Queue
from blockmgr.transfer.backends.cuda.tasks import plan_run
from blockmgr.transfer.backends.cuda.tuning import Tuning
from blockmgr.transfer.plan import Mode, Plan

_log = logging.getLogger(__name__)

PAYLOAD_BYTES = 16 << 20
SMS = (2, 4, 6, 8, 12, 16, 24)
PIECES = (512, 256, 128, 64, 32, 16, 8, 4)  # Into which the payload is cut: 32 KiB to 4 MiB each.
_GOOD_ENOUGH = 0.93  # Of the best speed. The targets ask for 0.9 of a flat copy's.
_QUEUED, _TRIES = 4, 3


class Timing(NamedTuple):
    """Seconds for the payload, and of those the host's, to queue it."""

    total: float
    queueing: float


class Curves(NamedTuple):
    """For the slower direction: the kernel by its SMs, and the copy engines by the bytes in a piece."""

    by_sms: dict[int, Timing]
    by_piece: dict[int, Timing]


def calibrate(gpu: Gpu) -> None:
    """A GPU that has no room for this keeps the guesses."""
    if gpu in tuning.measured:
        return
    try:
        by_sms, by_piece = measure(gpu)
    except BlockmgrError as error:
        _log.warning("cuda:%d could not be measured, so its copies may be slower: %s", gpu.index, error)
        return
    sms = _least_that_keeps_up(by_sms)
    while_queueing = PAYLOAD_BYTES * by_sms[sms].queueing / min(by_piece.values()).total
    group = min(max(int(while_queueing), PAYLOAD_BYTES // 16), PAYLOAD_BYTES)
    tuning.measured[gpu] = chosen = tuning.guess(gpu)._replace(
        bus_sms=sms, piece_bytes=_least_that_keeps_up(by_piece), layer_group_bytes=group, packed_bytes=group // 2
    )
    _log.info("cuda:%d: %s", gpu.index, chosen)


def measure(gpu: Gpu) -> Curves:
    on_gpu = allocate(PAYLOAD_BYTES, gpu.index)
    synchronize(gpu.index)
    on_host = gpu.pinned.take(PAYLOAD_BYTES)
    try:
        return _curves(gpu, on_gpu.data_ptr(), on_host.address)
    finally:
        gpu.pinned.give_back(on_host)


def _curves(gpu: Gpu, device: int, host: int) -> Curves:
    guess = tuning.guess(gpu)

    def both_ways(way: Tuning, pieces: int, mode: Mode) -> Timing:
        size, ids = PAYLOAD_BYTES // pieces, np.arange(pieces)
        plan = Plan(plan_run(size, src_step=size, dst_step=size).boxes, int(mode is not Mode.COPY), mode)
        there, here = End(ids, device, gpu.index), End(ids[::-1], host, None)  # Reversed, so that no pieces merge.
        out = _time(gpu, Queue(Direction.OFFLOAD, blocking=True), way, plan, there, here)
        return max(out, _time(gpu, Queue(Direction.ONBOARD, blocking=True), way, plan, here, there))

    kernel, engines = guess._replace(piece_bytes=tuning.NEVER), guess._replace(piece_bytes=0)
    counts = [count for count in SMS if count <= max(gpu.sms // 4, SMS[0])]
    by_sms = {count: both_ways(kernel._replace(bus_sms=count), PIECES[0], Mode.COPY_AND_DIGEST) for count in counts}
    return Curves(by_sms, {PAYLOAD_BYTES // pieces: both_ways(engines, pieces, Mode.COPY) for pieces in PIECES})


def _least_that_keeps_up(timings: dict[int, Timing]) -> int:
    best = min(timings.values()).total
    return min(value for value, timing in timings.items() if timing.total * _GOOD_ENOUGH <= best)


def _time(gpu: Gpu, queue: Queue, way: Tuning, plan: Plan, src: End, dst: End) -> Timing:
    """The best of a few tries, since other ranks share the bus. Each queues several copies, to hide the wake-up."""
    timings = []
    with gpu.current():
        for _ in range(_TRIES):
            start, launches = time.perf_counter(), []
            try:
                for _ in range(_QUEUED):
                    launches.append(launch.start(gpu, queue, plan, src, dst, way))
                queued = time.perf_counter()
            finally:
                for one in launches:
                    one.finish()
            timings.append(Timing((time.perf_counter() - start) / _QUEUED, (queued - start) / _QUEUED))
    return min(timings)
