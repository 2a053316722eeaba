"""Queue one plan on one GPU, as a kernel, on the copy engines or on both, and collect its digests."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from enum import Enum
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockmgr.driver import Event, Gpu, Program, Stream
from blockmgr.errors import BlockmgrError, DeviceError, TransferCancelledError, UnavailableError
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer import kernels
from blockmgr.transfer.backends.cuda import scratch
from blockmgr.transfer.backends.cuda.scratch import Scratch
from blockmgr.transfer.backends.cuda.tasks import Packed, lowered
from blockmgr.transfer.backends.cuda.tuning import Tuning, tuning_of
from blockmgr.transfer.plan import Mode, Parts, Plan

KERNELS = Path(kernels.__file__).parent
COPY_PROGRAM = Program(KERNELS / "copy.cu", (KERNELS / "digest.h",))

_log = logging.getLogger(__name__)

_WARP, _THREADS = 32, 512
_LINE_WORDS = 16  # Each array in a mailbox starts on a cache line of the GPU.
_MAX_SEGMENTS = 16
_ROUNDS_OVER_BUS = 16  # The turns that each warp takes. A short kernel, within the GPU, takes one.


class Direction(Enum):
    """Out of a GPU, into one, or between GPU memories."""

    OFFLOAD = "offload"
    ONBOARD = "onboard"
    LOCAL = "local"


class Queue(NamedTuple):
    """Copies in one queue run in order. Those that threads wait for have their own, where no producer is awaited."""

    direction: Direction
    background: bool = False
    blocking: bool = False

    def stream(self, gpu: Gpu, *, second: bool = False) -> Stream:
        return gpu.stream((self, second), urgent=not self.background)


class End(NamedTuple):
    """One side of a plan. `device` is None for host memory; `reachable` says that a GPU's kernel can address it."""

    ids: Ints
    base: int
    device: int | None
    reachable: bool = True

    def rows(self, rows: slice) -> End:
        return self._replace(ids=self.ids[rows])


def direction_between(src: int | None, dst: int | None) -> Direction:
    return Direction.ONBOARD if src is None else Direction.OFFLOAD if dst is None else Direction.LOCAL


def _uses_engines(gpu: Gpu, tuning: Tuning, plan: Plan, direction: Direction) -> bool:
    # What an engine copied is digested where it landed. For an offload, that would cross the bus a second time.
    if plan.mode is Mode.DIGEST or (direction is Direction.OFFLOAD and plan.mode is not Mode.COPY):
        return False
    least, mean = lowered(plan).piece_sizes
    return (mean if gpu.driver.batches_copies else least) >= tuning.piece_bytes


def scratch_if_it_pays(gpu: Gpu, tuning: Tuning, queue: Queue, run_bytes: int) -> Scratch | None:
    if queue.direction is Direction.LOCAL or not tuning.piece_bytes <= run_bytes <= scratch.HALF_BYTES:
        return None
    return scratch.scratch_for(gpu, queue)


def start(gpu: Gpu, queue: Queue, plan: Plan, src: End, dst: End, tuning: Tuning | None = None) -> Launch:
    """On the copy engines if runs are long at both ends, through scratch if only at the host's, or else as a kernel."""
    tuning = tuning or tuning_of(gpu)
    try:
        if _uses_engines(gpu, tuning, plan, queue.direction):
            return _on_engines(gpu, tuning, queue, plan, src, dst)
        if not queue.blocking and plan.nbytes * len(src.ids) >= tuning.packed_bytes:
            packed = lowered(plan).packed("src" if queue.direction is Direction.ONBOARD else "dst")
            if packed is not None and (buffer := scratch_if_it_pays(gpu, tuning, queue, plan.nbytes)) is not None:
                with buffer.lock:
                    return _through_scratch(gpu, tuning, queue, packed, buffer.address, src, dst)
    except (DeviceError, UnavailableError) as error:
        # The engines refuse a run that spans two allocations, which happen to be neighbours. The kernel does not.
        _log.info("using the kernel in place of the copy engines: %s", error)
    launch = Launch(gpu, tuning, plan, src, dst, over_bus=queue.direction is not Direction.LOCAL)
    with launch.queueing(queue, 1) as (stream, _):
        launch.kernel(range(len(src.ids)), stream)
    return launch


def _on_engines(gpu: Gpu, tuning: Tuning, queue: Queue, plan: Plan, src: End, dst: End) -> Launch:
    pairs, digests = range(len(src.ids)), plan.mode is not Mode.COPY
    step = max(tuning.segment_bytes // plan.nbytes, -(-len(pairs) // _MAX_SEGMENTS)) if digests else len(pairs)
    launch = Launch(gpu, tuning, lowered(plan).landed if digests else None, dst, dst, over_bus=False)
    with launch.queueing(queue, -(-len(pairs) // step)) as (first, second):
        for rows in (pairs[start : start + step] for start in pairs[::step]):
            _copy_runs(gpu, lowered(plan).folded, src, dst, rows, first)
            if digests:
                _follow(gpu, first, second)
                launch.kernel(rows, second)
    return launch


def _through_scratch(
    gpu: Gpu, tuning: Tuning, queue: Queue, packed: Packed, address: int, src: End, dst: End
) -> Launch:
    """One stream fills a half of the scratch while the other drains the other half."""
    pairs, onboard = range(len(src.ids)), queue.direction is Direction.ONBOARD
    segments = -(-len(pairs) // (scratch.HALF_BYTES // packed.run.nbytes))
    step = -(-len(pairs) // segments)
    between = End(np.arange(len(pairs)) % (2 * step), address, gpu.index)
    over_bus, within = ((src, between), (between, dst)) if onboard else ((between, dst), (src, between))
    launch = Launch(gpu, tuning, packed.kernel, *within, over_bus=False)
    cross = partial(_copy_runs, gpu, packed.run, *over_bus)
    fill, drain = (cross, launch.kernel) if onboard else (launch.kernel, cross)
    drained: list[Event] = []
    with launch.queueing(queue, segments) as (first, second):
        for rows in (pairs[start : start + step] for start in pairs[::step]):
            if len(drained) >= 2:
                drained[-2].hold(first)
            fill(rows, first)
            _follow(gpu, first, second)
            drain(rows, second)
            drained.append(gpu.record(second))
    return launch


def _copy_runs(gpu: Gpu, plan: Plan, src: End, dst: End, rows: range, stream: Stream) -> None:
    runs = plan.runs(src.ids[rows.start : rows.stop], dst.ids[rows.start : rows.stop])
    gpu.copy((runs.dst + dst.base).tolist(), (runs.src + src.base).tolist(), runs.nbytes.tolist(), stream)


def _follow(gpu: Gpu, first: Stream, second: Stream) -> None:
    if second is not first:
        gpu.record(first).hold(second)


class Launch:
    """Queued work, with the mailbox in mapped memory that holds its stop word, tasks, ids and sums.

    `plan` is the kernel's share of the work, if it has one. `finish` must be called once, and until it returns the
    memory at both ends must stay alive.
    """

    def __init__(self, gpu: Gpu, tuning: Tuning, plan: Plan | None, src: End, dst: End, *, over_bus: bool) -> None:
        self._gpu, self._plan, self._bases, self._pairs = gpu, plan, (src.base, dst.base), len(src.ids)
        self._sms = tuning.bus_sms if over_bus else tuning.local_sms
        self._rounds = _ROUNDS_OVER_BUS if over_bus else 1
        self._function = gpu.function(COPY_PROGRAM, "copy_blocks")
        tasks = np.zeros(0, np.int64) if plan is None else lowered(plan).tasks
        self._mode, self._num_tasks = Mode.COPY if plan is None else plan.mode, len(tasks)
        ids_words = -(-self._pairs // _LINE_WORDS) * _LINE_WORDS
        self._src_at = _LINE_WORDS + tasks.size
        self._dst_at = self._src_at + ids_words
        first_sum = self._dst_at + ids_words
        self._sums = slice(first_sum, first_sum + (0 if self._mode is Mode.COPY else 2 * len(tasks) * self._pairs))
        self._lock = threading.Lock()
        self._stopped = self._finished = False
        self._mailbox = gpu.pinned.take(8 * self._sums.stop)
        self._words = words = self._mailbox.words()
        words[0] = 0
        words[_LINE_WORDS : self._src_at] = tasks.ravel()
        words[self._src_at : self._src_at + self._pairs] = src.ids
        words[self._dst_at : self._dst_at + self._pairs] = dst.ids
        words[self._sums] = 0  # An earlier copy of the same blocks must not be able to vouch for this one.

    @contextlib.contextmanager
    def queueing(self, queue: Queue, segments: int) -> Iterator[tuple[Stream, Stream]]:
        """The streams for two steps, which overlap if there are several segments. The second step must be the last."""
        gpu = self._gpu
        first = queue.stream(gpu)
        second = queue.stream(gpu, second=True) if segments > 1 else first
        try:
            yield first, second
            self.event: Event = gpu.record(second)
            if second is not first:
                self.event.hold(first)  # So that the next launch starts after this one, and its event covers both.
        except BaseException:
            # Some of the work may be queued, and the caller is about to let go of its memory.
            self.stop()
            for stream in (first, second):
                with contextlib.suppress(BlockmgrError):  # A context that has failed runs nothing.
                    gpu.call("cuStreamSynchronize", stream.handle)
            gpu.pinned.give_back(self._mailbox)
            raise

    def kernel(self, pairs: range, stream: Stream) -> None:
        warps, tasks = _THREADS // _WARP, self._num_tasks
        # Larger groups fetch fewer tasks over the bus, and smaller ones share the work more evenly.
        group = min(-(-len(pairs) // max(self._rounds * self._sms * warps // tasks, 1)), _WARP)
        units = -(-len(pairs) // group) * tasks
        first = pairs.start
        words = (_LINE_WORDS, self._src_at + first, self._dst_at + first, self._sums.start + 2 * tasks * first, 0)
        call = [self._mailbox.address + 8 * word for word in words]
        call += [tasks, len(pairs), *self._bases, group, self._mode]
        self._gpu.launch(self._function, min(self._sms, -(-units // warps)), _THREADS, stream, call)

    def stop(self) -> None:
        """Have the kernel skip what it has not begun. It makes no driver call. The copy engines cannot be stopped."""
        with self._lock:
            if not self._finished:
                self._words[0], self._stopped = 1, True

    def finish(self) -> Parts:
        """Wait, and return the digest parts as the host kernel does."""
        self.event.wait()
        with self._lock:
            self._finished = True
        try:
            if self._stopped:
                raise TransferCancelledError("the copy was stopped")
            if self._plan is None or self._mode is Mode.COPY:
                return np.zeros(0, np.uint64)
            return lowered(self._plan).parts(self._words[self._sums].view(np.uint64).reshape(self._pairs, -1, 2))
        finally:
            self._gpu.pinned.give_back(self._mailbox)
