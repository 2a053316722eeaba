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

    @classmethod
    def of(cls, space: KeySpace) -> Weights:
        return cls(space.model, space.page_size, str(space.weights), space.returns)

    @lru_cache(maxsize=64)  # noqa: B019 - Making one costs a third of a round trip.
    def space(self) -> KeySpace:
        return KeySpace(model=self.model, dtype="", page_size=self.page_size, weights=self.name, returns=self.returns)


class RankReply(NamedTuple):
    hit: int
    weights: Weights
    deletions: int  # How many the rank has begun.
    sources: list[tuple[str, int]] | None = None  # Of a hit that was pinned.
    stats: list[tuple[str, float]] | None = None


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
