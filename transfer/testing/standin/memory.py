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

    def allocate(self, nbytes: int, device: int | None) -> NDArray[np.uint8]:
        """Zeroed bytes, which are known for as long as any view of them lives."""
        array = np.frombuffer(mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
        start = array.ctypes.data
        self.allocations[start] = Allocation(start, start + len(array), device)
        weakref.finalize(array, self.allocations.pop, start, None)
        return array[:nbytes]

    def find(self, address: int) -> Allocation | None:
        return next((one for one in self.allocations.copy().values() if one.start <= address < one.end), None)

    def reaches(self, device: int, starts: Ints, ends: Ints) -> bool:
        """Whether each range lies within one allocation that this GPU can address."""
        known = sorted(one[:2] for one in self.allocations.copy().values() if one.device in (None, device))
        firsts, lasts = np.array([(0, 0), *known], np.int64).T
        return bool((ends <= lasts[np.searchsorted(firsts, starts, "right") - 1]).all() and (starts > 0).all())
