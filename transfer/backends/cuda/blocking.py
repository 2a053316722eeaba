"""Run a plan and wait for it. Ends that no one kernel can reach meet in a page-locked buffer."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from blockmgr import driver
from blockmgr.driver import Driver
from blockmgr.errors import LayoutError
from blockmgr.layouts.device import synchronize
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.signals import check_signals
from blockmgr.transfer.backends.cuda import launch
from blockmgr.transfer.backends.cuda.launch import End, Launch, Queue, direction_between
from blockmgr.transfer.kernels.host import ONE_PAIR, HostKernel
from blockmgr.transfer.plan import AXES, Mode, Parts, Plan, TensorPlan

BOUNCE_BYTES = 8 << 20


class _Hops(NamedTuple):
    """Some of a plan's boxes, into a packed buffer of `room` bytes a pair and out of it. The second hop digests."""

    first: Plan
    second: Plan
    room: int
    parts: slice


_hops: weakref.WeakKeyDictionary[Plan, list[_Hops]] = weakref.WeakKeyDictionary()


@entry_point
def run_now(plan: Plan, device: int, *, src_base: int = 0, dst_base: int = 0, stream: Any = None) -> Parts:
    """Run a plan for the one pair (0, 0), after the work queued on `stream`.

    Each side is either memory that GPU `device` can address, its own or page-locked, or all in host memory.
    """
    if not len(plan.boxes):
        return np.zeros(0, np.uint64)
    cuda = driver.active()
    gpu = cuda.gpu(device)
    boxes = plan.boxes[np.unique(plan.moves, return_index=True)[1]] if isinstance(plan, TensorPlan) else plan.boxes
    ends = []
    for side, base in (("src", src_base), ("dst", dst_base)):
        addresses = (boxes[side] + base).tolist()
        reachable, on_gpu = gpu.reaches(addresses), gpu.holds_any(addresses)
        if on_gpu and not reachable:
            raise LayoutError(f"one side of a copy is partly beyond cuda:{device}; keep its tensors on that GPU")
        ends.append(End(ONE_PAIR, base, device if on_gpu else None, reachable))
    synchronize(device, stream)
    return run_between(cuda, plan, ends[0], ends[0 if plan.mode is Mode.DIGEST else 1])


def run_between(
    cuda: Driver,
    plan: Plan,
    src: End,
    dst: End,
    background: bool = False,
    watch: Callable[[Launch], None] | None = None,
) -> Parts:
    """`watch` is shown each launch, so that it can stop it."""

    def run(plan: Plan, src: End, dst: End) -> Parts:
        device = src.device if dst.device is None else dst.device
        if device is None:
            return HostKernel(1).run(plan, src.ids, dst.ids, src_base=src.base, dst_base=dst.base)
        queue = Queue(direction_between(src.device, dst.device), background, blocking=True)
        gpu = cuda.gpu(device)
        with gpu.current():
            queued = launch.start(gpu, queue, plan, src, dst)
            if watch is not None:
                watch(queued)
            return queued.finish()

    devices = [end.device for end in (src, dst) if end.device is not None]
    if not devices or is_direct(src, dst):
        return run(plan, src, dst)
    pool, pairs = cuda.gpu(devices[0]).pinned, len(src.ids)
    parts = np.zeros((pairs, 0 if plan.mode is Mode.COPY else plan.num_parts, 2), np.uint64)
    for hops in _hops.get(plan) or _hops.setdefault(plan, _through_buffer(plan)):
        check_signals()
        step = min(max(BOUNCE_BYTES // hops.room, 1), pairs)
        buffer = pool.take(max(hops.room, BOUNCE_BYTES))
        try:
            for start in range(0, pairs, step):
                rows = slice(start, min(start + step, pairs))
                between = End(np.arange(rows.stop - start), buffer.address, None)
                run(hops.first, src.rows(rows), between)
                found = run(hops.second, between, dst.rows(rows))
                parts[rows, hops.parts] = found.reshape(rows.stop - start, len(found) // (2 * (rows.stop - start)), 2)
        finally:
            pool.give_back(buffer)
    return parts.ravel()


def is_direct(src: End, dst: End) -> bool:
    """Two GPUs are not: with expandable segments, a peer's memory is not mapped even once peer access is on."""
    return src.reachable and dst.reachable and (src.device == dst.device or None in (src.device, dst.device))


def _through_buffer(plan: Plan) -> list[_Hops]:
    """Boxes are packed in the order that they are walked, so the buffer's side of both hops is contiguous."""
    counts, run = plan.boxes["axes"]["count"], plan.boxes["run"]
    strides = np.stack([counts[:, axis + 1 :].prod(axis=1) * run for axis in range(AXES)], axis=1)
    sizes = -(-run * counts.prod(axis=1) // 16) * 16
    ends = np.cumsum(sizes)
    first_parts = np.append(plan.boxes["part"], plan.num_parts)  # Planners number the parts in the order of the boxes.
    hops, start = [], 0
    while start < len(sizes):
        offset = ends[start] - sizes[start]
        stop = max(int(np.searchsorted(ends, offset + BOUNCE_BYTES, "right")), start + 1)
        room, parts = int(ends[stop - 1] - offset), slice(int(first_parts[start]), int(first_parts[stop]))
        first, second = plan.boxes[start:stop].copy(), plan.boxes[start:stop].copy()
        for boxes, side in ((first, "dst"), (second, "src")):
            boxes[side], boxes[f"{side}_step"] = (ends - sizes)[start:stop] - offset, room
            boxes["axes"][side] = strides[start:stop]
        first["part"] = first["axes"]["part"] = 0
        second["part"] -= parts.start
        hops.append(_Hops(Plan(first, 0, Mode.COPY), Plan(second, parts.stop - parts.start, plan.mode), room, parts))
        start = stop
    return hops
