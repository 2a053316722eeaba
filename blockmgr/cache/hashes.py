"""Which stores under an engine's own hashes are safe after a weight update.

A hash does not say under which weights its request began, but the request's `match` shows when that was. A store is
taken if its hashes run through the end of a prompt that was first seen under the present weights, and through the end
of none that was matched earlier. The first rules out an earlier request's prompt, and the second its continuation.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

_log = logging.getLogger(__name__)

MAX_PROMPTS = 1 << 19
_CELLS = 1 << 24  # Hashes that share a cell pass for seen, which loses a store and nothing else.
_EMPTY = hash("the empty prompt, which every request continues")


class HashHistory:
    """Owns the record of the hashes that a manager has been given. It is called under the cache's lock."""

    def __init__(self) -> None:
        self._updates = 0
        self._first_seen = np.zeros(0, np.uint16)  # After how many updates, plus one.
        self._earlier: set[int] = set()
        self._present: set[int] = set()
        self._unmatched: set[int] = set()
        self._lost_track = self._warned = False

    def matched(self, hashes: Sequence[object]) -> None:
        self._present.add(self._see(hashes)[-1])
        self._limit_prompts()

    def looked_up(self, hashes: Sequence[object]) -> None:
        """Any other lookup permits no store. But unless it is of hashes seen already, a request may begin with it."""
        if hashes and not (len(self._first_seen) and self._first_seen[hash(hashes[-1]) % _CELLS]):
            self._unmatched.add(self._see(hashes)[-1])
            self._limit_prompts()

    def weights_changed(self) -> None:
        self._updates += 1
        self._lost_track |= self._updates >= np.iinfo(np.uint16).max
        self._earlier |= self._present | self._unmatched
        self._present, self._unmatched = set(), set()

    def may_store(self, hashes: Sequence[object]) -> bool:
        marks = self._see(hashes)
        ends = self._present.intersection(marks[1:])
        is_new = any(self._first_seen[end % _CELLS] > self._updates for end in ends)
        if not self._updates or (is_new and self._earlier.isdisjoint(marks) and not self._lost_track):
            return True
        if not self._warned:
            _log.warning(
                "blocks were not stored under an engine's own hashes, since their request may be from before a weight "
                "update; to have every store taken, pass what bind(hashes) returned when the request began"
            )
        self._warned = True
        return False

    def _limit_prompts(self) -> None:
        if len(self._present) + len(self._earlier) + len(self._unmatched) > MAX_PROMPTS:
            self._lost_track, self._present, self._earlier, self._unmatched = True, set(), set(), set()

    def _see(self, hashes: Sequence[object]) -> list[int]:
        if not len(self._first_seen):
            self._first_seen = np.zeros(_CELLS, np.uint16)
        cells = np.array(marks := [_EMPTY, *map(hash, hashes)]) % _CELLS
        self._first_seen[cells[self._first_seen[cells] == 0]] = min(self._updates + 1, np.iinfo(np.uint16).max)
        return marks
