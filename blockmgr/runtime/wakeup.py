"""A wake-up for one waiting thread, whose timeout holds and which Ctrl-C cannot jam.

Ctrl-C inside an Event or a Condition can leave its lock held. Before Python 3.13, a timed `SimpleQueue.get` waits for
ever if its thread is held up past the deadline, as by a signal handler or a busy machine.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Protocol

from blockmgr.runtime.signals import interruptible


class Waitable(Protocol):
    """What a handle's waiter needs of a `Wakeup`."""

    def ring(self) -> None: ...
    def wait(self, seconds: float) -> bool: ...


class Wakeup:
    """One thread waits on it, and any thread rings it."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        """End the wait, or the next one. Several rings count as one."""
        with contextlib.suppress(RuntimeError):
            self._silent.release()

    def wait(self, seconds: float) -> bool:
        """Whether it has rung since the last wait ended. Ctrl-C ends the wait, inside an entry point too."""
        return interruptible(self._silent.acquire, True, min(max(seconds, 0), threading.TIMEOUT_MAX))
