"""Learn, for each kind of block, how likely reuse is at each age, and from that what a block is worth keeping.

A block's kind is how often its key was used, how many new blocks its request brought, and whether it ended that
request. Its age is the number of blocks inserted since its last use, in ticks. Its worth is the best rate of hits per
tick held that keeping it for some while longer can give (its Gittins index).
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.eviction.slots import ONE, column

_USES, _SIZES = 5, 12
LAST_BLOCK = _USES * _SIZES
KINDS = LAST_BLOCK + 1
HORIZON = 512  # ticks; an older block is worth nothing

_TICKS_PER_CAPACITY = 32
_SHORTEST_TICK = 64
_TICKS_PER_FIT = 8
_HALF_LIFE = 8 * _TICKS_PER_CAPACITY  # ticks in which evidence loses half its weight
_EVIDENCE = 16.0  # reused runs of blocks at which a kind's own record counts as much as its group's
# Blocks worth less than this share of the average are equal, and leave by age: between them is only noise.
_NEGLIGIBLE = 0.25

# Ages are pooled in spans that grow by a quarter.
_STARTS = np.unique(np.round(np.append(0, 1.25 ** np.arange(28))).astype(np.intp))
_WIDTHS = np.diff(_STARTS, append=HORIZON)
_OLDEST = _STARTS + _WIDTHS - 1
_SPANS = np.repeat(np.arange(len(_STARTS)), _WIDTHS)
_SPAN_OF_AGE: list[int] = _SPANS.tolist()
_GROUP_OF_KIND = np.arange(KINDS) // _SIZES

Table = NDArray[np.float64]
Kinds = NDArray[np.uint8]


def first_kind(new_blocks: int) -> int:
    """The kind of a block on its first use, in a request with this many blocks never seen before."""
    return min(new_blocks.bit_length(), _SIZES - 1)


def next_kinds(kinds: Kinds, *, reused: bool, like: int | None = None) -> Kinds:
    """Blocks' kinds after another request, which is of the same size as before unless `like` gives its kind."""
    following: Kinds = _NEXT_KINDS[int(reused), _SIZES if like is None else like][kinds]
    return following


def _next_kind(kind: int, reused: int, like: int) -> int:
    uses, size = (0, 1) if kind == LAST_BLOCK else divmod(kind, _SIZES)
    return min(uses + reused, _USES - 1) * _SIZES + (size if like == _SIZES else like)


_NEXT_KINDS = np.array(
    [[[_next_kind(kind, reused, like) for kind in range(KINDS)] for like in range(_SIZES + 1)] for reused in (0, 1)],
    np.uint8,
)


class ReuseModel:
    """Owns the counts of how soon each kind of block is reused. Only its `EvictionOrder` calls it.

    Each watch of a block is `begin`, then `end`: reused, or lost from view. Unfinished watches count too.
    """

    def __init__(self, capacity: int) -> None:
        self._tick_blocks = max(capacity // _TICKS_PER_CAPACITY, _SHORTEST_TICK)
        self._blocks = 0
        self.now = 0
        # Watches by the tick that they began in, as a ring, and kind; and the same, summed over each span of ages.
        self._watched, self._all_watched = column("i", 0, HORIZON * KINDS)
        self._by_span, self._all_by_span = column("i", 0, len(_STARTS) * KINDS)
        self._hits = np.zeros((KINDS, len(_STARTS)))
        self._survived = np.zeros((KINDS, len(_STARTS)))  # ticks that watched blocks went through unused
        self._runs = 0.0
        self._worth: list[list[float]] = self._hits.tolist()

    def begin(self, kind: int, count: int) -> None:
        self._watched[self.now % HORIZON * KINDS + kind] += count
        self._by_span[kind] += count

    def end(self, kind: int, tick: int, count: int, *, reused: bool) -> None:
        age = self.now - tick
        if age < HORIZON:
            self._watched[tick % HORIZON * KINDS + kind] -= count
            self._by_span[_SPAN_OF_AGE[age] * KINDS + kind] -= count
            if reused:
                self._hits[kind, _SPAN_OF_AGE[age]] += count
                self._runs += 1

    def lose(self, kinds: NDArray[np.intp], ticks: NDArray[np.intp]) -> None:
        """`end` for many single blocks that were not reused."""
        seen = self.now - ticks < HORIZON
        kinds, ticks = kinds[seen], ticks[seen]
        np.subtract.at(self._all_watched, ticks % HORIZON * KINDS + kinds, ONE)
        np.subtract.at(self._all_by_span, _SPANS[self.now - ticks] * KINDS + kinds, ONE)

    def lose_all(self) -> None:
        self._all_watched[:] = self._all_by_span[:] = 0

    def worth(self, kind: int, tick: int) -> float:
        age = self.now - tick
        return self._worth[kind][_SPAN_OF_AGE[age]] if age < HORIZON else -1.0

    def advance(self, blocks: int) -> None:
        self._blocks += blocks
        if self.now == (now := self._blocks // self._tick_blocks):
            return
        fitted, ticks = self.now // _TICKS_PER_FIT, np.arange(self.now, now)
        watched, by_span = self._all_watched.reshape(HORIZON, KINDS), self._all_by_span.reshape(-1, KINDS)
        survived = np.zeros(by_span.shape, np.int64)
        for oldest in (ticks[:, None] - _OLDEST) % HORIZON:
            survived += by_span
            leaving = watched.take(oldest, axis=0)
            by_span -= leaving
            by_span[1:] += leaving[:-1]
            self.now += 1
            watched[self.now % HORIZON] = 0
        self._survived += survived.T
        if fits := self.now // _TICKS_PER_FIT - fitted:
            self._fit(0.5 ** (fits * _TICKS_PER_FIT / _HALF_LIFE))

    def _fit(self, decay: float) -> None:
        hits, trials = self._hits, self._hits + self._survived
        if self._runs > _EVIDENCE:
            # The blocks of a run are reused together, so a run is one piece of evidence, however long.
            weight = _EVIDENCE * hits.sum() / self._runs
            overall = hits.sum(0) / np.maximum(trials.sum(0), 1)
            firsts = np.arange(0, KINDS, _SIZES)
            groups = _refine(overall, np.add.reduceat(hits, firsts), np.add.reduceat(trials, firsts), weight)
            worth = _gittins(_refine(groups[_GROUP_OF_KIND], hits, trials, weight))
            self._worth = np.maximum(worth, _NEGLIGIBLE * hits.sum() / trials.sum()).tolist()
        self._hits *= decay
        self._survived *= decay
        self._runs *= decay


def _refine(prior: Table, hits: Table, trials: Table, weight: float) -> Table:
    """The chance of reuse in a tick: the prior, moved as far as the evidence goes, first by row and then by cell."""
    expected = prior * trials
    scale = (hits.sum(1, keepdims=True) + weight) / (expected.sum(1, keepdims=True) + weight)
    chance: Table = prior * scale * (hits + weight) / (expected * scale + weight)
    return chance.clip(0, 0.999)


def _gittins(chance: Table) -> Table:
    lasts = (1 - chance) ** _WIDTHS
    gained, held = 1 - lasts, np.where(chance > 1e-12, (1 - lasts) / np.maximum(chance, 1e-12), _WIDTHS)
    best = np.zeros_like(chance)
    hits, ticks, alive = np.zeros_like(chance), np.zeros_like(chance), np.ones_like(chance)
    for ahead in range(len(_STARTS)):
        here = slice(0, len(_STARTS) - ahead)
        hits[:, here] += alive[:, here] * gained[:, ahead:]
        ticks[:, here] += alive[:, here] * held[:, ahead:]
        alive[:, here] *= lasts[:, ahead:]
        np.maximum(best, hits / ticks, out=best)
    return best
