"""Keeping one tenant's flood of new blocks from evicting what the others use again and again."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.eviction import BlockIndex
from blockmgr.cache.eviction.slots import Slots
from blockmgr.cache.labels import UNKNOWN_TENANT

_SHARE = 4  # At most one slot in so many is shielded.
_TURNOVERS = 32  # A reuse counts until the tier's capacity has been stored so many times.
_REVIEWS = 16  # In one turnover. Each visits every slot.
_SAMPLE = 1024
_NEVER, _ONCE = -(1 << 62), -(1 << 61)  # In place of the time of a block's last reuse.


class Shield:
    """Owns a pin on the blocks that others keep reusing, while one tenant holds most of a tier.

    It is called under the cache's lock. Unlike a cap, it leaves no room idle. Time is counted in stored blocks.
    """

    def __init__(self, index: BlockIndex, tenants: NDArray[np.uint64]) -> None:
        self._index, self._tenants = index, tenants
        self._pinned = np.zeros(index.capacity, np.bool_)
        self._reused = np.full(index.capacity, _NEVER)
        self._count = self._now = self._due = 0

    @property
    def slots(self) -> Slots:
        return np.flatnonzero(self._pinned)

    def stored(self, slots: Slots) -> None:
        self._reused[slots] = _NEVER
        self._now += len(slots)

    def reused(self, slots: Slots) -> None:
        self._reused[slots] = np.where(self._reused[slots] == _NEVER, _ONCE, self._now)

    def review(self, tenant: int, count: int) -> None:
        """Before a tenant stores so many blocks."""
        capacity, keyed = self._index.capacity, self._index.keyed
        if self._now + count < self._due or len(self._index) + count <= self._index.available // 2:
            return
        self._due = self._now + count + capacity // _REVIEWS
        if not (self._count or np.count_nonzero(self._reused > _ONCE)):
            return
        step = max(capacity // _SAMPLE, 1)
        sample = np.append(self._tenants[::step][keyed[::step]], np.full(min(count, capacity) // step, tenant, "u8"))
        largest = np.sort(sample)[len(sample) // 2] if len(sample) else tenant
        wanted = np.zeros(capacity, np.bool_)
        if largest != UNKNOWN_TENANT and 2 * step * np.count_nonzero(sample == largest) > capacity:
            others = keyed & (self._tenants != largest) & (self._tenants != UNKNOWN_TENANT)
            slots = np.flatnonzero(others & (self._reused > self._now - _TURNOVERS * capacity))
            if (over := len(slots) - capacity // _SHARE) > 0:
                slots = slots[self._reused[slots].argsort()[over:]]
            wanted[slots] = True
        self._index.pin(np.flatnonzero(wanted & ~self._pinned).data)
        self._index.unpin(np.flatnonzero(self._pinned & ~wanted).data)
        self._pinned, self._count = wanted, int(np.count_nonzero(wanted))

    def release(self, slots: Slots) -> None:
        """These slots have lost their blocks."""
        if self._count:
            self._index.unpin((pinned := slots[self._pinned[slots]]).data)
            self._pinned[pinned] = False
            self._count -= len(pinned)
