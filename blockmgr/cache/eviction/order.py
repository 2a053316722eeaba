"""The order in which held blocks leave: leaves of the prefix tree only, the least worth keeping first."""

from __future__ import annotations

import heapq
from array import array
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.eviction.ghosts import Ghosts
from blockmgr.cache.eviction.kinds import FIRST_KIND, KINDS, LAST_BLOCK, SHAPES, SIZES, histories_after, size_of
from blockmgr.cache.eviction.queues import OUT, Queues
from blockmgr.cache.eviction.reuse import ReuseModel
from blockmgr.cache.eviction.slots import NO_SLOT, Slots, batch, column, runs
from blockmgr.cache.eviction.tree import PrefixTree

# A stamp is the model's tick and, in the low bits, the number of the call within that tick.
_CALL_BITS = 28
_IN_USE = -1
_KNOWN = 4  # A request with over so many known blocks for each new one continues a conversation.

# Worth, stamp, whether the blocks can have children in their own request, whether it is the new end, and the queue.
_End = tuple[float, int, bool, bool, int]


class EvictionOrder:
    """Owns one queue by age for each kind of block. Only its `BlockIndex` calls it.

    Without learning there is one kind, which makes it LRU.

    A held block is *in use* (pinned since its last use, so not yet ageing), *queued*, or *parked*: it came up for
    eviction while pinned or a parent, and is queued again when it is neither. A batch names no slot twice.
    """

    def __init__(self, keys: Sequence[bytes], pins: array[int], clock: Callable[[], float], *, learn: bool) -> None:
        capacity = len(keys)
        self._keys, self._pins, self._all_pins = keys, pins, np.frombuffer(pins, np.intc)
        self._tree = PrefixTree(capacity)
        self._queues = Queues(capacity, KINDS if learn else 1)
        self._model = ReuseModel(capacity, clock)
        self._ghosts = Ghosts(capacity, self._model) if learn else None
        self._kinds, self._all_kinds = column("B", 0, capacity)
        self._histories, self._all_histories = column("B", 0, capacity)
        self._counted = np.zeros(capacity, np.bool_)  # touched, so the store that follows is not a second reuse
        self._stamps, self._all_stamps = column("q", _IN_USE, capacity)
        self._stamp = 0
        # A heap of the queues' ends. It is made anew in each tick.
        self._ends: list[_End] = []

    def advance(self, blocks: int) -> None:
        """Read the clock, as so many blocks are stored."""
        if self._ghosts is not None and self._model.advance(blocks):
            self._ends.clear()

    def touch(self, slots: Slots) -> None:
        self.advance(0)
        self._use(slots, reused=True)
        self._label(slots, self._all_kinds[slots] % SIZES)
        self._counted[slots] = True
        self.release(slots)

    def insert(self, chain: Slots, fresh: NDArray[np.bool_], keys: Sequence[bytes]) -> Slots:
        """As `BlockIndex.insert`. `chain` has each block's slot or `NO_SLOT`; `keys` are those of the `fresh` ones."""
        present = chain != NO_SLOT
        held: Slots = chain[present]
        if not len(held):
            return held
        self.advance(len(keys))
        old = chain[present & ~fresh] if len(keys) < len(held) else held[:0]
        piece = len(old) > 0 and self.is_piece(old.item(-1), len(keys))
        self._tree.link(chain)
        unloaded: Slots = old[:0] if piece and keys else old[~self._counted[old]]
        if len(unloaded) and not piece:
            # Requests that are stored within one tick overlap. That is not reuse.
            self._use(unloaded[self._all_stamps[unloaded] < self._model.now << _CALL_BITS], reused=True)
        self._use(old, reused=False)
        self._classify(held, old, chain[fresh], keys, piece=piece)
        self._counted[held] = False
        self.release(held)
        return unloaded

    def extend(self, parent: int, slot: int, key: bytes) -> None:
        """What `insert` does for a piece of one block, while it and its parent are pinned."""
        self.advance(1)
        self._tree.parents[slot], self._tree.children[parent], self._counted[slot] = parent, 1, False
        if (stamp := self._stamps[parent]) != _IN_USE:
            self._model.end(self._kinds[parent], stamp >> _CALL_BITS, 1, reused=False)
            self._stamps[parent] = _IN_USE
            self._queues.cut(parent, parent)
        if self._ghosts is not None:
            ghost, history = self._ghosts.pop([key]), self._histories[parent]
            size = max(size_of(1 - len(ghost)), self._kinds[parent] % SIZES)
            self._kinds[parent] = FIRST_KIND.item(history) + size
            self._histories[slot] = history = ghost.get(0, history)
            kind = FIRST_KIND.item(history)
            self._kinds[slot] = (kind if ghost else kind - kind % SHAPES + LAST_BLOCK) + size
        self._next_stamp()

    def is_piece(self, parent: int, count: int) -> bool:
        """Whether new blocks belong to the request that stored their parent, as a decode step or a prefill's chunk."""
        if self._counted[parent] or self._tree.children[parent]:
            return False
        stamp = self._stamps[parent]
        return count == 1 or stamp == _IN_USE or self._model.now - (stamp >> _CALL_BITS) <= 1

    def release(self, slots: Slots) -> None:
        """Queue those of a chain's held slots that are not pinned, its tail as the oldest."""
        stamp = self._next_stamp()
        if not len(unpinned := slots[self._all_pins[slots] == 0][::-1]):
            return
        if len(used := unpinned[self._all_stamps[unpinned] == _IN_USE]):
            self._all_stamps[used], kinds = stamp, self._all_kinds[used]
            self._queues.string(used)
            for start, stop in runs(kinds[1:] != kinds[:-1]):
                self._model.begin(queue := kinds.item(start), stop - start)
                if self._queues.append(queue, used.item(start), used.item(stop - 1)):
                    self._offer(queue, False)
                self._offer(queue, True)
        if len(used) < len(unpinned):
            self._unpark_all(unpinned)

    def evict(self, count: int) -> list[int]:
        """Give up `count` unpinned blocks. There must be as many."""
        victims: list[int] = []
        while len(victims) < count:
            _, stamp, _, newest, queue = self._least()
            if not (leaves := self._drain(queue, newest, stamp, count - len(victims))):
                continue
            if self._ghosts is None:
                self._model.end(queue, stamp >> _CALL_BITS, len(leaves), reused=False)
            else:
                keys = [self._keys[slot] for slot in leaves]
                self._ghosts.add(keys, queue, self._histories[leaves[0]], stamp >> _CALL_BITS)
            victims += leaves
        # Nothing leads to the victims any more, so what they say of themselves could wait until now.
        self._all_stamps[gone := batch(victims)] = _IN_USE
        self._queues.forget(gone)
        self._tree.forget(gone)
        return victims

    def oldest(self, slots: Slots, count: int) -> Slots:
        stamps, parents, children = self._stamps, self._tree.parents, self._tree.children
        among = np.zeros(len(stamps), np.bool_)
        among[slots] = True
        leaves = slots[self._tree.all_children[slots] == 0]
        heap = [(stamps[slot], slot) for slot in leaves[self._all_stamps[leaves].argsort()[:count]].tolist()]
        chosen, lost = list[int](), Counter[int]()
        while heap and len(chosen) < count:
            chosen.append(slot := heapq.heappop(heap)[1])
            if (up := parents[slot]) != NO_SLOT and among[up]:
                lost[up] += 1
                if lost[up] == children[up]:
                    heapq.heappush(heap, (stamps[up], up))
        among[chosen] = False
        # What is still lacking comes from parents of other blocks. Room comes before order.
        return np.append(batch(chosen), slots[among[slots]][: count - len(chosen)])

    def remove(self, slots: Slots) -> None:
        self._use(slots, reused=False)
        self._unpark_all(self._tree.unlink(slots))
        self._tree.orphan(slots)

    def clear(self, keys: Sequence[bytes]) -> None:
        """Forget every block, but not what was learnt from them."""
        self._keys, self._ends = keys, []
        self._tree.forget(slice(None))
        self._queues.clear()
        self._all_stamps.fill(_IN_USE)
        self._model.lose_all()
        if self._ghosts is not None:
            self._ghosts.clear()

    def load(self, slots: Slots) -> None:
        self._ends.clear()
        self._all_stamps[slots], self._all_kinds[slots], self._all_histories[slots] = self._next_stamp(), 0, 0
        self._queues.string(slots)
        if len(slots):
            self._queues.append(0, slots.item(0), slots.item(-1))
        self._model.begin(0, len(slots))

    def check_integrity(self) -> None:
        queued = {slot: queue for queue, _, _ in self._queues.ends() for slot in self._queues.members(queue)}
        children = [0] * len(self._keys)
        for slot, key in enumerate(self._keys):
            parent, stamp = self._tree.parents[slot], self._stamps[slot]
            assert (slot in queued) == (slot in self._queues), f"slot {slot} is linked, but in no queue"
            if not key:
                assert slot not in queued and parent == NO_SLOT and stamp == _IN_USE, f"empty slot {slot} is ordered"
                continue
            assert stamp != _IN_USE or (self._pins[slot] and slot not in queued), f"slot {slot} does not age"
            assert queued.get(slot, self._kinds[slot]) == self._kinds[slot], f"slot {slot} is in the wrong queue"
            assert slot in queued or self._pins[slot] or self._tree.children[slot], f"slot {slot} can never leave"
            if parent != NO_SLOT:
                assert self._keys[parent], f"the parent of slot {slot} is gone"
                children[parent] += 1
        assert children == list(self._tree.children), "the counts of children are wrong"

    def _use(self, slots: Slots, *, reused: bool) -> None:
        """Take slots out of the queues and end the model's watch of them, a run of equals at a time."""
        if not len(slots):
            return
        stamps, kinds, histories = self._all_stamps[slots], self._all_kinds[slots], self._all_histories
        for start, stop in runs((stamps[1:] != stamps[:-1]) | (kinds[1:] != kinds[:-1])):
            if (stamp := stamps.item(start)) != _IN_USE:
                self._model.end(kinds.item(start), tick := stamp >> _CALL_BITS, stop - start, reused=reused)
                if reused:
                    histories[slots[start:stop]] = histories_after(self._model.now - tick).item(
                        histories.item(slots.item(start))
                    )
        self._all_stamps[slots] = _IN_USE
        self._queues.discard(slots[stamps != _IN_USE][::-1])

    def _classify(self, held: Slots, old: Slots, new: Slots, keys: Sequence[bytes], *, piece: bool) -> None:
        """Give a request's new blocks their history, and all its blocks their kind."""
        if self._ghosts is None:
            return
        ghosts = self._ghosts.pop(keys)
        # All blocks before a known one have been here too, though their ghosts may have been overwritten.
        unseen = len(keys) - (seen := max(ghosts, default=-1) + 1)
        size, history = size_of(unseen), 0
        if piece:
            size = max(size, self._kinds[old.item(-1)] % SIZES)
        # A long request may come without its beginning.
        if piece or len(held) - unseen > _KNOWN * unseen or self._tree.parents[held.item(0)] != NO_SLOT:
            history = ghosts[seen - 1] if ghosts else self._histories[old.item(-1)] if len(old) else 0
        self._all_histories[new] = history
        if ghosts:
            self._all_histories[new[:seen]] = np.repeat(list(ghosts.values()), np.diff([-1, *ghosts]))
        self._label(held, size)
        if unseen and (last := new.item(-1)) == held.item(-1):
            self._kinds[last] += LAST_BLOCK + size - self._kinds[last] % SHAPES

    def _label(self, slots: Slots, sizes: int | NDArray[np.uint8]) -> None:
        if self._ghosts is not None:
            self._all_kinds[slots] = FIRST_KIND.take(self._all_histories[slots]) + sizes

    def _next_stamp(self) -> int:
        tick = self._model.now << _CALL_BITS
        if len(self._ends) > 8 * KINDS:
            self._ends.clear()
        self._stamp = min(max(self._stamp + 1, tick), tick + (1 << _CALL_BITS) - 1)
        return self._stamp

    def _least(self) -> _End:
        """The end of a queue that is worth least, and of equals the oldest."""
        ends, queues = self._ends, self._queues
        while ends:
            _, stamp, _, newest, queue = ends[0]
            slot = queues.end(queue, newest)
            if slot is not None and self._stamps[slot] == stamp:
                return ends[0]
            heapq.heappop(ends)
            self._offer(queue, newest)
        if not queues.ends():
            # All that is left are parents of pinned blocks. Room comes before order.
            self._unpark_all(self._tree.unlink(np.flatnonzero(self._all_pins)))
        for queue, oldest, youngest in queues.ends():
            ends += self._rate(queue, False, oldest), self._rate(queue, True, youngest)
        heapq.heapify(ends)
        return ends[0]

    def _rate(self, queue: int, newest: bool, slot: int) -> _End:
        stamp = self._stamps[slot]
        return self._model.worth(queue, stamp >> _CALL_BITS), stamp, queue % SHAPES < LAST_BLOCK, newest, queue

    def _offer(self, queue: int, newest: bool) -> None:
        if self._ends and (slot := self._queues.end(queue, newest)) is not None:
            heapq.heappush(self._ends, self._rate(queue, newest, slot))

    def _drain(self, queue: int, newest: bool, stamp: int, most: int) -> list[int]:
        """Take leaves with this stamp from one end of a queue, and park the other blocks on the way."""
        queues, stamps, pins, children = self._queues, self._stamps, self._pins, self._tree.children
        leaves: list[int] = []
        while len(leaves) < most and (slot := queues.end(queue, newest)) is not None and stamps[slot] == stamp:
            if pins[slot] or children[slot]:
                self._park(slot, newest)
                continue
            while not pins[slot] and not children[slot]:
                leaves += self._climb(slot, most - len(leaves))
                queues.cut(slot, leaves[-1])
                if (slot := self._tree.parents[leaves[-1]]) == NO_SLOT:
                    break
                children[slot] -= 1
                if len(leaves) == most or stamps[slot] != stamp or self._kinds[slot] != queue:
                    self._unpark(slot)
                    break
        return leaves

    def _climb(self, slot: int, most: int) -> list[int]:
        """A leaf and its like ancestors that nothing else keeps, while they are all parked or all next in the queue."""
        stamps, pins, kinds, newer = self._stamps, self._pins, self._kinds, self._queues.newer
        parents, children = self._tree.parents, self._tree.children
        run, stamp, kind, parked = [slot], stamps[slot], kinds[slot], newer[slot] == OUT
        for _ in range(most - 1):
            up = parents[slot]
            if up == NO_SLOT or children[up] != 1 or pins[up] or stamps[up] != stamp:
                break
            if (newer[up] != OUT or kinds[up] != kind) if parked else newer[slot] != up:
                break
            run.append(slot := up)
        return run

    def _park(self, end: int, newest: bool) -> None:
        """Take the blocks with one stamp that cannot leave off one end of a queue."""
        stamps, pins, children, queues = self._stamps, self._pins, self._tree.children, self._queues
        inward, newer = queues.older if newest else queues.newer, queues.newer
        last, stamp, capacity = end, stamps[end], len(stamps)
        while (slot := inward[last]) < capacity and stamps[slot] == stamp and (children[slot] or pins[slot]):
            newer[slot if newest else last], last = OUT, slot
        queues.cut(*((last, end) if newest else (end, last)))

    def _unpark_all(self, slots: Slots) -> None:
        leaves = slots[self._tree.all_children[slots] == 0]
        for slot in leaves[self._queues.lacks(leaves) & (self._all_stamps[leaves] != _IN_USE)].tolist():
            self._unpark(slot)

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
            queues.append(queue, slot, slot)
            self._offer(queue, True)
