"""Time in ticks. A tick is as long as it takes, on average, to store a set number of blocks."""

from __future__ import annotations

from collections.abc import Callable

_HALF_LIFE = 4096  # ticks' worth of blocks, after which the traffic of the past counts half
_LONGEST_STEP = 64  # ticks; an idle night counts for no more


class TickClock:
    """Owns the mean rate of stores, which turns any unit of time into ticks. Only its `ReuseModel` calls it."""

    def __init__(self, time: Callable[[], float]) -> None:
        self._time, self._last, self._steps = time, 0.0, 0
        self._stored = self._elapsed = self._ticks = 0.0

    def read(self, stored: float) -> int:
        """The tick, given how many ticks' worth of blocks are being stored now."""
        before, self._last = self._last, self._time()
        if self._stored and (step := self._last - before) > 0:
            if self._steps == 1:  # Nothing has bounded the first, which may be the wait after a warm-up.
                self._elapsed = min(self._elapsed, _LONGEST_STEP * step)
            self._steps += 1
            if self._elapsed:
                step = min(step, _LONGEST_STEP * self._elapsed / self._stored)
            self._elapsed += step
            self._ticks += step / self._elapsed * self._stored
        self.fade(0.5 ** (stored / _HALF_LIFE))
        self._stored += stored
        return int(self._ticks)

    def fade(self, share: float) -> None:
        """Keep this share of the past's weight in the mean rate."""
        self._stored *= share
        self._elapsed *= share
