"""The way up: loads into the engine's blocks, and prefetches into the host tier."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from blockmgr.cache.groups import Offers
from blockmgr.cache.ledger import Request, locate, missing, pick
from blockmgr.cache.mover import Mover
from blockmgr.cache.operation import Operation, Step, Steps, launches
from blockmgr.cache.tier import DISK, HOST, Loan, Move
from blockmgr.errors import TransferCancelledError, TransferError, TransferTimeoutError
from blockmgr.runtime.handle import Completion, TransferHandle, completion_of, seconds
from blockmgr.transfer.job import TransferResult

if TYPE_CHECKING:
    from blockmgr.cache.tiers.peer.tier import PeerTier


class Onboarding:
    def __init__(self, mover: Mover, peers: PeerTier | None) -> None:
        self._mover = mover
        self._ledger = mover.ledger
        self._peers = peers

    @launches
    def load(
        self, request: Request, ids: list[Offers], pin: str | None, stream: Any, by_layer: bool, limit: float
    ) -> TransferHandle[int]:
        operation = Operation(self._mover, self._ledger.groups.layers, stream, by_layer)
        planned: Completion[bool] = Completion()
        operation.run(self._load(operation, request, ids, pin, planned), limit)
        return LoadHandle(operation, planned, lambda: request.epoch != self._ledger.epoch)

    @launches
    def prefetch(self, request: Request, limit: float, background: bool = False) -> TransferHandle[int]:
        operation = Operation(self._mover)
        return TransferHandle(operation.run(self._prefetch(operation, request, background), limit))

    def _load(
        self, operation: Operation, request: Request, ids: list[Offers], pin: str | None, planned: Completion[bool]
    ) -> Steps:
        ledger, groups = self._ledger, self._ledger.groups
        with ledger.lock:
            ledger.hand_over(pin, operation)
            fetches = {
                move.state
                for shelves, chain in zip(ledger.shelves, request.chains, strict=True)
                if shelves and shelves[0].arriving
                for move in map(shelves[0].arriving.get, chain)
                if move is not None and not move.background
            }
        if fetches:
            yield Step(awaited=list(fetches), optional=True)
        loans = yield from self._borrow(operation, request)
        with ledger.lock:
            hit, moves = (0, []) if operation.stopped else self._plan_load(request, ids, loans)
            ledger.unpin(operation)
        rules = zip(request.chains, groups.rules, strict=True)
        whole = all(hit // rule.stride == len(chain) for chain, rule in rules)
        yield Step(moves, started=lambda: planned.end(whole))
        if request.epoch != ledger.epoch:
            return 0
        if any(move.state.result is not move.rows for move in moves):
            hit = groups.hit(_arrived(request, moves))
        if HOST in ledger.tiers and any(move.tier.name == DISK for move in moves) and not operation.stopped:
            chains = [chain[: hit // rule.stride] for chain, rule in zip(request.chains, groups.rules, strict=True)]
            promote = Request(chains, request.epoch)
            done = operation.completion
            done.when(lambda: done.ended, lambda: self.prefetch(promote, self._mover.patience(), background=True))
        return hit

    def _prefetch(self, operation: Operation, request: Request, background: bool) -> Steps:
        ledger = self._ledger
        wanted = HOST in ledger.tiers
        loans = (yield from self._borrow(operation, request)) if wanted and not background else []
        # A corrupt block fails its whole move. The second round fetches the hit that is left without it.
        for _ in range(2):
            with ledger.lock:
                moves, joined = ([], set()) if operation.stopped else self._plan_fetch(request, loans, background)
            yield Step(moves, [move.state for move in joined])
            if all(move.state.result for move in moves):
                break
        with ledger.lock:
            return ledger.groups.hit(ledger.held(request, tier=HOST))

    def _plan_load(self, request: Request, ids: list[Offers], loans: Sequence[Loan]) -> tuple[int, list[Move]]:
        """The hit that can be loaded into these blocks, and its moves."""
        ledger, masks = self._ledger, self._ledger.held(request, loans)
        for mask, offered in zip(masks, ids, strict=True):
            if None in offered:
                mask &= [block is not None for block in offered]
        hit, moves = ledger.groups.hit(masks), []
        for group, (chain, rule) in enumerate(zip(request.chains, ledger.groups.rules, strict=True)):
            needed = rule.needed(hit)
            for source, rows, slots in locate(ledger.sources(group, loans), chain, needed):
                moves.append(ledger.move(group, chain, rows, source, slots, None, pick(ids[group], rows), False))
            for shelf in ledger.usable(group):
                shelf.touch(chain[needed.start : needed.stop])
        return hit, moves

    def _plan_fetch(self, request: Request, loans: Sequence[Loan], background: bool) -> tuple[list[Move], set[Move]]:
        """Moves that bring a hit into the host tier, and others that are doing so already."""
        ledger = self._ledger
        hit, moves, joined = ledger.groups.hit(ledger.held(request, loans)), [], set[Move]()
        for group, (chain, rule) in enumerate(zip(request.chains, ledger.groups.rules, strict=True)):
            if (host := ledger.shelf(group, HOST)) is None:
                continue
            rows, others = missing(host, chain, rule.needed(hit))
            joined.update(others)
            for source, found, slots in locate(ledger.sources(group, loans)[1:], chain, rows):
                moves += ledger.place(host, chain, found, source, slots, background)
        return moves, joined

    def _borrow(self, operation: Operation, request: Request) -> Generator[Step, None, Sequence[Loan]]:
        """What peers lend of the blocks that are not held here, until the operation lets go."""
        if (peers := self._peers) is None or operation.stopped:
            return []
        with self._ledger.lock:
            held = self._ledger.held(request)
        if request.epoch != self._ledger.epoch or self._ledger.groups.is_whole(held):
            return []
        asked, own = peers.borrow(request, held, operation.seconds + 1), operation.completion
        own.when(lambda: own.released, lambda: asked.when(lambda: asked.ended, lambda: peers.give_back(asked.result)))
        yield Step(awaited=[asked], optional=True)
        return asked.result or []


def _arrived(request: Request, moves: Sequence[Move]) -> list[np.typing.NDArray[np.bool_]]:
    masks = [np.zeros(len(chain), np.bool_) for chain in request.chains]
    for move in moves:
        masks[move.group][list(move.state.result or ())] = True
    return masks


class LoadHandle(TransferHandle[int]):
    """A load that falls short still has a result, but none of its layers is whole: waiting for one raises."""

    __slots__ = ("_is_void", "_moves", "_planned")

    def __init__(self, operation: Operation, planned: Completion[bool], is_void: Callable[[], bool]) -> None:
        super().__init__(operation.completion)
        self._moves = operation.moves
        self._planned = planned
        self._is_void = is_void

    def wait_layer(self, layer: int, timeout: float | None = None) -> None:
        self._index(layer)
        deadline = None if timeout is None else time.monotonic() + seconds(timeout)
        for part, last in self._parts(layer, timeout):
            try:
                part.wait_layer(last, None if deadline is None else max(deadline - time.monotonic(), 0))
            except TransferCancelledError:
                if self._completion.error is not None:
                    raise
                raise TransferTimeoutError("the load passed its deadline; wait() says how much arrived") from None
            except OSError as error:
                if isinstance(error, TransferError):
                    raise
                raise TransferError(f"the load failed ({error}); wait() says how much arrived") from error

    def stream_wait(self, stream: Any = None, layer: int | None = None) -> None:
        if layer is not None:
            self._index(layer)
        for part, last in self._parts(self._completion.layers[-1] if layer is None else layer, None):
            part.stream_wait(stream, last)

    def _parts(self, layer: int, timeout: float | None) -> Iterator[tuple[TransferHandle[TransferResult], int]]:
        """Each copy that has layers up to this one, with the last of them."""
        whole = TransferHandle(self._planned).wait(timeout)
        for move in self._moves if whole else ():
            if move.handle is None:
                whole = False
            elif (layers := completion_of(move.handle).layers).start <= layer:
                yield move.handle, min(layer, layers[-1])
        if not whole:
            raise TransferError("some blocks of the load cannot be had; wait() says how many leading ones arrived")
        if self._moves and not self._completion.result and self._is_void():
            raise TransferError("the weights changed or the cache was cleared during the load; recompute its blocks")
