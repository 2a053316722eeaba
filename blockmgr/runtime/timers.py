"""The one timer."""

from __future__ import annotations

import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from blockmgr.errors import ClosedError
from blockmgr.runtime.handle import Completion
from blockmgr.runtime.threads import join, start_thread
from blockmgr.runtime.wakeup import Wakeup

_log = logging.getLogger(__name__)


class Timer:
    """Owns one thread, which sleeps until the next deadline and runs its callback. Any thread may set a deadline.

    Callbacks must not block, since the other deadlines wait for them.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._due: dict[object, tuple[float, Callable[[], object]]] = {}
        self._lock = threading.RLock()
        self._wakeup = Wakeup()
        self._next = math.inf
        self._thread: threading.Thread | None = None
        self._closed = False

    def start(self) -> None:
        """Start the thread now. From then on, `call_later` raises only after `close`."""
        with self._lock:
            if self._closed:
                raise ClosedError(f"the {self._name} timer has been closed, with the engine or cache that it served")
            if self._thread is None:
                self._thread = start_thread(self._name, self._work)

    def call_later(
        self, seconds: float, callback: Callable[[], object], *, unless: Completion[Any] | None = None
    ) -> Callable[[], object]:
        """Returns a function that cancels the call, as the release of `unless` does. If this raises, nothing is set."""
        token, deadline = object(), time.monotonic() + seconds
        cancel = functools.partial(self._due.pop, token, None)
        with self._lock:
            self.start()
            self._due[token] = deadline, callback
            if deadline < self._next:
                self._next = deadline
                self._wakeup.ring()
        if unless is not None:
            unless.when(lambda: unless.released, cancel)
        return cancel

    def close(self, deadline: float) -> None:
        """The callbacks that are still set run now, so that nothing waits for ever on a deadline."""
        with self._lock:
            self._closed = True
        self._wakeup.ring()
        join(self._thread, deadline)

    def _work(self) -> None:
        while True:
            try:
                if not self._run_due():
                    return
                self._wakeup.wait(self._next - time.monotonic())
            except MemoryError:  # The deadlines are still set, and are needed more than ever.
                time.sleep(0.01)

    def _run_due(self) -> bool:
        with self._lock:
            now = math.inf if self._closed else time.monotonic()
            times = [(deadline, token) for token, (deadline, _) in self._due.copy().items()]
            self._next = min((deadline for deadline, _ in times if deadline > now), default=math.inf)
        for _, token in sorted((each for each in times if each[0] <= now), key=lambda each: each[0]):
            try:
                if entry := self._due.pop(token, None):
                    entry[1]()
            except Exception:
                _log.exception("a deadline's callback failed")
        return now != math.inf
