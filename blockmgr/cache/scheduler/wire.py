"""Messages between a scheduler and its ranks: a length, a version and a msgpack list, on a stream socket."""

from __future__ import annotations

import os
import socket
import struct
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgpack

from blockmgr.errors import ConfigError, FormatError

VERSION = 1
MAX_MESSAGE_BYTES = 64 << 20

_HEADER = struct.Struct("<4sII")
_MAGIC = b"bmkv"
_MAX_PATH_BYTES = 107


class Address(NamedTuple):
    family: socket.AddressFamily
    where: Any


def parse_address(address: str | os.PathLike[str]) -> Address:
    text = os.fspath(address) if isinstance(address, os.PathLike) else address
    rule = f'pass the path of a Unix socket, of up to {_MAX_PATH_BYTES} bytes, or "tcp://host:port"'
    if isinstance(text, str) and text.startswith("tcp://"):
        try:
            url = urlsplit(text)
            if url.hostname and url.port is not None:
                return Address(socket.AF_INET6 if ":" in url.hostname else socket.AF_INET, (url.hostname, url.port))
        except ValueError:
            pass
    elif isinstance(text, str) and text and "\0" not in text and "://" not in text:
        path = os.path.abspath(text)
        if len(os.fsencode(path)) <= _MAX_PATH_BYTES:
            return Address(socket.AF_UNIX, path)
    raise ConfigError(f"the address is {address!r:.200}; {rule}")


def encode(message: list[Any]) -> bytes:
    try:
        body: bytes = msgpack.packb(message, unicode_errors="surrogatepass")
    except (TypeError, OverflowError, ValueError) as error:
        raise ConfigError(f"these keys cannot be sent ({error}); pass what keys() or bind() returned") from None
    if len(body) > MAX_MESSAGE_BYTES:
        raise ConfigError(f"a request has {len(body):,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}")
    return _HEADER.pack(_MAGIC, VERSION, len(body)) + body


class Channel:
    """A connected socket. A `receive` that times out keeps what it has read, and can be repeated."""

    def __init__(self, connection: socket.socket) -> None:
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = connection
        self._data = bytearray()

    def send(self, encoded: bytes, deadline: float | None) -> None:
        self._limit(deadline)
        self.socket.sendall(encoded)

    def receive(self, deadline: float | None) -> Any:
        self._fill(_HEADER.size, deadline)
        magic, version, size = _HEADER.unpack_from(self._data)
        if magic != _MAGIC or version != VERSION or size > MAX_MESSAGE_BYTES:
            raise FormatError("the other end is not a blockmgr cache of this release; check the address")
        self._fill(end := _HEADER.size + size, deadline)
        body, self._data = self._data[_HEADER.size : end], self._data[end:]
        try:
            return msgpack.unpackb(body, unicode_errors="surrogatepass")
        except (ValueError, TypeError) as error:
            raise FormatError(f"a message cannot be read: {error}") from None

    def _fill(self, size: int, deadline: float | None) -> None:
        while len(self._data) < size:
            self._limit(deadline)
            if not (more := self.socket.recv(1 << 18)):
                raise ConnectionResetError("the other end closed the connection")
            self._data += more

    def _limit(self, deadline: float | None) -> None:
        self.socket.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-6))
