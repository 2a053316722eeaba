"""Each receiver's entry in the registry, by which a trainer knows whom to wait for."""

from __future__ import annotations

import secrets
import socket
from typing import NamedTuple

from blockmgr.weights.discovery import PRESENCE_SECONDS, Board, pack, unpack

_FAREWELL_SECONDS = 120.0


class Reader(NamedTuple):
    """`has` is the key of the last publication fetched. `wants` is the version being waited for, or "" for any."""

    label: str
    has: str | None = None
    wants: str | None = None
    closed: bool = False


class Presence:
    def __init__(self, board: Board, slot: str) -> None:
        self.id = secrets.token_hex(8)
        self._board = board
        self._name = f"{board.readers}{self.id}"
        self._state = Reader(f"{slot} on {socket.gethostname()}")
        board.registry.keep(self._name, pack(self._state), ttl=PRESENCE_SECONDS)

    def tell(self, *, has: str | None = None, wants: str | None = None) -> None:
        state = self._state._replace(has=has or self._state.has, wants=wants)
        if state != self._state:
            self._board.registry.keep(self._name, pack(state), ttl=PRESENCE_SECONDS)
            self._state = state

    def leave(self) -> None:
        """A receiver that fetched a version and closed still counts as having read it."""
        if self._state.has is not None:
            state = self._state._replace(wants=None, closed=True)
            self._board.registry.put(self._name, pack(state), ttl=_FAREWELL_SECONDS)


def readers(board: Board) -> list[Reader]:
    return [Reader(*unpack(entry)) for entry in board.registry.items(board.readers).values()]


def is_alive(board: Board, reader: str) -> bool:
    entry = board.registry.get(f"{board.readers}{reader}")
    return entry is not None and not Reader(*unpack(entry)).closed
