"""A store, load or prefetch in progress: some steps, one deadline and one handle."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias

from blockmgr.cache.mover import Mover, after_all
from blockmgr.cache.tier import Move
from blockmgr.errors import TransferTimeoutError
from blockmgr.runtime.handle import Completion, TransferHandle
from blockmgr.runtime.signals import uninterrupted
from blockmgr.transfer.deadlines import RELEASE_SECONDS

P = ParamSpec("P")


class Step(NamedTuple):
    """Start `moves`, call `started`, and go on when they and the `awaited` have ended or the operation is stopped.

    An `optional` step gets half of the operation's time, which leaves the rest for what can be done without it.
    """

    moves: Sequence[Move] = ()
    awaited: Sequence[Completion[Any]] = ()
    started: Callable[[], object] | None = None
    optional: bool = False


Steps: TypeAlias = Generator[Step, None, int]


def launches(begin: Callable[P, TransferHandle[int]]) -> Callable[P, TransferHandle[int]]:
    """A caller who gets Ctrl-C in place of a handle takes its blocks for free, so the operation is withdrawn."""

    def withdraw(handle: TransferHandle[int]) -> None:
        handle.cancel()
        with contextlib.suppress(TransferTimeoutError):
            handle.wait_released(RELEASE_SECONDS)

    return uninterrupted(begin, withdraw)


class Operation:
    """Steps are a generator, which runs on whichever thread ended the step before. What it returns is the result."""

    def __init__(self, mover: Mover, layers: range = range(0), stream: Any = None, by_layer: bool = False) -> None:
        self.completion: Completion[int] = Completion(layers, self.stop)
        self.moves: list[Move] = []
        self.stopped = mover.closed
        self._mover = mover
        self._stream = stream
        self._by_layer = by_layer
        self._step: Completion[None] = Completion()
        self._lock = threading.Lock()
        self._result = 0
        self.seconds = 0.0

    def run(self, steps: Steps, seconds: float) -> Completion[int]:
        completion, mover, self.seconds = self.completion, self._mover, seconds
        self._advance(steps)
        if not completion.released:
            mover.alarms.set(self._expire, seconds)
            completion.when(lambda: completion.released, lambda: mover.alarms.unset(self._expire))
        return completion

    @uninterrupted
    def stop(self) -> None:
        with self._lock:
            self.stopped, moves, step = True, list(self.moves), self._step
        for move in moves:
            self._mover.stop(move)
        step.end()

    def _advance(self, steps: Steps) -> None:
        try:
            moves, awaited, started, optional = next(steps)
        except StopIteration as end:
            self._finish(end.value)
            return
        except BaseException as error:
            self.completion.end(error=error, released=False)
            self.stop()
            self._finish(0)
            raise
        step: Completion[None] = Completion()
        with self._lock:
            self.moves += moves
            self._step, stopped = step, self.stopped
        for move in moves:
            if stopped:
                self._mover.stop(move)
            else:
                self._mover.start(move, self._stream, self._by_layer)
        if started is not None:
            started()
        if optional:
            self._mover.alarms.set(step.end, self.seconds / 2)
            step.when(lambda: step.ended, lambda: self._mover.alarms.unset(step.end))
        after_all([move.state for move in moves] + ([] if stopped else list(awaited)), "ended", step.end)
        step.when(lambda: step.ended, lambda: self._advance(steps))

    def _finish(self, result: int) -> None:
        self._result = result
        after_all([move.state for move in self.moves], "released", lambda: self.completion.end(result))

    def _expire(self) -> None:
        with self._lock:
            self.stopped, moves, step = True, list(self.moves), self._step
        self._mover.expire(moves, self.seconds, lambda: self.completion.end(self._result, released=False))
        step.end()
