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


class PoolBuffer(NamedTuple):
    """Bytes from a `BufferPool`, which belong to whoever took them until they are given back."""

    address: int
    nbytes: int

    def words(self) -> NDArray[np.int64]:
        """Only for host memory."""
        return np.frombuffer(memoryview((ctypes.c_char * self.nbytes).from_address(self.address)), np.int64)


class BufferPool:
    """Owns one kind of a GPU's allocations, and lends them to any thread in sizes that are powers of two.

    It grows to the most that was ever lent at once. A buffer holds what its last user left.
    """

    def __init__(self, allocate: Callable[[int], int]) -> None:
        self._allocate = allocate
        self._idle: defaultdict[int, list[PoolBuffer]] = defaultdict(list)
        self._next = self._end = 0
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> PoolBuffer:
        size = max(1 << (nbytes - 1).bit_length(), _PAGE)
        with self._lock:
            if idle := self._idle[size]:
                return idle.pop()
            if size >= _SLAB_BYTES // 2:
                return PoolBuffer(self._allocate(size), size)
            if self._next + size > self._end:
                self._next = self._allocate(_SLAB_BYTES)
                self._end = self._next + _SLAB_BYTES
            self._next += size
            return PoolBuffer(self._next - size, size)

    def give_back(self, buffer: PoolBuffer) -> None:
        """It takes no lock, so a finalizer may call it."""
        self._idle[buffer.nbytes].append(buffer)
