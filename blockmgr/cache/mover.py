"""Runs the ledger's moves on the transfer engine, and books how they end."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from blockmgr.cache.alarms import Alarms
from blockmgr.cache.disk.directory import CacheDirectory
from blockmgr.cache.ledger import Ledger
from blockmgr.cache.offload import plan_write_through
from blockmgr.cache.operation import Operation, Steps, carry_out
from blockmgr.cache.tier import DISK, HOST, Move, Tier
from blockmgr.errors import ClosedError, IntegrityError, StorageError, TransferCancelledError, TransferTimeoutError
from blockmgr.transfer.digests import BlockDigests
from blockmgr.transfer.engine import TransferEngine
from blockmgr.transfer.handle import Completion, TransferHandle, completion_of
from blockmgr.transfer.job import TransferResult
from blockmgr.transfer.region import Region
from blockmgr.transfer.workers import Lane

T = TypeVar("T")

_log = logging.getLogger(__name__)

BASE_SECONDS = 30.0
_SLOWEST_BYTES_PER_SECOND = 20e6
_RELEASE_SECONDS = 5
_QUIET_SECONDS = 1.0
_NO_DEADLINE = 1e9  # A move's deadline is its operation's.
_STRIKES_TO_FORGET = 3  # Blocks whose read keeps failing lie on a bad spot.


class Mover:
    """The index file is written by one thread, in the order of the ledger's changes."""

    def __init__(self, ledger: Ledger, engine: TransferEngine, directory: CacheDirectory | None) -> None:
        self.ledger = ledger
        self.engine = engine
        self.directory = directory
        self.closed = False
        self._last_read = -_QUIET_SECONDS
        self.alarms = Alarms()
        self.operations: set[Operation] = set()
        self._scribe = Lane("cache-index", 1)
        self._journals = [s.journal for shelves in ledger.shelves for s in shelves if s.journal is not None]

    def patience(self, nbytes: int = 0) -> float:
        """The seconds that so many bytes may take, behind all that is in flight."""
        return BASE_SECONDS + (nbytes + self.ledger.moving_bytes) / _SLOWEST_BYTES_PER_SECOND

    def is_ample(self, seconds: float) -> bool:
        """Whether a sound tier always keeps such a deadline."""
        return seconds >= BASE_SECONDS

    def run(self, steps: Steps) -> TransferHandle[int]:
        return TransferHandle(Operation(self).run(steps, self.patience()))

    def start(self, move: Move, stream: Any, by_layer: bool) -> None:
        if move.target is not None and move.target.journal is not None:
            # The slots' old keys leave the index file first, so that a kill leaves no entry for a half-written slot.
            self._on_scribe(partial(self._copy, move, stream, by_layer), partial(self._abandon, move))
        else:
            self._copy(move, stream, by_layer)

    def stop(self, move: Move) -> None:
        with self.ledger.lock:
            move.stopped, handle = True, move.handle
        if handle is not None:
            handle.cancel()
        else:
            self._abandon(move, TransferCancelledError("the transfer was stopped"))

    def launch(self, begin: Callable[..., T], *args: Any) -> T:
        """Plan and start moves. After Ctrl-C in there, none is left that a flush would wait for in vain."""
        since = time.perf_counter()
        try:
            return begin(*args)
        except BaseException:
            with self.ledger.lock:
                moves = [move for move in self.ledger.moves if move.began >= since]
            for move in moves:
                self.stop(move)
                move.state.end((), released=False)  # If its booking was cut short, its slots stay pinned.
            raise

    def set_aside(self, tier: Tier, why: object) -> None:
        with self.ledger.lock:
            pause = tier.fail()
        if pause is not None:
            _log.warning("the %s tier is set aside for %g s: %s", tier.name, pause, why)

    def write_index(self) -> None:
        """Have the index file brought up to date soon."""
        if any(self._journals) and not self.closed:
            self._on_scribe(lambda: None, lambda error: self.set_aside(self.ledger.tiers[DISK], error))

    def sync(self) -> TransferHandle[None]:
        """Make what has landed on disk survive a power cut."""
        done: Completion[None] = Completion()

        def work() -> None:
            if self.directory is not None:
                self.directory.sync()
            done.end()

        self._on_scribe(work, lambda error: done.end(error=error))
        return TransferHandle(done)

    def close(self) -> None:
        """End what is in flight, and wait a while for it to let go."""
        self.closed, deadline = True, time.monotonic() + _RELEASE_SECONDS
        operations = list(self.operations)
        for operation in operations:
            operation.stop()
        for operation in operations:
            with contextlib.suppress(TransferTimeoutError):
                TransferHandle(operation.completion).wait_released(max(deadline - time.monotonic(), 0))
        self._scribe.close(deadline)
        self.alarms.close()

    def _on_scribe(self, then: Callable[[], object], failed: Callable[[Exception], object]) -> None:
        def work() -> None:
            try:
                self._drain_journals()
                then()
            except Exception as error:
                failed(error)

        try:
            self._scribe.put(work)
        except ClosedError as error:
            failed(error)

    def _drain_journals(self) -> None:
        if self.directory is None:
            return
        if self.ledger.tiers[DISK].strikes:
            self.directory.mend()
        for journal, file in zip(self._journals, self.directory.indexes, strict=True):
            with self.ledger.lock:
                changes = list(journal)
            file.append(changes)
            with self.ledger.lock:
                for _ in changes:
                    journal.popleft()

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
            handle = self.engine.copy(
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
        if failed:
            self.set_aside(move.tier, error)
        with ledger.lock:
            if result is not None:
                rows = ledger.land(move, None, result.digests.parts)
            elif isinstance(error, IntegrityError):
                rows = ledger.land(move, self._drop_corrupt(move, error))
            else:
                rows = ledger.land(move, [False] * len(move.rows))
                unreadable = isinstance(error, StorageError) and move.source and move.source.tier is move.tier
                if unreadable and move.tier.strikes >= _STRIKES_TO_FORGET:
                    ledger.drop(move, set(move.keys))
            on_host = rows and target is not None and target.tier.name == HOST
            from_disk = move.source is not None and move.source.tier.name == DISK
            later = plan_write_through(ledger, move.group, move.chain) if on_host and not from_disk else []
            if released:
                ledger.release(move)
        move.state.end(rows, error if failed else None, released=released)
        if later:
            self.run(carry_out(later))
        else:
            self.write_index()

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
