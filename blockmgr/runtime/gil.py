"""Short work that others wait for asks for the GIL sooner.

NumPy and system calls let go of the GIL, and a busy Python thread then keeps it for a whole switch interval, 5 ms by
default. A request's bookkeeping does that dozens of times, with the cache's lock held.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from blockmgr.runtime.forks import on_fork

P = ParamSpec("P")
T = TypeVar("T")

_SHORT_MICROSECONDS = 199  # No program chooses this, so an interval that one sets meanwhile is told apart and kept.

_calls: list[None] = []
_usual = 0


def short_switch_interval(work: Callable[P, T]) -> Callable[P, T]:
    """Shorten Python's switch interval while this runs, on any thread. It is for work of a few milliseconds."""

    @functools.wraps(work)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        global _usual
        _calls.append(None)
        try:
            if (interval := _interval()) > _SHORT_MICROSECONDS:
                _usual = interval
                _set_interval(_SHORT_MICROSECONDS)
            return work(*args, **kwargs)
        finally:
            del _calls[-1:]
            _restore()

    return call


def _interval() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set_interval(microseconds: int) -> None:
    sys.setswitchinterval((microseconds + 0.5) / 1e6)  # Python rounds down.


def _restore() -> None:
    if not _calls and _usual and _interval() == _SHORT_MICROSECONDS:
        _set_interval(_usual)


@on_fork
def _forget_other_threads() -> None:
    _calls.clear()
    _restore()
