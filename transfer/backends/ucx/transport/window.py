"""Staging between two engines. Both sides have a window, and a piece sits at the same offset in each.

Peers write nowhere else, so a late write never reaches a block, and a frozen peer blocks no staging but its own.
On one machine the two windows are the same pages, which saves the copy between them.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from blockmgr.errors import CapacityError
from blockmgr.layouts import device
from blockmgr.layouts.file import round_up
from blockmgr.layouts.memory import HUGE_PAGE
from blockmgr.layouts.pages import make_huge, replace_pages
from blockmgr.runtime.forks import keep_for_ever
from blockmgr.runtime.threads import WorkerPool
from blockmgr.transfer.backends.ucx.transport.agent import (
    UcxConnection,
    UcxRequest,
    UcxTransport,
    check_descriptors,
)
from blockmgr.transfer.backends.ucx.transport.registration import BlockRuns, RegisteredMemory
from blockmgr.transfer.plan import Runs
from blockmgr.transfer.staging import Buffer, StagingPool

MIN_WINDOW_BYTES = 8 << 20
MAX_NETWORK_WINDOW_BYTES = 64 << 20
MAX_WINDOW_BYTES = 128 << 20
MAX_WINDOWS = 8  # For each direction, however many peers there are.
MAX_PINNED_WINDOW_BYTES, MAX_PINNED_WINDOWS = 32 << 20, 4  # Of those, the ones that an adapter pins.
UNREGISTERED = RegisteredMemory(0, None, b"", b"")
RECALL_SECONDS = 0.02  # How often a window that is wanted back is asked for.

_ENDPOINT_DESCRIPTORS = 8
_LATE_WRITE_SECONDS = (0.5, 5, 60)


class Filled(Protocol):
    @property
    def saved(self) -> int:
        """How many bytes shorter than its slot a piece came out."""


F = TypeVar("F", bound=Filled)


class WindowAddress(NamedTuple):
    address: int
    memory: RegisteredMemory


class StagingWindow:
    """Owns one mapping. The loop's thread lends it out, and workers pack into it and unpack from it.

    An adapter goes on using the pages that it was given. So beside one, a window is either `pinned`, and keeps its
    pages, or is not registered, and serves only for sharing.
    """

    def __init__(self, transport: UcxTransport | None, nbytes: int, pinned: bool) -> None:
        self.pool = StagingPool(nbytes)
        self.nbytes = self.pool.nbytes
        self.address = self.pool.memory.address
        span = np.array([self.address]), np.array([self.address + self.nbytes])
        self.memory = UNREGISTERED if transport is None else transport.registrations.add(*span)
        self.shared, self.pinned = False, pinned
        self._huge_bytes = 0
        self._locking = threading.Lock()
        self._page_locked: bool | None = None

    def show_to(self, gpu: int | None) -> bool:
        """Page-lock it when a GPU first needs it. Returns whether a GPU can address it."""
        if gpu is not None and self._page_locked is None:
            with self._locking:
                if self._page_locked is None:
                    self._page_locked = device.page_lock(self.address, self.nbytes, gpu) is None
        return bool(self._page_locked)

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


class WindowPair:
    """A window of ours while it serves one connection, and where the peer's is. It belongs to the loop's thread.

    `on_wanted` is called, again and again, while the pool needs its place. Its holder then calls `retire`. The window
    goes back after its last use, and `on_free` is called. It is `clean` if the peer will write to it no more.
    """

    theirs: WindowAddress

    def __init__(self, pool: WindowPool, window: StagingWindow, connection: UcxConnection) -> None:
        self.window = window
        self.ours = WindowAddress(window.address, window.memory)
        self.opened_at = self.used_at = time.monotonic()
        self.clean, self.retired = True, False
        self.on_wanted: Callable[[], object] = lambda: None
        self.on_free: Callable[[], object] = lambda: None
        self._pool, self._connection = pool, connection
        self._users = 1

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self.used_at = time.monotonic()
            self._let_go()

    async def write(self, offset: int, nbytes: int, pool: WorkerPool, fill: Callable[[], F]) -> F:
        """Fill a slot of our window on the pool, and WRITE it into the peer's.

        The bytes that were not saved go from the slot's start, and land at its end.
        """
        if self.window.shared:
            return await self._pool.loop.on(pool, fill)

        def runs(filled: Filled) -> BlockRuns:
            src, dst = self.ours.address + offset, self.theirs.address + offset + filled.saved
            return BlockRuns.once(Runs(*np.array([[src], [dst], [nbytes - filled.saved]])))

        request = UcxRequest(self.ours.memory, self.theirs.memory, runs, pool, fill)
        filled: F = await self._pool.transport.run(self._connection, request, contextlib.nullcontext())
        return filled

    def retire(self) -> None:
        if not self.retired:
            self.retired = True
            self._let_go()

    def _let_go(self) -> None:
        self._users -= 1
        if not self._users:
            self.on_free()
            self._pool.give_back(self)


class WindowPool:
    """Owns the windows of one direction, of which `MAX_WINDOWS` are lent at a time. It belongs to the loop's thread.

    Windows are reused, since peers keep the key of each one for as long as they know us.
    """

    def __init__(self, transport: UcxTransport, has_adapter: bool) -> None:
        self.transport, self.loop = transport, transport.loop
        self._has_adapter = has_adapter
        self._lent: set[WindowPair] = set()
        self._spare: deque[StagingWindow] = deque()
        self._abandoned: deque[StagingWindow] = deque(maxlen=MAX_WINDOWS)
        self._queue = asyncio.Lock()
        self._room = asyncio.Event()

    async def take(self, nbytes: int, connection: UcxConnection, *, to_share: bool) -> WindowPair:
        """Wait for a place. Meanwhile windows are asked back, one more each time, the least recently used first."""
        pinned = self._has_adapter and not to_share
        async with self._queue:
            asked = 0
            while (rivals := self._in_the_way(pinned)) and connection.why_closed is None:
                self._room.clear()
                asked += 1
                for pair in sorted(rivals, key=lambda pair: pair.used_at)[:asked]:
                    pair.on_wanted()
                self.loop.raw.call_later(RECALL_SECONDS, self._room.set)
                await self._room.wait()
        connection.check()
        check_descriptors(_ENDPOINT_DESCRIPTORS)  # Both sides open a window before either opens an endpoint.
        if (window := next((it for it in self._spare if (it.nbytes, it.pinned) == (nbytes, pinned)), None)) is None:
            window = StagingWindow(None if self._has_adapter and to_share else self.transport, nbytes, pinned)
        else:
            self._spare.remove(window)
        self._lent.add(pair := WindowPair(self, window, connection))
        self._trim(MAX_WINDOWS)
        return pair

    def _in_the_way(self, pinned: bool) -> list[WindowPair]:
        if pinned and len(alike := [pair for pair in self._lent if pair.window.pinned]) >= MAX_PINNED_WINDOWS:
            return alike
        return list(self._lent) if len(self._lent) >= MAX_WINDOWS else []

    def vacate(self, pair: WindowPair) -> None:
        """Give its place to another, though a request that a lost or frozen peer has not answered still uses it."""
        self._lent.discard(pair)
        self._room.set()

    def give_back(self, pair: WindowPair) -> None:
        """A peer may still write into a window that is not clean: its memory is freed, its addresses never reused."""
        self.vacate(pair)
        self._drop_late_writes()
        window = pair.window
        if pair.clean or window.shared:  # The peer keeps the old pages, and we get new ones.
            if not window.pinned:
                window.drop_pages()
            self._spare.append(window)
            return self._trim(MAX_WINDOWS)
        keep_for_ever(window.pool.memory)
        self._free(window)
        self._abandoned.append(window)
        for seconds in _LATE_WRITE_SECONDS:
            self.loop.raw.call_later(seconds, self._drop_late_writes)

    def close(self) -> None:
        self._trim(0)

    def _trim(self, limit: int) -> None:
        while self._spare and len(self._spare) + len(self._lent) > limit:
            self._free(self._spare.popleft())
        spare = [window for window in self._spare if window.pinned]
        for window in spare[max(MAX_PINNED_WINDOWS - sum(pair.window.pinned for pair in self._lent), 0) :]:
            self._spare.remove(window)
            self._free(window)

    def _free(self, window: StagingWindow) -> None:
        self.transport.registrations.remove(window.memory)
        window.drop_pages()

    def _drop_late_writes(self) -> None:
        """They bring an abandoned window's pages back."""
        for window in self._abandoned:
            window.drop_pages()
