"""At exit, close what is open, and let daemon threads come to rest before the interpreter goes.

Up to 3.13, Python may end a daemon thread where it next asks for the GIL. Inside C++, as when torch frees a tensor,
that aborts the process; and closing an engine wakes its callers, who then free tensors.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

_LOOK_SECONDS = 0.02  # A thread that waits for the GIL wakes more often than this.
_GRACE_SECONDS = 0.5  # For threads in their own code, which may never rest.
_LONGEST_SECONDS = 5.0
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_closers: dict[object, Callable[[], object]] = {}
_in_use = False


def register(owner: object, close: Callable[[], object]) -> None:
    global _in_use
    _in_use = True
    _closers[owner] = close


def forget(owner: object) -> None:
    _closers.pop(owner, None)


@atexit.register
def _leave() -> None:
    with contextlib.ExitStack() as steps:  # Last in, first out, and all of it even after an error.
        if _in_use:
            steps.callback(_wait_for_rest)
        for close in list(_closers.values()):
            steps.callback(close)


def _wait_for_rest() -> None:
    """Until every daemon thread has ended, or has slept from one look to the next."""
    start = last_inside = time.monotonic()
    states: dict[int, list[str] | None] = {}
    while True:
        daemons = [each for each in threading.enumerate() if each.daemon and each is not threading.current_thread()]
        # A thread leaves Python's list before it has freed all that it held.
        ids = {*states, *(each.native_id for each in daemons if each.native_id)}
        before, states = states, {each: _sleep_of(each) for each in ids}
        # One that has just ended counts too: it may have woken another since that was looked at.
        busy = {each for each, state in states.items() if state is None or state != before.get(each)}
        now = time.monotonic()
        if any(each.native_id in busy and _is_inside(each) for each in daemons):
            last_inside = now
        if not busy or now > min(start + _LONGEST_SECONDS, last_inside + _GRACE_SECONDS):
            return
        time.sleep(_LOOK_SECONDS)


def _sleep_of(native_id: int) -> list[str] | None:
    """What changes if a sleeping thread wakes: its counts of context switches. None if it runs, empty if it is gone."""
    try:
        with open(f"/proc/self/task/{native_id}/status", errors="replace") as file:
            lines = [line for line in file if line.startswith("State:") or "ctxt_switches:" in line]
    except OSError:
        return []
    return lines if any(line.startswith("State:\tS") for line in lines) else None


def _is_inside(thread: threading.Thread) -> bool:
    collecting = gc.isenabled()
    try:
        gc.disable()  # Before 3.12, a collection inside `_current_frames` can deadlock the interpreter.
        top = sys._current_frames().get(thread.ident or 0)
    finally:
        if collecting:
            gc.enable()
    return top is not None and any(
        frame.f_code.co_filename.startswith(_PACKAGE) for frame, _ in traceback.walk_stack(top)
    )
