"""A store, load or prefetch in progress: some steps, one deadline and one handle."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from blockmgr.cache.tier import Move, Tier
from blockmgr.transfer.handle import Completion

if TYPE_CHECKING:
    from blockmgr.cache.mover import Mover

# A stopped copy lets go within moments. Waiting for that means that, as a rule, `done` implies `released`.
GRACE_SECONDS = 0.25


class Step(NamedTuple):
    """Start `moves`, call `started`, and go on when they and the `awaited` have ended or the operation is stopped.

    An `optional` step gets half of the operation's time, which leaves the rest for what can be done without it.
    """

    moves: Sequence[Move] = ()
    awaited: Sequence[Completion[Any]] = ()
    started: Callable[[], object] | None = None
    optional: bool = False


Steps: TypeAlias = Generator[Step, None, int]


def carry_out(moves: Sequence[Move]) -> Steps:
    yield Step(moves)
    return 0


class Operation:
    """Steps are a generator, which runs on whichever thread ended the step before. What it returns is the result."""

    def __init__(self, mover: Mover, layers: range = range(0), stream: Any = None, by_layer: bool = False) -> None:
        self.completion: Completion[int] = Completion(layers, self.stop)
        self.moves: list[Move] = []
        self.stopped = False
        self._mover = mover
        self._stream = stream
        self._by_layer = by_layer
        self._step: Completion[None] = Completion()
        self._lock = threading.Lock()
        self._result = 0
        self._blamed: list[Tier] = []
        self.seconds = 0.0

    def run(self, steps: Steps, seconds: float) -> Completion[int]:
        completion, mover, self.seconds = self.completion, self._mover, seconds
        mover.operations.add(self)
        self.stopped |= mover.closed
        self._advance(steps)
        if not completion.released:
            mover.alarms.set(self._expire, seconds)
        completion.when(lambda: completion.released, self._forget)
        return completion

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
        _after_all([move.state for move in moves] + ([] if stopped else list(awaited)), "ended", step.end)
        step.when(lambda: step.ended, lambda: self._advance(steps))

    def _finish(self, result: int) -> None:
        self._result = result
        _after_all([move.state for move in self.moves], "released", lambda: self.completion.end(result))

    def _expire(self) -> None:
        # A move that waits behind a hung one lets go at once. Only a caller's short deadline excuses its tier.
        if self._mover.is_ample(self.seconds):
            self._blame([move for move in self.moves if not move.state.ended])
        self.stop()
        if not self.completion.released:
            self._mover.alarms.set(self._give_up, GRACE_SECONDS)

    def _give_up(self) -> None:
        self._blame([move for move in self.moves if not move.state.released])
        self.completion.end(self._result, released=False)

    def _blame(self, stuck: Sequence[Move]) -> None:
        for tier in {move.tier for move in stuck}.difference(self._blamed):
            self._blamed.append(tier)
            self._mover.set_aside(tier, f"a transfer is stuck, after its deadline of {self.seconds:g} s")

    def _forget(self) -> None:
        self._mover.alarms.unset(self._expire)
        self._mover.alarms.unset(self._give_up)
        self._mover.operations.discard(self)


def _after_all(completions: Sequence[Completion[Any]], state: str, callback: Callable[[], object]) -> None:
    for at, completion in enumerate(completions):
        if not getattr(completion, state):
            rest = completions[at + 1 :]
            completion.when(lambda: getattr(completion, state), lambda: _after_all(rest, state, callback))  # noqa: B023
            return
    callback()
