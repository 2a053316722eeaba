"""What a scheduler asks its ranks."""

from __future__ import annotations

from functools import lru_cache
from typing import Annotated, NamedTuple

from blockmgr.cache.keys import KEY_BYTES, KeySpace
from blockmgr.runtime import rpc

MAX_KEYS = 1 << 18


class Weights(NamedTuple):
    """The key space that all ranks of an engine have in common."""

    model: str
    page_size: int
    name: str
    returns: int


def packed_space(space: KeySpace) -> bytes:
    return rpc.encode(Weights(space.model, space.page_size, str(space.weights), space.returns))


@lru_cache(maxsize=64)  # It seldom changes, and reading it costs a third of a round trip.
def space_of(packed: bytes) -> KeySpace:
    model, page_size, name, returns = rpc.decode(Weights, packed)
    return KeySpace(model=model, dtype="", page_size=page_size, weights=name, returns=returns)


class RankReply(NamedTuple):
    hit: int
    weights: bytes  # From `packed_space`.
    deletions: int  # How many the rank has begun.
    sources: list[tuple[str, int]]  # Of a hit that was pinned.
    stats: list[tuple[str, float]]


class GetWeights(rpc.Call[RankReply]):
    """The rank also learns the `tenant` of the request that begins with the key `first`, if that is not empty."""

    first: Annotated[bytes, rpc.Max(KEY_BYTES)]
    tenant: int


class GetStats(rpc.Call[RankReply]):
    pass


class Match(rpc.Call[RankReply]):
    """Only the first round of a match is `counted` in the statistics. `after` has the request's earlier keys."""

    keys: Annotated[bytes, rpc.Max(MAX_KEYS * KEY_BYTES)]
    pin: str | None
    counted: bool
    after: Annotated[bytes, rpc.Max(MAX_KEYS * KEY_BYTES)]


class Unpin(rpc.Message):
    pin: str


class Delete(rpc.Call[RankReply]):
    """One tenant's blocks, or all."""

    tenant: int | None
    local: bool


class Unkeep(rpc.Call[RankReply]):
    pass
