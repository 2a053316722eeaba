"""A connection that an event loop drives. It costs a socket, and no thread. Either end may call the other."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import select
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from blockmgr.errors import BlockmgrError, CapacityError, PeerError
from blockmgr.runtime.rpc import sockets
from blockmgr.runtime.rpc.framing import FramedSocket, method
from blockmgr.runtime.rpc.loop import EventLoop, resolve
from blockmgr.runtime.rpc.messages import Call, decode, encode
from blockmgr.runtime.threads import WorkerPool

T = TypeVar("T")

MAX_UNANSWERED = 4096  # Of one connection.

_log = logging.getLogger(__name__)


class Handlers:
    """Owns the table of what a connection answers. Any thread may change it."""

    def __init__(self) -> None:
        self.table: dict[bytes, tuple[type, Callable[[Any, Any], object], str, WorkerPool | None]] = {}

    def serve(
        self, kind: type[T], handler: Callable[[T, Any], object], service: str = "", pool: WorkerPool | None = None
    ) -> None:
        """Answer each `kind` with `handler(message, connection)`, or with what that gives when it is awaited.

        Without a `pool`, handlers run on the loop's thread, in the order of arrival, and must not block. A
        `BlockmgrError` reaches the caller with its type, and any other as a `PeerError`.
        """
        self.table[method(service, kind)] = kind, handler, service, pool

    def withdraw(self, service: str) -> None:
        for name, (_, _, served_under, _) in self.table.copy().items():
            if served_under == service:
                self.table.pop(name, None)


class Connection(FramedSocket):
    """Either end of a connection. It belongs to the loop's thread, but for `on_close` and `hung_up`."""

    def __init__(self, loop: EventLoop, end: socket.socket | sockets.Where, who: str) -> None:
        super().__init__(end, who)
        self.loop = loop
        self.handlers = Handlers()
        self._on_close: dict[Callable[[], object], bool] = {}
        self._unanswered = 0
        self._awaits_room = False
        if self.why_closed is None:
            loop.raw.add_reader(self._socket, self._receive)

    def call(self, call: Call[T], service: str = "") -> asyncio.Future[T]:
        """Send it now. The future ends with the reply or with the connection; `asyncio.wait_for` sets a deadline."""
        future: asyncio.Future[T] = self.loop.raw.create_future()
        self.ask(call, service, partial(resolve, future))
        return future

    def on_close(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Call back once, on the loop's thread, when it has closed. Returns a function that cancels that."""
        self._on_close[callback] = True
        if self.why_closed is not None:
            self.loop.here(self.close)
        return partial(self._on_close.pop, callback, None)

    def hung_up(self) -> bool:
        """Whether the other end has left, even if what it sent before is still being worked on."""
        with contextlib.suppress(ValueError):  # The socket is closed.
            ready = select.poll()
            ready.register(self._socket, select.POLLRDHUP)
            return bool(ready.poll(0)) or self.why_closed is not None
        return True

    def close(self, why: str = "was left") -> None:
        if self.why_closed is None:
            self.loop.raw.remove_reader(self._socket)
            self.loop.raw.remove_writer(self._socket)
        super().close(why)
        for callback in list(self._on_close):
            if self._on_close.pop(callback, False):
                callback()

    def _flush(self) -> None:
        super()._flush()
        if self._backlog and not self._awaits_room:
            self.loop.raw.add_writer(self._socket, self._flush)
        elif self._awaits_room and not self._backlog:
            self.loop.raw.remove_writer(self._socket)
        self._awaits_room = bool(self._backlog)

    def _on_frame(self, id: int, name: bytes, body: bytearray) -> None:
        if b"/" not in name:
            return super()._on_frame(id, name, body)
        try:
            if (entry := self.handlers.table.get(name)) is None:
                raise PeerError(f"it serves nothing under {name.decode(errors='replace')!r:.200}")
            if self._unanswered >= MAX_UNANSWERED and id:
                raise CapacityError(f"it has {MAX_UNANSWERED:,} calls of this client to answer; wait for those")
            kind, handler, _, pool = entry
            message: object = decode(kind, body)
            reply = handler(message, self) if pool is None else self.loop.on(pool, handler, message, self)
            if hasattr(reply, "__await__"):
                self._unanswered += 1
                self.loop.spawn(self._answer_later(id, reply))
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
