"""Listening for connections."""

from __future__ import annotations

import contextlib
import logging
import os
import socket

from blockmgr.runtime.rpc import sockets
from blockmgr.runtime.rpc.connection import Connection, Handlers
from blockmgr.runtime.rpc.loop import EventLoop

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.1


class RpcServer(Handlers):
    """Owns a listening socket and the connections that it accepts, which `loop` drives. Any thread may call it.

    `where` and `address` say where it listens, with the port that the system chose.
    """

    def __init__(self, loop: EventLoop, address: str | os.PathLike[str]) -> None:
        super().__init__()
        where = sockets.parse(address)
        self._loop = loop
        self._listener = sockets.listen(where)
        self.where: sockets.Where = where if isinstance(where, str) else self._listener.getsockname()[:2]
        self.address = sockets.spelt(self.where)
        self._file = os.stat(where) if isinstance(where, str) else None
        self._connections: set[Connection] = set()
        self._closed, self._accepting = False, True
        loop.soon(self._listen)

    def accepted(self, sock: socket.socket, who: str) -> Connection:
        """The server's end of a new connection. A subclass may keep state of its own there."""
        connection = Connection(self._loop, sock, who)
        connection.handlers = self
        return connection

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
        self._connections.add(
            connection := self.accepted(sock, f"the client at {origin[0] if origin else 'this host'}")
        )
        connection.on_close(lambda: self._connections.discard(connection))

    def _shut_down(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.raw.remove_reader(self._listener)
            self._listener.close()
        for connection in list(self._connections):
            connection.close("was left when the server closed")
        self.table.clear()
