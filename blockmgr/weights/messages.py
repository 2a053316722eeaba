"""What a receiver asks of a publishing rank."""

from __future__ import annotations

from typing import Literal

from blockmgr.runtime import rpc
from blockmgr.weights.shared import SharedTicket

CHANGED = "was changed after it was published in place; call wait_for_readers() before the optimizer step"


def service(run: str, slot: str) -> str:
    """What a publishing rank answers calls under."""
    return f"weights/{run}/{slot}"


class OpenedVersion(rpc.Message):
    """The rank leaves the version alone until `lease` ends.

    `exports` pairs each device with the export of its shards. `packed` and `cast` are each an export and an address,
    and `delta` also a size. `ticket` lets a reader on this machine map the shards.
    """

    lease: int
    in_place: bool
    exports: list[tuple[int, int]]
    ticket: SharedTicket | None
    digests: bytes | None
    packed: tuple[int, int] | None
    delta: tuple[int, int, int] | None
    cast: tuple[int, int] | None = None


class OpenVersion(rpc.Call[OpenedVersion | Literal["gone"]]):
    """Asks for a lease on the version `key`, and for the digests of the encoded `slices`.

    `casts` is empty, or has a byte for each slice: the number in `CASTS` of the dtype that it is wanted in.
    """

    key: str
    reader: str
    base: str | None
    keeps_base: bool
    seconds: float
    slices: bytes
    casts: bytes = b""


class CloseVersion(rpc.Call[bool]):
    """Ends the lease. The reply says whether the rank has left the bytes alone until now."""

    key: str
    lease: int


class CheckVersion(rpc.Call[bool]):
    """Asks whether the version can still be read."""

    key: str
    lease: int
