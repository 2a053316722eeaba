"""A client's window to one peer. It alone hands out slots in the two windows, so the owner never waits for room."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from blockmgr.transfer.backends.ucx import memfd, protocol
from blockmgr.transfer.backends.ucx.client.scope import CancelScope
from blockmgr.transfer.backends.ucx.transport.agent import UcxConnection
from blockmgr.transfer.backends.ucx.transport.context import PeerContext
from blockmgr.transfer.backends.ucx.transport.window import (
    MAX_NETWORK_WINDOW_BYTES,
    MAX_PINNED_WINDOW_BYTES,
    MAX_WINDOW_BYTES,
    MIN_WINDOW_BYTES,
    UNREGISTERED,
    WindowPair,
)
from blockmgr.transfer.staging import Buffer

_LARGE_BYTES = 1 << 20
_TURN_SECONDS = 1.0  # A busy window is kept this long, since filling a new one's pages costs as much as a copy.


@dataclass(eq=False)
class LentSlot:
    """A place in both windows. It is `answered` once the peer will write to it no more."""

    pair: WindowPair
    buffer: Buffer
    place: protocol.WindowSlot
    scope: CancelScope
    answered: bool = False


class ClientWindows:
    """Owns a connection's window, and earlier ones that still have slots out. It belongs to the loop's thread.

    The window opens for the first piece, and closes when either side needs its place for another peer.
    """

    def __init__(self, context: PeerContext, connection: UcxConnection, host: str) -> None:
        self._context, self._connection = context, connection
        limit = MAX_WINDOW_BYTES if host == context.network.host else MAX_NETWORK_WINDOW_BYTES
        limit = MAX_PINNED_WINDOW_BYTES if context.network.rdma else limit
        self.nbytes = max(min(context.resources.staging.nbytes, limit), MIN_WINDOW_BYTES)
        self.shared = False  # Whether the last window was, or else whether the first one should be.
        self._current: tuple[int, WindowPair] | None = None
        self._slots: set[LentSlot] = set()
        self._ids = itertools.count(1)
        self._queue = asyncio.Lock()
        self._room = asyncio.Event()
        connection.handlers.serve(protocol.RecallWindow, self._recalled)

    @contextlib.asynccontextmanager
    async def slot(self, scope: CancelScope, nbytes: int) -> AsyncIterator[LentSlot]:
        """Leave it only when the peer has answered, or the connection has closed."""
        with scope.waiting():
            async with self._queue:
                while True:
                    id, pair = self._current or await self._open()
                    if (buffer := pair.window.pool.try_take(nbytes)) is not None:
                        break
                    self._room.clear()
                    await self._room.wait()
        window = pair.window
        slot = LentSlot(pair, buffer, protocol.WindowSlot(id, buffer.address - window.address, nbytes), scope)
        with pair.in_use():
            self._slots.add(slot)
            try:
                if nbytes >= _LARGE_BYTES and window.has_small_pages(buffer):
                    await self._context.loop.on(self._context.workers(), window.enlarge_pages, buffer)
                yield slot
            finally:
                self._slots.discard(slot)
                window.pool.give_back(buffer)
                self._room.set()

    async def _open(self) -> tuple[int, WindowPair]:
        connection, id = self._connection, next(self._ids)
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as meanwhile:
            pair = await self._context.client_windows.take(self.nbytes, connection, to_share=self.shared)
            pair.on_free = partial(connection.send, protocol.CloseWindow(id))
            undo.callback(pair.retire)
            file, ticket = (memfd.create(self.nbytes) if self.shared else None) or (None, None)
            meanwhile.enter_context(file or contextlib.nullcontext())
            pair.theirs, shared = await connection.call(protocol.OpenWindow(id, self.nbytes, pair.ours, ticket))
            connection.check()
            if file is not None and shared:
                pair.window.share(file.fileno())
            elif pair.window.memory is UNREGISTERED:
                undo.close()
                self.shared = False
                return await self._open()
            undo.pop_all()
        pair.opened_at = pair.used_at = time.monotonic()
        pair.on_wanted = partial(self._give_way, pair)
        self._current, self.shared = (id, pair), pair.window.shared
        return id, pair

    def _recalled(self, recall: protocol.RecallWindow, _: object) -> None:
        if self._current is not None and self._current[0] == recall.window:
            self._give_way(self._current[1])

    def _give_way(self, pair: WindowPair) -> None:
        # A slot that only a frozen peer holds, for a transfer that has been given up on, is not waited for.
        needed = any(slot.pair is pair and (slot.answered or not slot.scope.stopped) for slot in self._slots)
        if not pair.retired and (not needed or time.monotonic() - pair.opened_at > _TURN_SECONDS):
            self._current = None
            self._room.set()
            pair.retire()
        if not needed:
            self._context.client_windows.vacate(pair)

    def close(self) -> None:
        """As the connection closes. A window that is idle is closed in good order, if the peer can still be told."""
        pairs = {slot.pair for slot in self._slots}.union(self._current[1:] if self._current else ())
        self._current = None
        self._room.set()
        for pair in pairs:
            pair.clean = pair.clean and all(slot.answered for slot in self._slots if slot.pair is pair)
            if pair.clean:
                pair.on_free()
            self._context.client_windows.vacate(pair)
            pair.retire()
