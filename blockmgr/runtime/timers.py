"""Deadlines, on one thread that sleeps until the next."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable

_log = logging.getLogger(__name__)


class Alarms:
    def __init__(self) -> None:
        self._due: dict[Callable[[], object], float] = {}
        self._lock = threading.RLock()  # Taken directly: Ctrl-C inside a Condition's own `with` leaves it held.
        self._changed = threading.Condition(self._lock)
        self._wake = math.inf
        self._thread: threading.Thread | None = None
        self._closed = False

    def set(self, callback: Callable[[], object], seconds: float) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="blockmgr-cache-deadlines", daemon=True)
                self._thread.start()
            self._due[callback] = deadline = time.monotonic() + seconds
            if deadline < self._wake:
                self._wake = deadline
                self._changed.notify()

    def unset(self, callback: Callable[[], object]) -> None:
        with self._lock:
            self._due.pop(callback, None)

    def close(self) -> None:
        """Those that are set still ring, but now."""
        with self._lock:
            self._closed = True
            self._changed.notify()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _work(self) -> None:
        while self._ring():
            pass

    def _ring(self) -> bool:
        with self._lock:
            if not self._closed:
                self._changed.wait(None if self._wake == math.inf else max(self._wake - time.monotonic(), 0))
            now = math.inf if self._closed else time.monotonic()
            ringing = [callback for callback, deadline in self._due.items() if deadline <= now]
            for callback in ringing:
                del self._due[callback]
            self._wake = min(self._due.values(), default=math.inf)
        for callback in ringing:
            try:
                callback()
            except Exception:
                _log.exception("a deadline's callback failed")
        return now != math.inf or bool(ringing)
