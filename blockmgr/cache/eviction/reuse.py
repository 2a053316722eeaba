"""Learn, for each kind of block, how likely reuse is at each age, and from that what a block is worth keeping.

A block's age is the time since its last use, in ticks. Its worth is the best rate of hits per tick held that keeping it
for some while longer can give (its Gittins index).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.eviction.clock import TickClock
from blockmgr.cache.eviction.kinds import HORIZON, KINDS, OCTAVES, SHAPES
from blockmgr.cache.eviction.slots import ONE, column

_TICKS_PER_CAPACITY = 32
_SHORTEST_TICK = 64
_TICKS_PER_FIT = 8
_HALF_LIFE = 512  # ticks in which evidence loses half its weight
_EVIDENCE = 16.0  # reused runs of blocks at which a kind's own record counts as much as its group's
_CELL_EVIDENCE = 4  # times that, for one age of one kind: there are thousands, so some are off by chance
_SURPRISE = 1.5  # Chance alone makes a surprise of about 0.5. Above this one, the traffic has changed.
# Blocks worth less than this share of the average are equal, and leave by age: between them is only noise.
_NEGLIGIBLE = 0.5

# Ages are pooled in spans that grow by a quarter.
_STARTS = np.unique(np.round(np.append(0, 1.25 ** np.arange(28))).astype(np.intp))
_WIDTHS = np.diff(_STARTS, append=HORIZON)
_OLDEST = _STARTS + _WIDTHS - 1
_SPANS = np.repeat(np.arange(len(_STARTS)), _WIDTHS)
_SPAN_OF_AGE: list[int] = _SPANS.tolist()
_NEIGHBOURS = sum(np.eye(len(_STARTS), k=k) / (1 + abs(k)) for k in (-1, 0, 1))
_ERAS = np.arange(0, len(_STARTS), 6)  # Spans, pooled further.

Table = NDArray[np.float64]


class ReuseModel:
    """Owns the counts of how soon each kind of block is reused. Only its `EvictionOrder` calls it.

    Each watch of a block is `begin`, then `end`: reused, or lost from view. Unfinished watches count too.
    """

    def __init__(self, capacity: int, clock: Callable[[], float]) -> None:
        self._tick_blocks = max(capacity // _TICKS_PER_CAPACITY, _SHORTEST_TICK)
        self._clock = TickClock(clock)
        self.now = self._fitted = self._blocks = 0  # The tick, that of the last fit, and the blocks stored since.
        # Watches by the tick that they began in, as a ring, and kind; and the same, summed over each span of ages.
        self._watched, self._all_watched = column("i", 0, HORIZON * KINDS)
        self._by_span, self._all_by_span = column("i", 0, len(_STARTS) * KINDS)
        # Hits, and ticks that watched blocks went through unused: since the last fit, and before it.
        self._recent, self._past = np.zeros((2, 2, KINDS, len(_STARTS)))
        self._hits, self._survived = self._recent
        self._recent_runs = self._past_runs = 0.0
        self._run_blocks = self._run_squares = 0.0
        self._chance = self._worth = np.zeros_like(self._hits)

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
                self._recent_runs += 1
                self._run_blocks += count
                self._run_squares += count * count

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
        return self._worth.item(kind, _SPAN_OF_AGE[age]) if age < HORIZON else -1.0

    def advance(self, blocks: int) -> bool:
        """Read the clock, as so many blocks are stored. Says whether worths have changed."""
        before, now = self.now, self._clock.read(blocks / self._tick_blocks)
        if now > before:
            self._age(np.arange(before, now))
        self._blocks += blocks
        # A burst does not wait for the clock.
        if due := now - self._fitted >= _TICKS_PER_FIT or self._blocks > 2 * _TICKS_PER_FIT * self._tick_blocks:
            self._fit()
        return due or now > before

    def _age(self, ticks: NDArray[np.intp]) -> None:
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

    def _fit(self) -> None:
        kept = 0.5 ** (max(self.now - self._fitted, _TICKS_PER_FIT) / _HALF_LIFE)
        trust = (_SURPRISE / max(self._surprise(), _SURPRISE)) ** 4
        self._clock.fade(trust)
        self._past *= kept * trust
        self._past += self._recent
        self._past_runs = runs = self._past_runs * kept * trust + self._recent_runs
        self._run_blocks *= kept
        self._run_squares *= kept
        self._recent.fill(0)
        self._fitted, self._blocks, self._recent_runs = self.now, 0, 0
        hits, trials = self._past[0], self._past.sum(0)
        if runs > _EVIDENCE:
            # The blocks of a run are reused together, so a run is one piece of evidence, however long.
            self._chance = _chances(hits, trials, _EVIDENCE * hits.sum() / runs)
            self._worth = np.maximum(_gittins(self._chance), _NEGLIGIBLE * hits.sum() / trials.sum())
        else:
            self._worth = np.zeros_like(hits)

    def _surprise(self) -> float:
        """How far the hits since the last fit are from those it foretold: a chi-square for each degree of freedom."""
        if self._run_blocks < 1:
            return 0
        both = np.stack([self._hits, self._chance * self._recent.sum(0)]) * (self._run_blocks / self._run_squares)
        seen, expected = np.add.reduceat(both.reshape(2, OCTAVES, SHAPES, -1).sum(2), _ERAS, axis=2)
        spread = seen + expected + 1
        return float(((seen - expected) ** 2 / spread).sum() / (1 + (1 - 1 / spread).sum()))


def _chances(hits: Table, trials: Table, weight: float) -> Table:
    """Each kind's chance of reuse by age. It starts from that of its pace, times a factor for its shape."""
    # A shared prefix is hit all the time while young, which says nothing of other blocks.
    overall = np.minimum(hits.sum(0) / np.maximum(trials.sum(0), 1), 2 * hits.sum() / trials.sum())
    hits, trials = hits.reshape(OCTAVES, SHAPES, -1), trials.reshape(OCTAVES, SHAPES, -1)
    paces = _refine(overall, hits.sum(1) @ _NEIGHBOURS, trials.sum(1) @ _NEIGHBOURS, weight, weight)[:, None]
    shapes = (hits.sum((0, 2)) + weight) / ((paces * trials).sum((0, 2)) + weight)
    return _refine(paces * shapes[:, None], hits, trials, weight, _CELL_EVIDENCE * weight).reshape(KINDS, -1)


def _refine(prior: Table, hits: Table, trials: Table, weight: float, cell_weight: float) -> Table:
    """The chance of reuse in a tick: the prior, moved as far as the evidence goes, first by row and then by cell."""
    expected = prior * trials
    scale = (hits.sum(-1, keepdims=True) + weight) / (expected.sum(-1, keepdims=True) + weight)
    chance: Table = prior * scale * (hits + cell_weight) / (expected * scale + cell_weight)
    return chance.clip(0, 0.999)


def _gittins(chance: Table) -> Table:
    chance = np.ascontiguousarray(chance.T)  # With ages as rows, each slice below is one stretch of memory.
    lasts = (1 - chance) ** _WIDTHS[:, None]
    gained, held = 1 - lasts, np.where(chance > 1e-12, (1 - lasts) / np.maximum(chance, 1e-12), _WIDTHS[:, None])
    best, hits, ticks = np.zeros((3, *chance.shape))
    alive = np.ones_like(chance)
    for ahead in range(len(_STARTS)):
        here = slice(0, len(_STARTS) - ahead)
        hits[here] += alive[here] * gained[ahead:]
        ticks[here] += alive[here] * held[ahead:]
        alive[here] *= lasts[ahead:]
        np.maximum(best[here], hits[here] / ticks[here], out=best[here])
    worth: Table = best.T
    return worth
