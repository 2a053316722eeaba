"""What a client says to the engine that owns the memory. NIXL's own notifications never tell of a peer's death."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from blockmgr.runtime.rpc import Call, Max, Message
from blockmgr.transfer.backends.ucx.memfd import Ticket
from blockmgr.transfer.backends.ucx.transport.locality import Whereabouts
from blockmgr.transfer.backends.ucx.transport.registration import RegisteredMemory
from blockmgr.transfer.backends.ucx.transport.window import WindowAddress

MAX_BLOCKS = 1 << 20  # In one selection.
MAX_PIECE_PARTS = 1 << 20  # Digest parts in one piece. Those of tiny blocks outweigh their bytes.
PART_BYTES = 16
MAX_BATCH_BYTES = 512 << 20  # What is read in place at once.
STALL_SECONDS = 4.0  # A peer that shows no progress for this long is given up on.

PackedClaim = tuple[bytes, bytes, Annotated[bytes, Max(4 * MAX_PIECE_PARTS)], int]


class BlockSelection(NamedTuple):
    """Block ids as int64, a range of layers and of heads, and the keys that a disk seals the blocks with."""

    ids: Annotated[bytes, Max(8 * MAX_BLOCKS)]
    layers: tuple[int, int]
    heads: tuple[int, int]
    tags: Annotated[bytes, Max(16 * MAX_BLOCKS)] | None


Selection = BlockSelection | bytes  # Slices of tensors are rows of a plan, with the owner's addresses.


class WindowSlot(NamedTuple):
    window: int
    offset: int
    nbytes: int


class Hello(Call[Whereabouts]):
    """The first message. Others may follow it at once, and fail if the server is not the one `wanted`."""

    wanted: str
    name: Annotated[str, Max(64)]
    whereabouts: Whereabouts


class Goodbye(Message):
    """The client closes this connection but lives on, so the UCX endpoint to it is worth keeping."""


class AskProgress(Call[bool]):
    """Whether the owner is getting on with the pieces that it was asked for."""


class OpenWindow(Call[tuple[WindowAddress, bool]]):
    """Answered, once there is room, with the owner's window and whether it has mapped the `file` there."""

    window: int
    nbytes: int
    address: WindowAddress
    file: Ticket | None


class RecallWindow(Call[None]):
    """The owner's one call, repeated while it wants the window for another client. The reply is a sign of life."""

    window: int


class CloseWindow(Message):
    """The client writes to it no more."""

    window: int


class FetchPiece(Call[PackedClaim]):
    """Pack a piece, and WRITE it into the slot of the client's window: if it is to `compress`, as a stream."""

    lease: int
    selection: Selection
    slot: WindowSlot
    digests: bool
    compress: bool


class PlacePiece(Call[bytes]):
    """Unpack the piece that the client wrote into the slot. The reply marks the blocks that did not verify.

    Where blocks reach a disk in several pieces, `whole` is a ticket for their state and selects all their layers.
    """

    lease: int
    selection: BlockSelection
    slot: WindowSlot
    claim: PackedClaim
    whole: tuple[int, BlockSelection] | None


class Expose(Call[RegisteredMemory | None]):
    """Keep the lease's memory registered, for READs in place, until the ticket is dropped. None if it cannot be.

    For tensors, `wanted` has the starts and then the ends of the addresses that will be read.
    """

    lease: int
    ticket: int
    wanted: Selection


class DigestBatch(Call[bytes]):
    """The owner's digests of what is being read in place."""

    lease: int
    selection: Selection


class ConfirmRead(Call[None]):
    """Follows READs in place. Any reply says that the lease was still live."""

    lease: int


class DropTicket(Message):
    ticket: int


class CopyEnded(Message):
    """Becomes the owner's `Notice`."""

    lease: int
    selection: BlockSelection
    written: bool
    parts: bytes
    error: str | None


class HoldLease(Call[None]):
    """The lease ends with this connection."""

    lease: int


class ReleaseLease(Call[bool]):
    """Whether it was still live."""

    lease: int
