"""Buffers that are cut from the driver's allocations, and used again in place of being freed."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_PAGE = 4096
_SLAB_BYTES = 16 << 20


class Loan(NamedTuple):
    address: int
    nbytes: int

    def words(self) -> NDArray[np.int64]:
        """Only for host memory."""
        return np.frombuffer(memoryview((ctypes.c_char * self.nbytes).from_address(self.address)), np.int64)


class Pool:
    """Sizes are powers of two. It grows to the most that was ever lent at once, and the contents are left over."""

    def __init__(self, allocate: Callable[[int], int]) -> None:
        self._allocate = allocate
        self._idle: defaultdict[int, list[Loan]] = defaultdict(list)
        self._next = self._end = 0
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Loan:
        size = max(1 << (nbytes - 1).bit_length(), _PAGE)
        with self._lock:
            if idle := self._idle[size]:
                return idle.pop()
            if size >= _SLAB_BYTES // 2:
                return Loan(self._allocate(size), size)
            if self._next + size > self._end:
                self._next = self._allocate(_SLAB_BYTES)
                self._end = self._next + _SLAB_BYTES
            self._next += size
            return Loan(self._next - size, size)

    def give_back(self, loan: Loan) -> None:
        """It takes no lock, so a finalizer may call it."""
        self._idle[loan.nbytes].append(loan)
