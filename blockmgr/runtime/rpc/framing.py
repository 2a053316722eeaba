"""Frames on a stream socket: a header, a name and a message.

A request is named `service/Class`, and its id is 0 if it wants no reply. A reply has its request's id, and
either no name or that of an error.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import socket
import struct
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from blockmgr import errors
from blockmgr.errors import BlockmgrError, PeerError
from blockmgr.runtime.rpc import sockets
from blockmgr.runtime.rpc.messages import MAX_MESSAGE_BYTES, Call, decode, encode, reply_type

T = TypeVar("T")

VERSION = 3
FOREIGN = "does not speak this release's protocol"

_log = logging.getLogger(__name__)
_PREFIX = b"bmkv" + struct.pack("<I", VERSION)
_HEADER = struct.Struct("<8sQHI")  # The prefix, the id, and the sizes of the name and of the message.
_TURN_SECONDS = 0.002  # Then other sockets are read. Each turn costs a wait for the GIL.
_GONE = "died or closed its engine"
_ERRORS = {
    name.encode(): kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, BlockmgrError)
}
_MAX_BACKLOG_BYTES = 4 * MAX_MESSAGE_BYTES
_READ_BYTES = 64 << 10  # Python allocates this much for each read, and more would take a system call.


def method(service: str, kind: type) -> bytes:
    return f"{service}/{kind.__name__}".encode(errors="surrogatepass")


class FramedSocket:
    """Owns a socket, what is still to be written to it, and the calls that await replies. One thread at a time uses it.

    Nothing here blocks: a subclass calls `_flush` and `_receive` when the socket is ready. `who` names the other end
    in errors, and `why_closed` is None while it can be used.
    """

    def __init__(self, end: socket.socket | sockets.Where, who: str) -> None:
        self.who = who
        self.why_closed: str | None = None
        self._why_unwritable: str | None = None
        self._received = bytearray()
        self._backlog = bytearray()
        self._ids = itertools.count(1)
        self._awaited: dict[int, tuple[type, Callable[[Any, BlockmgrError | None], object]]] = {}
        try:
            self._socket = sockets.prepared(end) if isinstance(end, socket.socket) else sockets.connect(end)
        except OSError as error:
            self.why_closed = _reason(error)

    def ask(self, call: Call[T], service: str, on_reply: Callable[[T, BlockmgrError | None], object]) -> None:
        """Send a call. Unless this raises, `on_reply` is called once, with the reply or with an error."""
        body, id = encode(call), next(self._ids)
        if self.why_closed is not None:
            on_reply(cast(T, None), self.error())
        else:
            self._awaited[id] = reply_type(call), on_reply
            self._write(id, method(service, type(call)), body)

    def send(self, message: object, service: str = "") -> None:
        """A message that has no reply. It is lost if the connection is closed."""
        self._write(0, method(service, type(message)), encode(message))

    def error(self) -> PeerError:
        return PeerError(f"{self.who} {self.why_closed}")

    def check(self) -> None:
        if self.why_closed is not None:
            raise self.error()

    def close(self, why: str = "was left") -> None:
        """Calls that await replies fail with a `PeerError` that says `why`."""
        if self.why_closed is None:
            self.why_closed = why
            self._socket.close()
            self._received, self._backlog = bytearray(), bytearray()
            while self._awaited:
                self._awaited.popitem()[1][1](None, self.error())

    def _write(self, id: int, name: bytes, body: bytes) -> None:
        if self.why_closed is None:
            idle = not self._backlog
            self._backlog += _HEADER.pack(_PREFIX, id, len(name), len(body)) + name + body
            if idle:
                self._flush()
            elif len(self._backlog) > _MAX_BACKLOG_BYTES:
                self.close("has stopped reading")

    def _flush(self) -> None:
        try:
            del self._backlog[: sockets.send(self._socket, self._backlog)]
        except BlockingIOError:
            pass
        except OSError as error:
            # What the other end sent before it left still counts, so it is reading that closes the connection.
            self._why_unwritable = self._why_unwritable or _reason(error)
            self._backlog.clear()
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _receive(self) -> None:
        try:
            data, turn = bytearray(_READ_BYTES), time.monotonic() + _TURN_SECONDS
            while count := sockets.receive(self._socket, data):
                self._received += memoryview(data)[:count]
                any_taken = self._take_frames()
                if count < _READ_BYTES or self.why_closed is not None or (any_taken and time.monotonic() > turn):
                    return
            self.close(self._why_unwritable or _GONE)
        except BlockingIOError:
            pass
        except (OSError, MemoryError) as error:
            self.close(self._why_unwritable or _reason(error))

    def _take_frames(self) -> bool:
        """False if the first frame is not whole yet."""
        any_taken = False
        while received := self._received:
            if len(received) < _HEADER.size and _PREFIX.startswith(received[: len(_PREFIX)]):
                break
            prefix, id, name_bytes, body_bytes = _HEADER.unpack(received[: _HEADER.size].ljust(_HEADER.size))
            if prefix != _PREFIX or body_bytes > MAX_MESSAGE_BYTES:
                _log.warning("%s %s", self.who, FOREIGN)
                self.close(FOREIGN)
                return True
            start = _HEADER.size + name_bytes
            if len(received) < (end := start + body_bytes):
                break
            name, body = bytes(received[_HEADER.size : start]), received[start:end]
            del received[:end]
            self._on_frame(id, name, body)
            any_taken = True
        return any_taken

    def _on_frame(self, id: int, name: bytes, body: bytearray) -> None:
        if (awaited := self._awaited.pop(id, None)) is None:
            return
        kind, on_reply = awaited
        try:
            reply: Any = decode(str if name else kind, body)
        except BlockmgrError as malformed:
            reply, name = f"it {FOREIGN}: {malformed}", b"PeerError"
        if name:
            on_reply(None, _ERRORS.get(name, PeerError)(f"{self.who}: {reply}"))
        else:
            on_reply(reply, None)


def _reason(error: Exception) -> str:
    return _GONE if isinstance(error, ConnectionError) else f"cannot be reached ({str(error) or 'out of memory'})"
