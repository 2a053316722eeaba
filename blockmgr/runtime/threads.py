"""The one way to start a thread, and the one worker pool.

Our threads are daemons, unlike an executor's, so that a disk or peer that hangs cannot keep the process from exiting.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from blockmgr.errors import CapacityError, ClosedError
from blockmgr.runtime.entry import shortage
from blockmgr.runtime.handle import Completion, TransferHandle

T = TypeVar("T")

_log = logging.getLogger(__name__)


def start_thread(name: str, work: Callable[..., object], *args: object, daemon: bool = True) -> threading.Thread:
    """A running thread called `blockmgr-<name>`, or CapacityError and no thread. Exit waits for a non-daemon."""
    thread = threading.Thread(target=work, args=args, name=f"blockmgr-{name}", daemon=daemon)
    try:
        thread.start()
    except (RuntimeError, MemoryError) as error:
        raise CapacityError(
            f"the thread {thread.name} cannot start ({error}); raise `ulimit -u` or the container's pids limit"
        ) from error
    return thread


def join(thread: threading.Thread | None, deadline: float) -> None:
    """Wait for a thread until `time.monotonic()` reaches the deadline, unless it is this one or never started."""
    if thread is not None and thread is not threading.current_thread():
        thread.join(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))


class WorkerPool:
    """Owns up to `width` threads, which start on demand and take tasks in order. Any thread may submit."""

    def __init__(self, name: str, width: int) -> None:
        self.name = name
        self.width = width
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._unfinished = 0
        self._closed = False

    def start(self) -> None:
        """Start the first thread now. From then on, `submit` raises only after `close`."""
        with self._lock:
            self._grow(1)

    def submit(self, task: Callable[[], object]) -> None:
        """The task is certain to run, or this raises. If no more threads can start, those that there are take it."""
        with self._lock:
            self._grow(min(self._unfinished + 1, self.width))
            self._tasks.put(task)
            self._unfinished += 1

    def call(self, work: Callable[..., T], *args: object) -> TransferHandle[T]:
        """`submit`, with a handle for what the work returns or raises. A cancel skips work that has not begun."""
        completion: Completion[T] = Completion()

        def task() -> None:
            try:
                completion.end(None if completion.ended else work(*args))
            except BaseException as error:
                completion.end(error=shortage(error) or error)

        self.submit(task)
        return TransferHandle(completion)

    def close(self, deadline: float) -> None:
        """Refuse new tasks, and wait until the deadline for those that were submitted."""
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            join(thread, deadline)

    def _grow(self, wanted: int) -> None:
        if self._closed:
            raise ClosedError(f"the {self.name} workers have been closed, with the engine or cache that they served")
        if len(self._threads) < wanted:
            try:
                self._threads.append(start_thread(self.name, self._work))
            except CapacityError:
                if not self._threads:
                    raise

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            try:
                task()
            except Exception:
                _log.exception("a task of the %s workers failed", self.name)
            del task  # Or an idle thread would keep the last transfer's memory alive.
            with self._lock:
                self._unfinished -= 1
