"""How many of one copy's requests are at the disk at once."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

_AT_ONCE = 2
_PATIENCE_SECONDS = 0.1


class IoDepthLimiter:
    """Keeps two of one copy's requests at the disk at once, unless they are slow. The copy's workers share it.

    A disk ends all that it holds at about the same time. Without a limit every worker would then digest at once, while
    the disk stood idle. Whoever ends a request posts the next, whose own thread might have to wait for a core.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._posted = 0
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    @contextlib.contextmanager
    def take(self, post: Callable[[], Any]) -> Iterator[Any]:
        """Gives what `post` returned, on whichever thread it ran. The turn lasts for the block."""
        outcome: Future[Any] = Future()
        with self._lock:
            self._waiting.append((post, outcome))
        self._post_next()
        if not wait([outcome], _PATIENCE_SECONDS).done:
            self._post_next(overdue=(post, outcome))
        try:
            yield outcome.result()
        finally:
            with self._lock:
                self._posted -= 1
            self._post_next()

    def _post_next(self, overdue: tuple[Callable[[], Any], Future[Any]] | None = None) -> None:
        with self._lock:
            due = overdue or (self._waiting[0] if self._waiting and self._posted < _AT_ONCE else None)
            if due is None or due not in self._waiting:
                return
            self._waiting.remove(due)
            self._posted += 1
        post, outcome = due
        try:
            outcome.set_result(post())
        except Exception as error:
            outcome.set_exception(error)
