"""The one fork hook. A child has none of our threads and may be born with our locks held, so it inherits nothing."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from blockmgr.errors import ClosedError


class _Closable(Protocol):
    def close(self) -> object: ...


Opened = TypeVar("Opened", bound=_Closable)
T = TypeVar("T")

_closed_in_child: weakref.WeakSet[_Closable] = weakref.WeakSet()
_kept_in_child: weakref.WeakSet[Any] = weakref.WeakSet()
_resets: list[Callable[[], object]] = []


def check_process(pid: int, owner: str) -> None:
    if pid != os.getpid():
        raise ClosedError(f"the {owner} belongs to the process that this one was forked from; make one here")


def parent_only(opened: Opened) -> Opened:
    """Close this file or socket in every child, which would otherwise keep a lock or hide its parent's death."""
    _closed_in_child.add(opened)
    return opened


def keep_in_child(thing: T) -> T:
    """Never free this in a child. It is for objects whose clean-up would harm the parent, as through an epoll set."""
    _kept_in_child.add(thing)
    return thing


def keep_for_ever(thing: object) -> None:
    """Not even the interpreter's exit frees it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@functools.cache
def skip_destructors_in_children() -> None:
    """A child that exits normally ends after Python's own clean-up, before that of the inherited C libraries."""

    @on_fork
    def leave_early() -> None:
        libc = ctypes.CDLL(None)  # The last to be registered runs first.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def on_fork(reset: Callable[[], object]) -> Callable[[], object]:
    """Run this in every child, to reset a module's own state."""
    _resets.append(reset)
    return reset


def cached_property(compute: Callable[[Any], T]) -> functools.cached_property[T]:
    """Up to 3.11 the standard one computes under a lock that all instances share, which a child may inherit held."""
    cached = functools.cached_property(compute)
    vars(cached)["lock"] = contextlib.nullcontext()
    return cached


def _start_child() -> None:
    for thing in _kept_in_child:
        keep_for_ever(thing)
    for reset in _resets:
        reset()
    for opened in _closed_in_child:
        opened.close()


os.register_at_fork(after_in_child=_start_child)
