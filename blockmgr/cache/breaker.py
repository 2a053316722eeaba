"""Keeps a failing tier or peer out of use for a while."""

from __future__ import annotations

import time

FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 60.0


class CircuitBreaker:
    """Counts the failures in a row, and pauses twice as long after each. Its owner's lock guards it."""

    def __init__(self) -> None:
        self.failures = 0
        self.retry_at = 0.0

    @property
    def usable(self) -> bool:
        return not self.failures or time.monotonic() >= self.retry_at

    def fail(self) -> float | None:
        """Begin a pause and return its seconds, unless one is running."""
        if not self.usable:
            return None
        if time.monotonic() > self.retry_at + 10 * LONGEST_PAUSE_SECONDS:
            self.failures = 0
        pause = min(FIRST_PAUSE_SECONDS * (1 << min(self.failures, 16)), LONGEST_PAUSE_SECONDS)
        self.failures += 1
        self.retry_at = time.monotonic() + pause
        return pause

    def succeed(self) -> None:
        if self.usable:
            self.failures = 0
