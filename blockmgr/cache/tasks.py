"""Work that takes several steps, written as a generator that reads top to bottom.

A task's code always runs under the cache's lock, so it needs no locking of its own and must never block. Whatever
takes time goes through `yield from task.run(...)` or `yield from task.wait(...)`, which let go of the lock. The
thread that ends a step runs the next, so a task that never has to wait runs whole on its caller's thread.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from blockmgr.errors import ClosedError, TransferCancelledError
from blockmgr.runtime.entry import shortage
from blockmgr.runtime.gil import short_switch_interval
from blockmgr.runtime.handle import Completion, TransferHandle, finished
from blockmgr.runtime.timers import Timer

T = TypeVar("T")
U = TypeVar("U")

# What a generator yields is called outside the lock, and returns the handle to wait for.
Launch: TypeAlias = Callable[[], TransferHandle[Any]]
Steps: TypeAlias = Generator[Launch, TransferHandle[Any], T]

_NO_WAIT = finished(None)


@dataclass
class TaskOptions:
    """A task's deadline, and how its copies run. An `offload` holds the engine's blocks; `background` gives way.

    A `local` store leaves the remote tiers out.
    """

    timeout: float
    stream: Any = None
    by_layer: bool = False
    background: bool = False
    offload: bool = False
    local: bool = False
    began: float = field(default_factory=time.monotonic)

    @property
    def remaining(self) -> float:
        return self.began + self.timeout - time.monotonic()


class Task(Generic[T]):
    """Owns one generator and the work that it starts. Any thread may `stop` it; its generator calls the rest.

    Its `handle` ends with what the generator returns or raises, and is released when all of that work is.
    """

    def __init__(self, lock: threading.RLock, timer: Timer, options: TaskOptions) -> None:
        self.options = options
        self.state: Completion[T] = Completion(on_cancel=self.stop)
        self.handle = TransferHandle(self.state)
        self.stopped = False
        self._lock, self._timer = lock, timer
        self._work: list[TransferHandle[Any]] = []
        self._unstarted: list[Task[Any]] = []
        self._cleanups: list[Callable[[], object]] = []
        self._waiting: Completion[None] | None = None
        self._launch: Launch | None = None
        self._result: T | None = None
        self._error: BaseException | None = None

    def run(self, start: Callable[[], TransferHandle[U]]) -> Steps[U]:
        """Call `start` outside the lock, and give its handle's result or raise its error. `stop` cancels it."""

        def launch() -> TransferHandle[U]:
            if self.stopped:
                raise TransferCancelledError("the transfer was stopped")
            self._work.append(handle := start())
            self.state.follow(handle)
            if self.stopped:
                handle.cancel()
            return handle

        ended: TransferHandle[U] = yield launch
        return ended.wait()

    def wait(self, handles: Sequence[TransferHandle[Any]], seconds: float | None = None) -> Steps[None]:
        """Go on when these have ended in any way, after `seconds`, or when the task is stopped."""

        def launch() -> TransferHandle[None]:
            if all(handle.done() for handle in handles):
                return _NO_WAIT
            over: Completion[None] = Completion()
            self._waiting = over
            self.state.follow(handles[-1])
            _after_all(handles, over.end, released=False)
            if seconds is not None:
                self._call_later(seconds, over.end, over)
            if self.stopped:
                over.end()
            return TransferHandle(over)

        if handles:
            yield launch

    def spawn(self, steps: Callable[[Task[U]], Steps[U]]) -> TransferHandle[U]:
        """A task that runs beside this one, with its options, and is stopped with it."""
        child: Task[U] = Task(self._lock, self._timer, self.options)
        self.adopt(child, steps(child))
        return child.handle

    def adopt(self, child: Task[U], steps: Steps[U], *, detached: bool = False) -> None:
        """Run the child's first step now, and the rest once the lock is let go. A `detached` one outlives this task."""
        self._unstarted.append(child)
        if not detached:
            self._work.append(child.handle)
            child.stopped |= self.stopped
        child.begin(steps)

    def on_release(self, cleanup: Callable[[], object]) -> None:
        """Call back, under the lock, once the generator is over and none of its copies touches memory any more."""
        self._cleanups.append(cleanup)

    def begin(self, steps: Steps[T]) -> None:
        """Run the first step. The caller holds the lock, and calls `start` when it has let go of it."""
        self._steps = steps
        self._step(next, steps)

    def start(self) -> None:
        self._advance()

    def stop(self) -> None:
        """Cancel its work and end its waits. The generator still runs to its end."""
        self.stopped = True
        for handle in self._work.copy():
            handle.cancel()
        if self._waiting is not None:
            self._waiting.end()

    def _step(self, resume: Callable[[Any], Launch], value: object) -> None:
        with self._lock:
            try:
                self._launch = resume(value)
            except StopIteration as end:
                self._launch, self._result = None, end.value
            except BaseException as error:
                self._launch, self._error = None, shortage(error) or error

    @short_switch_interval
    def _advance(self, ended: TransferHandle[Any] | None = None) -> None:
        while True:
            if ended is not None:
                self._step(self._steps.send, ended)
            if self._error is not None:
                for handle in self._work:
                    handle.cancel()
            while self._unstarted:
                self._unstarted.pop(0).start()
            if self._launch is None:
                break
            try:
                ended = self._launch()
            except BaseException as error:
                ended = None
                self._step(self._steps.throw, error)
            if ended is not None and not ended.done():
                ended.add_done_callback(self._advance)
                return
        _after_all(self._work, self._release, released=True)
        if not self.state.released:
            self._end_unreleased()

    def _release(self) -> None:
        with self._lock:
            while self._cleanups:
                self._cleanups.pop()()
        self._work = []  # A handle that is kept must not keep the layouts alive.
        self.state.end(self._result, self._error)

    def _end_unreleased(self) -> None:
        self.state.end(self._result, self._error, released=False)

    def _call_later(self, seconds: float, callback: Callable[[], object], unless: Completion[Any]) -> None:
        try:
            self._timer.call_later(seconds, callback, unless=unless)
        except (ClosedError, MemoryError):  # A deadline that cannot be kept has passed.
            callback()


def _after_all(handles: Sequence[TransferHandle[Any]], callback: Callable[[], object], *, released: bool) -> None:
    for at, handle in enumerate(handles, 1):
        if not (handle.released() if released else handle.done()):
            handle.add_done_callback(lambda _: _after_all(handles[at:], callback, released=released), released=released)  # noqa: B023
            return
    callback()
