"""A connection that an event loop drives. It costs a socket, and no thread."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import select
import socket
from collections.abc import Callable
from typing import TypeVar

from blockmgr.runtime.rpc import sockets
from blockmgr.runtime.rpc.framing import FramedSocket
from blockmgr.runtime.rpc.loop import EventLoop, resolve
from blockmgr.runtime.rpc.messages import Call

T = TypeVar("T")


class Connection(FramedSocket):
    """Either end of a connection. It belongs to the loop's thread, but for `on_close` and `hung_up`."""

    def __init__(self, loop: EventLoop, end: socket.socket | sockets.Where, who: str) -> None:
        super().__init__(end, who)
        self._loop = loop
        self._on_close: list[Callable[[], object]] = []
        self._awaits_room = False
        if self._socket is not None:
            loop.raw.add_reader(self._socket, self._receive)

    def call(self, call: Call[T], service: str = "") -> asyncio.Future[T]:
        """Send it now. The future ends with the reply or with the connection; `asyncio.wait_for` sets a deadline."""
        future: asyncio.Future[T] = self._loop.raw.create_future()
        self.ask(call, service, functools.partial(resolve, future))
        return future

    def on_close(self, callback: Callable[[], object]) -> None:
        """Call back once, on the loop's thread, when the connection has closed for any reason."""
        self._loop.here(lambda: self._on_close.append(callback) if self.why_closed is None else callback())

    def hung_up(self) -> bool:
        """Whether the other end has left, even if what it sent before is still being worked on."""
        with contextlib.suppress(ValueError, TypeError):  # There is no open socket.
            ready = select.poll()
            ready.register(self._socket, select.POLLRDHUP)  # type: ignore[arg-type]
            return bool(ready.poll(0)) or self.why_closed is not None
        return True

    def close(self, why: str = "was left") -> None:
        super().close(why)
        while self._on_close:
            self._on_close.pop(0)()

    def _flush(self) -> None:
        super()._flush()
        assert self._socket is not None
        if self.why_closed is None and self._awaits_room != bool(self._backlog):
            self._awaits_room = bool(self._backlog)
            if self._awaits_room:
                self._loop.raw.add_writer(self._socket, self._flush)
            else:
                self._loop.raw.remove_writer(self._socket)

    def _release(self) -> None:
        assert self._socket is not None
        self._loop.raw.remove_reader(self._socket)
        self._loop.raw.remove_writer(self._socket)
        super()._release()
