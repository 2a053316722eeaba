"""Which held block continues which. A block is of no use without its parent, so parents outlast their children."""

from __future__ import annotations

import numpy as np

from blockmgr.cache.eviction.slots import NO_SLOT, ONE, Slots, column


class PrefixTree:
    """Owns each slot's parent and count of children. Only its `EvictionOrder` calls it."""

    def __init__(self, capacity: int) -> None:
        self.parents, self._all_parents = column("i", NO_SLOT, capacity)
        self.children, self.all_children = column("i", 0, capacity)

    def link(self, chain: Slots) -> None:
        """Record that each of these different slots continues the one before it. `NO_SLOT` is a block not held."""
        parents, slots = chain[:-1], chain[1:]
        # Only a childless block gets a parent, so no order of keys can close a cycle.
        loose = (self._all_parents[slots] == NO_SLOT) & (self.all_children[slots] == 0) & (parents | slots >= 0)
        self._all_parents[slots[loose]] = parents = parents[loose]
        np.add.at(self.all_children, parents, ONE)

    def unlink(self, slots: Slots) -> Slots:
        """Cut different slots from their parents, and return those."""
        parents = self._all_parents[slots]
        self._all_parents[slots] = NO_SLOT
        parents = parents[parents != NO_SLOT]
        np.subtract.at(self.all_children, parents, ONE)
        return np.asarray(parents, np.int64)

    def forget(self, slots: Slots | slice) -> None:
        """These are gone with all their children, and no parent that stays counts them."""
        self._all_parents[slots], self.all_children[slots] = NO_SLOT, 0

    def orphan(self, slots: Slots) -> None:
        """Cut the children of these slots loose. This scans every slot, but only where a prefix lost its middle."""
        if len(bereft := slots[self.all_children[slots] != 0]):
            self._all_parents[np.isin(self._all_parents, bereft)] = NO_SLOT
            self.all_children[bereft] = 0
