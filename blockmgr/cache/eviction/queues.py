"""Queues of slots, linked through two flat arrays: 8 bytes a slot, and constant time for every change."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_OUT = -1


class Queues:
    """Each queue is a ring through its own anchor, which is numbered after the slots."""

    def __init__(self, capacity: int, count: int) -> None:
        self._capacity = capacity
        self._newer = array("i", [_OUT]) * capacity + array("i", range(capacity, capacity + count))
        self._older = array("i", self._newer)

    def __contains__(self, slot: int) -> bool:
        return self._newer[slot] != _OUT

    def end(self, queue: int, newest: bool) -> int | None:
        slot = (self._older if newest else self._newer)[self._capacity + queue]
        return slot if slot < self._capacity else None

    def ends(self) -> list[tuple[int, int, int]]:
        """(queue, oldest slot, newest slot) for each queue that holds any."""
        first = self._capacity
        pairs = enumerate(zip(self._newer[first:], self._older[first:], strict=True))
        return [(queue, oldest, newest) for queue, (oldest, newest) in pairs if oldest < first]

    def extend(self, queue: int, slots: Iterable[int]) -> bool:
        """Add slots at the new end, and say whether the queue was empty."""
        newer, older, anchor = self._newer, self._older, self._capacity + queue
        before = last = older[anchor]
        for slot in slots:
            older[slot] = last
            newer[last] = slot
            last = slot
        newer[last] = anchor
        older[anchor] = last
        return before == anchor

    def push_oldest(self, queue: int, slot: int) -> None:
        newer, older, anchor = self._newer, self._older, self._capacity + queue
        after = newer[slot] = newer[anchor]
        older[slot] = anchor
        older[after] = newer[anchor] = slot

    def discard(self, slot: int) -> None:
        newer, older = self._newer, self._older
        after = newer[slot]
        if after != _OUT:
            before = older[after] = older[slot]
            newer[before] = after
            newer[slot] = _OUT

    def fill(self, queue: int, slots: NDArray[np.int64]) -> None:
        """Put `slots`, oldest first, into an empty queue."""
        ring = np.append(slots, self._capacity + queue)
        np.frombuffer(self._newer, np.intc)[ring] = np.roll(ring, -1)
        np.frombuffer(self._older, np.intc)[ring] = np.roll(ring, 1)

    def members(self, queue: int) -> list[int]:
        """A queue's slots, oldest first, checking each link on the way."""
        slots: list[int] = []
        at = self._capacity + queue
        while True:
            assert self._older[self._newer[at]] == at, f"the links after {at} disagree"
            at = self._newer[at]
            if at >= self._capacity:
                return slots
            slots.append(at)
