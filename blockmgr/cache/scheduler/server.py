"""A rank's end of the scheduler's connection."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import socket
import stat
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from blockmgr.cache.keys import KeySpace
from blockmgr.cache.ledger import Ledger
from blockmgr.cache.scheduler.wire import Address, Channel, encode, parse_address
from blockmgr.errors import BlockmgrError, ConfigError
from blockmgr.runtime.forks import parent_only

if TYPE_CHECKING:
    from blockmgr.cache.manager import BlockManager

_log = logging.getLogger(__name__)

MAX_CLIENTS = 64
_JOIN_SECONDS = 5


class CacheServer:
    """One thread accepts, and each client has one of its own. A client's pins end with its connection."""

    def __init__(
        self, manager: BlockManager, ledger: Ledger, space: Callable[[], KeySpace], address: str | os.PathLike[str]
    ) -> None:
        self._manager, self._ledger, self._space = manager, ledger, space
        self._listener = _listen(parse_address(address))
        where = self._listener.getsockname()
        self._path: str | None = where if isinstance(where, str) else None
        self.address = self._path or f"tcp://{f'[{where[0]}]' if ':' in where[0] else where[0]}:{where[1]}"
        self._clients: dict[socket.socket, threading.Thread] = {}
        self._closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="blockmgr-cache-listener", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closed.set()
        if self._path is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        _interrupt(self._listener, self._acceptor)
        self._listener.close()
        for connection, thread in self._clients.copy().items():
            _interrupt(connection, thread)

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection = parent_only(self._listener.accept()[0])
            except OSError:
                self._closed.wait(0.1)  # Out of descriptors, perhaps.
                continue
            if len(self._clients) >= MAX_CLIENTS:
                connection.close()
                continue
            thread = threading.Thread(target=self._talk, args=(connection,), name="blockmgr-cache-client", daemon=True)
            self._clients[connection] = thread
            thread.start()

    def _talk(self, connection: socket.socket) -> None:
        pins: set[str] = set()
        try:
            channel = Channel(connection)
            while True:
                verb, keys, pin = channel.receive(None)
                if verb == "unpin":
                    self._manager.unpin(pin)
                else:
                    channel.send(encode(self._answer(verb, keys, pin, pins)), None)
        except (OSError, ValueError, TypeError, BlockmgrError) as error:
            _log.debug("a cache client left: %s", error)
        finally:
            for pin in pins:
                self._manager.unpin(pin)
            connection.close()
            del self._clients[connection]

    def _answer(self, verb: str, keys: Any, pin: Any, pins: set[str]) -> list[Any]:
        """The result, why there is none, and the key space."""
        result, refusal = 0, None
        try:
            if verb in ("match", "rematch"):
                result = self._manager._match(keys, pin, count=verb == "match")
                self._remember(pins, pin)
            elif verb == "clear":
                self._manager.clear()
        except (ConfigError, OSError) as error:
            refusal = str(error)
        space = self._space()
        return [result, refusal, [space.model, space.page_size, space.weights, space._history, space._updates]]

    def _remember(self, pins: set[str], pin: str | None) -> None:
        with self._ledger.lock:
            if pin is not None:
                pins.add(pin)
            if len(pins) > 2 * len(self._ledger.pins) + 64:  # Loads have let go of the others.
                pins.intersection_update(self._ledger.pins)


def _listen(address: Address) -> socket.socket:
    listener = parent_only(socket.socket(address.family))
    try:
        if address.family == socket.AF_UNIX:
            _remove_if_dead(address.where)
            os.fchmod(listener.fileno(), 0o600)  # The file that `bind` makes takes this mode.
        else:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address.where)
        listener.listen(MAX_CLIENTS)
    except OSError as error:
        listener.close()
        raise ConfigError(f"cannot listen at {address.where!r}: {error.strerror}; choose another address") from error
    return listener


def _remove_if_dead(path: str) -> None:
    """A killed process leaves its socket's file behind."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as trial:
        trial.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode) and trial.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _interrupt(connection: socket.socket, thread: threading.Thread) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    thread.join(_JOIN_SECONDS)
