"""A request, and the answer to its lookup: which tier has each block."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, groupby
from typing import NamedTuple

import numpy as np

from blockmgr.cache.groups import Groups, Mask, Offers
from blockmgr.cache.labels import Terms
from blockmgr.cache.tiers.base import Epoch, Rows, Tier


class CacheRequest(NamedTuple):
    """The keys of each layer group's blocks, for a request of `length` keys. It is void once its `epoch` is over.

    `terms` are those of the blocks that it stores, or moves up from a tier that does not say.
    """

    keys: list[list[bytes]]
    length: int
    epoch: Epoch
    terms: Terms


class Locations:
    """Owns one request's masks, which one thread fills in and reads. `held` has, for each group, what any tier has."""

    def __init__(self, groups: Groups, request: CacheRequest) -> None:
        self._groups, self._request, self.keys = groups, request, request.keys
        self.held = [np.zeros(len(listed), np.bool_) for listed in self.keys]
        self._tiers: list[list[tuple[Tier, Mask]]] = [[] for _ in self.keys]

    def search(self, tiers: Sequence[Tier], answers: Mapping[Tier, list[Mask] | None] = {}) -> Locations:
        """Look in the tiers in turn, under the cache's lock. The remote ones have given `answers`."""
        for group, keys in enumerate(() if self._request.epoch.over else self.keys):
            for tier in tiers:
                if self._tiers[group] and self.held[group].all():
                    break
                mask = answer[group] if (answer := answers.get(tier)) else tier.contains(group, keys)
                self.held[group] |= mask
                self._tiers[group].append((tier, mask))
        return self

    def accepted(self, ids: Sequence[Offers]) -> int:
        """How many leading keys have every block that a store offered."""
        count = self._request.length
        for mask, offered, rule in zip(self.held, ids, self._groups.rules, strict=True):
            lost = (row for row, block in enumerate(offered) if block is not None and not mask[row])
            count = min(count, next(lost, count) * rule.stride)
        return count

    def hit(self, ids: Sequence[Offers] = ()) -> int:
        """How many leading keys can be had. Given a load's `ids`, a block without one counts as missing."""
        for mask, offered in zip(self.held, ids, strict=False):
            if None in offered:
                mask &= [block is not None for block in offered]
        return self._groups.hit(self.held)

    def sources(self, hit: int) -> list[tuple[str, int]]:
        """A hit as runs of keys, each with the slowest tier that one of its blocks comes from."""
        order, levels = [], [0] * hit
        for group, (needed, (stride, _)) in enumerate(zip(self._groups.needed(hit), self._groups.rules, strict=True)):
            order += [(tier, rows, stride) for tier, rows in self.locate(group, needed)]
        tiers = sorted({tier for tier, _, _ in order}, key=lambda tier: tier.context.tiers.index(tier))
        if len(tiers) < 2:
            return [(tier.name, hit) for tier in tiers]
        for tier, rows, stride in sorted(order, key=lambda part: tiers.index(part[0])):
            for row in rows if (level := tiers.index(tier)) else ():
                levels[row * stride : (row + 1) * stride] = [level] * stride
        return [(tiers[level].name, len(list(run))) for level, run in groupby(levels)]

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
