"""The answering end of connections."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from blockmgr.errors import ConfigError, PeerError
from blockmgr.layouts.storage import Kind
from blockmgr.runtime import rpc
from blockmgr.runtime.rpc.sockets import spelt
from blockmgr.runtime.threads import WorkerPool
from blockmgr.transfer.backends.ucx import memfd, protocol
from blockmgr.transfer.backends.ucx.packing import Claim
from blockmgr.transfer.backends.ucx.server.leases import Lease, gone
from blockmgr.transfer.backends.ucx.server.memory import SharedBlocks, SharedMemory
from blockmgr.transfer.backends.ucx.transport import window
from blockmgr.transfer.backends.ucx.transport.agent import UcxConnection
from blockmgr.transfer.backends.ucx.transport.context import PeerContext
from blockmgr.transfer.backends.ucx.transport.locality import Whereabouts
from blockmgr.transfer.backends.ucx.transport.registration import RegisteredMemory

T = TypeVar("T")

STUCK_SECONDS = 6.0  # Workers that have pieces, and finish none for this long, are no longer making progress.


class Server(rpc.RpcServer):
    """Also owns the live leases, which any thread may change. The rest belongs to the loop's thread."""

    def __init__(self, context: PeerContext) -> None:
        self.context = context
        self.leases: dict[int, Lease] = {}
        self.clients: list[ServerConnection] = []  # In the order of their greetings.
        self.placing: dict[asyncio.Future[bytes], str] = {}  # Pushes that are queued or landing, and whose they are.
        self.finished_at: dict[Kind, float] = {}
        super().__init__(context.loop, spelt((context.network.host, 0)))
        for kind, method in _HANDLERS.items():
            self.serve(kind, partial(_dispatch, method))

    def accepted(self, sock: socket.socket, who: str) -> ServerConnection:
        return ServerConnection(self, sock, who)

    def lease(self, id: int) -> Lease:
        if (lease := self.leases.get(id)) is None:
            raise gone(id)
        return lease


def _dispatch(method: Callable[[ServerConnection, Any], object], request: object, to: ServerConnection) -> object:
    return method(to, request)


class ServerConnection(UcxConnection):
    """Owns what is kept for one client: its windows, and whatever it has a ticket for. It belongs to the loop's thread.

    After the greeting, its methods answer the requests in `_HANDLERS`. Coroutines begin in the order of arrival, so a
    method that must not overtake one of them is a coroutine too.
    """

    def __init__(self, server: Server, sock: socket.socket, who: str) -> None:
        super().__init__(server.context.transport, sock, who)
        self._server, self._context = server, server.context
        self.shares_memory = False
        self._windows: dict[int, window.WindowPair | None] = {}  # None while it waits for a place.
        self._tickets: dict[int, Any] = {}
        self._pieces: dict[object, tuple[Kind, float]] = {}
        self._awaited_since: float | None = None  # When a window was asked back, if nothing was heard since.
        self.handlers.serve(protocol.Hello, self._greet)

    def _greet(self, hello: protocol.Hello, _: rpc.Connection) -> Whereabouts:
        if hello.wanted != self._context.transport.name:
            raise PeerError("it has restarted since the blob was made")
        locality, self.name, self.handlers = self._context.locality, hello.name, self._server
        self.shares_memory = locality.can_share(hello.whereabouts)
        self._server.clients.append(self)
        self.on_close(self._clean_up)
        return locality.describe()

    async def open_window(self, request: protocol.OpenWindow) -> tuple[window.WindowAddress, bool]:
        self.check()
        if not window.MIN_WINDOW_BYTES <= request.nbytes <= window.MAX_WINDOW_BYTES or request.window in self._windows:
            raise ConfigError(f"window {request.window} is open already, or cannot have {request.nbytes:,} bytes")
        self._windows[request.window] = None
        # What it pushed before it lost its connection must not land after what it pushes now.
        for earlier in list(itertools.takewhile(lambda each: each is not self, self._server.clients)):
            if earlier.name == self.name and earlier._windows:
                earlier.close("has connected again")
        if older := [future for future, name in self._server.placing.items() if name == self.name]:
            await asyncio.wait(older)
        ticket = request.file if self.shares_memory and request.file and request.file.nbytes == request.nbytes else None
        with (file := ticket and memfd.attach(ticket, writable=True)) or contextlib.nullcontext():
            pair = await self._context.server_windows.take(request.nbytes, self, to_share=file is not None)
            try:
                if request.window not in self._windows:
                    raise PeerError("the window was closed before it had opened")
                if file is not None:
                    pair.window.share(file.fileno())
            except BaseException:
                pair.retire()
                raise
        pair.theirs, pair.clean, pair.on_wanted = request.address, False, partial(self._recall, request.window)
        self._windows[request.window] = pair
        return pair.ours, pair.window.shared

    def _recall(self, id: int) -> None:
        self._awaited_since = self._awaited_since or time.monotonic()
        if time.monotonic() - self._awaited_since > protocol.STALL_SECONDS:
            self.close("is frozen, and holds a window that others wait for")
        self.ask(protocol.RecallWindow(id), "", lambda *_: setattr(self, "_awaited_since", None))

    async def close_window(self, request: protocol.CloseWindow) -> None:
        if (pair := self._windows.pop(request.window, None)) is not None:
            pair.clean = True
            pair.retire()

    def progress(self, request: protocol.AskProgress) -> bool:
        """A GPU's queue is its program's own business, so only the deadline limits a wait for that."""
        now, finished_at = time.monotonic(), self._server.finished_at
        return all(
            kind is Kind.DEVICE or now - max(since, finished_at.get(kind, 0)) < STUCK_SECONDS
            for kind, since in self._pieces.copy().values()
        )

    async def _work(
        self, id: int, work: Callable[[SharedMemory], T], run: Callable[[WorkerPool, Callable[[], T]], Awaitable[T]]
    ) -> T:
        """`run` the work on a lease's memory, watched for progress. A WRITE after it may take any time."""
        kind = (lease := self._server.lease(id)).peek().kind

        def watched() -> T:
            try:
                with lease.in_use() as memory:
                    return work(memory)
            finally:
                self._server.finished_at[kind] = time.monotonic()
                self._pieces.pop(work, None)

        self._pieces[work] = kind, time.monotonic()
        try:
            return await run(self._context.workers(kind), watched)
        finally:
            self._pieces.pop(work, None)

    def _pair(self, slot: protocol.WindowSlot) -> window.WindowPair:
        pair = self._windows.get(slot.window)
        if pair is None or not 0 <= slot.offset < slot.offset + slot.nbytes <= pair.window.nbytes:
            raise PeerError("a piece lies outside the window")
        return pair

    async def fetch(self, request: protocol.FetchPiece) -> protocol.PackedClaim:
        with (pair := self._pair(request.slot)).in_use():
            write = partial(pair.write, request.slot.offset, request.slot.nbytes)
            claim: Claim = await self._work(request.lease, lambda memory: memory.pack(request, pair.window), write)
            return claim.encode()

    async def place(self, request: protocol.PlacePiece) -> bytes:
        begun = {} if request.whole is None else self._tickets.setdefault(request.whole[0], {})

        def place(memory: SharedMemory) -> bytes:
            # A pusher that gave up on a frozen owner has let go of these blocks, and may have lent them again.
            if self.hung_up():
                raise PeerError("the pusher has left")
            if not isinstance(memory, SharedBlocks):
                raise ConfigError("this export holds tensors, not blocks")
            return memory.place(request, pair.window, begun)

        def run(pool: WorkerPool, work: Callable[[], bytes]) -> Awaitable[bytes]:
            self._server.placing[placing := self.loop.on(pool, work)] = self.name
            placing.add_done_callback(self._server.placing.pop)
            return placing

        with (pair := self._pair(request.slot)).in_use():
            return await self._work(request.lease, place, run)

    async def expose(self, request: protocol.Expose) -> RegisteredMemory | None:
        with self._server.lease(request.lease).in_use() as memory:
            self._tickets[request.ticket] = memory
            holder = memory.expose(request.wanted)
            return holder and await self._context.transport.registrations.of(holder)

    def digest_batch(self, request: protocol.DigestBatch) -> Awaitable[bytes]:
        return self._work(request.lease, lambda memory: memory.digest(request.selection), self.loop.on)

    def confirm_read(self, request: protocol.ConfirmRead) -> None:
        with self._server.lease(request.lease).in_use():
            pass

    async def drop_ticket(self, request: protocol.DropTicket) -> None:
        self._tickets.pop(request.ticket, None)

    def copy_ended(self, request: protocol.CopyEnded) -> None:
        memory = self._server.lease(request.lease).peek()
        if isinstance(memory, SharedBlocks) and memory.on_transfer is not None:
            self._context.handlers.submit(partial(memory.on_transfer, memory.notice(self.name, request)))

    def hold_lease(self, request: protocol.HoldLease) -> None:
        self._server.lease(request.lease).hold(self)

    def release_lease(self, request: protocol.ReleaseLease) -> bool:
        return (lease := self._server.leases.get(request.lease)) is not None and lease.end("released")

    async def goodbye(self, request: protocol.Goodbye) -> None:
        self.lives_on = True
        self.close()

    def _clean_up(self) -> None:
        self._server.clients.remove(self)
        self._tickets.clear()
        while self._windows:
            if (pair := self._windows.popitem()[1]) is not None:
                self._context.server_windows.vacate(pair)
                pair.retire()


_HANDLERS: dict[type, Callable[[ServerConnection, Any], object]] = {
    protocol.OpenWindow: ServerConnection.open_window,
    protocol.CloseWindow: ServerConnection.close_window,
    protocol.AskProgress: ServerConnection.progress,
    protocol.FetchPiece: ServerConnection.fetch,
    protocol.PlacePiece: ServerConnection.place,
    protocol.Expose: ServerConnection.expose,
    protocol.DigestBatch: ServerConnection.digest_batch,
    protocol.ConfirmRead: ServerConnection.confirm_read,
    protocol.DropTicket: ServerConnection.drop_ticket,
    protocol.CopyEnded: ServerConnection.copy_ended,
    protocol.HoldLease: ServerConnection.hold_lease,
    protocol.ReleaseLease: ServerConnection.release_lease,
    protocol.Goodbye: ServerConnection.goodbye,
}
