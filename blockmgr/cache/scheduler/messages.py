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
    history: int
    updates: int
    returns: int

    @classmethod
    def of(cls, space: KeySpace) -> Weights:
        return cls(space.model, space.page_size, str(space.weights), space._history, space._updates, space.returns)

    @lru_cache(maxsize=64)  # noqa: B019 - Making one costs a third of a round trip.
    def space(self) -> KeySpace:
        model, page_size, name, history, updates, returns = self
        return KeySpace(
            model=model,
            dtype="",
            page_size=page_size,
            weights=name,
            returns=returns,
            _history=history,
            _updates=updates,
        )


class RankReply(NamedTuple):
    hit: int
    weights: Weights


class GetWeights(rpc.Call[RankReply]):
    pass


class Match(rpc.Call[RankReply]):
    """Only the first round of a match is `counted` in the statistics. A `patient` one waits longer for peers."""

    keys: Annotated[bytes, rpc.Max(MAX_KEYS * KEY_BYTES)]
    pin: str | None
    counted: bool
    patient: bool


class Unpin(rpc.Message):
    pin: str


class Clear(rpc.Call[RankReply]):
    pass
