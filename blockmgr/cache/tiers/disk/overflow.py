"""Room in a packed file for the blocks that do not pack."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import numpy as np

from blockmgr.cache.tiers.slots import SlotPool
from blockmgr.layouts.file import NO_CELL, BlockFile


class OverflowCells:
    """Owns the cells of one packed file. It is called under the cache's lock.

    An overflow slot is pinned without a key, which keeps it from the pool for as long as one of its cells is in use.
    `reserve` takes up to so many slots from the pool, evicting if need be.
    """

    def __init__(self, pool: SlotPool, file: BlockFile, reserve: Callable[[int], list[int]]) -> None:
        self.file, self._pool, self._reserve = file, pool, reserve
        self.expected = False
        """Most blocks of the last write did not pack, so the next gets its cells beforehand."""
        self._per_slot = file.shape.cells_per_slot
        self._writing = np.zeros(len(file.cells), np.bool_)
        self._free: set[int] = set()
        self._slots: set[int] = set()

    def slots_in_use(self) -> list[int]:
        return list(np.unique(self.file.cells[self.file.cells != NO_CELL] // self._per_slot).tolist())

    def recover(self) -> None:
        """Take the overflow slots that the file's cells lie in, while the pool holds them under stand-in keys."""
        self._pool.pins[self] = self._slots
        self._pool.index.pin(slots := self.slots_in_use())
        self._adopt(slots)
        self._free.difference_update(self.file.cells[self.file.cells != NO_CELL].tolist())

    def assign(self, slots: list[int], spare: list[int]) -> None:
        """Give cells to as many of these reserved slots as there is room for, until `settle`.

        When the pool has nothing left, slots are popped from `spare`, the write's own, to be overflow slots.
        """
        slots, adopted = slots.copy(), []
        while (short := len(slots) - len(self._free)) > 0:
            # Evicting a block may free a cell as well.
            if taken := self._reserve(-(-short // (self._per_slot + 1))):
                self._adopt(taken)
            elif spare:
                self.settle(taken := [spare.pop()])
                self._pool.index.pin(taken)
                self._adopt(taken)
                if slots[-1] == taken[0]:
                    slots.pop()
            else:
                break
            adopted += taken
        cells = sorted(islice(self._free, len(slots)))
        self._free.difference_update(cells)
        self.file.cells[slots[: len(cells)]], self._writing[slots[: len(cells)]] = cells, True
        self._return_idle(adopted)

    def settle(self, slots: list[int]) -> None:
        """Nothing writes these slots any more. Those that got no key lose their cells."""
        written = np.array(slots, np.int64)[self._writing[slots]].tolist()
        self._writing[written] = False
        self.release([slot for slot in written if self._pool.index.key_at(slot) is None])

    def release(self, slots: Sequence[int]) -> None:
        """These slots have lost their keys."""
        chosen = np.asarray(slots, np.int64)
        chosen = chosen[(self.file.cells[chosen] != NO_CELL) & ~self._writing[chosen]]
        cells, self.file.cells[chosen] = self.file.cells[chosen], NO_CELL
        self._free.update(cells.tolist())
        self._return_idle((cells // self._per_slot).tolist())

    def check_integrity(self) -> None:
        slots = np.flatnonzero(self.file.cells != NO_CELL).tolist()
        every = [cell for slot in sorted(self._slots) for cell in self._cells_of(slot)]
        assert sorted([*self._free, *self.file.cells[slots].tolist()]) == every, "a cell is lost, or in use twice"
        assert sorted(self._slots) == self.slots_in_use(), "an overflow slot is idle"
        assert not any(map(self._pool.index.key_at, self._slots)), "an overflow slot has a key"
        assert all(self._pool.index.key_at(slot) or self._writing[slot] for slot in slots), "a free slot has a cell"

    def _cells_of(self, slot: int) -> range:
        return range(slot * self._per_slot, (slot + 1) * self._per_slot)

    def _adopt(self, pinned: list[int]) -> None:
        self._slots.update(pinned)
        self._free.update(*map(self._cells_of, pinned))

    def _return_idle(self, slots: Iterable[int]) -> None:
        if idle := [slot for slot in dict.fromkeys(slots) if self._free.issuperset(self._cells_of(slot))]:
            self._free.difference_update(*map(self._cells_of, idle))
            self._slots.difference_update(idle)
            self._pool.index.unpin(idle)
