"""A forked child has none of the cache's threads, and may be born with its locks held. So it gets nothing of it."""

from __future__ import annotations

import io
import os
import socket
import weakref
from typing import TypeVar

from blockmgr.errors import ClosedError

Open = TypeVar("Open", io.FileIO, socket.socket)

_parents_own: weakref.WeakSet[io.FileIO | socket.socket] = weakref.WeakSet()


def check_process(pid: int, owner: str) -> None:
    if pid != os.getpid():
        raise ClosedError(f"the {owner} belongs to the process that this one was forked from; make one here")


def parent_only(opened: Open) -> Open:
    """Closed in every child. Or one that outlived its parent would keep a lock, an address or a client's pins."""
    _parents_own.add(opened)
    return opened


def _close_in_child() -> None:
    for opened in _parents_own:
        opened.close()


os.register_at_fork(after_in_child=_close_in_child)
