"""Timing servers in rounds, until the result is clear of the machine's noise."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Measurement, Target
from blockmgr.errors import UnavailableError

_DOUBT = 0.01  # Low, since the interval is looked at after every round.
_SECONDS_PER_REPEAT = 6
_BASELINE_RUNS = 3
_SUITE_SECONDS_PER_REPEAT = 40  # No baseline starts later, so by default the suite ends in six minutes.


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Where the true median lies with 99% confidence, whatever the distribution: by the sign test."""
    count, ordered = len(values), sorted(values)
    tails = accumulate(2 * math.comb(count, below) / 2**count for below in range(count + 1))
    rank = sum(tail <= _DOUBT for tail in tails)
    return (ordered[rank - 1], ordered[-rank]) if rank else (-math.inf, math.inf)


class Trial:
    """Owns the samples of one case, in milliseconds. The suite's thread calls it.

    The control is the limit's twin, so it shows how far two servers differ by chance.
    """

    def __init__(self, bench: Bench, case: str, bound: float) -> None:
        self._bench, self._case, self._bound = bench, case, bound
        self._measured: list[Measurement] = []
        self._ratios: list[Measurement] = []
        self._deadline = time.monotonic() + _SUITE_SECONDS_PER_REPEAT * bench.repeats

    def settle(self, ours: Contender, control: Contender, limit: Contender, *, together: bool = False) -> None:
        """Go on until ours ÷ the limit is clear of the bound, and the control is equal to within the same margin.

        They take turns, unless they count their own CPU time and so can run `together`.
        """
        contenders, margin = [ours, control, limit], self._bound - 1
        times: dict[Contender, list[float]] = {contender: [] for contender in contenders}
        for contender in contenders:
            _warm_up(contender)
        allowed, began, settled = _SECONDS_PER_REPEAT * self._bench.repeats, time.monotonic(), False
        ratios: dict[Contender, list[float]] = {ours: [], control: []}
        while not settled and (spent := time.monotonic() - began) < allowed:
            self._bench.progress(self._case, spent / allowed)
            with ThreadPoolExecutor(len(contenders) if together else 1) as callers:
                for contender, seconds in zip(contenders, callers.map(Contender.seconds, contenders), strict=True):
                    times[contender].append(1e3 * seconds)
            contenders.append(contenders.pop(0))
            for contender, own in ratios.items():
                own.append(times[contender][-1] / times[limit][-1])
            (low, high), (least, most) = map(median_interval, ratios.values())
            settled = not low <= self._bound <= high and 1 - margin <= least and most <= 1 + margin
        if not settled:
            self._bench.skip(f"a firm verdict on {self._case!r}", f"{allowed} s did not settle it; raise --repeats")
        self._measured = [Measurement(each.name, each.role, tuple(own)) for each, own in times.items()]
        for contender, own in ratios.items():
            if math.inf not in (interval := median_interval(own)):
                self._ratios.append(Measurement(contender.name, "other", (*interval, statistics.median(own))))

    def add_baseline(self, baseline: Contender) -> None:
        """Time it until its range is apart from ours, and at most `repeats` times."""
        ours, own, skipped = self._measured[0].samples, list[float](), None
        try:
            if time.monotonic() > self._deadline:
                raise UnavailableError("the suite's time is up; raise --repeats")
            _warm_up(baseline)
            while len(own) < self._bench.repeats:
                self._bench.progress(f"{self._case}: {baseline.name}", len(own) / self._bench.repeats)
                own.append(1e3 * baseline.seconds())
                if len(own) >= _BASELINE_RUNS and (min(own) > max(ours) or max(own) < min(ours)):
                    break
        except UnavailableError as error:
            skipped = str(error)
        self._measured.append(Measurement(baseline.name, baseline.role, tuple(own), skipped))

    def record(self) -> None:
        self._bench.record(self._case, self._measured, unit="ms", target=Target(self._bound, "limit"))
        if self._ratios:
            self._bench.record(f"{self._case}: ÷ limit in each round, 99% interval", self._ratios, unit="×")


def _warm_up(contender: Contender) -> None:
    contender.seconds()
    if contender.check is not None:
        contender.check()
