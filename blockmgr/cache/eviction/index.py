"""A tier's index in memory: which key is in which slot, which slots are free or pinned, and what to evict."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat, takewhile

import numpy as np
from numpy.typing import ArrayLike, NDArray

from blockmgr.cache.eviction.order import EvictionOrder
from blockmgr.cache.eviction.slots import NO_SLOT, ONE, Slots, batch, column, distinct
from blockmgr.errors import BlockIdError, ConfigError

POLICIES = ("adaptive", "lru")
MAX_CAPACITY = 1 << 30
_FEW = 8  # For so many slots, as in a decode step, a loop is several times faster than NumPy.
_NO_SLOTS = batch(())


class BlockIndex:
    """Owns the keys, pins and eviction order of some slots. Any thread calls it, under its owner's lock.

    Slots run from 0 to `capacity` - 1. A store is `reserve`, the copy, `insert` and `unpin`. `clock` has any unit.
    """

    def __init__(self, capacity: int, policy: str = "adaptive", clock: Callable[[], float] = time.monotonic) -> None:
        if policy not in POLICIES:
            raise ConfigError(f"the eviction policy is {policy!r:.80}; choose {' or '.join(POLICIES)}")
        if not 0 <= capacity <= MAX_CAPACITY:
            raise ConfigError(f"a tier of {capacity} blocks is out of range; it holds up to {MAX_CAPACITY}")
        self.capacity = capacity
        self._slots: dict[bytes, int] = {}
        self._keys = [b""] * capacity
        self._keyed = np.zeros(capacity, np.bool_)
        self._pins, self._all_pins = column("i", 0, capacity)
        self._pinned = 0
        self._free = array("i", np.arange(capacity, dtype=np.intc)[::-1].tobytes())
        self._order = EvictionOrder(self._keys, self._pins, clock, learn=policy == "adaptive")

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, key: object) -> bool:
        return key in self._slots

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._slots)

    @property
    def slots(self) -> Mapping[bytes, int]:
        return self._slots

    @property
    def available(self) -> int:
        """How many slots `reserve` can give now."""
        return self.capacity - self._pinned

    @property
    def keyed(self) -> NDArray[np.bool_]:
        """For each slot, whether it has a key."""
        return self._keyed

    def taken(self, slots: Slots) -> Slots:
        """Those that are not free."""
        return slots.compress(self._keyed[slots] | (self._all_pins[slots] != 0))

    def idle(self, slots: Slots) -> Slots:
        """Those that could be evicted."""
        return slots.compress(self._keyed[slots] & (self._all_pins[slots] == 0))

    def oldest(self, slots: Slots, count: int) -> Slots:
        """Up to `count` of some idle slots: the least recently used, and a prefix's last blocks before its first."""
        return self._order.oldest(slots, count)

    def key_at(self, slot: int) -> bytes | None:
        return self._keys[slot] or None

    def pins(self, slot: int) -> int:
        return self._pins[slot]

    def match(self, keys: Iterable[bytes]) -> int:
        """How many leading keys are held. Changes nothing."""
        return len(list(takewhile(self._slots.__contains__, keys)))

    def touch(self, keys: Iterable[bytes]) -> Slots:
        """Record that one request reused these keys, given in its order. Returns the slots of those that are held."""
        slots = batch(list(map(self._slots.get, keys, repeat(NO_SLOT))))
        self._order.touch(slots := distinct(slots[slots != NO_SLOT]))
        return slots

    def is_piece(self, parent: bytes, count: int) -> bool:
        """Whether so many new blocks would count as part of the request that stored `parent`, or that is not held."""
        if count != 1:  # Only then does the time matter.
            self._order.advance(0)
        return parent not in self._slots or self._order.is_piece(self._slots[parent], count)

    def reserve(self, count: int) -> tuple[list[int], list[tuple[bytes, int]]]:
        """Up to `count` slots with no key, each pinned once, and the (key, slot) pairs that were evicted for them."""
        count = max(min(count, self.available), 0)
        kept = max(len(self._free) - count, 0)
        slots = self._free[kept:].tolist()[::-1]
        del self._free[kept:]
        victims = self._order.evict(count - len(slots)) if len(slots) < count else []
        evicted = self._take_keys(victims)
        slots += victims
        self._all_pins[slots[0] if count == 1 else batch(slots)] = 1
        self._pinned += count
        return slots, evicted

    def insert(self, keys: Sequence[bytes], slots: Sequence[int | None]) -> Slots:
        """Record a stored request: its whole chain of keys, and for each a reserved slot or None.

        A key that is already held keeps its slot, and the one offered for it stays without a key. Returns the slots
        that the request has reused without a `touch`.
        """
        if len(keys) == len(slots) == 2 and slots[0] is None and slots[1] is not None and self._extend(keys, slots[1]):
            return _NO_SLOTS
        offers = batch([NO_SLOT if slot is None else slot for slot in slots])
        given = offers != NO_SLOT
        offered = offers[given]
        if len(keys) != len(slots) or len(distinct(offered)) != len(offered):
            raise BlockIdError(f"{len(keys)} keys need as many different slots or Nones, not {slots!r:.80}")
        if len(wrong := offered[(self._all_pins[offered] == 0) | self._keyed[offered]]):
            raise BlockIdError(f"slot {wrong[0]} was not reserved, or already has a key")
        held, by_slot, before = self._slots, self._keys, len(self._slots)
        for key, slot in zip(keys, slots, strict=True):
            if slot is not None and held.setdefault(key, slot) is slot:
                by_slot[slot] = key
        chain, fresh = offers, given
        if len(held) - before < len(keys):
            chain = batch(list(map(held.get, keys, repeat(NO_SLOT))))
            fresh = given & (chain == offers)
            if len(distinct(known := chain[chain != NO_SLOT])) < len(known):
                chain = _once(chain, fresh)
            keys = list(compress(keys, fresh.tolist()))
        self._keyed[chain[fresh]] = True
        return self._order.insert(chain, fresh, keys)

    def pin(self, slots: Sequence[int]) -> None:
        """Keep held or reserved slots from being evicted or reused. Pins are counted."""
        if len(slots) <= _FEW and all(self._pins[slot] or self._keys[slot] for slot in slots):
            for slot in slots:
                self._pinned += not self._pins[slot]
                self._pins[slot] += 1
            return
        chosen = batch(slots)
        idle = chosen[self._all_pins[chosen] == 0]
        if np.count_nonzero(self._keyed[idle]) < len(idle):
            raise BlockIdError(f"slot {idle[~self._keyed[idle]][0]} is free, so it cannot be pinned")
        self._pinned += len(distinct(idle))
        np.add.at(self._all_pins, chosen, ONE)

    def unpin(self, slots: Sequence[int]) -> None:
        """Drop one pin from each slot. A slot with no key is free after its last."""
        if len(slots) <= _FEW and len(set(slots)) == len(slots) and all(map(self._pins.__getitem__, slots)):
            for slot in slots:
                self._pins[slot] -= 1
            last = [slot for slot in slots if not self._pins[slot]]
            self._pinned -= len(last)
            self._free.extend(slot for slot in last if not self._keys[slot])
            if ageing := [slot for slot in last if self._keys[slot]]:
                self._order.release(batch(ageing))
            return
        np.subtract.at(self._all_pins, chosen := batch(slots), ONE)
        left = self._all_pins[chosen]
        if np.count_nonzero(left < 0):
            np.add.at(self._all_pins, chosen, ONE)
            raise BlockIdError(f"slot {chosen[left < 0][0]} is not pinned")
        idle = distinct(chosen[left == 0])
        self._pinned -= len(idle)
        if len(released := idle[keyed := self._keyed[idle]]) < len(idle):
            self._free.extend(idle[~keyed].tolist())
        self._order.release(released)

    def remove(self, keys: Iterable[bytes]) -> list[tuple[bytes, int]]:
        """Drop keys, and return the (key, slot) of those that were held. A pinned slot stays pinned."""
        slots = [self._slots[key] for key in dict.fromkeys(keys) if key in self._slots]
        self._order.remove(batch(slots))
        removed = self._take_keys(slots)
        self._free.extend(slot for slot in slots if not self._pins[slot])
        return removed

    def clear(self) -> Callable[[], None]:
        """Drop every key at once. Returns what frees their memory bit by bit, which needs no lock."""

        def free() -> None:
            while slots:
                slots.popitem()
            while keys:
                del keys[-4096:]

        slots, keys, self._slots, self._keys = self._slots, self._keys, {}, [b""] * self.capacity
        self._keyed.fill(False)
        self._free = array("i", np.flatnonzero(self._all_pins == 0)[::-1].astype(np.intc).tobytes())
        self._order.clear(self._keys)
        return free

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
        self._keyed[places] = True
        self._order.load(places)

    def check_integrity(self) -> None:
        """Raise AssertionError if the index contradicts itself. Takes time in proportion to the capacity."""
        by_slot = {key: slot for slot, key in enumerate(self._keys) if key}
        assert by_slot == self._slots and len(by_slot) + self._keys.count(b"") == self.capacity, "keys disagree"
        assert self._keyed.tolist() == list(map(bool, self._keys)), "the marks of slots with keys are wrong"
        idle = [slot for slot, key in enumerate(self._keys) if not key and not self._pins[slot]]
        assert sorted(self._free) == idle, "the free list is not the slots without a key or a pin"
        assert self._pinned == sum(pins > 0 for pins in self._pins), "the count of pinned slots is wrong"
        self._order.check_integrity()

    def _extend(self, keys: Sequence[bytes], slot: int) -> bool:
        """`insert` for a decoded block after its pinned parent, without NumPy. Says whether that is what it is."""
        parent, key = self._slots.get(keys[0]), keys[1]
        if parent is None or key in self._slots or self._keys[slot] or not (self._pins[slot] and self._pins[parent]):
            return False
        if piece := self._order.is_piece(parent, 1):
            self._slots[key], self._keys[slot], self._keyed[slot] = slot, key, True
            self._order.extend(parent, slot, key)
        return piece

    def _take_keys(self, slots: list[int]) -> list[tuple[bytes, int]]:
        if not slots:
            return []
        held, by_slot = self._slots, self._keys
        taken = [(by_slot[slot], slot) for slot in slots]
        for key, slot in taken:
            del held[key]
            by_slot[slot] = b""
        self._keyed[batch(slots)] = False
        return taken


def _once(chain: Slots, fresh: NDArray[np.bool_]) -> Slots:
    """A repeated key counts where it was given its slot, or else where it comes first."""
    places = {slot: at for at, slot in reversed(list(enumerate(chain.tolist())))}
    places.update(zip(chain[fresh].tolist(), np.flatnonzero(fresh).tolist(), strict=True))
    once = np.full_like(chain, NO_SLOT)
    once[list(places.values())] = list(places)
    return once
