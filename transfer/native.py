"""Whole copies that run in C. The GIL is needed to submit one and to end its handle, and never in between.

A thread that asks a busy interpreter for the GIL waits 5 ms, and so does one that let go of it for a system call or for
numpy's work on a large array. So nothing here does either on a copy's way.
"""

from __future__ import annotations

import itertools
import logging
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from blockmgr.errors import BlockmgrError, CapacityError, ClosedError
from blockmgr.layouts.file import BlockFile
from blockmgr.layouts.geometry import Ints
from blockmgr.runtime.signals import interruptible, run_deferring
from blockmgr.runtime.threads import join, start_thread
from blockmgr.transfer.backends import posix
from blockmgr.transfer.job import Job
from blockmgr.transfer.kernels import _host
from blockmgr.transfer.plan import Parts, Plan
from blockmgr.transfer.staging import StagingPool

# Each queue's threads. Reads and writes have their own, so that a load never queues behind stores.
QUEUES = {
    "host": 2,
    "host-background": 1,
    "disk-read": 4,
    "disk-read-background": 1,
    "disk-write": 4,
    "disk-write-background": 1,
}
_NUMBERS = {name: number for number, name in enumerate(QUEUES)}
_NEWS = struct.Struct("qq")

_log = logging.getLogger(__name__)


class CopyOptions(NamedTuple):
    """As for `HostKernel.run`, but `group_layers` layers of all blocks at a time. `NativeCopy` sets the last two."""

    num_parts: int
    src_base: int
    dst_base: int
    flags: int
    threads: int
    kernel: int
    group_layers: int
    expect: int = 0
    expect_parts: int = 0


class FileEnd(NamedTuple):
    """A block file as one end of a `NativeCopy`. `keep` holds its descriptor open; `arguments` are for C."""

    file: BlockFile
    write: bool
    keep: object
    arguments: tuple[bytes, bytes, bytes, bytes]


def as_struct(fields: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(fields)}q", *fields)


class NativeCopy:
    """Owns one copy as C knows it, and what that points into, except the blocks. It is run once, by any thread.

    The plan has a box for each layer. `bad` marks the blocks that differ from `expect` or from their seals; those that
    are marked beforehand are written without seals.
    """

    def __init__(
        self,
        plan: Plan,
        src_ids: Ints,
        dst_ids: Ints,
        options: CopyOptions,
        stop: bytearray,
        expect: Parts | None = None,
        end: FileEnd | None = None,
    ) -> None:
        if expect is not None:
            self._expect = np.ascontiguousarray(expect, np.uint64)
            options = options._replace(expect=self._expect.ctypes.data, expect_parts=expect.size // (2 * len(src_ids)))
        self.end, self.bad = end, bytearray(len(src_ids))
        ends = src_ids.tobytes(), dst_ids.tobytes()
        self.handle, parts = _host.new_copy(
            as_struct(options), plan.packed, *ends, self.bad, stop, *(end.arguments if end else ())
        )
        self.parts: Parts = np.frombuffer(parts, np.uint64)

    def check(self, error: int) -> None:
        """Raise what C reported."""
        if error:
            posix.raise_error(error, *(self.end[:2] if self.end else ()))


class _Submitted:
    """Owns a job's hold while C has its copy, and tells the job what C has done. Any thread may call it."""

    def __init__(self, job: Job, copy: NativeCopy, runner: object) -> None:
        self.job, self.copy = job, copy
        self._runner = runner  # The copy points to it, and a waiter may outlive the engine.
        self._unclaimed = [True]

    def collect(self) -> None:
        job, copy = self.job, self.copy
        _, layers, done, error, _ = _host.state(copy.handle)
        job.release_layers(layers)
        if done and self._claim():
            try:
                copy.check(error)
                job.deliver_whole(copy.parts, copy.bad, checked=copy.end is not None and not copy.end.write)
            except BlockmgrError as failure:
                job.fail(failure.with_traceback(None))  # Its frames would keep the file open.
            except Exception as failure:
                job.fail(failure)
            finally:
                job.let_go()

    def stop(self) -> None:
        _host.stop(self.copy.handle)
        self.collect()

    def is_idle(self) -> bool:
        """For a copy with a file: whether no thread is at work on the end in memory."""
        return not _host.state(self.copy.handle)[4]

    def _claim(self) -> bool:
        with suppress(IndexError):
            return self._unclaimed.pop()
        return False


class _CopyWakeup:
    """A `Wakeup` that C rings too, and whose thread then ends the handle itself.

    Otherwise one thread would wait for the GIL to end the handle, and only then would the waiter begin its own wait.
    """

    def __init__(self, submitted: _Submitted) -> None:
        self._submitted, self._handle = submitted, submitted.copy.handle
        self._events = _host.state(self._handle)[0]

    def ring(self) -> None:
        _host.ring(self._handle)

    def wait(self, seconds: float) -> bool:
        until = time.monotonic() + seconds
        if self._events:
            run_deferring(self._submitted.collect, (), {})
        interruptible(_host.wait_for, self._handle, self._events, max(seconds, 0))
        run_deferring(self._submitted.collect, (), {})
        return time.monotonic() < until


class NativeRunner:
    """Owns an engine's queues of native copies, the threads that run them in C, and one that ends their handles.

    Threads start on demand. Any thread may call it.
    """

    def __init__(self, staging: StagingPool) -> None:
        self._staging = staging
        self._runner = _host.new_runner(staging.extents)
        self._submitted: dict[int, tuple[str, _Submitted]] = {}
        self._unfinished = dict.fromkeys(QUEUES, 0)
        self._threads: dict[str, list[threading.Thread]] = {name: [] for name in QUEUES}
        self._collector: threading.Thread | None = None
        self._ids = itertools.count()
        self._lock = threading.RLock()
        self._closed = False

    def submit(self, job: Job, copy: NativeCopy, queue: str) -> Callable[[], bool]:
        """Run all of a job, under a hold of the caller's. Returns its `is_idle`."""
        queue += "-background" * job.request.background
        submitted, number = _Submitted(job, copy, self._runner), next(self._ids)
        address = self._staging.address if copy.end else 0
        with self._lock:
            self.start(queue, self._unfinished[queue] + 1)
            self._submitted[number] = queue, submitted
            if not job.hold():
                del self._submitted[number]
                return submitted.is_idle
            self._unfinished[queue] += 1
            _host.submit(self._runner, copy.handle, _NUMBERS[queue], number, address)
        job.on_stop(submitted.stop)
        job.completion.offer(lambda: _CopyWakeup(submitted))
        return submitted.is_idle

    def start(self, queue: str, wanted: int) -> None:
        """Start up to so many of a queue's threads. If no more can start, those that there are take its copies."""
        with self._lock:
            if self._closed:
                raise ClosedError("the engine is closed; make a new one")
            self._collector = self._collector or start_thread("copies", self._collect, bytearray(256 * _NEWS.size))
            threads = self._threads[queue]
            try:
                while len(threads) < min(wanted, QUEUES[queue]):
                    threads.append(start_thread(queue, self._serve, queue))
            except CapacityError:
                if not threads:
                    raise

    def has_files(self) -> bool:
        """Whether a copy with a file is in flight, other than in the background."""
        return bool(self._unfinished["disk-read"] or self._unfinished["disk-write"])

    def urge(self, change: int) -> None:
        """Count, or stop counting, a copy that does not run here among those that background ones give way to."""
        _host.urge(self._runner, change)

    def give_way(self) -> None:
        """Wait a moment, if there are urgent copies with a disk."""
        _host.give_way(self._runner)

    def close(self, deadline: float) -> None:
        """Every job has been stopped."""
        with self._lock:
            self._closed = True
        _host.close_runner(self._runner)
        for thread in (*itertools.chain(*self._threads.values()), self._collector):
            join(thread, deadline)

    def _serve(self, queue: str) -> None:
        """It comes back from C only to open a NIXL agent: at its start, and after one has failed."""
        agent: tuple[object, ...] = ()
        if queue.startswith("disk"):
            with suppress(Exception):  # A copy that needs it is told below.
                agent = (posix.thread_agent(),)
        while (number := _host.serve(self._runner, _NUMBERS[queue], *agent)) >= 0:
            try:
                agent = (posix.thread_agent(),)
            except Exception as error:
                with suppress(KeyError):
                    self._submitted[number][1].job.fail(error)

    def _collect(self, news: bytearray) -> None:
        while count := _host.news(self._runner, news):
            for at in range(count):
                try:
                    self._hear(*_NEWS.unpack_from(news, at * _NEWS.size))
                except Exception:
                    _log.exception("a copy could not be ended")

    def _hear(self, number: int, done: int) -> None:
        with self._lock:
            queue, submitted = self._submitted.pop(number) if done else self._submitted[number]
            self._unfinished[queue] -= done
        submitted.collect()
