"""The keys that a manager has made lately. The shared store is searched from a request's start, and a caller may
pass only its end.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator

from blockmgr.cache.keys import KEY_BYTES, unpack_keys

_MAX_BYTES, _MAX_REQUESTS = 4 << 20, 2048


class RecentRequests:
    """Owns the keys of recent requests, if they are `wanted`. Any thread may use it."""

    def __init__(self, wanted: bool) -> None:
        self._requests: deque[bytes] = deque()
        self._wanted, self._bytes, self._lock = wanted, 0, threading.Lock()

    def note(self, keys: list[bytes]) -> None:
        if self._wanted:
            with self._lock:
                self._requests.appendleft(joined := b"".join(keys))
                self._bytes += len(joined)
                while len(self._requests) > _MAX_REQUESTS or (self._bytes > _MAX_BYTES and len(self._requests) > 1):
                    self._bytes -= len(self._requests.pop())

    def stretches(self, keys: list[bytes], stride: int) -> Iterator[tuple[int, int, list[bytes]]]:
        """Cut a layer group's keys where they stop following a request. Each piece comes with the keys before it."""
        row, requests = 0, self._requests.copy()
        while row < len(keys):
            found = ((joined, at) for joined in requests if (at := joined.find(keys[row])) >= 0)
            joined, at = next(found, (b"", 0))
            request, place = unpack_keys(joined)[stride - 1 :: stride], at // KEY_BYTES // stride
            end = row + max(common_length(request[place:], keys[row:]), 1)
            if end < len(keys) and not any(keys[end] in joined for joined in requests):
                end = len(keys)  # Nothing says that they do not follow.
            yield row, end, request[:place]
            row = end


def common_length(one: list[bytes], other: list[bytes]) -> int:
    most = min(len(one), len(other))
    return most if one[:most] == other[:most] else next(row for row in range(most) if one[row] != other[row])
