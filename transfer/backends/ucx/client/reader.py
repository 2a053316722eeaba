"""The one remote reader. Each piece is read in place by UCX, or else packed by its owner into a window."""

from __future__ import annotations

import abc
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
from blockmgr.transfer.backends.ucx.transport.agent import RegisteredMemory
from blockmgr.transfer.plan import Parts, Runs

PIECES_IN_FLIGHT = 4


class Piece:
    """Some blocks, or some slices of tensors, that move at once. It never changes, so any thread may use it."""

    selection: protocol.Selection  # As their owner knows them.
    nbytes: int  # When they are packed.
    runs: Runs  # What is contiguous on both sides.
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
    spans = b""  # For the owner to check: the addresses that will be read, unless block ids say that.

    def __init__(self, connection: ClientConnection, scope: CancelScope, lease: int, src: Kind, dst: Kind) -> None:
        self.connection, self.scope, self.lease, self.kinds = connection, scope, lease, (src, dst)
        self.context = connection.context
        self._on_worker = partial(self.context.loop.on, self.context.workers(dst))

    @abc.abstractmethod
    def pieces(self, *, in_place: bool) -> tuple[Sequence[P], int]:
        """The pieces, and how many of them should be in flight."""

    @abc.abstractmethod
    def register(self) -> RegisteredMemory | None:
        """The destination's memory."""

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

    async def run(self) -> None:
        possible = self.connection.can_read(on_gpu=Kind.DEVICE in self.kinds, owner_digests=self.asks_owner)
        if not (possible and Kind.DISK not in self.kinds and await self._read_in_place()):
            await self.scope.each(*self.pieces(in_place=False), self._fetch)

    async def _read_in_place(self) -> bool:
        """False, with nothing read, if that would cost more than packing or UCX cannot reach the memory."""
        connection, scope, (pieces, width) = self.connection, self.scope, self.pieces(in_place=True)
        if not await connection.worth_reading(scope, max((piece.run_bytes for piece in pieces), default=0)):
            return False
        ticket = next(connection.tickets)
        try:
            with scope.waiting():
                theirs = await connection.call(protocol.Expose(self.lease, ticket, self.spans))
            if (
                not theirs
                or (theirs.device is not None and connection.reach != "RDMA")
                or not (ours := self.register())
            ):
                return False
            if self.kinds[1] is Kind.DEVICE:
                with scope.touching():
                    await self._on_worker(self.await_stream)
            await scope.each(pieces, width, partial(self._read, theirs, ours))
            return True
        finally:
            connection.send(protocol.DropTicket(ticket))

    async def _fetch(self, piece: P) -> None:
        async with self.connection.windows.slot(self.scope, piece.nbytes) as slot:
            claim = await piece.fetch(self.connection, slot, self.lease, self.owner_digests)
            await self._on_worker(self.scope.touching()(self.unpack), piece, slot, claim)

    async def _read(self, theirs: RegisteredMemory, ours: RegisteredMemory, piece: P) -> None:
        connection, scope = self.connection, self.scope
        if not await connection.worth_reading(scope, piece.run_bytes):
            return await self._fetch(piece)
        with scope.touching():
            await connection.read(scope, theirs, ours, piece.runs)
            parts = await self._on_worker(self.digest, piece) if self.verifies else np.zeros(0, np.uint64)
        with scope.waiting():
            claimed = await connection.call(protocol.ConfirmRead(self.lease, piece.selection, self.asks_owner))
        with scope.touching():
            self.confirm(piece, parts, np.frombuffer(claimed, np.uint64))
