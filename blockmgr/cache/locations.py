"""The answer to a lookup: which tier has each block of a request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from blockmgr.cache.groups import Groups, Mask, Offers
from blockmgr.cache.tiers.base import Rows, Tier


class Locations:
    """Owns one request's masks, which one thread fills in and reads. `held` has, for each group, what any tier has."""

    def __init__(self, groups: Groups, keys: list[list[bytes]]) -> None:
        self._groups, self.keys = groups, keys
        self.held = [np.zeros(len(listed), np.bool_) for listed in keys]
        self._tiers: list[list[tuple[Tier, Mask]]] = [[] for _ in keys]

    def lacks(self, group: int) -> bool:
        return not (self._tiers[group] and self.held[group].all())

    def add(self, tier: Tier, group: int, mask: Mask) -> None:
        """Tiers are added in the chain's order."""
        self.held[group] |= mask
        self._tiers[group].append((tier, mask))

    def hit(self, ids: Sequence[Offers] = ()) -> int:
        """How many leading keys can be had. Given a load's `ids`, a block without one counts as missing."""
        for mask, offered in zip(self.held, ids, strict=False):
            if None in offered:
                mask &= [block is not None for block in offered]
        return self._groups.hit(self.held)

    def locate(self, group: int, rows: Rows) -> Iterator[tuple[Tier, Rows]]:
        """Each row in the first tier that has it. Rows that none has are left out."""
        for tier, mask in self._tiers[group]:
            here = mask[rows.start : rows.stop] if isinstance(rows, range) else mask[list(rows)]
            if count := np.count_nonzero(here):
                if count == len(rows):
                    yield tier, rows
                    return
                yield tier, list(compress(rows, here.tolist()))
                rows = list(compress(rows, (~here).tolist()))
