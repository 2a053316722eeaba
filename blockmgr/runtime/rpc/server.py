"""Listening, and handing each request to its handler."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from blockmgr.errors import BlockmgrError, CapacityError, PeerError
from blockmgr.runtime.rpc import sockets
from blockmgr.runtime.rpc.connection import Connection
from blockmgr.runtime.rpc.framing import method
from blockmgr.runtime.rpc.loop import EventLoop
from blockmgr.runtime.rpc.messages import decode, encode
from blockmgr.runtime.threads import WorkerPool

M = TypeVar("M")

MAX_UNANSWERED = 4096  # Of one connection.

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.1


class _Handler(NamedTuple):
    service: str
    kind: type
    handle: Callable[[Any, Connection], object]
    pool: WorkerPool | None


class RpcServer:
    """Owns a listening socket and the connections that it accepts, which `loop` drives. Any thread may call it.

    `where` and `address` say where it listens, with the port that the system chose.
    """

    def __init__(self, loop: EventLoop, address: str | os.PathLike[str]) -> None:
        where = sockets.parse(address)
        self._loop = loop
        self._listener = sockets.listen(where)
        self.where: sockets.Where = where if isinstance(where, str) else self._listener.getsockname()[:2]
        self.address = sockets.spelt(self.where)
        self._file = os.stat(where) if isinstance(where, str) else None
        self._handlers: dict[bytes, _Handler] = {}
        self._connections: set[Connection] = set()
        self._closed, self._accepting = False, True
        loop.soon(self._listen)

    def serve(
        self,
        kind: type[M],
        handler: Callable[[M, Connection], object],
        service: str = "",
        pool: WorkerPool | None = None,
    ) -> None:
        """Answer each `kind` with what the handler returns, or what that gives when it is awaited.

        Without a `pool`, handlers run on the loop's thread, in the order of arrival, and must not block. A
        `BlockmgrError` reaches the caller with its type, and any other as a `PeerError`.
        """
        self._handlers[method(service, kind)] = _Handler(service, kind, handler, pool)

    def withdraw(self, service: str) -> None:
        for name, handler in self._handlers.copy().items():
            if handler.service == service:
                self._handlers.pop(name, None)

    def close(self) -> None:
        """Closing the loop then waits until the connections have closed."""
        with contextlib.suppress(OSError):
            # Another server may have taken the path since.
            if not self._closed and self._file is not None and os.path.samestat(self._file, os.stat(self.address)):
                os.unlink(self.address)
        self._closed = True
        self._loop.here(self._shut_down)

    def _listen(self) -> None:
        if not self._closed:
            self._loop.raw.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            sock, origin = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            if self._accepting:
                _log.warning("cannot accept connections at %s for now: %s", self.address, error)
            self._accepting = False
            self._loop.raw.remove_reader(self._listener)
            self._loop.raw.call_later(_RETRY_SECONDS, self._listen)
            return
        self._accepting = True
        connection = _Accepted(
            self._loop, sock, f"the client at {origin[0] if origin else 'this host'}", self._handlers
        )
        self._connections.add(connection)
        connection.on_close(lambda: self._connections.discard(connection))

    def _shut_down(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.raw.remove_reader(self._listener)
            self._listener.close()
        for connection in list(self._connections):
            connection.close("was left when the server closed")
        self._handlers.clear()


class _Accepted(Connection):
    """The server's end, to which every frame is a request."""

    def __init__(self, loop: EventLoop, sock: socket.socket, who: str, handlers: dict[bytes, _Handler]) -> None:
        super().__init__(loop, sock, who)
        self._handlers = handlers
        self._unanswered = 0

    def _on_frame(self, id: int, name: bytes, body: bytearray) -> None:
        try:
            if (handler := self._handlers.get(name)) is None:
                raise PeerError(f"it serves nothing under {name.decode(errors='replace')!r:.200}")
            if self._unanswered >= MAX_UNANSWERED and id:
                raise CapacityError(f"it has {MAX_UNANSWERED:,} calls of this client to answer; wait for those")
            message: object = decode(handler.kind, body)
            if handler.pool is None:
                reply = handler.handle(message, self)
            else:
                reply = self._loop.on(handler.pool, handler.handle, message, self)
            if hasattr(reply, "__await__"):
                self._unanswered += 1
                self._loop.spawn(self._answer_later(id, reply))
            elif id:
                self._write(id, b"", encode(reply))
        except BaseException as error:  # Even SystemExit must not end the loop.
            self._refuse(id, error)

    async def _answer_later(self, id: int, reply: Awaitable[Any]) -> None:
        try:
            while hasattr(reply, "__await__"):
                reply = await reply
            if id:
                self._write(id, b"", encode(reply))
        except Exception as error:
            self._refuse(id, error)
        finally:
            self._unanswered -= 1

    def _refuse(self, id: int, error: BaseException) -> None:
        if not isinstance(error, BlockmgrError):
            _log.error("a request from %s failed", self.who, exc_info=error)
            error = PeerError(f"the request failed there: {type(error).__name__}: {error}")
        if id:
            self._write(id, type(error).__name__.encode(), encode(str(error)))
        else:
            _log.debug("a message from %s was dropped: %s", self.who, error)
