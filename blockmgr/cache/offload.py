"""The way down: the engine's blocks to the host tier, and from there to disk."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from blockmgr.cache.groups import Offers
from blockmgr.cache.ledger import Request, missing, pick
from blockmgr.cache.mover import Mover
from blockmgr.cache.operation import Operation, Step, Steps, launches
from blockmgr.cache.scribe import Scribe
from blockmgr.cache.tier import DISK, HOST, Move, Shelf
from blockmgr.errors import StorageError, TransferTimeoutError
from blockmgr.runtime.handle import TransferHandle
from blockmgr.runtime.signals import uninterrupted


class _Plan(NamedTuple):
    """`moves` read the engine's blocks, `joined` are equal stores in flight, and `later` do not concern the engine."""

    moves: list[Move]
    joined: set[Move]
    later: list[Move]
    dropped: int


class Offloading:
    def __init__(self, mover: Mover, scribe: Scribe, queue_bytes: int) -> None:
        self._mover = mover
        self._ledger = mover.ledger
        self._scribe = scribe
        self._queue_bytes = queue_bytes

    @launches
    def store(self, request: Request, ids: list[Offers], keys: int, stream: Any) -> TransferHandle[int]:
        limit = self._mover.patience(self._ledger.groups.nbytes(request.chains))
        return TransferHandle(Operation(self._mover, stream=stream).run(self._store(request, ids, keys), limit))

    def flush(self, timeout: float | None) -> None:
        ledger = self._ledger
        limit = 2 * self._mover.patience() if timeout is None else timeout
        deadline = time.monotonic() + limit
        try:
            # A store to the host tier is followed by its write to disk. Stores that begin meanwhile are not waited for.
            for _ in range(2):
                _wait_for([move for move in ledger.moves.copy() if move.target is not None], deadline)
            if DISK not in ledger.tiers:
                return
            moves = self._catch_up()
            if timeout is None:
                deadline = time.monotonic() + 2 * self._mover.patience()
            _wait_for(moves, deadline)
            self._scribe.sync().wait(max(deadline - time.monotonic(), 0))
        except TransferTimeoutError:
            late = f"the flush did not end in {limit:g} s; the stores go on, so try again"
            raise TransferTimeoutError(late) from None
        for move in moves:
            if isinstance(move.state.error, StorageError):
                raise move.state.error
            if move.state.error is not None or move.stopped:
                raise StorageError(f"cannot write blocks to the disk tier: {move.state.error or 'it is stuck'}")

    def _store(self, request: Request, ids: list[Offers], keys: int) -> Steps:
        ledger = self._ledger
        with ledger.lock:
            if request.epoch != ledger.epoch:
                return 0
            moves, joined, later, dropped = self._plan(request, ids)
        self._mover.run(later)
        if not moves and not later:  # A move brings the index up to date when it ends.
            self._scribe.write_soon()
        yield Step(moves, [move.state for move in joined])
        with ledger.lock:
            if request.epoch != ledger.epoch:
                return 0
            if dropped or any(move.state.result is not move.rows for move in (*moves, *joined)):
                for mask, offered, rule in zip(ledger.held(request), ids, ledger.groups.rules, strict=True):
                    lost = (row for row, block in enumerate(offered) if block is not None and not mask[row])
                    keys = min(keys, next(lost, keys) * rule.stride)
        return keys

    def _plan(self, request: Request, ids: list[Offers]) -> _Plan:
        """Blocks go to the host tier. If they do not all fit there, they also go straight to disk."""
        ledger = self._ledger
        moves: list[Move] = []
        joined: set[Move] = set()
        later: list[Move] = []
        dropped, room = 0, ledger.counts["queued_bytes"] < self._queue_bytes
        for group, (chain, offered) in enumerate(zip(request.chains, ids, strict=True)):
            rows: Sequence[int] = range(len(chain))
            if None in offered:
                rows = [row for row in rows if offered[row] is not None]
            homeless, copying = rows, False
            for shelf in ledger.usable(group):
                lacking, others = missing(shelf, chain, rows)
                if not copying:
                    ledger.counts["merged_blocks"] += len(others)
                joined.update(others)
                placed = ledger.place(shelf, chain, lacking, None, pick(offered, lacking), True) if room else []
                if not placed:
                    shelf.insert(chain, (), [])
                moves += placed
                copying |= bool(placed or others)
                left = lacking[len(placed[0].rows) if placed else 0 :]
                homeless = list(set(left).intersection(homeless)) if left else []
                if not homeless:
                    if not placed and shelf.tier.name == HOST:
                        later += ledger.write_through(group, chain)
                    break
            dropped += len(homeless)
        ledger.counts["dropped_blocks"] += dropped
        return _Plan(moves, joined, later, dropped)

    @uninterrupted
    def _catch_up(self) -> list[Move]:
        """Copy to disk what only the host tier holds: what the disk evicted, or missed while it was set aside.

        Returns every move from host to disk, since another flush may have begun some of these.
        """
        with self._ledger.lock:
            pairs = [row for row in self._ledger.shelves if len(row) == 2]
            begun = {move for _, disk in pairs for move in disk.arriving.values() if move.source is not None}
            moves = [move for pair in pairs for move in self._plan_catch_up(*pair)]
        self._mover.run(moves)
        return [*begun, *moves]

    def _plan_catch_up(self, host: Shelf, disk: Shelf) -> list[Move]:
        held = list(host.index)
        keys = [held[row] for row in missing(disk, held, range(len(held)))[0]]
        if not keys:
            return []
        self._ledger.pin(self, disk, disk.held(held))
        # These blocks are no chain, so an empty key stands between each two.
        apart = [item for key in keys for item in (key, b"")]
        moves = self._ledger.place(disk, apart, range(0, len(apart), 2), host, host.held(keys), True)
        self._ledger.unpin(self)
        return moves


def _wait_for(moves: list[Move], deadline: float) -> None:
    for move in moves:
        move.state.wait_until(TransferHandle(move.state).done, max(deadline - time.monotonic(), 0))
