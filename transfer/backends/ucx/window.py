"""Staging for one connection. Both sides have a window, and a piece sits at the same offset in each.

Peers write nowhere else, so a late write never reaches a block, and a frozen peer blocks no staging but its own.
On one machine the two windows are the same pages, which saves the copy between them.
"""

from __future__ import annotations

import asyncio
import threading
from collections import deque

import numpy as np

from blockmgr.errors import CapacityError
from blockmgr.layouts import device
from blockmgr.layouts.file import round_up
from blockmgr.layouts.memory import HUGE_PAGE
from blockmgr.layouts.pages import make_huge, replace_pages
from blockmgr.layouts.storage import Kind
from blockmgr.runtime.forks import keep_for_ever
from blockmgr.transfer.backends.ucx.fabric import Fabric
from blockmgr.transfer.staging import Buffer, StagingPool

MIN_WINDOW_BYTES = 8 << 20
MAX_NETWORK_WINDOW_BYTES = 64 << 20
MAX_WINDOW_BYTES = 128 << 20
_MAX_SPARE = 8
_LATE_WRITE_SECONDS = (0.5, 5, 60)


class Window:
    def __init__(self, fabric: Fabric, nbytes: int) -> None:
        self.pool = StagingPool(nbytes)
        self.nbytes = self.pool.nbytes
        self.address = self.pool.memory.address
        self.memory = fabric.register(np.array([self.address]), np.array([self.address + self.nbytes]))
        self.shared = False
        self._huge_bytes = 0
        self._locking = threading.Lock()
        self._page_locked: bool | None = None

    def threads(self, kind: Kind) -> int | None:
        """How many pack or unpack a piece: all of them, where there is no wire or disk to leave the cores to."""
        return None if self.shared and kind is not Kind.DISK else 1

    def show_to(self, gpu: int | None) -> None:
        """Page-lock it when a GPU first needs it."""
        if gpu is not None and self._page_locked is None:
            with self._locking:
                if self._page_locked is None:
                    self._page_locked = device.page_lock(self.address, self.nbytes, gpu) is None

    def share(self, file: int) -> None:
        """Put the pages of a file that the peer maps too in the place of our own."""
        self._replace_pages(file)
        self.shared, self._huge_bytes = True, 0

    def has_small_pages(self, buffer: Buffer) -> bool:
        return self.shared and buffer.address + len(buffer.array) - self.address > self._huge_bytes

    def enlarge_pages(self, buffer: Buffer) -> None:
        """Up to the buffer's end."""
        start, end = self._huge_bytes, round_up(buffer.address + len(buffer.array) - self.address, HUGE_PAGE)
        if (end := min(end, self.nbytes)) > start:
            self._huge_bytes = end
            self.pool.memory.array[start:end:HUGE_PAGE].sum()  # A range without any page is passed over.
            make_huge(self.address + start, end - start)

    def drop_pages(self) -> None:
        self._replace_pages(None)
        self.shared = False

    def _replace_pages(self, file: int | None) -> None:
        if self._page_locked:
            device.page_unlock(self.address)
        self._page_locked = None
        try:
            replace_pages(self.address, self.nbytes, file)
        except OSError as error:
            raise CapacityError(f"cannot map {self.nbytes:,} bytes of staging: {error.strerror}") from error


class Windows:
    """Reuses windows, since peers keep the key of each one for as long as they know us."""

    def __init__(self, fabric: Fabric, *, pinned_by_adapter: bool) -> None:
        self._fabric = fabric
        self.pinned_by_adapter = pinned_by_adapter
        self._spare: list[Window] = []
        self._abandoned: deque[Window] = deque(maxlen=_MAX_SPARE)

    def take(self, nbytes: int) -> Window:
        for window in self._spare:
            if window.nbytes == nbytes:
                self._spare.remove(window)
                return window
        return Window(self._fabric, nbytes)

    def give_back(self, window: Window, *, clean: bool) -> None:
        """A peer may still write into one that is not `clean`: its memory is freed, its addresses never reused."""
        self._drop_late_writes()
        clean = clean or window.shared  # The peer keeps the old pages, and we get new ones.
        if clean and len(self._spare) < _MAX_SPARE:
            if not self.pinned_by_adapter:  # The adapter would go on using the old pages.
                window.drop_pages()
            self._spare.append(window)
            return
        self._fabric.deregister(window.memory)
        window.drop_pages()
        if not clean:
            keep_for_ever(window.pool.memory)
            self._abandoned.append(window)
            for seconds in _LATE_WRITE_SECONDS:
                asyncio.get_running_loop().call_later(seconds, self._drop_late_writes)

    def _drop_late_writes(self) -> None:
        """They bring an abandoned window's pages back."""
        for window in self._abandoned:
            window.drop_pages()

    def close(self) -> None:
        while self._spare:
            window = self._spare.pop()
            self._fabric.deregister(window.memory)
            window.drop_pages()
