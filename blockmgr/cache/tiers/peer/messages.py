"""What managers ask each other. Keys and fingerprints travel packed, in a spelling that no split changes."""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple, TypeAlias

from blockmgr.cache.groups import MAX_GROUPS
from blockmgr.cache.keys import KEY_BYTES
from blockmgr.cache.naming import Naming
from blockmgr.runtime import rpc
from blockmgr.transfer.region import Region

MAX_MANAGERS = 1 << 15
MAX_FINGERPRINTS = 1 << 23
MAX_KEYS = 1 << 18
MAX_LEASED_KEYS = 1 << 16

Step: TypeAlias = Literal["begin", "add", "end"]


def respelled(naming: Naming, keys: bytes) -> bytes:
    """Packed keys of the local tiers as they travel, or back. NumPy would let go of the GIL."""
    mask = naming.shared_mask(b"peers") * (len(keys) // KEY_BYTES)
    return (int.from_bytes(keys, "little") ^ int.from_bytes(mask, "little")).to_bytes(len(keys), "little")


class HeldShard(NamedTuple):
    """What a manager holds of one layer group. `name` covers the model and the `KvShard`'s name."""

    name: bytes
    layers: tuple[int, int]
    heads: tuple[int, int]

    @property
    def region(self) -> Region:
        return Region(range(*self.layers), range(*self.heads))


HeldShards: TypeAlias = Annotated[list[HeldShard], rpc.Max(MAX_GROUPS)]


class Introduce(rpc.Call[bool]):
    """Tells a manager of another split about one that keeps its fleet's directory, before the registry does."""

    name: str
    contact: bytes
    shards: HeldShards


class Announce(rpc.Call[bool]):
    """`owner` holds these keys of the receiver's share. `view` names the division into shares.

    What comes between "begin" and "end" is its complete set. The reply is False if the receiver needs a new "begin".
    """

    owner: str
    contact: bytes
    view: bytes
    fingerprints: Annotated[bytes, rpc.Max(4 * MAX_FINGERPRINTS)]
    step: Step


class Located(NamedTuple):
    """The names and contacts of the managers that may hold some of the keys, and the names of those that hold none."""

    possible: Annotated[list[tuple[str, bytes]], rpc.Max(MAX_MANAGERS)]
    excluded: Annotated[list[str], rpc.Max(MAX_MANAGERS)]


class Locate(rpc.Call[Located]):
    view: bytes
    fingerprints: Annotated[bytes, rpc.Max(4 * MAX_KEYS)]


class Find(rpc.Call[bytes]):
    """Keys of each layer group, `counts` of them in turn. The reply has one byte for each: whether it is held."""

    keys: Annotated[bytes, rpc.Max(KEY_BYTES * MAX_KEYS)]
    counts: Annotated[list[int], rpc.Max(MAX_GROUPS)]


class RemoteLease(NamedTuple):
    """The keys at `rows`, which stay in the blocks `ids` of the holder's `tier`. The rest is as in `Blocks`."""

    id: int
    blob: bytes
    tier: str
    rows: Annotated[list[int], rpc.Max(MAX_LEASED_KEYS)]
    ids: Annotated[list[int], rpc.Max(MAX_LEASED_KEYS)]
    digests: bytes | None
    tags: bytes | None
    labels: bytes


class LeaseBlocks(rpc.Call[list[RemoteLease]]):
    group: int
    keys: Annotated[bytes, rpc.Max(KEY_BYTES * MAX_LEASED_KEYS)]
    seconds: float


class Forget(rpc.Call[bool]):
    """The reply comes once the tenant's blocks are erased there."""

    tenant: int


class ReportCorrupt(rpc.Message):
    group: int
    tier: str
    keys: Annotated[bytes, rpc.Max(KEY_BYTES * MAX_LEASED_KEYS)]


class ManagerId(NamedTuple):
    """Where a manager's entry is in the registry."""

    fleet: Annotated[str, rpc.Max(32)]
    name: Annotated[str, rpc.Max(32)]


class LentBlocks(NamedTuple):
    lease: int
    blob: bytes
    ids: Annotated[list[int], rpc.Max(MAX_KEYS)]


class BorrowBlocks(rpc.Call[LentBlocks]):
    """A lease on a loan's blocks of one layer group, by their places in the request."""

    ticket: bytes
    name: bytes
    group: int
    first: int
    stop: int


class EndLoan(rpc.Message):
    ticket: bytes
