"""Runs the ledger's moves on the transfer engine, and books how they end."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from blockmgr.cache.ledger import Ledger
from blockmgr.cache.scribe import Scribe
from blockmgr.cache.tier import DISK, HOST, Move
from blockmgr.errors import ClosedError, IntegrityError, StorageError, TransferCancelledError, TransferTimeoutError
from blockmgr.runtime.handle import Completion, TransferHandle, completion_of
from blockmgr.runtime.timers import Alarms
from blockmgr.transfer.deadlines import RELEASE_SECONDS, deadline_for
from blockmgr.transfer.digests import BlockDigests
from blockmgr.transfer.engine import TransferEngine
from blockmgr.transfer.job import TransferResult
from blockmgr.transfer.region import Region

_log = logging.getLogger(__name__)

BASE_SECONDS = 30.0
# A stopped copy lets go within moments. Waiting for that means that, as a rule, `done` implies `released`.
_GRACE_SECONDS = 0.25
_QUIET_SECONDS = 1.0
_NO_DEADLINE = 1e9  # The cache keeps the deadlines itself, since a move also waits for the index file.
_STRIKES_TO_FORGET = 3  # Blocks whose read keeps failing lie on a bad spot.


class Mover:
    def __init__(self, ledger: Ledger, engine: TransferEngine, scribe: Scribe) -> None:
        self.ledger = ledger
        self.alarms = Alarms()
        self.closed = False
        self._engine = engine
        self._scribe = scribe
        self._last_read = -_QUIET_SECONDS

    def patience(self, nbytes: int = 0) -> float:
        """The seconds that so many bytes may take, behind all that is in flight."""
        return deadline_for(nbytes + self.ledger.moving_bytes, BASE_SECONDS)

    def start(self, move: Move, stream: Any = None, by_layer: bool = False) -> None:
        if self.closed:
            self.stop(move)
        elif move.target is not None and move.target.journal is not None:
            # The slots' old keys leave the index file first, so that a kill leaves no entry for a half-written slot.
            self._scribe.after_writing(partial(self._copy, move, stream, by_layer), partial(self._abandon, move))
        else:
            self._copy(move, stream, by_layer)

    def run(self, moves: Sequence[Move]) -> None:
        """Start moves for which no caller has a handle, with the usual deadline."""
        if moves:
            expire = partial(self.expire, moves, seconds := self.patience())
            self.alarms.set(expire, seconds)
            for move in moves:
                self.start(move)
            after_all([move.state for move in moves], "released", lambda: self.alarms.unset(expire))

    def expire(self, moves: Sequence[Move], seconds: float, give_up: Callable[[], object] = lambda: None) -> None:
        """Stop moves whose deadline has passed, and set aside the tiers that hang. Call back if one does not let go."""
        # A move that waits behind a hung one lets go at once. Only a caller's short deadline excuses its tier.
        late = {move.tier for move in moves if not move.state.ended and seconds >= BASE_SECONDS}
        why = f"a transfer is stuck, after its deadline of {seconds:g} s"
        with self.ledger.lock:
            for tier in late:
                self.ledger.set_aside(tier, why)
        for move in moves:
            self.stop(move)

        def blame() -> None:
            with self.ledger.lock:
                for tier in {move.tier for move in moves if not move.state.released} - late:
                    self.ledger.set_aside(tier, why)
            give_up()

        self.alarms.set(blame, _GRACE_SECONDS)
        after_all([move.state for move in moves], "released", lambda: self.alarms.unset(blame))

    def stop(self, move: Move) -> None:
        with self.ledger.lock:
            move.stopped, handle = True, move.handle
        if handle is not None:
            handle.cancel()
        else:
            self._abandon(move, TransferCancelledError("the transfer was stopped"))

    def close(self) -> None:
        """End what is in flight, and wait a while for it to let go."""
        deadline = time.monotonic() + RELEASE_SECONDS
        with self.ledger.lock:
            self.closed, moves = True, list(self.ledger.moves)
        for move in moves:
            self.stop(move)
        for move in moves:
            with contextlib.suppress(TransferTimeoutError):
                TransferHandle(move.state).wait_released(max(deadline - time.monotonic(), 0))
        self._scribe.close(deadline)
        self.alarms.close()

    def _claim(self, move: Move) -> bool:
        with self.ledger.lock:
            first, move.started = not move.started, True
            return first

    def _abandon(self, move: Move, error: Exception) -> None:
        if self._claim(move):
            self._book(move, None, error, released=True)

    def _copy(self, move: Move, stream: Any, by_layer: bool) -> None:
        if not self._claim(move):
            return
        own = self.ledger.groups.layouts[move.group]
        source, target = (own if end is None else end.layout for end in (move.source, move.target))
        try:
            expect = None if move.source is None else move.source.expect(move.source_ids)
            sealed = move.tier.name == DISK or (move.source is not None and expect is None)
            handle = self._engine.copy(
                source,
                move.source_ids,
                target,
                move.target_ids,
                expect=None if expect is None else BlockDigests(expect, Region.of(own.config)),
                timeout=_NO_DEADLINE,
                stream=stream if own.device is not None and None in (move.source, move.target) else None,
                by_layer=by_layer,
                background=self._gives_way(move),
                _tags=np.frombuffer(b"".join(move.keys), np.uint64).reshape(-1, 2) if sealed else None,
            )
        except BaseException as error:
            self._book(move, None, error, released=True)
            if not isinstance(error, Exception):
                raise
            return
        with self.ledger.lock:
            move.handle, stopped = handle, move.stopped
        if stopped:
            handle.cancel()
        handle.add_done_callback(partial(self._ended, move))

    def _gives_way(self, move: Move) -> bool:
        """A write that holds the engine's blocks takes the disk's full speed, unless loads are using the disk."""
        if move.tier.name != DISK:
            return move.background
        if not move.background:
            self._last_read = time.monotonic()
            return False
        return move.source is not None or time.monotonic() - self._last_read < _QUIET_SECONDS

    def _ended(self, move: Move, handle: TransferHandle[TransferResult]) -> None:
        outcome, released = completion_of(handle), handle.released()
        self._book(move, outcome.result, outcome.error, released)
        if not released:
            handle.add_done_callback(lambda _: self._release(move), released=True)

    def _release(self, move: Move) -> None:
        with self.ledger.lock:
            self.ledger.release(move)
        move.state.end()

    def _book(self, move: Move, result: TransferResult | None, error: BaseException | None, released: bool) -> None:
        ledger, target = self.ledger, move.target
        excused = IntegrityError | TransferCancelledError | ClosedError
        failed = isinstance(error, Exception) and not isinstance(error, excused)
        with ledger.lock:
            if failed:
                ledger.set_aside(move.tier, error)
            if result is not None:
                rows = ledger.land(move, None, result.digests._parts)
            elif isinstance(error, IntegrityError):
                rows = ledger.land(move, self._drop_corrupt(move, error))
            else:
                rows = ledger.land(move, [False] * len(move.rows))
                unreadable = isinstance(error, StorageError) and move.source and move.source.tier is move.tier
                if unreadable and move.tier.strikes >= _STRIKES_TO_FORGET:
                    ledger.drop(move, set(move.keys))
            on_host = rows and target is not None and target.tier.name == HOST
            from_disk = move.source is not None and move.source.tier.name == DISK
            later = ledger.write_through(move.group, move.chain) if on_host and not from_disk else []
            if released:
                ledger.release(move)
        move.state.end(rows, error if failed else None, released=released)
        if later:
            self.run(later)
        else:
            self._scribe.write_soon()

    def _drop_corrupt(self, move: Move, error: IntegrityError) -> list[bool]:
        """Returns which of the move's blocks can be kept."""
        bad = set(error.blocks)
        good = [block not in bad for block in move.target_ids]
        self.ledger.drop(move, {key for key, sound in zip(move.keys, good, strict=True) if not sound})
        tier = move.tier if move.source is None else move.source.tier
        tier.tally.counts["corrupt_blocks"] += len(bad)
        _log.warning("dropped %d corrupt blocks of the %s tier", len(bad), tier.name)
        # A failed transfer gives no digests, and the host tier keeps no block without them.
        return good if move.target is None or move.target.digests is None else [False] * len(good)


def after_all(completions: Sequence[Completion[Any]], state: str, callback: Callable[[], object]) -> None:
    """Call back once all have `state`: "ended" or "released"."""
    for at, completion in enumerate(completions):
        if not getattr(completion, state):
            rest = completions[at + 1 :]
            completion.when(lambda: getattr(completion, state), lambda: after_all(rest, state, callback))  # noqa: B023
            return
    callback()
