"""Slices of a peer's tensors, cut into pieces for the remote reader."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmgr.driver import Event
from blockmgr.errors import IntegrityError
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.storage import Kind
from blockmgr.runtime.forks import cached_property
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.client.reader import PIECES_IN_FLIGHT, Piece, RemoteReader
from blockmgr.transfer.backends.ucx.client.scope import CancelScope
from blockmgr.transfer.backends.ucx.client.windows import LentSlot
from blockmgr.transfer.backends.ucx.packing import Claim, extents, run_slices, slices_in_slot, slot_places
from blockmgr.transfer.backends.ucx.transport.registration import BlockRuns, HeldMemory, merged
from blockmgr.transfer.backends.ucx.transport.window import MIN_WINDOW_BYTES
from blockmgr.transfer.kernels.host import ONE_PAIR
from blockmgr.transfer.kernels.wire import WireCopy
from blockmgr.transfer.plan import MAX_BOX_BYTES, Mode, Moves, Parts, Plan, plan_tensors

_LINE = 64
_PIECE_BYTES = MIN_WINDOW_BYTES - MAX_BOX_BYTES - 2 * _LINE  # With its last slice, a piece fits in any window.


class _SlicePiece(Piece):
    """Some slices, with each way to move them. Any thread may use it."""

    def __init__(self, slices: NDArray[np.void], rows: slice) -> None:
        self.rows = rows
        self._slices = slices[rows].copy()
        self._slices["part"] = np.arange(len(self._slices))
        starts, strides, self.nbytes = slot_places(self._slices)
        self._packed, axes = (starts, strides), self._slices["axes"]
        # A slice that is dense on both sides is one descriptor, however many runs its digest takes.
        dense = ((axes["src"] == strides) & (axes["dst"] == strides) | (axes["count"] == 1)).all(axis=1)
        self.run_bytes = self.nbytes / np.where(dense, 1, axes["count"].prod(axis=1)).sum()

    def _with(self, side: str, starts: Ints, strides: Ints) -> NDArray[np.void]:
        slices = self._slices.copy()
        slices[side], slices["axes"][side] = starts, strides
        return slices

    @cached_property
    def selection(self) -> bytes:
        return self._with("dst", *self._packed).tobytes()

    @cached_property
    def to_unpack(self) -> Plan:
        slices = self._with("src", *self._packed)
        return Plan(slices, len(slices), Mode.COPY_AND_DIGEST)

    @cached_property
    def landed(self) -> Plan:
        return Plan(self._with("src", self._slices["dst"], self._slices["axes"]["dst"]), len(self._slices), Mode.DIGEST)

    @cached_property
    def runs(self) -> BlockRuns:
        return BlockRuns.once(Plan(self._slices, 0, Mode.COPY).runs(ONE_PAIR, ONE_PAIR))


class TensorRead:
    """Moves from a peer's addresses to ours, planned once. Make a new one when either side's memory is replaced.

    It owns the pieces. It keeps the destination registered, unless that lies `inside` memory which others use too.
    Any thread may pass it to `Peer.read`.
    """

    def __init__(self, moves: Moves, inside: HeldMemory | None = None) -> None:
        self._inside = inside
        self._plan = plan = plan_tensors(moves, Mode.COPY_AND_DIGEST)
        self.num_moves = plan.num_moves
        self.nbytes = plan.nbytes
        sizes = plan.boxes["run"] * plan.boxes["axes"]["count"].prod(axis=1) + _LINE
        firsts = np.unique((np.cumsum(sizes) - sizes) // _PIECE_BYTES, return_index=True)[1].tolist()
        self._pieces = [
            _SlicePiece(plan.boxes, slice(*rows)) for rows in zip(firsts, [*firsts[1:], None], strict=False)
        ]
        self._run_bytes = sorted({piece.run_bytes for piece in self._pieces})
        self._joined: dict[tuple[float, int, int], list[_SlicePiece]] = {}

    def _join(self, break_even: float, in_place: int, packed: int) -> list[_SlicePiece]:
        """Neighbouring pieces that go the same way, joined up to the size for that way."""
        if (key := (break_even, in_place // MIN_WINDOW_BYTES, packed // MIN_WINDOW_BYTES)) not in self._joined:
            joined = []
            for is_long, group in itertools.groupby(self._pieces, lambda one: one.run_bytes >= break_even):
                pieces, step = list(group), max(key[1] if is_long else key[2], 1)
                for some in (pieces[first : first + step] for first in range(0, len(pieces), step)):
                    rows = slice(some[0].rows.start, some[-1].rows.stop)
                    joined.append(some[0] if len(some) == 1 else _SlicePiece(self._plan.boxes, rows))
            self._joined[key] = joined
        return self._joined[key]

    @cached_property
    def _sources(self) -> bytes:
        return np.stack(merged(*extents(self._plan.boxes, "src"))).tobytes()


class SliceTarget(NamedTuple):
    expect: Parts | None
    device: int | None
    free: Event | None  # When the caller's stream has done with the destination.
    keep: object


class SliceReader(RemoteReader[_SlicePiece]):
    """Reads slices, and owns their digests as they landed and as their owner claims them."""

    def __init__(
        self, connection: ClientConnection, scope: CancelScope, lease: int, read: TensorRead, target: SliceTarget
    ) -> None:
        kind = Kind.SYSTEM if target.device is None else Kind.DEVICE
        super().__init__(connection, scope, lease, kind, kind)  # Only the owner can tell where its tensors are.
        self._slices, self._target = read, target
        self.verifies = True
        self.destination = read._inside or HeldMemory(read, lambda: extents(read._plan.boxes, "dst"), target.device)
        self.asks_owner = self.owner_digests = target.expect is None
        self._free = False
        self._ours, self._theirs = np.zeros((2, read._plan.num_parts, 2), np.uint64)

    async def verified(self) -> Parts:
        """Run, and return the digest of each move."""
        await self.run()
        plan, expect = self._slices._plan, self._target.expect
        totals = plan.totals(self._ours)
        wanted = plan.totals(self._theirs) if expect is None else np.asarray(expect, np.uint64)
        if bad := np.flatnonzero((totals != wanted).any(axis=1)).tolist():
            raise IntegrityError(
                f"{len(bad)} of {len(totals)} slices from {self.connection.who} differ from their digests: they were "
                "damaged, or changed while they were read",
                bad,
            )
        return totals

    @property
    def run_bytes(self) -> list[float]:
        # Tensors tend to lie on small pages, which the kernel takes longer to pin than both sides do to pack.
        return [] if self.connection.windows.shared and self._target.device is None else self._slices._run_bytes

    @property
    def wanted(self) -> bytes:
        return self._slices._sources

    def pieces(self) -> tuple[list[_SlicePiece], int]:
        return self._slices._join(math.inf, 0, self._packed_bytes), PIECES_IN_FLIGHT

    def batches(self) -> tuple[list[_SlicePiece], int]:
        nbytes, width = self.batching(self._slices.nbytes)
        return self._slices._join(self.shortest_run, nbytes, self._packed_bytes), width

    @property
    def _packed_bytes(self) -> int:
        """Few pieces cost little Python, and more overlap packing with the wire."""
        windows = self.connection.windows
        share = -(-len(self._slices._pieces) // (2 if windows.shared else 2 * PIECES_IN_FLIGHT))
        return min(windows.nbytes // PIECES_IN_FLIGHT, share * MIN_WINDOW_BYTES)

    def await_stream(self) -> None:
        if not self._free and self._target.free is not None:
            self._target.free.wait()
        self._free = True

    def unpack(self, piece: _SlicePiece, slot: LentSlot, claim: Claim) -> None:
        resources, address, plan = self.context.resources, slot.buffer.address, piece.to_unpack
        if claim.notes and self._target.device is None:
            return self.confirm(piece, claim.expand(WireCopy(resources.host, plan), address, piece.nbytes), claim.parts)
        if claim.notes:
            claim.expand(slices_in_slot(resources, plan.boxes, address), address, piece.nbytes)
        self.await_stream()
        device, window = self._target.device, slot.pair.window
        self.confirm(piece, run_slices(resources, plan, device, window, src=address), claim.parts)

    def digest(self, piece: _SlicePiece) -> Parts:
        return run_slices(self.context.resources, piece.landed, self._target.device)

    def confirm(self, piece: _SlicePiece, parts: Parts, claimed: Parts) -> None:
        self._ours[piece.rows] = parts.reshape(-1, 2)
        if self.asks_owner:
            self._theirs[piece.rows] = claimed.reshape(-1, 2)
