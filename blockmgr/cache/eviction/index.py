"""A tier's index in memory: which key is in which slot, which slots are free or pinned, and what to evict."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from types import MappingProxyType

import numpy as np
from numpy.typing import ArrayLike

from blockmgr.cache.eviction.order import EvictionOrder
from blockmgr.errors import BlockIdError, ConfigError

POLICIES = ("adaptive", "lru")
MAX_CAPACITY = 1 << 30


class BlockIndex:
    """Slots run from 0 to `capacity` - 1. A store is `reserve`, the copy, `insert` and `unpin`."""

    def __init__(self, capacity: int, policy: str = "adaptive") -> None:
        if policy not in POLICIES:
            raise ConfigError(f"the eviction policy is {policy!r:.80}; choose {' or '.join(POLICIES)}")
        if not 0 <= capacity <= MAX_CAPACITY:
            raise ConfigError(f"a tier of {capacity} blocks is out of range; it holds up to {MAX_CAPACITY}")
        self.capacity = capacity
        self._slots: dict[bytes, int] = {}
        self._keys: list[bytes | None] = [None] * capacity
        self._pins = array("i", [0]) * capacity
        self._pinned = 0
        self._free = array("i", np.arange(capacity, dtype=np.intc)[::-1].tobytes())
        self._order = EvictionOrder(self._keys, self._pins, learn=policy == "adaptive")

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, key: object) -> bool:
        return key in self._slots

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._slots)

    @property
    def slots(self) -> Mapping[bytes, int]:
        return MappingProxyType(self._slots)

    @property
    def available(self) -> int:
        """How many slots `reserve` can give now."""
        return self.capacity - self._pinned

    def key_at(self, slot: int) -> bytes | None:
        return self._keys[slot]

    def pins(self, slot: int) -> int:
        return self._pins[slot]

    def match(self, keys: Iterable[bytes]) -> int:
        """How many leading keys are held. Changes nothing."""
        return len(list(takewhile(self._slots.__contains__, keys)))

    def touch(self, keys: Iterable[bytes]) -> None:
        """Record that one request reused these keys, given in its order. Those not held are skipped."""
        self._order.touch([slot for slot in map(self._slots.get, keys) if slot is not None])

    def reserve(self, count: int) -> tuple[list[int], list[tuple[bytes, int]]]:
        """Up to `count` slots with no key, each pinned once, and the (key, slot) pairs that were evicted for them."""
        count = max(min(count, self.available), 0)
        kept, pins = max(len(self._free) - count, 0), self._pins
        slots = self._free[kept:].tolist()[::-1]
        del self._free[kept:]
        victims = self._order.evict(count - len(slots))
        evicted = self._take_keys(victims)
        slots += victims
        for slot in slots:
            pins[slot] = 1
        self._pinned += count
        return slots, evicted

    def insert(self, keys: Sequence[bytes], slots: Sequence[int | None]) -> None:
        """Record a stored request: its whole chain of keys, and for each a reserved slot or None.

        A key that is already held keeps its slot, and the one offered for it stays without a key.
        """
        offered = [slot for slot in slots if slot is not None]
        if len(keys) != len(slots) or len(set(offered)) != len(offered):
            raise BlockIdError(f"{len(keys)} keys need as many different slots or Nones, not {slots!r:.80}")
        held, by_slot, pins, new = self._slots, self._keys, self._pins, []
        for slot in offered:
            if slot < 0 or not pins[slot] or by_slot[slot] is not None:
                raise BlockIdError(f"slot {slot} was not reserved, or already has a key")
        for key, offer in zip(keys, slots, strict=True):
            if offer is not None and key not in held:
                by_slot[offer] = key
                held[key] = offer
                new.append(offer)
        self._order.insert(new if len(new) == len(keys) else list(map(held.get, keys)), new)

    def pin(self, slots: Iterable[int]) -> None:
        """Keep held or reserved slots from being evicted or reused. Pins are counted."""
        pins = self._pins
        for slot in slots:
            if not pins[slot]:
                if self._keys[slot] is None:
                    raise BlockIdError(f"slot {slot} is free, so it cannot be pinned")
                self._pinned += 1
            pins[slot] += 1

    def unpin(self, slots: Iterable[int]) -> None:
        """Drop one pin from each slot. A slot with no key is free after its last."""
        pins, by_slot, free_before = self._pins, self._keys, len(self._free)
        released: list[int] = []
        try:
            for slot in slots:
                if not (count := pins[slot]):
                    raise BlockIdError(f"slot {slot} is not pinned")
                pins[slot] = count - 1
                if count == 1:
                    if by_slot[slot] is None:
                        self._free.append(slot)
                    else:
                        released.append(slot)
        finally:
            self._pinned -= len(released) + len(self._free) - free_before
            self._order.release(released)

    def remove(self, keys: Iterable[bytes]) -> list[tuple[bytes, int]]:
        """Drop keys, and return the (key, slot) of those that were held. A pinned slot stays pinned."""
        slots = [self._slots[key] for key in dict.fromkeys(keys) if key in self._slots]
        self._order.remove(slots)
        removed = self._take_keys(slots)
        self._free.extend(slot for slot in slots if not self._pins[slot])
        return removed

    def clear(self) -> None:
        self.remove(self._slots)

    def load(self, keys: Sequence[bytes], slots: ArrayLike) -> None:
        """Fill an empty index at once. The first key is the first to be evicted."""
        places = np.asarray(slots, np.int64)
        if len(self._free) != self.capacity:
            raise BlockIdError("only an empty index can be loaded")
        free = np.ones(self.capacity, bool)
        free[places[(places >= 0) & (places < self.capacity)]] = False
        numbers = places.tolist()
        self._slots.update(zip(keys, numbers, strict=False))
        if not len(keys) == len(numbers) == len(self._slots) == self.capacity - np.count_nonzero(free):
            self._slots.clear()
            raise BlockIdError(f"a load needs different keys, each in its own slot below {self.capacity}")
        by_slot = self._keys
        for slot, key in zip(numbers, keys, strict=True):
            by_slot[slot] = key
        self._free = array("i", np.flatnonzero(free)[::-1].astype(np.intc).tobytes())
        self._order.load(places)

    def check_integrity(self) -> None:
        """Raise AssertionError if the index contradicts itself. Takes time in proportion to the capacity."""
        by_slot = {key: slot for slot, key in enumerate(self._keys) if key is not None}
        assert by_slot == self._slots and len(by_slot) + self._keys.count(None) == self.capacity, "keys disagree"
        idle = [slot for slot, key in enumerate(self._keys) if key is None and not self._pins[slot]]
        assert sorted(self._free) == idle, "the free list is not the slots without a key or a pin"
        assert self._pinned == sum(pins > 0 for pins in self._pins), "the count of pinned slots is wrong"
        self._order.check_integrity()

    def _take_keys(self, slots: list[int]) -> list[tuple[bytes, int]]:
        held, by_slot, taken = self._slots, self._keys, []
        for slot in slots:
            key = by_slot[slot]
            assert key is not None
            del held[key]
            by_slot[slot] = None
            taken.append((key, slot))
        return taken
