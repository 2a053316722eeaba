"""Inside an entry point, Ctrl-C takes effect only at a wait or on the way out.

No order of statements is safe from a signal handler that raises: on Python 3.14 not even `with lock:` is. So the
handlers are swapped out meanwhile. They run only on the main thread; other threads pay for one comparison.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import inspect
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from blockmgr.runtime.forks import on_fork

P = ParamSpec("P")
T = TypeVar("T")

# Servers turn SIGTERM into SystemExit, and timeouts turn SIGALRM into an exception.
_SIGNALS = (int(signal.SIGINT), int(signal.SIGTERM), int(signal.SIGALRM))
_PATIENCE_SECONDS = 10.0  # After that, the work has hung, and another signal ends it.
_LOCK_POLL_SECONDS = 0.02

# Where the main thread is. Signals are handled at once in the first two states, and put off in the others.
_OUTSIDE, _WAITING, _WORKING, _SHIELDED = range(4)
_state = _OUTSIDE
_main = threading.main_thread().ident

_raw: Any = importlib.import_module("_signal")  # The wrappers in `signal` cost ten times as much as the calls.
_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
# Setting a handler in Python also resets the kernel's: its flags, and what a C library had put in front of Python's.
_sigaction = ctypes.PyDLL(None).sigaction
_actions = {number: ctypes.create_string_buffer(256) for number in _SIGNALS}
_pending: dict[int, float] = {}


def run_deferring(
    work: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], undo: Callable[[T], object] | None = None
) -> T:
    """The signal handling of `entry_point`. If a handler raises after `work` has returned, `undo` gets the result."""
    global _state
    if _state >= _WORKING or threading.get_ident() != _main:
        return work(*args, **kwargs)
    before = _state
    results: tuple[T, ...] = ()
    try:
        try:
            _state = _WORKING
            _swap_handlers()
            results = (work(*args, **kwargs),)
        finally:
            _state = before
            if before == _OUTSIDE:
                _restore_handlers()
            _handle_pending()
    except BaseException:
        if results and undo is not None:
            run_deferring(shielded()(undo), results, {})
        raise
    return results[0]


def interruptible(wait: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Make a blocking call that Ctrl-C ends at once: on a socket, in a collective, or in the user's own code.

    It can raise before, during or just after the call, so the call must not acquire anything.
    """
    global _state
    if _state != _WORKING or threading.get_ident() != _main:
        return wait(*args, **kwargs)
    try:
        _state = _WAITING
        _handle_pending()
        return wait(*args, **kwargs)
    finally:
        _state = _WORKING


def check_signals() -> None:
    """Let Ctrl-C take effect here, between two steps of a long loop."""
    if _pending:
        interruptible(int)


@contextlib.contextmanager
def locked(lock: threading.Lock | threading.RLock) -> Iterator[None]:
    """`with lock:` for a lock that another thread may hold for long. Ctrl-C ends the wait for it."""
    while not lock.acquire(timeout=_LOCK_POLL_SECONDS):
        check_signals()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """For clean-up inside an entry point: Ctrl-C does not end its waits either, so they must be short."""
    global _state
    if _state != _WORKING or threading.get_ident() != _main:
        yield
        return
    _state = _SHIELDED
    try:
        yield
    finally:
        _state = _WORKING


def _swap_handlers() -> None:
    for number in _SIGNALS:
        if callable(handler := _raw.getsignal(number)) and handler is not _receive:
            _handlers[number] = handler
            _sigaction(number, None, _actions[number])
            _raw.signal(number, _receive)
            _sigaction(number, _actions[number], None)


def _restore_handlers() -> None:
    for number, handler in _handlers.items():
        if _raw.getsignal(number) is _receive:
            try:
                _raw.signal(number, handler)
            finally:
                _sigaction(number, _actions[number], None)


def _handle_pending() -> None:
    if _pending and _state < _WORKING:
        try:
            # Not raised again: an event loop has already heard of it through its wakeup descriptor.
            _receive(_pending.popitem()[0], inspect.currentframe())
        finally:
            _handle_pending()


def _receive(number: int, frame: FrameType | None) -> None:
    global _state
    now = time.monotonic()
    if _state >= _WORKING and now - _pending.setdefault(number, now) < _PATIENCE_SECONDS:
        return
    _pending.pop(number, None)
    try:
        _handlers[number](number, frame)
    except BaseException:
        if _state == _WAITING:
            _state = _WORKING  # The wait is over, and a second signal must not cut the clean-up short.
        raise


@on_fork
def _start_afresh() -> None:
    """Another thread may fork while the main one puts signals off."""
    global _state, _main
    _state, _main = _OUTSIDE, threading.get_ident()
    _pending.clear()
    _restore_handlers()
