"""The engine's threads. They start on first use, and sleep without polling."""

from __future__ import annotations

import logging
import math
import queue
import threading
import time
from collections.abc import Callable

from blockmgr.errors import ClosedError, TransferTimeoutError
from blockmgr.transfer.job import Job

_log = logging.getLogger(__name__)


class Lane:
    """Up to `width` threads that start tasks in order.

    Unlike an executor's they are daemons, so that a disk or peer that hangs cannot keep the process from exiting.
    """

    def __init__(self, name: str, width: int) -> None:
        self.name = name
        self.width = width
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._unfinished = 0
        self._closed = False

    def put(self, task: Callable[[], object]) -> None:
        with self._lock:
            if self._closed:
                raise ClosedError("the engine is closed")
            if len(self._threads) < min(self._unfinished + 1, self.width):
                thread = threading.Thread(target=self._work, name=f"blockmgr-{self.name}", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._unfinished += 1
            self._tasks.put(task)

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            try:
                task()
            except Exception:
                _log.exception("a task on the %s lane failed", self.name)
            del task  # Or an idle thread would keep the last transfer's memory alive.
            with self._lock:
                self._unfinished -= 1

    def close(self, deadline: float) -> None:
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            join(thread, deadline)


def join(thread: threading.Thread, deadline: float) -> None:
    if thread is not threading.current_thread():
        thread.join(max(deadline - time.monotonic(), 0))


class Watchdog:
    """Knows every job until its memory is released, and ends those that pass their deadline."""

    def __init__(self) -> None:
        self._jobs: dict[Job, tuple[float, float]] = {}
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._wake = math.inf
        self._thread: threading.Thread | None = None
        self._refusing = False
        self._closed = False

    def watch(self, job: Job, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with self._lock:
            if self._refusing:
                raise ClosedError("the engine is closed; make a new one")
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="blockmgr-watchdog", daemon=True)
                self._thread.start()
            self._jobs[job] = deadline, timeout
            if deadline < self._wake:
                self._wake = deadline
                self._changed.notify()
        completion = job.completion
        completion.when(lambda: completion.released, lambda: self._forget(job))

    def _forget(self, job: Job) -> None:
        with self._lock:
            self._jobs.pop(job, None)

    def _work(self) -> None:
        while not self._closed:
            self._expire()
            with self._lock:
                if not self._closed:
                    self._changed.wait(None if self._wake == math.inf else max(self._wake - time.monotonic(), 0))

    def _expire(self) -> None:
        with self._lock:
            now = time.monotonic()
            running = [(job, *times) for job, times in self._jobs.items() if not job.completion.ended]
            self._wake = min((deadline for _, deadline, _ in running if deadline > now), default=math.inf)
        for job, deadline, timeout in running:
            if deadline <= now:
                what = f"{job.request.nbytes:,} bytes over {' → '.join(job.route.hops)}"
                job.abort(TransferTimeoutError(f"{what} did not arrive in {timeout:g} s; retry, or raise timeout="))

    def refuse_more(self) -> list[Job]:
        """Returns the jobs that are not released."""
        with self._lock:
            self._refusing = True
            return list(self._jobs)

    def close(self, deadline: float) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify()
        if self._thread is not None:
            join(self._thread, deadline)


class RightOfWay:
    """Lets background work step aside for urgent work, for a bounded time, so that it is slowed but never starved."""

    def __init__(self) -> None:
        self._urgent = 0
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def claim(self, job: Job) -> None:
        """Until the job ends."""
        with self._lock:
            self._urgent += 1
        completion = job.completion
        completion.when(lambda: completion.ended, self._leave)

    def _leave(self) -> None:
        with self._lock:
            self._urgent -= 1
            if not self._urgent:
                self._changed.notify_all()

    def give_way(self, seconds: float = 0.02) -> None:
        with self._lock:
            self._changed.wait_for(lambda: not self._urgent, seconds)
