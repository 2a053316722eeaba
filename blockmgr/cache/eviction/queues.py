"""Queues of slots, linked through two flat arrays: 8 bytes a slot, and constant time for every change."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.eviction.slots import Slots, column, runs

OUT = -1


class Queues:
    """Owns the links of several queues of slots. Only its `EvictionOrder` calls it.

    Each queue is a ring through its own anchor, which is numbered after the slots.
    """

    def __init__(self, capacity: int, count: int) -> None:
        self._capacity = capacity
        self.newer, self._all_newer = column("i", OUT, capacity + count)
        self.older, self._all_older = column("i", OUT, capacity + count)
        self.clear()

    def clear(self) -> None:
        first = self._capacity
        self._all_newer[:first] = OUT
        self._all_newer[first:] = self._all_older[first:] = np.arange(first, len(self.newer))

    def __contains__(self, slot: int) -> bool:
        return self.newer[slot] != OUT

    def lacks(self, slots: Slots) -> NDArray[np.bool_]:
        return np.asarray(self._all_newer[slots] == OUT)

    def end(self, queue: int, newest: bool) -> int | None:
        slot = (self.older if newest else self.newer)[self._capacity + queue]
        return slot if slot < self._capacity else None

    def ends(self) -> list[tuple[int, int, int]]:
        """(queue, oldest slot, newest slot) for each queue that holds any."""
        first = self._capacity
        queues = np.flatnonzero(self._all_newer[first:] < first).tolist()
        return [(queue, self.newer[first + queue], self.older[first + queue]) for queue in queues]

    def string(self, slots: Slots) -> None:
        """Link slots that are in no queue, oldest first. Each of them must then be in a run that is appended."""
        if len(slots) > 1:
            self._all_newer[slots[:-1]] = slots[1:]
            self._all_older[slots[1:]] = slots[:-1]

    def append(self, queue: int, first: int, last: int) -> bool:
        """Add a linked run at the new end, and say whether the queue was empty."""
        newer, older, anchor = self.newer, self.older, self._capacity + queue
        before = older[first] = older[anchor]
        newer[before], newer[last], older[anchor] = first, anchor, last
        return before == anchor

    def push_oldest(self, queue: int, slot: int) -> None:
        newer, older, anchor = self.newer, self.older, self._capacity + queue
        after = newer[slot] = newer[anchor]
        older[slot] = anchor
        older[after] = newer[anchor] = slot

    def cut(self, first: int, last: int) -> None:
        """Take out a run of neighbours, if it is queued. All but its last look queued until they are forgotten."""
        newer, older = self.newer, self.older
        if (after := newer[last]) != OUT:
            before = older[after] = older[first]
            newer[before], newer[last] = after, OUT

    def forget(self, slots: Slots) -> None:
        self._all_newer[slots] = OUT

    def discard(self, slots: Slots) -> None:
        """Take out different slots. It is quickest if neighbours come together, oldest first."""
        if len(slots):
            for start, stop in runs(self._all_newer[slots[:-1]] != slots[1:]):
                self.cut(slots.item(start), slots.item(stop - 1))
            self.forget(slots)

    def members(self, queue: int) -> list[int]:
        """A queue's slots, oldest first, checking each link on the way."""
        slots: list[int] = []
        at = self._capacity + queue
        while True:
            assert self.older[self.newer[at]] == at, f"the links after {at} disagree"
            at = self.newer[at]
            if at >= self._capacity:
                return slots
            slots.append(at)
