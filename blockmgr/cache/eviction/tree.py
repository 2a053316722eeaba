"""Which held block continues which. A block is of no use without its parent, so parents outlast their children."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np

NO_PARENT = -1


class PrefixTree:
    def __init__(self, capacity: int) -> None:
        self.parents = array("i", [NO_PARENT]) * capacity
        self.children = array("i", [0]) * capacity

    def link(self, chain: Sequence[int | None]) -> None:
        """Record that each slot continues the one before it. None stands for a block that is not held."""
        parents, children = self.parents, self.children
        parent = None
        for slot in chain:
            # Only a childless block gets a parent, so no order of keys can close a cycle.
            if slot is not None and parent not in (None, slot) and parents[slot] == NO_PARENT and not children[slot]:
                assert parent is not None
                parents[slot] = parent
                children[parent] += 1
            parent = slot

    def unlink(self, slot: int) -> int:
        """Cut a slot from its parent, and return that parent."""
        parent = self.parents[slot]
        if parent != NO_PARENT:
            self.parents[slot] = NO_PARENT
            self.children[parent] -= 1
        return parent

    def orphan(self, slots: Sequence[int]) -> None:
        """Cut the children of these slots loose. This scans every slot, but only where a prefix lost its middle."""
        if bereft := [slot for slot in slots if self.children[slot]]:
            parents = np.frombuffer(self.parents, np.intc)
            parents[np.isin(parents, bereft)] = NO_PARENT
            np.frombuffer(self.children, np.intc)[bereft] = 0
