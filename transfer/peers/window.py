"""Staging for one connection. Both sides have a window, and a piece sits at the same offset in each.

Peers write nowhere else, so a late write never reaches a block, and a frozen peer blocks no staging but its own.
"""

from __future__ import annotations

import ctypes
import mmap
import threading

import numpy as np

from blockmgr.layouts import device
from blockmgr.transfer.peers.fabric import Fabric, keep_for_ever
from blockmgr.transfer.staging import StagingPool

MIN_WINDOW_BYTES = 8 << 20
MAX_WINDOW_BYTES = 64 << 20
_MAX_SPARE = 8


class Window:
    def __init__(self, fabric: Fabric, nbytes: int) -> None:
        self.pool = StagingPool(nbytes)
        self.nbytes = self.pool.nbytes
        self.address = self.pool.memory.address
        self.memory = fabric.register(np.array([self.address]), np.array([self.address + self.nbytes]))
        self._locking = threading.Lock()
        self._page_locked: bool | None = None

    def show_to(self, gpu: int | None) -> None:
        """Page-lock it when a GPU first needs it."""
        if gpu is not None and self._page_locked is None:
            with self._locking:
                if self._page_locked is None:
                    self._page_locked = device.page_lock(self.address, self.nbytes, gpu) is None

    def drop_pages(self) -> None:
        if self._page_locked:
            device.page_unlock(self.address)
        self._page_locked = None
        ctypes.CDLL(None).madvise(ctypes.c_void_p(self.address), ctypes.c_size_t(self.nbytes), mmap.MADV_DONTNEED)


class Windows:
    """Reuses windows, since peers keep the key of each one for as long as they know us."""

    def __init__(self, fabric: Fabric, *, pinned_by_adapter: bool) -> None:
        self._fabric = fabric
        self._pinned_by_adapter = pinned_by_adapter
        self._spare: list[Window] = []

    def take(self, nbytes: int) -> Window:
        for window in self._spare:
            if window.nbytes == nbytes:
                self._spare.remove(window)
                return window
        return Window(self._fabric, nbytes)

    def give_back(self, window: Window, *, clean: bool) -> None:
        """A peer may still write into one that is not `clean`: its memory is freed, its addresses never reused."""
        if clean and len(self._spare) < _MAX_SPARE:
            if not self._pinned_by_adapter:  # The adapter would go on using the old pages.
                window.drop_pages()
            self._spare.append(window)
            return
        self._fabric.deregister(window.memory)
        window.drop_pages()
        if not clean:
            keep_for_ever(window.pool.memory)

    def close(self) -> None:
        while self._spare:
            window = self._spare.pop()
            self._fabric.deregister(window.memory)
            window.drop_pages()
