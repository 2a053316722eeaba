"""The keys that a manager has made lately. A walk needs a request's start, and a caller may pass only its end."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from blockmgr.cache.keys import KEY_BYTES, unpack_keys

_MAX_BYTES, _MAX_REQUESTS = 4 << 20, 2048


class RecentRequests:
    """Owns the keys of recent requests, each request's joined. It is used under the cache's lock."""

    def __init__(self) -> None:
        self._requests: deque[bytes] = deque()
        self._bytes = 0

    def note(self, keys: list[bytes]) -> None:
        self._requests.appendleft(joined := b"".join(keys))
        self._bytes += len(joined)
        while len(self._requests) > _MAX_REQUESTS or (self._bytes > _MAX_BYTES and len(self._requests) > 1):
            self._bytes -= len(self._requests.pop())

    def stretches(self, keys: list[bytes], stride: int) -> Iterator[tuple[int, int, list[bytes]]]:
        """Cut a layer group's keys where they stop following a request. Each row range comes with the keys before it."""
        row = 0
        while row < len(keys):
            found = ((joined, at) for joined in self._requests if (at := joined.find(keys[row])) >= 0)
            joined, at = next(found, (b"", 0))
            request, place = unpack_keys(joined)[stride - 1 :: stride], at // KEY_BYTES // stride
            following = request[place : place + len(keys) - row]
            end = len(keys)
            if following and following != keys[row : row + len(following)]:
                end = row + max(next(at for at, key in enumerate(following) if key != keys[row + at]), 1)
            elif following and row + len(following) < len(keys) and self._has(keys[row + len(following)]):
                end = row + len(following)
            yield row, end, request[:place]
            row = end

    def _has(self, key: bytes) -> bool:
        return any(key in joined for joined in self._requests)
