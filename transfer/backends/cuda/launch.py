"""Queue one plan on one GPU, as a kernel or on the copy engines, and collect its digests."""

from __future__ import annotations

import contextlib
import logging
import threading
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockmgr import env
from blockmgr.driver import Event, Gpu, Program, Stream
from blockmgr.errors import BlockmgrError, ConfigError, DeviceError, TransferCancelledError, UnavailableError
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer import kernels
from blockmgr.transfer.backends.cuda.tasks import lowered
from blockmgr.transfer.plan import Mode, Parts, Plan

KERNELS = Path(kernels.__file__).parent
COPY_PROGRAM = Program(KERNELS / "copy.cu", (KERNELS / "digest.h",))

_log = logging.getLogger(__name__)

_WARP, _THREADS = 32, 512
_LINE_WORDS = 16  # Each array in a mailbox starts on a cache line of the GPU.
# A piece must be this large to pay for what the copy engines spend on each: in a batch, and as a call of its own.
BATCHED_PIECE_BYTES, SINGLE_PIECE_BYTES = 256 << 10, 1 << 20
_SEGMENT_BYTES = 16 << 20  # What the engines have copied is digested while they copy more.
_MAX_SEGMENTS = 16


class Way(Enum):
    OFFLOAD = "offload"
    ONBOARD = "onboard"
    LOCAL = "local"


class Queue(NamedTuple):
    """Copies in one queue run in order. Those that threads wait for have their own, where no producer is awaited."""

    way: Way
    background: bool = False
    blocking: bool = False

    def stream(self, gpu: Gpu, role: str = "copy") -> Stream:
        return gpu.stream((self, role), urgent=not self.background)


class End(NamedTuple):
    """One side of a plan. `device` is None for host memory; `reachable` says that a GPU's kernel can address it."""

    ids: Ints
    base: int
    device: int | None
    reachable: bool = True

    def rows(self, rows: slice) -> End:
        return self._replace(ids=self.ids[rows])


def way_between(src: int | None, dst: int | None) -> Way:
    return Way.ONBOARD if src is None else Way.OFFLOAD if dst is None else Way.LOCAL


def sms_for(gpu: Gpu, *, over_bus: bool) -> int:
    """A few SMs keep the bus full. Within the GPU a copy takes more, and is over far sooner."""
    if (text := env.COPY_SMS.text()) is None:
        return max(gpu.sms // (24 if over_bus else 8), 2)
    if not text.isdecimal() or not int(text):
        raise ConfigError(f"{env.COPY_SMS.name} is {text!r}; set it to a whole number, 1 or more")
    return min(int(text), gpu.sms)


def uses_engines(gpu: Gpu, plan: Plan, way: Way) -> bool:
    # What an engine copied is digested where it landed. For an offload, that would cross the bus a second time.
    if plan.mode is Mode.DIGEST or (way is Way.OFFLOAD and plan.mode is not Mode.COPY):
        return False
    least, mean = lowered(plan).piece_sizes
    return mean >= BATCHED_PIECE_BYTES if gpu.driver.batches_copies else least >= SINGLE_PIECE_BYTES


def start(gpu: Gpu, queue: Queue, plan: Plan, src: End, dst: End) -> Launch:
    if uses_engines(gpu, plan, queue.way):
        try:
            return Launch(gpu, queue, plan, src, dst, engines=True)
        except (DeviceError, UnavailableError) as error:
            # The engines refuse a run that spans two allocations, which happen to be neighbours. The kernel does not.
            _log.info("using the kernel in place of the copy engines: %s", error)
    return Launch(gpu, queue, plan, src, dst, engines=False)


class Launch:
    """Queued work, with the mailbox in mapped memory that holds its stop word, tasks, ids and sums.

    `finish` must be called once, and until it returns the memory at both ends must stay alive.
    """

    def __init__(self, gpu: Gpu, queue: Queue, plan: Plan, src: End, dst: End, *, engines: bool) -> None:
        self._gpu, self._queue = gpu, queue
        self._streams = [queue.stream(gpu)]
        self._lowered = lowered(lowered(plan).landed if engines else plan)
        self._sms = sms_for(gpu, over_bus=queue.way is not Way.LOCAL and not engines)
        self._function = gpu.function(COPY_PROGRAM, "copy_blocks")
        self._pairs = len(src.ids)
        tasks = np.zeros(0, np.int64) if engines and plan.mode is Mode.COPY else self._lowered.tasks
        self._num_tasks = len(tasks)
        self._num_sums = 0 if plan.mode is Mode.COPY else 2 * len(tasks) * self._pairs
        ids_words = -(-self._pairs // _LINE_WORDS) * _LINE_WORDS
        self._src_at = _LINE_WORDS + tasks.size
        self._dst_at = self._src_at + ids_words
        self._sums_at = self._dst_at + ids_words
        self._lock = threading.Lock()
        self._stopped = self._finished = False
        self._mailbox = gpu.pinned.take(8 * (self._sums_at + self._num_sums))
        self._words = words = self._mailbox.words()
        words[0] = 0
        words[_LINE_WORDS : self._src_at] = tasks.ravel()
        words[self._src_at : self._src_at + self._pairs] = (dst if engines else src).ids
        words[self._dst_at : self._dst_at + self._pairs] = dst.ids
        # An earlier copy of the same blocks must not be able to vouch for this one.
        words[self._sums_at : self._sums_at + self._num_sums] = 0
        try:
            if engines:
                self._on_engines(plan, src, dst)
            else:
                self._kernel(plan.mode, range(self._pairs), src.base, dst.base)
            self.event: Event = gpu.record(self._streams[-1])
            if len(self._streams) > 1:
                self.event.hold(self._streams[0])  # So that a later launch's event covers this one too.
        except BaseException:
            self._abandon()
            raise

    def _kernel(self, mode: Mode, pairs: range, src_base: int, dst_base: int) -> None:
        warps = _THREADS // _WARP
        work = self._num_tasks * len(pairs)
        # Larger groups fetch fewer tasks over the bus, and smaller ones share the work more evenly.
        group = min(max(work // (16 * self._sms * warps), 1), _WARP)
        words = (
            _LINE_WORDS,
            self._src_at + pairs.start,
            self._dst_at + pairs.start,
            self._sums_at + 2 * self._num_tasks * pairs.start,
            0,
        )
        call = [self._mailbox.address + 8 * word for word in words]
        call += [self._num_tasks, len(pairs), src_base, dst_base, group, mode]
        self._gpu.launch(self._function, min(self._sms, -(-work // warps)), _THREADS, self._streams[-1], call)

    def _on_engines(self, plan: Plan, src: End, dst: End) -> None:
        gpu, copying = self._gpu, self._streams[0]
        step = self._pairs
        if plan.mode is not Mode.COPY:
            step = max(_SEGMENT_BYTES // plan.nbytes, -(-self._pairs // _MAX_SEGMENTS))
            if step < self._pairs:
                self._streams.append(self._queue.stream(gpu, "digest"))
        for first in range(0, self._pairs, step):
            rows = slice(first, first + step)
            runs = lowered(plan).folded.runs(src.ids[rows], dst.ids[rows])
            gpu.copy((runs.dst + dst.base).tolist(), (runs.src + src.base).tolist(), runs.nbytes.tolist(), copying)
            if len(self._streams) > 1:
                gpu.record(copying).hold(self._streams[-1])
            if plan.mode is not Mode.COPY:
                self._kernel(Mode.DIGEST, range(self._pairs)[rows], dst.base, dst.base)

    def _abandon(self) -> None:
        """Some of the work may be queued, and the caller is about to let go of its memory."""
        self.stop()
        for stream in self._streams:
            with contextlib.suppress(BlockmgrError):  # A context that has failed runs nothing.
                self._gpu.call("cuStreamSynchronize", stream.handle)
        self._gpu.pinned.give_back(self._mailbox)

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
            if not self._num_sums:
                return np.zeros(0, np.uint64)
            sums = self._words[self._sums_at : self._sums_at + self._num_sums]
            return self._lowered.parts(sums.view(np.uint64).reshape(self._pairs, -1, 2))
        finally:
            self._gpu.pinned.give_back(self._mailbox)
