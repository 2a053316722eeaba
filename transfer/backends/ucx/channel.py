"""Control messages over one TCP connection. NIXL's own notifications can only be polled, and never tell of a death."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import struct
import weakref
from collections.abc import Callable
from typing import Any, cast

import msgpack

from blockmgr import errors
from blockmgr.errors import BlockmgrError, ConfigError, PeerError
from blockmgr.transfer.backends.ucx.loop import resolve

MAX_MESSAGE_BYTES = 64 << 20
UNREACHABLE_SECONDS = 15  # The kernel of a frozen peer still answers, so this ends only links that are cut.

_log = logging.getLogger(__name__)
_LENGTH = struct.Struct("<I")
_MAX_BACKLOG_BYTES = 4 * MAX_MESSAGE_BYTES
_ESTABLISHED = 1
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_forks(sock: socket.socket) -> socket.socket:
    """A forked child that held the socket would hide its parent's death."""
    _sockets.add(sock)
    return sock


def _drop_inherited() -> None:
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_drop_inherited)


def pack(value: Any) -> bytes:
    try:
        body: bytes = msgpack.packb(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"a message holds bytes, text, numbers, lists and dicts only: {error}") from None
    if len(body) > MAX_MESSAGE_BYTES:
        raise ConfigError(f"a message has {len(body):,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}; split it")
    return body


def unpack(body: bytes | bytearray) -> Any:
    return msgpack.unpackb(body, strict_map_key=False)


class Channel(asyncio.Protocol):
    """A frame is a length and then [id, verb, body]. The side that connected asks; id 0 wants no reply.

    A reply has the request's id, and as its verb None or the name of an error.
    """

    def __init__(
        self,
        sock: socket.socket,
        who: str,
        on_end: Callable[[], None],
        on_request: Callable[[int, str, Any], None] | None = None,
    ) -> None:
        self.who = who
        self.why_ended: str | None = None
        self._socket = sock
        self._on_end: Callable[[], None] | None = on_end
        self._on_request = on_request
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._ids = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Any]] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, -(-UNREACHABLE_SECONDS // 3)),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, UNREACHABLE_SECONDS * 1000),
        ):
            self._socket.setsockopt(socket.IPPROTO_TCP, option, value)
        if self.why_ended is not None:
            transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        self.end(f"cannot be reached ({error})" if isinstance(error, TimeoutError) else "died or closed its engine")

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        try:
            while len(received) >= _LENGTH.size and self.why_ended is None:
                end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
                if end > _LENGTH.size + MAX_MESSAGE_BYTES:
                    raise ValueError(f"a frame of {end:,} bytes")
                if len(received) < end:
                    break
                request, verb, body = unpack(received[_LENGTH.size : end])
                del received[:end]
                if self._on_request is not None:
                    self._on_request(request, verb, body)
                elif (reply := self._replies.pop(request, None)) is not None:
                    resolve(reply, body, None if verb is None else self._raised_there(verb, body))
        except (ValueError, TypeError, KeyError) as error:
            _log.warning("%s sent what is not a control message: %.200s", self.who, error)
            self.end("does not speak this protocol")

    def _raised_there(self, name: str, message: str) -> BlockmgrError:
        kind = vars(errors).get(name)
        known = isinstance(kind, type) and issubclass(kind, BlockmgrError)
        return cast(type[BlockmgrError], kind if known else PeerError)(f"{self.who}: {message}")

    def ticket(self) -> int:
        """A number that is used once on this connection."""
        return next(self._ids)

    async def call(self, verb: str, body: Any) -> Any:
        self.check()
        request = self.ticket()
        reply = self._replies[request] = asyncio.get_running_loop().create_future()
        try:
            self.send(request, verb, body)
            return await reply
        finally:
            self._replies.pop(request, None)

    def tell(self, verb: str, body: Any) -> None:
        self.send(0, verb, body)

    def send(self, request: int, verb: str | None, body: Any) -> None:
        if self.why_ended is None and self._transport is not None:
            frame = pack([request, verb, body])
            self._transport.write(_LENGTH.pack(len(frame)) + frame)
            if self._transport.get_write_buffer_size() > _MAX_BACKLOG_BYTES:
                self.end("has stopped reading")

    def check(self) -> None:
        if self.why_ended is not None:
            raise self.error()

    def error(self) -> PeerError:
        return PeerError(f"{self.who} {self.why_ended}; retry, with a new blob if it has restarted")

    def hung_up(self) -> bool:
        """Whether the other side has left, even if what it sent before is still being worked on. From any thread."""
        with contextlib.suppress(OSError):
            return self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _ESTABLISHED
        return True

    def end(self, why: str) -> None:
        if self.why_ended is not None:
            return
        self.why_ended = why
        if self._transport is not None:
            self._transport.abort()
        for reply in self._replies.values():
            resolve(reply, None, self.error())
        on_end, self._on_end, self._on_request = self._on_end, None, None
        if on_end is not None:
            on_end()
