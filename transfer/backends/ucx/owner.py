"""The answering end of connections. What it keeps for a transfer, it keeps under the asker's ticket until told."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from blockmgr.errors import BlockmgrError, ConfigError, PeerError
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.storage import Kind
from blockmgr.runtime.handle import TransferHandle, completion_of
from blockmgr.transfer.backends.ucx import serve
from blockmgr.transfer.backends.ucx.channel import Channel, keep_from_forks, pack, unpack
from blockmgr.transfer.backends.ucx.exports import Grant, Notice, SharedBlocks, gone
from blockmgr.transfer.backends.ucx.node import PROTOCOL, Connection, Node, merged
from blockmgr.transfer.backends.ucx.window import MAX_WINDOW_BYTES, MIN_WINDOW_BYTES
from blockmgr.transfer.digests import BlockDigests

_log = logging.getLogger(__name__)
_HELLO_SECONDS = 60


class Owner:
    def __init__(self, node: Node, listener: socket.socket) -> None:
        self.node = node
        self.exports: dict[int, Grant] = {}
        self.handlers: dict[str, Callable[[Any, Caller], Any]] = {}
        self.callers: set[Caller] = set()
        self.placing: dict[asyncio.Future[bytes], Caller] = {}
        self._listener = listener

    async def listen(self) -> None:
        raw = self.node.loop.raw
        try:
            while True:
                try:
                    sock, (host, *_) = await raw.sock_accept(self._listener)
                    caller = Caller(self, keep_from_forks(sock), host)
                    await raw.create_connection(lambda caller=caller: caller._channel, sock=sock)  # type: ignore[misc]
                except OSError as error:
                    _log.warning("cannot accept a peer: %s", error)
                    await asyncio.sleep(0.1)  # Out of descriptors, most likely.
        finally:
            raw.remove_reader(self._listener)
            self._listener.close()

    def export(self, id: int) -> Grant:
        if (export := self.exports.get(id)) is None:
            raise gone(id)
        return export


class Caller:
    """A peer that is connected to us. `name` is its engine's."""

    def __init__(self, owner: Owner, sock: socket.socket, host: str) -> None:
        self.name = ""
        self._owner = owner
        self._node = owner.node
        self._channel = Channel(sock, f"the peer at {host}", self._ended, self._dispatch)
        self._connection: Connection | None = None
        self._leases: set[Grant] = set()
        self._kept: dict[int, Any] = {}
        self._timer = self._node.loop.raw.call_later(_HELLO_SECONDS, self._channel.end, "never said who it is")
        owner.callers.add(self)

    @property
    def shares_memory(self) -> bool:
        """Whether it runs on this machine, and can map our memory files."""
        return self._connection is not None and self._connection.window.shared

    def _dispatch(self, request: int, verb: str, body: Any) -> None:
        if verb != "bye" and (self._connection is None) != (verb == "hello"):
            raise ValueError(f"{verb!r:.40} out of turn")
        if request:
            self._node.loop.spawn(self._answer(request, _REQUESTS[verb], body))
        else:
            _NEWS[verb](self, body)

    async def _answer(self, request: int, work: Callable[[Caller, Any], Awaitable[Any]], body: Any) -> None:
        try:
            self._channel.check()
            self._channel.send(request, None, await work(self, body))
        except BlockmgrError as error:
            self._channel.send(request, type(error).__name__, str(error))
        except Exception as error:
            _log.exception("a request from %s failed", self._channel.who)
            self._channel.send(request, "PeerError", f"the request failed there: {type(error).__name__}: {error}")

    async def _hello(self, body: list[Any]) -> list[Any]:
        if body[0] != PROTOCOL:
            raise PeerError(f"it speaks protocol {PROTOCOL}, not {body[0]!r:.20}; run one release on both sides")
        _, wanted, name, nbytes, window = body
        if wanted != self._node.fabric.name:
            raise PeerError("it has restarted since the blob was made; get a new blob")
        if self._connection is not None or not MIN_WINDOW_BYTES <= nbytes <= MAX_WINDOW_BYTES:
            raise PeerError("the greeting is not valid")
        self._timer.cancel()
        for earlier in [caller for caller in self._owner.callers if caller.name == name]:
            earlier._channel.end("has connected again")
        self.name = name
        connection = self._connection = Connection(self._node, self._channel, name, nbytes)
        connection.learn(window)
        # What it pushed before it lost its connection must not land after what it pushes now.
        if older := [future for future, caller in self._owner.placing.items() if caller.name == name]:
            await asyncio.wait(older)
        return [connection.describe(), self._node.locality.describe()]

    async def _share(self, body: list[Any]) -> bool:
        pid, descriptor, name = body
        path, (connection, _) = f"/proc/{pid:d}/fd/{descriptor:d}", self._slot(0, 1)
        # A /proc that belongs to another PID namespace would show some other process's file.
        with contextlib.suppress(OSError):
            if not self._node.windows.pinned_by_adapter and os.readlink(path).startswith(f"/memfd:{name}"):
                with open(path, "r+b", buffering=0) as file:
                    if os.fstat(file.fileno()).st_size == connection.window.nbytes:
                        connection.window.share(file.fileno())
        return connection.window.shared

    def _slot(self, offset: int, nbytes: int) -> tuple[Connection, int]:
        connection = self._connection
        if connection is None or not 0 <= offset < offset + nbytes <= connection.window.nbytes:
            raise PeerError("a piece lies outside the window")
        return connection, connection.window.address + offset

    async def _fetch(self, body: list[Any]) -> Any:
        export, offset, what = self._owner.export(body[0]), body[1], body[2]
        connection, address = self._slot(offset, what[1])

        def fill() -> Any:
            with export.in_use() as shared:
                connection.window.show_to(serve.device_of(shared))
                return serve.pack(self._node, shared, what, address, connection.window.threads(serve.kind_of(shared)))

        with connection.in_use():
            return await connection.write(self._node.lane(serve.kind_of(export.peek())), offset, what[1], fill)

    async def _place(self, body: list[Any]) -> bytes:
        export, offset, what = self._owner.export(body[0]), body[1], body[2]
        connection, address = self._slot(offset, what[1])
        begun = {} if (ticket := body[3]) is None else self._kept.setdefault(ticket, {})

        def work() -> bytes:
            # A pusher that gave up on a frozen owner has let go of these blocks, and may have lent them again.
            if self._channel.hung_up():
                raise PeerError("the pusher has left")
            with export.in_use() as shared:
                connection.window.show_to(serve.device_of(shared))
                threads = connection.window.threads(serve.kind_of(shared))
                return serve.place(self._node, shared, what, address, threads, begun)

        with connection.in_use():
            placing = self._node.loop.on(self._node.lane(serve.kind_of(export.peek())), work)
            self._owner.placing[placing] = self
            try:
                return await placing
            finally:
                del self._owner.placing[placing]

    async def _digest(self, body: list[Any]) -> bytes:
        """Asked after a READ in place. Any answer also says that the export was still live then."""
        export, selection, wanted = self._owner.export(body[0]), body[1], body[2]
        if not wanted:
            shared = export.usable()
            if selection is not None:
                serve.select(shared, selection)
            return b""

        def work() -> bytes:
            with export.in_use() as shared:
                return serve.digest(self._node, shared, selection)

        return await self._node.loop.on(self._node.lane(serve.kind_of(export.peek())), work)

    async def _expose(self, body: list[Any]) -> list[Any] | None:
        export = self._owner.export(body[0])
        shared = export.usable()
        if serve.kind_of(shared) is Kind.DISK:
            return None
        if not isinstance(shared, SharedBlocks):
            serve.check_inside(shared, *np.frombuffer(body[2], np.int64).reshape(2, -1))

        def spans() -> tuple[Ints, Ints]:
            where = shared.layout._geometry if isinstance(shared, SharedBlocks) else shared
            return merged(where.starts, where.ends)

        holder = shared.layout if isinstance(shared, SharedBlocks) else export
        self._kept[body[1]] = holder, shared
        memory = self._node.registered(holder, spans, serve.device_of(shared))
        return None if memory is None else list(memory)

    def _cover(self, ticket: int) -> None:
        # In the queue, behind a request that came in the same packet and has not run yet.
        self._node.loop.raw.call_soon(self._kept.pop, ticket, None)

    async def _call(self, body: bytes) -> bytes:
        topic, message = unpack(body)
        if (handler := self._owner.handlers.get(topic)) is None:
            raise PeerError(f"it serves nothing under {topic!r:.80}")
        reply = await self._node.loop.on(self._node.handlers, handler, message, self)
        if isinstance(reply, TransferHandle):
            await self._node.loop.when(completion_of(reply), reply.done)
            reply = reply.wait()
        return pack(reply)

    def hold(self, lease: Grant) -> None:
        if self._channel.why_ended is not None:
            return lease.end("holder lost")
        self._leases.add(lease)
        lease.ended.add_done_callback(lambda _: self._node.loop.soon(self._leases.discard, lease))

    def _claim(self, id: int) -> None:
        if (lease := self._owner.exports.get(id)) is not None:
            self.hold(lease)

    def _release(self, id: int) -> None:
        if (lease := self._owner.exports.get(id)) is not None:
            lease.end("released")

    def _transfer_ended(self, body: list[Any]) -> None:
        id, selection, written, parts, error = body
        try:
            shared = self._owner.export(id).peek()
            request = serve.select(shared, selection)
        except (PeerError, ConfigError):
            return
        if isinstance(shared, SharedBlocks) and (on_transfer := shared.on_transfer) is not None:
            layers, heads = request.region
            digests = BlockDigests(
                np.frombuffer(parts, np.uint64).reshape(-1, len(layers), len(heads), 2), request.region
            )
            notice = Notice(self.name, request.src_ids.tolist(), written, digests, error)
            self._node.handlers.submit(lambda: on_transfer(notice))

    def _bye(self, body: list[Any]) -> None:
        if self._connection is not None:
            self._connection.clean, self._connection.healthy = body  # Whether it was idle, and whether it lives on.
        self._channel.end("left")

    def _ended(self) -> None:
        self._timer.cancel()
        self._owner.callers.discard(self)
        self._kept.clear()
        for lease in list(self._leases):
            lease.end("holder lost")
        if self._connection is not None:
            self._connection.let_go()


_REQUESTS: dict[str, Callable[[Caller, Any], Awaitable[Any]]] = {
    "hello": Caller._hello,
    "share": Caller._share,
    "fetch": Caller._fetch,
    "place": Caller._place,
    "digest": Caller._digest,
    "expose": Caller._expose,
    "call": Caller._call,
}
_NEWS: dict[str, Callable[[Caller, Any], None]] = {
    "cover": Caller._cover,
    "claim": Caller._claim,
    "release": Caller._release,
    "ended": Caller._transfer_ended,
    "bye": Caller._bye,
}
