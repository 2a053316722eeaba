"""The one remote reader. Long runs are read in place, in large batches. Its owner packs the rest into a window."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from blockmgr.layouts.storage import Kind
from blockmgr.transfer.backends.ucx import protocol
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.client.scope import CancelScope
from blockmgr.transfer.backends.ucx.client.windows import LentSlot
from blockmgr.transfer.backends.ucx.packing import Claim
from blockmgr.transfer.backends.ucx.transport.registration import BlockRuns, HeldMemory, RegisteredMemory
from blockmgr.transfer.plan import Parts

PIECES_IN_FLIGHT = 4  # Through a window.

_BATCHES, _BATCHES_IN_FLIGHT = 4, 16  # A peer's reads are cut into this many, or more if they are large.
_MIN_BATCH_BYTES, _MAX_CMA_BYTES = 8 << 20, 32 << 20
_MAX_BATCH_RUNS = 1 << 16  # Longer lists fall out of the cache.
_NO_PARTS = np.zeros(0, np.uint64)


class Piece:
    """Some blocks, or some slices of tensors, that move at once. It never changes, so any thread may use it."""

    selection: protocol.Selection  # As their owner knows them.
    nbytes: int  # When they are packed.
    runs: BlockRuns  # What is contiguous on both sides.
    run_bytes: float  # The mean length of those.

    async def fetch(self, connection: ClientConnection, slot: LentSlot, lease: int, digests: bool) -> Claim:
        """Have the owner pack it and WRITE it into this slot."""
        claim = await connection.call(
            protocol.FetchPiece(lease, self.selection, slot.place, digests, connection.compresses)
        )
        slot.answered = True  # Now, since a handle can end before its slot is given back.
        return Claim.decode(claim, self.nbytes)


P = TypeVar("P", bound=Piece)


class RemoteReader(abc.ABC, Generic[P]):
    """Owns the way of one read. It runs on the loop's thread, and `unpack`, `digest` and `await_stream` on workers."""

    verifies: bool  # Whether what is read in place is digested here.
    asks_owner: bool  # Whether the owner digests it too.
    owner_digests: bool  # Whether the owner digests what it packs.
    in_order = False  # Whether the caller wants each batch as soon as it has landed.
    destination: HeldMemory

    def __init__(self, connection: ClientConnection, scope: CancelScope, lease: int, src: Kind, dst: Kind) -> None:
        self.connection, self.scope, self.lease, self.kinds = connection, scope, lease, (src, dst)
        self.context = connection.context
        self._on_worker = partial(self.context.loop.on, self.context.workers(dst))
        self.way, self.shortest_run = "", math.inf  # Of reads in place.
        self._landed: list[tuple[P, Parts, Parts]] = []

    @property
    @abc.abstractmethod
    def run_bytes(self) -> list[float]:
        """Those of the pieces that could be read in place."""

    @property
    @abc.abstractmethod
    def wanted(self) -> protocol.Selection:
        """All that will be read, for the owner to check."""

    @abc.abstractmethod
    def pieces(self) -> tuple[Sequence[P], int]:
        """All of it in pieces that fit the window, and how many of them should be in flight."""

    @abc.abstractmethod
    def batches(self) -> tuple[Sequence[P], int]:
        """As `pieces`, but what is worth reading in place comes in the batches of `batching`."""

    @abc.abstractmethod
    def await_stream(self) -> None:
        """Wait until the caller's GPU stream has done with the destination."""

    @abc.abstractmethod
    def unpack(self, piece: P, slot: LentSlot, claim: Claim) -> None:
        """Copy a piece from its slot to the destination, and compare it with the owner's claim."""

    @abc.abstractmethod
    def digest(self, piece: P) -> Parts:
        """Of a piece that was read in place."""

    @abc.abstractmethod
    def confirm(self, piece: P, parts: Parts, claimed: Parts) -> None:
        """A piece was read in place under a live lease. `claimed` has the owner's digests, if it was asked."""

    def batching(self, nbytes: int) -> tuple[int, int]:
        """The bytes of a batch, and how many are in flight. Batches overlap their digests with the wire."""
        share = max(-(-nbytes * self.connection.transfers // _BATCHES), _MIN_BATCH_BYTES)
        if self.way == "CMA":  # A core copies these, one at a time.
            return min(share, _MAX_CMA_BYTES), PIECES_IN_FLIGHT
        return int(min(share, _MAX_BATCH_RUNS * max(self.run_bytes), protocol.MAX_BATCH_BYTES)), _BATCHES_IN_FLIGHT

    async def run(self) -> None:
        if Kind.DISK in self.kinds or not await self._read_in_place():
            await self.scope.each(*self.pieces(), self._fetch)

    async def _read_in_place(self) -> bool:
        """False, with nothing read, if that would cost more than packing or UCX cannot reach the memory."""
        connection, scope, registrations = self.connection, self.scope, self.context.transport.registrations
        to_gpu = self.kinds[1] is Kind.DEVICE
        way = partial(connection.way_in_place, to_gpu=to_gpu, owner_digests=self.asks_owner)
        if not await self._is_worth(way(self.kinds[0] is Kind.DEVICE)):
            return False
        ticket = next(connection.tickets)
        try:
            with scope.waiting():
                registrations.begin(self.destination)
                theirs = await connection.call(protocol.Expose(self.lease, ticket, self.wanted))
            if not theirs or not await self._is_worth(way(theirs.device is not None)):
                return False
            with scope.waiting():
                if not (ours := await registrations.of(self.destination)):
                    return False
            batches, width = self.batches()
            if to_gpu or theirs.device is not None:
                runs = max(batches, key=lambda batch: batch.run_bytes).runs
                if not await connection.trials.passes(scope, theirs, runs, ours.device):
                    return False
            if to_gpu:
                with scope.touching():
                    await self._on_worker(self.await_stream)
            await scope.each(batches, width, partial(self._read, theirs, ours))
            await self._confirm_landed()
            return True
        finally:
            # The ticket keeps the owner's memory alive, and after one batch has failed others may still be reading it.
            outcome, drop = scope.job.completion, partial(connection.send, protocol.DropTicket(ticket))
            outcome.when(lambda: outcome.released, partial(self.context.loop.here, drop))

    async def _is_worth(self, way: str | None) -> bool:
        if way is not None:
            self.way, self.shortest_run = way, await self.connection.shortest_run(self.scope, way, self.run_bytes)
        return way is not None and max(self.run_bytes, default=0) >= self.shortest_run

    async def _fetch(self, piece: P) -> None:
        async with self.connection.windows.slot(self.scope, piece.nbytes) as slot:
            claim = await piece.fetch(self.connection, slot, self.lease, self.owner_digests)
            await self._on_worker(self.scope.touching()(self.unpack), piece, slot, claim)

    async def _read(self, theirs: RegisteredMemory, ours: RegisteredMemory, piece: P) -> None:
        connection, scope = self.connection, self.scope
        if piece.run_bytes < self.shortest_run:
            return await self._fetch(piece)
        claim = connection.call(protocol.DigestBatch(self.lease, piece.selection)) if self.asks_owner else None
        digest = partial(self.digest, piece) if self.verifies else lambda: _NO_PARTS
        try:
            with scope.touching():
                parts = await connection.read(scope, theirs, ours, piece.runs, digest)
            with scope.waiting():
                self._landed.append((piece, parts, np.frombuffer(await claim if claim else b"", np.uint64)))
        finally:
            if claim and not claim.cancel() and not claim.cancelled():
                claim.exception()  # Or asyncio would log one that the read's own failure has hidden.
        if self.in_order:
            await self._confirm_landed()

    async def _confirm_landed(self) -> None:
        """What has landed counts only if the lease was still live afterwards."""
        landed, self._landed = self._landed, []
        if landed:
            with self.scope.waiting():
                await self.connection.call(protocol.ConfirmRead(self.lease))
            with self.scope.touching():
                for each in landed:
                    self.confirm(*each)
