"""Addresses, which are the path of a Unix socket or "tcp://host:port", and sockets that never block."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import socket
import stat
from collections.abc import Iterator
from urllib.parse import urlsplit

from blockmgr.errors import ConfigError
from blockmgr.runtime.entry import shortage
from blockmgr.runtime.forks import parent_only

Where = str | tuple[str, int]

UNREACHABLE_SECONDS = 15  # The kernel of a frozen process still answers, so this ends only links that are cut.

_MAX_PATH_BYTES = 107
_MAX_NAME_BYTES = 80

# These calls never wait, so they keep the GIL. A busy thread would not give it back for 5 ms.
_libc = ctypes.PyDLL(None, use_errno=True)
for _call in (_libc.send, _libc.recv):
    _call.argtypes, _call.restype = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int), ctypes.c_ssize_t


def parse(address: str | os.PathLike[str]) -> Where:
    text = os.fspath(address) if isinstance(address, os.PathLike) else address
    if isinstance(text, str) and text.startswith("tcp://"):
        with contextlib.suppress(ValueError):
            url = urlsplit(text)
            if url.hostname and url.port is not None:
                return url.hostname, url.port
    elif isinstance(text, str) and text and "\0" not in text and "://" not in text:
        path = os.path.abspath(text)
        if len(os.fsencode(path)) <= _MAX_PATH_BYTES or len(os.fsencode(os.path.basename(path))) <= _MAX_NAME_BYTES:
            return path
    raise ConfigError(
        f'the address is {address!r:.200}; pass "tcp://host:port", or the path of a Unix socket whose own name has up '
        f"to {_MAX_NAME_BYTES} bytes"
    )


def spelt(where: Where) -> str:
    if isinstance(where, str):
        return where
    return f"tcp://[{where[0]}]:{where[1]}" if ":" in where[0] else f"tcp://{where[0]}:{where[1]}"


def listen(where: Where) -> socket.socket:
    try:
        with _opening(where) as (listener, target):
            if isinstance(target, str):
                remove_if_dead(target)
                os.fchmod(listener.fileno(), 0o600)  # The file that `bind` makes takes this mode.
            else:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(target)
            listener.listen(socket.SOMAXCONN)
            return listener
    except OSError as error:
        refusal = ConfigError(f"cannot listen at {spelt(where)!r}: {error.strerror}; choose another address")
        raise shortage(error) or refusal from error


def connect(where: Where) -> socket.socket:
    """The connection may still be opening."""
    with _opening(where) as (sock, target):
        if (code := prepared(sock).connect_ex(target)) not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
        return sock


def prepared(sock: socket.socket) -> socket.socket:
    parent_only(sock).setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, -(-UNREACHABLE_SECONDS // 3)),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, UNREACHABLE_SECONDS * 1000),
        ):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return sock


def send(sock: socket.socket, data: bytearray) -> int:
    """Returns how many bytes there was room for."""
    return _checked(_libc.send(sock.fileno(), _address(data), len(data), socket.MSG_NOSIGNAL))


def receive(sock: socket.socket, into: bytearray) -> int:
    return _checked(_libc.recv(sock.fileno(), _address(into), len(into), 0))


def _address(data: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def _checked(count: int) -> int:
    if count < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return count


@contextlib.contextmanager
def _opening(where: Where) -> Iterator[tuple[socket.socket, Where]]:
    """A new socket, which an error closes, and the address as the kernel takes it."""
    with contextlib.ExitStack() as undo, contextlib.ExitStack() as meanwhile:
        if not isinstance(where, str):
            family = socket.AF_INET6 if ":" in where[0] else socket.AF_INET
        else:
            family = socket.AF_UNIX
            if len(os.fsencode(where)) > _MAX_PATH_BYTES:  # As under a long TMPDIR.
                meanwhile.callback(os.close, directory := os.open(os.path.dirname(where), os.O_PATH))
                where = f"/proc/self/fd/{directory}/{os.path.basename(where)}"
        sock = undo.enter_context(parent_only(socket.socket(family)))
        sock.setblocking(False)
        yield sock, where
        undo.pop_all()


def remove_if_dead(path: str) -> None:
    """A killed process leaves its socket's file behind."""
    with contextlib.suppress(FileNotFoundError), _opening(path) as (trial, target), trial:
        if stat.S_ISSOCK(os.lstat(path).st_mode) and trial.connect_ex(target) == errno.ECONNREFUSED:
            os.unlink(path)
