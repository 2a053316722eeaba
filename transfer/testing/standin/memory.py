"""Which host addresses the stand-in takes for a GPU's own, and which for page-locked."""

from __future__ import annotations

import mmap
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmgr.layouts.geometry import Ints


class Allocation(NamedTuple):
    start: int
    end: int
    device: int | None


class AddressSpace:
    """It takes no lock, because finalizers change it: each step is one operation on a dict."""

    def __init__(self) -> None:
        self.allocations: dict[int, Allocation] = {}
        self._sizes: dict[int, tuple[Allocation, int]] = {}

    def allocate(self, nbytes: int, device: int | None) -> NDArray[np.uint8]:
        """Zeroed bytes, which are known for as long as any view of them lives."""
        array = np.frombuffer(mmap.mmap(-1, nbytes + 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
        start = array.ctypes.data
        self.allocations[start] = Allocation(start, start + nbytes, device)  # The spare byte keeps neighbours apart.
        weakref.finalize(array, self.allocations.pop, start, None)
        return array[:nbytes]

    def cut(self, start: int, nbytes: int) -> None:
        """Make several allocations of this size out of one. They are known for as long as its first is."""
        self._sizes[start] = self.allocations[start], nbytes

    def known(self) -> list[Allocation]:
        found = []
        for one in self.allocations.copy().values():
            whole, size = self._sizes.get(one.start, (None, 0))
            starts = range(one.start, one.end, size) if whole is one else ()
            found += [Allocation(start, start + size, one.device) for start in starts] or [one]
        return found

    def find(self, address: int) -> Allocation | None:
        for one in self.known():
            if one.start <= address < one.end:
                return one
        return None

    def reaches(self, device: int, starts: Ints, ends: Ints, *, across: bool = False) -> bool:
        """Whether each range lies within one allocation that this GPU can address.

        A copy engine needs that. A kernel does not mind where one ends and its neighbour begins.
        """
        known = sorted(one[:2] for one in self.known() if one.device in (None, device))
        for n in reversed(range(1, len(known))) if across else ():
            if known[n - 1][1] == known[n][0]:
                known[n - 1 : n + 1] = [(known[n - 1][0], known[n][1])]
        firsts, lasts = np.array([(0, 0), *known], np.int64).T
        return bool((ends <= lasts[np.searchsorted(firsts, starts, "right") - 1]).all() and (starts > 0).all())
