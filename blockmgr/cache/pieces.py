"""Requests that are stored in pieces, as chunked prefill and decoding do.

Each piece comes with all of its request's keys. Going through them tells the tiers that the prefix is still in use, but
costs as much for one new block as for the whole prompt. So that is done only when the request has grown by a share.
A conversation's next turn is no piece, however little it adds: it is a reuse of the whole prefix.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

from blockmgr.cache.labels import Terms

_MAX_ENDS = 1 << 15
_SHARE = 16
_SHORT = 256  # So few blocks cost less than the rest of a store.


class StoreEnds:
    """Owns the last keys of one layer group's recent stores. It is called under the cache's lock."""

    def __init__(self) -> None:
        # By how many blocks, since all keys were gone through, and on which terms that was.
        self._grown: OrderedDict[bytes, tuple[int, Terms]] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._grown

    def resume(self, keys: list[bytes], terms: Terms, is_piece: Callable[[bytes, int], bool]) -> int:
        """Record a store. Returns the row of an earlier one's end if the keys before that can be skipped, or else 0.

        `is_piece` says whether so many blocks after that end belong to its request.
        """
        last, share = len(keys) - 1, len(keys) // _SHARE if len(keys) >= _SHORT else 0
        start = next((row for row in range(last, last - share, -1) if keys[row] in self._grown), 0)
        grown, earlier = self._grown[keys[start]] if start else (share, terms)
        goes_on = start and earlier.covers(terms) and is_piece(keys[start], last - start)
        grown += max(last - start, 1) if goes_on else share
        for key in (keys[start], keys[last]) if start else keys[-1:]:
            self._grown[key] = (grown, earlier) if grown < share else (0, terms)
            self._grown.move_to_end(key)
        if len(self._grown) > _MAX_ENDS:
            self._grown.popitem(last=False)
        return start if grown < share else 0
