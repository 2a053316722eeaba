"""The order in which held blocks leave: leaves of the prefix tree only, the least worth keeping first."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.eviction.ghosts import Ghosts
from blockmgr.cache.eviction.queues import Queues
from blockmgr.cache.eviction.reuse import KINDS, LAST_BLOCK, ReuseModel, first_kind, next_kind
from blockmgr.cache.eviction.tree import NO_PARENT, PrefixTree

# A stamp is the model's tick and, in the low bits, the number of the call within that tick.
_CALL_BITS = 28
_IN_USE = -1


class EvictionOrder:
    """One queue by age for each kind of block. Without learning there is one kind, which makes it LRU.

    A held block is *in use* (pinned since its last use, so not yet ageing), *queued*, or *parked*: it came up for
    eviction while pinned or a parent, and is queued again when it is neither.
    """

    def __init__(self, keys: Sequence[bytes | None], pins: array[int], *, learn: bool) -> None:
        capacity = len(keys)
        self._keys, self._pins = keys, pins
        self._tree = PrefixTree(capacity)
        self._queues = Queues(capacity, KINDS if learn else 1)
        self._model = ReuseModel(capacity)
        self._ghosts = Ghosts(capacity, self._model) if learn else None
        self._kinds = bytearray(capacity)
        self._counted = bytearray(capacity)  # touched, so the store that follows is not a second reuse
        self._stamps = array("q", [_IN_USE]) * capacity
        self._stamp = 0
        self._victims: tuple[int, bool, int] | None = None  # the queue being drained, from its new end?, the stamp

    def touch(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._use(slot, reused=True, like=None)
            self._counted[slot] = True
        self.release(slots)

    def insert(self, chain: Sequence[int | None], new: set[int]) -> None:
        """Record a stored request. `chain` has the slot of each of its blocks, and `new` those that were not held."""
        held = [slot for slot in chain if slot is not None]
        self._tree.link(chain)
        like = self._classify(held, new)
        now = self._model.now
        for slot in held:
            if slot not in new:
                # A request stored in pieces repeats its prefix within moments. That is not reuse.
                reused = not self._counted[slot] and 0 <= self._stamps[slot] >> _CALL_BITS < now
                self._use(slot, reused=reused, like=like)
            self._counted[slot] = False
        if self._ghosts is not None:
            self._model.advance(len(new))
        self.release(held)

    def release(self, slots: Sequence[int]) -> None:
        """Queue those of a chain's held slots that are not pinned, its tail as the oldest."""
        pins, stamps, kinds, queues, begin = self._pins, self._stamps, self._kinds, self._queues, self._model.begin
        tick = self._model.now << _CALL_BITS
        stamp = self._stamp = min(max(self._stamp + 1, tick), tick + (1 << _CALL_BITS) - 1)
        for slot in reversed(slots):
            if pins[slot]:
                continue
            if stamps[slot] == _IN_USE:
                stamps[slot] = stamp
                begin(kinds[slot])
                queues.push_newest(kinds[slot], slot)
            else:
                self._unpark(slot)
        self._victims = None

    def evict(self) -> int:
        """Give up one unpinned block. There must be one."""
        queues, stamps = self._queues, self._stamps
        while True:
            queue, newest, stamp = self._victims = self._victims or self._choose()
            slot = queues.end(queue, newest)
            if slot is None or stamps[slot] != stamp:
                self._victims = None
                continue
            queues.discard(slot)
            if not self._pins[slot] and not self._tree.children[slot]:
                break
        key = self._keys[slot]
        if self._ghosts is None or key is None:
            self._model.end(queue, stamp >> _CALL_BITS, reused=False)
        else:
            self._ghosts.add(key, queue, stamp >> _CALL_BITS)
        stamps[slot] = _IN_USE
        if (parent := self._tree.unlink(slot)) != NO_PARENT:
            self._unpark(parent)
        return slot

    def remove(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._use(slot, reused=False, like=None)
        self._cut(slots)
        self._tree.orphan(slots)

    def load(self, slots: NDArray[np.int64]) -> None:
        self.release(())
        np.frombuffer(self._stamps, np.int64)[slots] = self._stamp
        np.frombuffer(self._kinds, np.uint8)[slots] = 0
        self._queues.fill(0, slots)
        self._model.begin(0, len(slots))

    def check_integrity(self) -> None:
        queued = {slot: queue for queue, _, _ in self._queues.ends() for slot in self._queues.members(queue)}
        children = [0] * len(self._keys)
        for slot, key in enumerate(self._keys):
            parent, stamp = self._tree.parents[slot], self._stamps[slot]
            assert (slot in queued) == (slot in self._queues), f"slot {slot} is linked, but in no queue"
            if key is None:
                assert slot not in queued and parent == NO_PARENT and stamp == _IN_USE, f"empty slot {slot} is ordered"
                continue
            assert stamp != _IN_USE or (self._pins[slot] and slot not in queued), f"slot {slot} does not age"
            assert queued.get(slot, self._kinds[slot]) == self._kinds[slot], f"slot {slot} is in the wrong queue"
            assert slot in queued or self._pins[slot] or self._tree.children[slot], f"slot {slot} can never leave"
            if parent != NO_PARENT:
                assert self._keys[parent] is not None, f"the parent of slot {slot} is gone"
                children[parent] += 1
        assert children == list(self._tree.children), "the counts of children are wrong"

    def _use(self, slot: int, *, reused: bool, like: int | None) -> None:
        stamp, kind = self._stamps[slot], self._kinds[slot]
        if stamp != _IN_USE:
            self._model.end(kind, stamp >> _CALL_BITS, reused=reused)
            self._stamps[slot] = _IN_USE
            self._queues.discard(slot)
        if self._ghosts is not None:
            self._kinds[slot] = next_kind(kind, reused=reused, like=like)

    def _classify(self, held: Sequence[int], new: set[int]) -> int:
        """Give each new block its kind, and return the kind of those never seen before."""
        if self._ghosts is None:
            return 0
        keys, kinds, pop = self._keys, self._kinds, self._ghosts.pop
        ghosts = {slot: pop(keys[slot] or b"") for slot in held if slot in new} if len(new) else {}
        like = first_kind(sum(ghost is None for ghost in ghosts.values()))
        for slot, ghost in ghosts.items():
            if ghost is None:
                kinds[slot] = LAST_BLOCK if slot == held[-1] else like
            else:
                self._model.end(*ghost, reused=True)
                kinds[slot] = next_kind(ghost[0], reused=True, like=like)
        return like

    def _choose(self) -> tuple[int, bool, int]:
        """The end of a queue that is worth least, and of equals the oldest."""
        if not (ends := self._queues.ends()):
            # All that is left are parents of pinned blocks. Room comes before order.
            self._cut(np.flatnonzero(np.frombuffer(self._pins, np.intc)).tolist())
            ends = self._queues.ends()
        stamps, worth = self._stamps, self._model.worth
        options = []
        for queue, oldest, newest in ends:
            options.append((worth(queue, stamps[oldest] >> _CALL_BITS), stamps[oldest], False, queue))
            if NEWEST:
                options.append((worth(queue, stamps[newest] >> _CALL_BITS) * NEWEST, stamps[newest], True, queue))
        _, stamp, from_newest, queue = min(options)
        return queue, from_newest, stamp

    def _cut(self, slots: Iterable[int]) -> None:
        for parent in [self._tree.unlink(slot) for slot in slots]:
            if parent != NO_PARENT:
                self._unpark(parent)

    def _unpark(self, slot: int) -> None:
        queues, stamps = self._queues, self._stamps
        if slot in queues or self._pins[slot] or self._tree.children[slot] or stamps[slot] == _IN_USE:
            return
        queue = self._kinds[slot]
        oldest, newest = queues.end(queue, False), queues.end(queue, True)
        if oldest is None or newest is None or stamps[slot] - stamps[oldest] <= stamps[newest] - stamps[slot]:
            queues.push_oldest(queue, slot)
        else:
            queues.push_newest(queue, slot)


NEWEST = 1.0
