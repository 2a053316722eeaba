"""The engine's own bounded memory, for routes that have no direct hop."""

from __future__ import annotations

import bisect
import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import CapacityError, TransferCancelledError
from blockmgr.layouts.file import ALIGNMENT, round_up
from blockmgr.layouts.memory import HostMemory, allocate_host


class Buffer(NamedTuple):
    """A piece of staging, which one worker holds until it gives it back."""

    array: NDArray[np.uint8]
    address: int

    def split(self, nbytes: int) -> tuple[Buffer, Buffer]:
        return Buffer(self.array[:nbytes], self.address), Buffer(self.array[nbytes:], self.address + nbytes)


class StagingPool:
    """Owns one mapping on huge pages, and lends it to any thread in aligned pieces, the lowest addresses first.

    A buffer that hardware may still write is quarantined simply by not being given back until it lets go.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes - nbytes % ALIGNMENT
        self.peak = 0
        self._memory: HostMemory | None = None
        self._address = 0
        self._lent: list[tuple[int, int]] = []
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    @property
    def memory(self) -> HostMemory:
        with self._lock:
            if self._memory is None:
                self._memory = allocate_host(self.nbytes)
                self._address = self._memory.address
            return self._memory

    @property
    def in_use(self) -> int:
        with self._lock:
            return sum(end - start for start, end in self._lent)

    def try_take(self, nbytes: int) -> Buffer | None:
        size = round_up(max(nbytes, 1), ALIGNMENT)
        if size > self.nbytes:
            raise CapacityError(f"one step needs {size:,} bytes of staging, of {self.nbytes:,}; raise staging_bytes")
        with self._lock:
            start = 0
            for taken, end in self._lent:
                if taken - start >= size:
                    break
                start = end
            if start + size > self.nbytes:
                return None
            array = self.memory.array[start : start + size]
            bisect.insort(self._lent, (start, start + size))
            self.peak = max(self.peak, start + size)
            return Buffer(array, self._address + start)

    def give_back(self, buffer: Buffer) -> None:
        start = buffer.address - self._address
        with self._lock:
            self._lent.remove((start, start + len(buffer.array)))
            self._changed.notify_all()

    @contextlib.contextmanager
    def lend(self, nbytes: int, stop: bytearray) -> Iterator[Buffer]:
        """Wait for room, until `stop[0]` is set. Never call it while holding another buffer."""
        with self._changed:
            while (buffer := self.try_take(nbytes)) is None:
                if stop[0]:
                    raise TransferCancelledError("the transfer was stopped")
                self._changed.wait(0.05)  # Room is announced; the timeout only serves `stop`.
        try:
            yield buffer
        finally:
            self.give_back(buffer)

    def close(self) -> None:
        """Free the memory, unless some of it is quarantined."""
        with self._lock:
            if not self._lent:
                self._memory = None
