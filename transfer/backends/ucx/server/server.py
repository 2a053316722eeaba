"""The answering end of connections."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from blockmgr.errors import ConfigError, PeerError
from blockmgr.layouts.storage import Kind
from blockmgr.runtime import rpc
from blockmgr.runtime.rpc.sockets import spelt
from blockmgr.runtime.threads import WorkerPool
from blockmgr.transfer.backends.ucx import memfd, protocol
from blockmgr.transfer.backends.ucx.server.leases import Lease, gone
from blockmgr.transfer.backends.ucx.server.memory import SharedBlocks
from blockmgr.transfer.backends.ucx.transport.agent import RegisteredMemory
from blockmgr.transfer.backends.ucx.transport.context import PeerContext
from blockmgr.transfer.backends.ucx.transport.network import Whereabouts
from blockmgr.transfer.backends.ucx.transport.window import (
    MAX_WINDOW_BYTES,
    MIN_WINDOW_BYTES,
    WindowAddress,
    WindowPair,
)

M = TypeVar("M")
T = TypeVar("T")

STUCK_SECONDS = 6.0  # Workers that have pieces, and finish none for this long, are no longer making progress.


class Server:
    """Owns the listening socket, the live leases and a `ServerConnection` for each client.

    It belongs to the loop's thread, but for `serve`, `withdraw` and the table of leases.
    """

    def __init__(self, context: PeerContext) -> None:
        self.context = context
        self.leases: dict[int, Lease] = {}
        self.clients: dict[rpc.Connection, ServerConnection] = {}
        self.placing: dict[asyncio.Future[bytes], str] = {}  # Pushes that are queued or landing, and whose they are.
        self.finished_at: dict[Kind, float] = {}
        self._rpc = rpc.RpcServer(context.loop, spelt((context.network.host, 0)))
        self.port = int(self._rpc.where[1])
        self.withdraw, self.close = self._rpc.withdraw, self._rpc.close
        self._rpc.serve(protocol.Hello, self._hello)
        for kind, handler in _HANDLERS.items():
            self._rpc.serve(kind, lambda message, to, handler=handler: handler(self.client(to), message))  # type: ignore[misc]

    def serve(
        self, kind: type[M], handler: Callable[[M, rpc.Connection], object], service: str, pool: WorkerPool | None
    ) -> None:
        self._rpc.serve(kind, lambda message, to: self.client(to) and handler(message, to), service, pool)

    def client(self, connection: rpc.Connection) -> ServerConnection:
        if (client := self.clients.get(connection)) is None:
            raise PeerError("the connection has closed, or did not begin with a greeting")
        return client

    def lease(self, id: int) -> Lease:
        if (lease := self.leases.get(id)) is None:
            raise gone(id)
        return lease

    def hold(self, lease: Lease, holder: rpc.Connection) -> None:
        """End the lease with this connection."""
        if (client := self.clients.get(holder)) is None:
            lease.end("holder lost")
        else:
            client.leases.add(lease)
            lease.ended.add_done_callback(lambda _: self.context.loop.soon(client.leases.discard, lease))

    def _hello(self, hello: protocol.Hello, connection: rpc.Connection) -> Whereabouts:
        if hello.wanted != self.context.transport.name:
            raise PeerError("it has restarted since the blob was made")
        if connection in self.clients:
            raise PeerError("it was greeted twice")
        self.clients[connection] = client = ServerConnection(self, connection, hello)
        connection.on_close(client.clean_up)
        return self.context.locality.describe()


class ServerConnection:
    """Owns what is kept for one client: its windows, its leases, and whatever it has a ticket for.

    It belongs to the loop's thread. `name` is the client's engine's.
    """

    def __init__(self, server: Server, connection: rpc.Connection, hello: protocol.Hello) -> None:
        self._server, self._context, self._connection = server, server.context, connection
        self.name = hello.name
        self.shares_memory = self._context.locality.can_share(self._context.locality.reach(hello.whereabouts))
        self.leases: set[Lease] = set()
        self._windows: dict[int, WindowPair | None] = {}  # None while it waits for a place.
        self._recalls: dict[int, asyncio.Event] = {}
        self._tickets: dict[int, Any] = {}
        self._pieces: dict[object, tuple[Kind, float]] = {}
        self._awaited_since: float | None = None  # When a window was asked back, if nothing was heard since.
        self._lives_on = False

    async def open_window(self, request: protocol.OpenWindow) -> tuple[WindowAddress, bool]:
        self._connection.check()
        # What it pushed before it lost its connection must not land after what it pushes now.
        for earlier in list(itertools.takewhile(lambda each: each is not self, self._server.clients.values())):
            if earlier.name == self.name and earlier._windows:
                earlier._connection.close("has connected again")
        if older := [future for future, name in self._server.placing.items() if name == self.name]:
            await asyncio.wait(older)
        pair = await self._context.server_windows.take(request.nbytes, self.name, self._connection)
        try:
            if request.window not in self._windows:
                raise PeerError("the window was closed before it had opened")
            ticket = request.file if self.shares_memory else None
            if ticket and ticket.nbytes == pair.window.nbytes and (file := memfd.attach(ticket, writable=True)):
                with file:
                    pair.window.share(file.fileno())
        except BaseException:
            pair.retire()
            raise
        pair.theirs, pair.clean, pair.on_wanted = request.address, False, lambda: self._recall(request.window)
        self._windows[request.window] = pair
        return pair.ours, pair.window.shared

    def reserve_window(self, request: protocol.OpenWindow) -> Coroutine[Any, Any, tuple[WindowAddress, bool]]:
        """Noted at once, since the message that closes it can be next."""
        if not MIN_WINDOW_BYTES <= request.nbytes <= MAX_WINDOW_BYTES or request.window in self._windows:
            raise ConfigError(f"window {request.window} is open already, or cannot have {request.nbytes:,} bytes")
        self._windows[request.window], self._recalls[request.window] = None, asyncio.Event()
        return self.open_window(request)

    async def await_recall(self, request: protocol.AwaitRecall) -> None:
        if (recall := self._recalls.get(request.window)) is not None:
            await recall.wait()

    def _recall(self, window: int) -> None:
        if window in self._recalls:
            self._recalls[window].set()
        self._awaited_since = self._awaited_since or time.monotonic()
        if time.monotonic() - self._awaited_since > protocol.STALL_SECONDS:
            self._connection.close("is frozen, and holds a window that others wait for")

    def close_window(self, request: protocol.CloseWindow) -> None:
        self._awaited_since = None
        self._recalls.pop(request.window, asyncio.Event()).set()
        if (pair := self._windows.pop(request.window, None)) is not None:
            pair.clean = True
            pair.retire()

    def progress(self, _: protocol.AskProgress) -> bool:
        """A GPU's queue is its program's own business, so only the deadline limits a wait for that."""
        self._awaited_since, now, finished_at = None, time.monotonic(), self._server.finished_at
        return all(
            kind is Kind.DEVICE or now - max(since, finished_at.get(kind, 0)) < STUCK_SECONDS
            for kind, since in self._pieces.copy().values()
        )

    @contextlib.contextmanager
    def _working(self, lease: Lease, work: Callable[[], T]) -> Iterator[tuple[WorkerPool, Callable[[], T]]]:
        """The workers for a piece, and its work, which `progress` watches. A WRITE after it may take any time."""
        kind = lease.peek().kind

        def watched() -> T:
            try:
                return work()
            finally:
                self._server.finished_at[kind] = time.monotonic()
                self._pieces.pop(work, None)

        self._pieces[work] = kind, time.monotonic()
        try:
            yield self._context.workers(kind), watched
        finally:
            self._pieces.pop(work, None)

    def _pair(self, slot: protocol.WindowSlot) -> WindowPair:
        pair = self._windows.get(slot.window)
        if pair is None or not 0 <= slot.offset < slot.offset + slot.nbytes <= pair.window.nbytes:
            raise PeerError("a piece lies outside the window")
        return pair

    async def fetch(self, fetch: protocol.FetchPiece) -> Any:
        lease, pair = self._server.lease(fetch.lease), self._pair(fetch.slot)

        def fill() -> protocol.PackedClaim:
            with lease.in_use() as memory:
                return memory.pack(fetch, pair.window)

        with pair.in_use(), self._working(lease, fill) as (workers, watched):
            return await pair.write(workers, fetch.slot.offset, fetch.slot.nbytes, watched)

    async def place(self, place: protocol.PlacePiece) -> bytes:
        lease, pair = self._server.lease(place.lease), self._pair(place.slot)
        begun = {} if place.whole is None else self._tickets.setdefault(place.whole[0], {})

        def work() -> bytes:
            # A pusher that gave up on a frozen owner has let go of these blocks, and may have lent them again.
            if self._connection.hung_up():
                raise PeerError("the pusher has left")
            with lease.in_use() as memory:
                if not isinstance(memory, SharedBlocks):
                    raise ConfigError("this export holds tensors, not blocks")
                return memory.place(place, pair.window, begun)

        with pair.in_use(), self._working(lease, work) as watched:
            self._server.placing[placing := self._context.loop.on(*watched)] = self.name
            try:
                return await placing
            finally:
                del self._server.placing[placing]

    def expose(self, request: protocol.Expose) -> RegisteredMemory | None:
        with self._server.lease(request.lease).in_use() as memory:
            self._tickets[request.ticket] = memory
            return memory.expose(self._context.transport, request.spans)

    async def confirm_read(self, request: protocol.ConfirmRead) -> bytes:
        lease = self._server.lease(request.lease)

        def work() -> bytes:
            with lease.in_use() as memory:
                if request.digests:
                    return memory.digest(request.selection)
                if isinstance(memory, SharedBlocks):
                    memory.select(request.selection)
                return b""

        if not request.digests:
            return work()
        with self._working(lease, work) as watched:
            return await self._context.loop.on(*watched)

    def drop_ticket(self, request: protocol.DropTicket) -> None:
        # In the queue, behind a piece that came in the same packet and has not begun yet.
        self._context.loop.raw.call_soon(self._tickets.pop, request.ticket, None)

    def copy_ended(self, ended: protocol.CopyEnded) -> None:
        memory = self._server.lease(ended.lease).peek()
        if isinstance(memory, SharedBlocks) and (on_transfer := memory.on_transfer) is not None:
            notice = memory.notice(self.name, ended)
            self._context.handlers.submit(lambda: on_transfer(notice))

    def hold_lease(self, request: protocol.HoldLease) -> None:
        self._server.hold(self._server.lease(request.lease), self._connection)

    def release_lease(self, request: protocol.ReleaseLease) -> bool:
        return (lease := self._server.leases.get(request.lease)) is not None and lease.end("released")

    def goodbye(self, _: protocol.Goodbye) -> None:
        self._lives_on = True
        self._connection.close()

    def clean_up(self) -> None:
        del self._server.clients[self._connection]
        self._tickets.clear()
        for lease in list(self.leases):
            lease.end("holder lost")
        for recall in self._recalls.values():
            recall.set()
        while self._windows:
            if (pair := self._windows.popitem()[1]) is not None:
                self._context.server_windows.vacate(pair)
                pair.retire()
        transport = self._context.transport
        transport.park(self.name) if self._lives_on else transport.forget(self.name)


_HANDLERS: dict[type, Callable[[ServerConnection, Any], object]] = {
    protocol.OpenWindow: ServerConnection.reserve_window,
    protocol.AwaitRecall: ServerConnection.await_recall,
    protocol.CloseWindow: ServerConnection.close_window,
    protocol.AskProgress: ServerConnection.progress,
    protocol.FetchPiece: ServerConnection.fetch,
    protocol.PlacePiece: ServerConnection.place,
    protocol.Expose: ServerConnection.expose,
    protocol.ConfirmRead: ServerConnection.confirm_read,
    protocol.DropTicket: ServerConnection.drop_ticket,
    protocol.CopyEnded: ServerConnection.copy_ended,
    protocol.HoldLease: ServerConnection.hold_lease,
    protocol.ReleaseLease: ServerConnection.release_lease,
    protocol.Goodbye: ServerConnection.goodbye,
}
