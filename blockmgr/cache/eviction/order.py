"""The order in which held blocks leave: leaves of the prefix tree only, the least worth keeping first."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterable, Sequence
from itertools import groupby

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
        # A heap of the queues' ends, as (worth, stamp, is the new end, queue). It is made anew in each tick.
        self._ends: list[tuple[float, int, bool, int]] = []

    def touch(self, slots: Sequence[int]) -> None:
        self._use(slots, reused=True)
        for slot in slots:
            self._counted[slot] = True
        self.release(slots)

    def insert(self, chain: Sequence[int | None], new: Sequence[int]) -> None:
        """Record a stored request. `chain` has the slot of each of its blocks, and `new` those that were not held."""
        held, counted = [slot for slot in chain if slot is not None], self._counted
        self._tree.link(chain)
        like = self._classify(new, held[-1]) if new else first_kind(0)
        if len(new) < len(held):
            # A request stored in pieces repeats its prefix within the tick. That is not reuse.
            fresh, stamps, tick = set(new), self._stamps, self._model.now << _CALL_BITS
            old = [slot for slot in held if slot not in fresh]
            self._use([slot for slot in old if not counted[slot] and _IN_USE < stamps[slot] < tick], reused=True)
            self._use(old, reused=False, like=like)
        for slot in held:
            counted[slot] = False
        if self._ghosts is not None:
            self._model.advance(len(new))
        self.release(held)

    def release(self, slots: Sequence[int]) -> None:
        """Queue those of a chain's held slots that are not pinned, its tail as the oldest."""
        pins, stamps = self._pins, self._stamps
        unpinned = dict.fromkeys([slot for slot in reversed(slots) if not pins[slot]])
        used = [slot for slot in unpinned if stamps[slot] == _IN_USE]
        stamp = self._next_stamp()
        for queue, group in groupby(used, self._kinds.__getitem__):
            run = list(group)
            for slot in run:
                stamps[slot] = stamp
            self._model.begin(queue, len(run))
            if self._queues.extend(queue, run):
                self._offer(queue, False)
            self._offer(queue, True)
        if len(used) < len(unpinned):
            for slot in unpinned:
                self._unpark(slot)

    def evict(self, count: int) -> list[int]:
        """Give up `count` unpinned blocks. There must be as many."""
        victims: list[int] = []
        while len(victims) < count:
            _, stamp, newest, queue = self._least()
            leaves = self._drain(queue, newest, stamp, count - len(victims))
            if self._ghosts is None:
                self._model.end(queue, stamp >> _CALL_BITS, len(leaves), reused=False)
            else:
                self._ghosts.add([self._keys[slot] or b"" for slot in leaves], queue, stamp >> _CALL_BITS)
            victims += leaves
        return victims

    def remove(self, slots: Sequence[int]) -> None:
        self._use(slots, reused=False)
        self._cut(slots)
        self._tree.orphan(slots)

    def load(self, slots: NDArray[np.int64]) -> None:
        self._ends.clear()
        np.frombuffer(self._stamps, np.int64)[slots] = self._next_stamp()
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

    def _use(self, slots: Sequence[int], *, reused: bool, like: int | None = None) -> None:
        """Take slots out of the queues and end the model's watch of them, a run of equals at a time."""
        stamps, kinds, discard = self._stamps, self._kinds, self._queues.discard
        for (stamp, kind), group in groupby(dict.fromkeys(slots), lambda slot: (stamps[slot], kinds[slot])):
            run = list(group)
            following = 0 if self._ghosts is None else next_kind(kind, reused=reused, like=like)
            for slot in run:
                kinds[slot] = following
            if stamp != _IN_USE:
                self._model.end(kind, stamp >> _CALL_BITS, len(run), reused=reused)
                for slot in run:
                    stamps[slot] = _IN_USE
                    discard(slot)

    def _classify(self, new: Sequence[int], last: int) -> int:
        """Give each new block its kind, and return the kind of those never seen before."""
        if self._ghosts is None:
            return 0
        kinds = self._kinds
        ghosts = self._ghosts.pop([self._keys[slot] or b"" for slot in new])
        like = first_kind(ghosts.count(None))
        for slot, ghost in zip(new, ghosts, strict=True):
            kinds[slot] = like if ghost is None else next_kind(ghost, reused=True, like=like)
        if new[-1] == last and ghosts[-1] is None:
            kinds[last] = LAST_BLOCK
        return like

    def _next_stamp(self) -> int:
        tick = self._model.now << _CALL_BITS
        if self._stamp < tick or len(self._ends) > 8 * KINDS:
            self._ends.clear()
        self._stamp = min(max(self._stamp + 1, tick), tick + (1 << _CALL_BITS) - 1)
        return self._stamp

    def _least(self) -> tuple[float, int, bool, int]:
        """The end of a queue that is worth least, and of equals the oldest."""
        ends, queues = self._ends, self._queues
        while ends:
            _, stamp, newest, queue = ends[0]
            slot = queues.end(queue, newest)
            if slot is not None and self._stamps[slot] == stamp:
                return ends[0]
            heapq.heappop(ends)
            self._offer(queue, newest)
        if not queues.ends():
            # All that is left are parents of pinned blocks. Room comes before order.
            self._cut(np.flatnonzero(np.frombuffer(self._pins, np.intc)).tolist())
        for queue, oldest, youngest in queues.ends():
            ends += self._rate(queue, False, oldest), self._rate(queue, True, youngest)
        heapq.heapify(ends)
        return ends[0]

    def _rate(self, queue: int, newest: bool, slot: int) -> tuple[float, int, bool, int]:
        stamp = self._stamps[slot]
        return self._model.worth(queue, stamp >> _CALL_BITS), stamp, newest, queue

    def _offer(self, queue: int, newest: bool) -> None:
        if self._ends and (slot := self._queues.end(queue, newest)) is not None:
            heapq.heappush(self._ends, self._rate(queue, newest, slot))

    def _drain(self, queue: int, newest: bool, stamp: int, most: int) -> list[int]:
        """Take leaves with this stamp from one end of a queue, and park the other blocks on the way."""
        queues, stamps, pins, kinds = self._queues, self._stamps, self._pins, self._kinds
        parents, children = self._tree.parents, self._tree.children
        leaves: list[int] = []
        discard = queues.discard
        while most and (slot := queues.end(queue, newest)) is not None and stamps[slot] == stamp:
            discard(slot)
            while not pins[slot] and not children[slot]:
                leaves.append(slot)
                most -= 1
                stamps[slot] = _IN_USE
                parent, parents[slot] = parents[slot], NO_PARENT
                if parent == NO_PARENT:
                    break
                children[parent] -= 1
                if not most or stamps[parent] != stamp or kinds[parent] != queue:
                    self._unpark(parent)
                    break
                slot = parent
                discard(slot)
        return leaves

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
            self._offer(queue, False)
        else:
            queues.extend(queue, [slot])
            self._offer(queue, True)
