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

P = TypeVar("P")

PIECES_IN_FLIGHT = 4


class RemoteReader(abc.ABC, Generic[P]):
    """Owns the way of one read. Subclasses say what a piece `P` is: some blocks, or some slices of tensors.

    It runs on the loop's thread, and calls `unpack`, `digest` and `await_stream` on workers.
    """

    verifies: bool  # Whether what is read in place is digested here.
    asks_owner: bool  # Whether the owner digests it too.
    owner_digests: bool  # Whether the owner digests what it packs.

    def __init__(self, connection: ClientConnection, scope: CancelScope, lease: int, src: Kind, dst: Kind) -> None:
        self.connection, self.scope, self.lease, self.kinds = connection, scope, lease, (src, dst)
        self.context = connection.context
        self._on_worker = partial(self.context.loop.on, self.context.workers(dst))

    @abc.abstractmethod
    def pieces(self, *, in_place: bool) -> tuple[Sequence[P], int]:
        """The pieces, and how many of them should be in flight."""

    @abc.abstractmethod
    def select(self, piece: P) -> tuple[protocol.Selection, int]:
        """The piece as its owner knows it, and its packed size."""

    @abc.abstractmethod
    def run_bytes(self, piece: P | None) -> float:
        """The mean length of the runs that are contiguous on both sides: in a piece, or with None in the best one."""

    @abc.abstractmethod
    def runs(self, piece: P) -> Runs: ...

    @abc.abstractmethod
    def register(self) -> RegisteredMemory | None:
        """The destination's memory."""

    def spans(self) -> bytes:
        """For the owner to check: the addresses that will be read, unless block ids say that."""
        return b""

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
        connection, scope = self.connection, self.scope
        possible = connection.can_read(on_gpu=Kind.DEVICE in self.kinds, owner_digests=self.asks_owner)
        if possible and Kind.DISK not in self.kinds and await connection.worth_reading(scope, self.run_bytes(None)):
            async with connection.exposed(scope, self.lease, self.spans()) as theirs:
                usable = theirs is not None and (theirs.device is None or connection.reach == "RDMA")
                if usable and theirs is not None and (ours := self.register()) is not None:
                    if self.kinds[1] is Kind.DEVICE:
                        with scope.touching():
                            await self._on_worker(self.await_stream)
                    pieces, width = self.pieces(in_place=True)
                    return await scope.each(pieces, partial(self._read, theirs, ours), width)
        pieces, width = self.pieces(in_place=False)
        await scope.each(pieces, self._fetch, width)

    async def _fetch(self, piece: P) -> None:
        def land() -> None:
            with self.scope.touching():
                self.unpack(piece, slot, claim)

        selection, nbytes = self.select(piece)
        async with self.connection.windows.slot(self.scope, nbytes) as slot:
            claim = await fetch(self.connection, slot, self.lease, selection, self.owner_digests)
            await self._on_worker(land)

    async def _read(self, theirs: RegisteredMemory, ours: RegisteredMemory, piece: P) -> None:
        connection, scope, parts = self.connection, self.scope, np.zeros(0, np.uint64)
        if not await connection.worth_reading(scope, self.run_bytes(piece)):
            return await self._fetch(piece)
        async with connection.reading(scope, theirs) as endpoint:
            with scope.touching():
                await connection.read(scope, endpoint, theirs, ours, self.runs(piece))
                if self.verifies:
                    parts = await self._on_worker(self.digest, piece)
        with scope.waiting():
            claimed = await connection.call(protocol.ConfirmRead(self.lease, self.select(piece)[0], self.asks_owner))
        with scope.touching():
            self.confirm(piece, parts, np.frombuffer(claimed, np.uint64))


async def fetch(
    connection: ClientConnection, slot: LentSlot, lease: int, selection: protocol.Selection, digests: bool
) -> Claim:
    """Have the owner pack a piece and WRITE it into this slot."""
    claim = await connection.call(protocol.FetchPiece(lease, selection, slot.place, digests))
    slot.answered = True  # Now, since a handle can end before its slot is given back.
    return Claim.decode(claim)
