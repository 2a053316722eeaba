"""A receiver's reads from the ranks of a trainer."""

from __future__ import annotations

import hashlib
import itertools
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import ClosedError, IntegrityError, PeerError, TransferError, TransferTimeoutError
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.handle import TransferHandle
from blockmgr.transfer.peers import TensorRead
from blockmgr.transfer.plan import Moves, Parts
from blockmgr.weights import boxes
from blockmgr.weights.destination import Destination
from blockmgr.weights.discovery import Head, unpack_digests
from blockmgr.weights.orders import pack_boxes, packing, strided
from blockmgr.weights.outlet import CHANGED, topic
from blockmgr.weights.passes import allocate, select
from blockmgr.weights.planner import RefitPlan
from blockmgr.weights.table import HOST

if TYPE_CHECKING:
    from blockmgr.transfer.peers import Peers

T = TypeVar("T")

_CLOSE_SECONDS = 2.0
_PACKED = HOST - 1  # In place of a device: the buffer that an owner has packed our strided boxes in.
_leases = itertools.count()


class Superseded(Exception):
    """The trainer has moved on from this version. The receiver waits for the next."""


class Clock:
    """A deadline that still gives each step a little time, so that a short wait for a version does not cut its read."""

    FLOOR = 2.0

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._deadline = time.monotonic() + timeout

    def left(self) -> float:
        return self._deadline - time.monotonic()

    def allowance(self) -> float:
        return max(self.left(), self.FLOOR)


class _Rank(NamedTuple):
    slot: str
    peer: Any
    rows: slice
    order: str
    boxes: bytes


class Trainer:
    """The ranks that one plan reads from."""

    def __init__(
        self, peers: Peers, agents: Sequence[bytes], plan: RefitPlan, reader: str, *, keeps_base: bool
    ) -> None:
        self.plan, self.reader, self.keeps_base = plan, reader, keeps_base
        self.ranks: dict[int, _Rank] = {}
        self.told = False
        catalog = plan.catalog
        for owner, rows in plan.by_owner.items():
            packed = pack_boxes(
                plan.shard[rows] - catalog.owner_starts[owner], plan.offset[rows], plan.moves.shape[rows]
            )
            order = f"{hashlib.sha256(packed).hexdigest()[:24]}{'+' * keeps_base}"
            self.ranks[owner] = _Rank(catalog.owners[owner], peers.connect(agents[owner]), rows, order, packed)


class Visit:
    """One version, lent by every rank until `close`. `expected` holds each piece's digest, where there are digests."""

    def __init__(self, trainer: Trainer, head: Head, base: str | None, clock: Clock, hold: float = 0.0) -> None:
        self.clock, self.nbytes = clock, 0
        self._trainer, self._head = trainer, head
        self._lease = {"reader": trainer.reader, "lease": next(_leases)}
        self._open = True
        try:
            self._replies = self._borrow({"base": base, "seconds": clock.allowance() + hold + Clock.FLOOR})
        except BaseException:
            self.close()
            raise
        given = [reply["digests"] for reply in self._replies.values()]
        self.expected = None if None in given else unpack_digests(b"".join(given)).copy()
        plan, published = trainer.plan, head.shard_digests
        if published is not None and self.expected is not None:
            self.expected[plan.whole] = published[plan.shard[plan.whole]]

    def pull(self, destination: Destination) -> Parts:
        packs = [reply["packed"] for reply in self._replies.values()]
        if destination.compiled.get("packs") != packs:
            destination.compiled.update(trainer=self._split(destination), packs=packs)
        reads, handles = destination.compiled["trainer"], []
        try:
            for owner, source, device, at, read in reads:
                reply = self._replies[owner]
                handles.append(
                    self._trainer.ranks[owner].peer.read(
                        reply["packed"][0] if source == _PACKED else dict(reply["exports"])[source],
                        read,
                        expect=None if self.expected is None else self.expected[destination.rows[at]],
                        device=None if device == HOST else device,
                        keep=destination.keep,
                        timeout=self.clock.allowance(),
                    )
                )
            digests = np.empty((len(destination.rows), 2), np.uint64)
            for (owner, _, _, at, _), handle in zip(reads, handles, strict=True):
                digests[at] = self._finish(owner, handle, destination.rows[at])
        finally:
            settle(handles)
        self.nbytes += int(self._trainer.plan.sizes[destination.rows].sum())
        return digests

    def deltas(self) -> dict[int, NDArray[np.uint8]]:
        """From each rank that has one against the receiver's base."""
        buffers, handles = {}, {}
        try:
            for owner, reply in self._replies.items():
                if reply["delta"] is not None:
                    export, address, size = reply["delta"]
                    buffer = allocate(size, HOST)
                    buffers[owner] = buffer.numpy()[:size]
                    fields = ([size], 1, address, [1], buffer.data_ptr(), [1], 0, [1])
                    read = TensorRead(Moves(*(np.array([field], np.int64) for field in fields)))
                    peer = self._trainer.ranks[owner].peer
                    handles[owner] = peer.read(export, read, keep=[buffer], timeout=self.clock.allowance())
            for owner, handle in handles.items():
                self.nbytes += len(buffers[owner])
                try:
                    self._finish(owner, handle, None)
                except IntegrityError:
                    del buffers[owner]
        finally:
            settle(list(handles.values()))
        return buffers

    def finish(self) -> None:
        """Give the version back after reading it. Without digests, only the ranks' word shows that it stayed still."""
        if not self.close(wait=self.expected is None):
            raise Superseded

    def close(self, *, wait: bool = False) -> bool:
        """Whether, as far as is known, every rank kept the version until now."""
        handles = []
        if self._open:
            self._open = False
            with suppress(ClosedError):
                handles = [
                    rank.peer.call(topic("close", self._head.run, rank.slot), self._lease, timeout=_CLOSE_SECONDS)
                    for rank in self._trainer.ranks.values()
                ]
        try:
            return not wait or all(handle.wait() for handle in handles)
        except TransferError:
            return False

    def _borrow(self, terms: dict[str, Any]) -> dict[int, dict[str, Any]]:
        trainer = self._trainer
        request = {**self._lease, **terms, "key": self._head.key, "keeps_base": trainer.keeps_base}
        replies: dict[int, dict[str, Any]] = {}
        asked = trainer.ranks
        for with_boxes in (not trainer.told, True):
            handles = {
                owner: rank.peer.call(
                    topic("open", self._head.run, rank.slot),
                    {**request, "order": rank.order, "boxes": rank.boxes if with_boxes else None},
                    timeout=self.clock.allowance(),
                )
                for owner, rank in asked.items()
            }
            try:
                replies.update({owner: self._finish(owner, handle, None) for owner, handle in handles.items()})
            finally:
                for handle in handles.values():  # Or a lease could be granted after it was given back.
                    with suppress(Exception):
                        handle.wait(_CLOSE_SECONDS)
            asked = {owner: rank for owner, rank in asked.items() if replies[owner]["state"] == "unknown"}
        trainer.told = True
        if any(reply["state"] != "open" for reply in replies.values()):
            raise Superseded
        return replies

    def _split(self, destination: Destination) -> list[tuple[int, int, int, Ints, TensorRead]]:
        """A read for each owner, memory that it is read from, and device that it lands on."""
        plan, rows = self._trainer.plan, destination.rows
        src, src_strides, source = plan.moves.src.copy(), plan.moves.src_strides.copy(), plan.catalog.device[plan.shard]
        for owner, reply in self._replies.items():
            if reply["packed"] is not None:
                own = self._trainer.ranks[owner].rows
                at = own.start + strided(select(plan.moves, own))
                packed, _ = packing(plan.moves, at)
                src[at], src_strides[at], source[at] = reply["packed"][1] + packed.dst, packed.dst_strides, _PACKED
        moves = destination.moves._replace(src=src[rows], src_strides=src_strides[rows])
        routes = np.stack([plan.catalog.owner[plan.shard[rows]], source[rows], destination.devices], axis=1)
        # Long runs are read in place and short ones go through a window, so each kind is kept together.
        gaps = [boxes.has_gaps(moves.shape, moves.itemsize, side) for side in (moves.src_strides, moves.dst_strides)]
        order = np.lexsort((gaps[0] | gaps[1], *routes.T[::-1]))
        reads = []
        for at in np.split(order, np.flatnonzero(np.diff(routes[order], axis=0).any(axis=1)) + 1):
            if len(at):
                owner, memory, device = routes[at[0]].tolist()
                reads.append((owner, memory, device, at, TensorRead(select(moves, at))))
        return reads

    def _finish(self, owner: int, handle: TransferHandle[T], rows: Ints | None) -> T:
        slot, version = self._trainer.ranks[owner].slot, self._head.version
        try:
            return handle.wait()
        except PeerError as error:
            raise PeerError(f"{slot} cannot be reached: {error}") from error
        except TransferTimeoutError as error:
            raise TransferTimeoutError(f"timed out reading version {version!r} from {slot}: {error}") from error
        except IntegrityError as error:
            if rows is None:
                raise
            if not self.close(wait=True):
                raise Superseded from error
            plan = self._trainer.plan
            name = plan.catalog.names[int(plan.catalog.tensor[plan.shard[rows[(error.blocks or [0])[0]]]])]
            fault = CHANGED if self._replies[owner]["in_place"] else "was damaged in memory or on the way; try again"
            raise IntegrityError(
                f"{name!r} from {slot} differs from its digest in version {version!r}: it {fault}"
            ) from error


def settle(handles: Sequence[TransferHandle[Any]]) -> None:
    """Stop whichever reads still run, and wait until none can write any more."""
    for handle in handles:
        handle.cancel()
    for handle in handles:
        handle.wait_released()
