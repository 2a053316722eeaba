"""The engine's own bounded memory, for routes that have no direct hop."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import CapacityError, TransferCancelledError
from blockmgr.layouts.file import ALIGNMENT, round_up
from blockmgr.layouts.memory import HostMemory, allocate_host
from blockmgr.transfer.kernels import _host


class Buffer(NamedTuple):
    """A piece of staging, which one worker holds until it gives it back."""

    array: NDArray[np.uint8]
    address: int

    def split(self, nbytes: int) -> tuple[Buffer, Buffer]:
        return Buffer(self.array[:nbytes], self.address), Buffer(self.array[nbytes:], self.address + nbytes)


class StagingPool:
    """Owns one mapping on huge pages, and lends it to any thread in aligned pieces, the lowest addresses first.

    A buffer that hardware may still write is quarantined simply by not being given back until it lets go. What is lent
    is kept in C, in `extents`, since native copies take their own.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes - nbytes % ALIGNMENT
        self.extents = _host.new_staging(self.nbytes)
        self._memory: HostMemory | None = None
        self._lock = threading.RLock()

    @property
    def memory(self) -> HostMemory:
        with self._lock:
            self._memory = self._memory or allocate_host(self.nbytes)
            return self._memory

    @property
    def address(self) -> int:
        return self.memory.address

    @property
    def in_use(self) -> int:
        return _host.usage(self.extents)[0]

    @property
    def peak(self) -> int:
        return _host.usage(self.extents)[1]

    def try_take(self, nbytes: int, *stop: bytearray) -> Buffer | None:
        size = round_up(max(nbytes, 1), ALIGNMENT)
        if size > self.nbytes:
            raise CapacityError(f"one step needs {size:,} bytes of staging, of {self.nbytes:,}; raise staging_bytes")
        memory = self.memory
        start = _host.take(self.extents, size, *stop)
        return None if start < 0 else Buffer(memory.array[start : start + size], memory.address + start)

    def give_back(self, buffer: Buffer) -> None:
        _host.give_back(self.extents, buffer.address - self.address)

    @contextlib.contextmanager
    def lend(self, nbytes: int, stop: bytearray) -> Iterator[Buffer]:
        """Wait for room, until `stop[0]` is set. Never call it while holding another buffer."""
        if (buffer := self.try_take(nbytes, stop)) is None:
            raise TransferCancelledError("the transfer was stopped")
        try:
            yield buffer
        finally:
            self.give_back(buffer)

    def close(self) -> None:
        """Free the memory, unless some of it is quarantined."""
        with self._lock:
            if not self.in_use:
                self._memory = None
