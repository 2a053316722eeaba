"""The way down in progress: a store, and a flush."""

from __future__ import annotations

import time
from typing import Any

from blockmgr.cache.groups import Offers
from blockmgr.cache.ledger import Request
from blockmgr.cache.mover import Mover
from blockmgr.cache.offload import accepted, plan_flush, plan_store
from blockmgr.cache.operation import Operation, Step, Steps, carry_out
from blockmgr.cache.tier import DISK, Move
from blockmgr.errors import StorageError, TransferTimeoutError
from blockmgr.transfer.handle import TransferHandle, finished


def store(
    mover: Mover, request: Request, ids: list[Offers], keys: int, queue_bytes: int, stream: Any
) -> TransferHandle[int]:
    ledger = mover.ledger
    with ledger.lock:
        if request.epoch != ledger.epoch:
            return finished(0)
        plan = plan_store(ledger, request, ids, queue_bytes)
    if plan.later:
        mover.run(carry_out(plan.later))

    def steps() -> Steps:
        yield Step(plan.moves, [move.state for move in plan.joined])
        with ledger.lock:
            if request.epoch != ledger.epoch:
                return 0
            if not plan.dropped and all(move.state.result is move.rows for move in (*plan.moves, *plan.joined)):
                return keys
            return accepted(ledger, request, ids, keys)

    return TransferHandle(Operation(mover, stream=stream).run(steps(), mover.patience()))


def flush(mover: Mover, timeout: float | None) -> None:
    ledger = mover.ledger
    limit = 2 * mover.patience() if timeout is None else timeout
    deadline = time.monotonic() + limit

    def settle(moves: list[Move]) -> None:
        for move in moves:
            move.state.wait_until(lambda: move.state.ended, max(deadline - time.monotonic(), 0))  # noqa: B023

    def catch_up() -> list[Move]:
        with ledger.lock:
            moves = plan_flush(ledger)
        mover.run(carry_out(moves))
        return moves

    try:
        # A store to the host tier is followed by its write to disk. Stores that begin meanwhile are not waited for.
        for _ in range(2):
            with ledger.lock:
                moves = [move for move in ledger.moves if move.target is not None]
            settle(moves)
        if DISK not in ledger.tiers:
            return
        moves = mover.launch(catch_up)
        if timeout is None:
            deadline = time.monotonic() + 2 * mover.patience()
        settle(moves)
        mover.sync().wait(max(deadline - time.monotonic(), 0))
    except TransferTimeoutError:
        raise TransferTimeoutError(f"the flush did not end in {limit:g} s; the stores go on, so try again") from None
    for move in moves:
        if isinstance(move.state.error, StorageError):
            raise move.state.error
        if move.state.error is not None or move.stopped:
            raise StorageError(f"cannot write blocks to the disk tier: {move.state.error or 'it is stuck'}")
