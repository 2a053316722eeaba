"""What the labels of a tier's blocks demand: that they expire, that they stay, and that no tenant has too many."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

import numpy as np

from blockmgr.cache.eviction import BlockIndex
from blockmgr.cache.eviction.slots import Slots, batch, distinct
from blockmgr.cache.labels import LABEL, UNKNOWN_TENANT, Labels
from blockmgr.cache.tiers.shield import Shield

_BATCHES = 64  # A tenant at its cap gives up this part of it at once, since finding its blocks visits every slot.
_MOST_TENANTS = 1 << 14
_NONE: Slots = np.zeros(0, np.int64)


class Retention:
    """Owns the labels of an index's slots, and a pin on each kept block. It is called under the cache's lock.

    It chooses slots, and its tier removes their blocks.
    """

    def __init__(self, index: BlockIndex, tenant_share: float, keep_share: float) -> None:
        self.labels: Labels = np.zeros(index.capacity, LABEL)
        self.tenants, self._expires, self.keep = (self.labels[name] for name in ("tenant", "expires", "keep"))
        self.kept, self.shield = 0, Shield(index, self.tenants)
        self._index, self._most_kept = index, int(keep_share * index.capacity)
        self._cap = max(int(tenant_share * index.capacity), 1)
        self._headroom: dict[int, int] = {}  # A tenant is at least so far below its cap.
        self.next_expiry = math.inf

    def reserve(self, slots: list[int], tenant: int) -> None:
        """These slots are being filled, and count as the tenant's from now on."""
        chosen = batch(slots)
        self.tenants[chosen], self._expires[chosen] = tenant, 0
        self.shield.stored(chosen)
        if tenant in self._headroom:
            self._headroom[tenant] -= len(slots)

    def recover(self, slots: Slots, labels: Labels) -> None:
        """Blocks that were found at the start, the most recently used first."""
        self.tenants[slots] = labels["tenant"]
        self.label(slots, labels)

    def label(self, slots: Slots, labels: Labels) -> list[int]:
        """Add what a store asks to what held blocks have. Returns the capped tenants that this gave more blocks."""
        self._expires[slots] = expires = np.maximum(self._expires[slots], labels["expires"])
        if len(slots):
            self.next_expiry = min(self.next_expiry, expires.item(expires.argmin()))
        if np.count_nonzero(labels["keep"]):
            kept = distinct(slots[labels["keep"] & ~self.keep[slots]])[: self._most_kept - self.kept]
            self._index.pin(kept.tolist())
            self.keep[kept] = True
            self.kept += len(kept)
        if not np.count_nonzero(unknown := self.tenants[slots] == UNKNOWN_TENANT):
            return []
        self.tenants[slots[unknown]] = owners = labels["tenant"][unknown]
        capped = list(filter(self._is_capped, np.unique(owners).tolist())) if self._cap < len(self.labels) else []
        for tenant in capped:
            self._headroom.pop(tenant, None)
        return capped

    def unkeep(self) -> list[int]:
        """Returns the slots that were kept."""
        self._unkeep(slots := np.flatnonzero(self.keep))
        return list(slots.tolist())

    def release(self, slots: Sequence[int]) -> None:
        """These slots have lost their blocks."""
        if len(slots):
            self._unkeep(chosen := batch(slots))
            self.shield.release(chosen)

    def expired(self) -> Slots:
        """The slots whose time is up. Until there may be one, this only reads the clock."""
        if (now := time.time()) < self.next_expiry:
            return _NONE
        over = self._expires <= now
        self.next_expiry = self._expires.min(initial=math.inf, where=self._index.keyed & ~over)
        return np.flatnonzero(over & self._index.keyed)

    def room(self, tenant: int, keys: list[bytes], count: int) -> int:
        """How many of `count` blocks the tenant can add without evicting any of `keys`."""
        self.shield.review(tenant, count)
        if not self._is_capped(tenant) or self._headroom.get(tenant, 0) >= count:
            return count
        own = self._count(tenant)
        needed = [slot for slot in map(self._index.slots.get, keys) if slot is not None]
        return max(min(count, self._headroom[tenant] + len(np.setdiff1d(self._index.idle(own), needed, True))), 0)

    def excess(self, tenant: int, count: int) -> Slots:
        """The tenant's slots to empty, so that it has room for `count` more."""
        if not self._is_capped(tenant) or self._headroom.get(tenant, -1) >= count:
            return _NONE
        own = self._count(tenant)
        if (over := count - self._headroom[tenant]) <= 0:
            return _NONE
        victims = self._index.oldest(self._index.idle(own), over + self._cap // _BATCHES)
        self._headroom[tenant] += len(victims)
        return victims

    def check_integrity(self) -> None:
        assert self.kept == self.keep.sum() <= self._most_kept, "the count of kept blocks is wrong"
        assert self._index.keyed[self.keep].all(), "an empty slot is kept"
        assert self.next_expiry <= self._expires[self._index.keyed].min(initial=math.inf), "a block would not expire"

    def _unkeep(self, slots: Slots) -> None:
        if self.kept:
            self._index.unpin((kept := slots[self.keep[slots]]).data)
            self.keep[kept] = False
            self.kept -= len(kept)

    def _is_capped(self, tenant: int) -> bool:
        return tenant > UNKNOWN_TENANT and self._cap < len(self.labels)

    def _count(self, tenant: int) -> Slots:
        own = self._index.taken(np.flatnonzero(self.tenants == tenant))
        if len(self._headroom) > _MOST_TENANTS:
            self._headroom.clear()
        self._headroom[tenant] = self._cap - len(own)
        return own
