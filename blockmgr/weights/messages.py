"""What a receiver asks of a publishing rank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from blockmgr.runtime import rpc
from blockmgr.weights.snapshot import SnapshotTicket


def service(run: str, slot: str) -> str:
    """What a publishing rank answers calls under."""
    return f"weights/{run}/{slot}"


@dataclass(frozen=True)
class OpenedVersion:
    """The rank leaves the version alone until `lease` ends.

    `exports` pairs each device with the export of its shards. `packed` is an export and an address, and `delta` also
    a size.
    """

    lease: int
    in_place: bool
    exports: list[tuple[int, int]]
    snapshot: SnapshotTicket | None
    digests: bytes | None
    packed: tuple[int, int] | None
    delta: tuple[int, int, int] | None


@dataclass(frozen=True)
class OpenVersion(rpc.Call[OpenedVersion | Literal["gone", "unknown"]]):
    """The `order` is "unknown" to a rank that has not been sent its `boxes`."""

    key: str
    reader: str
    base: str | None
    keeps_base: bool
    seconds: float
    order: str
    boxes: bytes | None


@dataclass(frozen=True)
class CloseVersion(rpc.Call[bool]):
    """Ends the lease. The reply says whether the rank has left the bytes alone until now."""

    key: str
    lease: int
