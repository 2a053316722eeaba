"""Ctrl-C waits for the end of short bookkeeping, which it would leave half done.

No order of statements is safe from a signal handler that raises, so the handlers are swapped out meanwhile. They run
only on the main thread; other threads pay for one comparison.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import inspect
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Servers turn SIGTERM into SystemExit, and timeouts turn SIGALRM into an exception.
_SIGNALS = (int(signal.SIGINT), int(signal.SIGTERM), int(signal.SIGALRM))
_PATIENCE_SECONDS = 10.0  # After that, the work has hung, and another signal ends it.

_raw: Any = importlib.import_module("_signal")  # The wrappers in `signal` cost ten times as much as the calls.
_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
# Setting a handler in Python also resets the kernel's: its flags, and what a C library had put in front of Python's.
_sigaction = ctypes.PyDLL(None).sigaction
_actions = {number: ctypes.create_string_buffer(256) for number in _SIGNALS}
_waiting: dict[int, float] = {}
_holding = False


def uninterrupted(work: Callable[P, T], undo: Callable[[T], object] | None = None) -> Callable[P, T]:
    """`work`, which must not wait for long. A signal that arrives meanwhile is handled when it has returned.

    If the handler then raises, the caller never sees the result, so `undo` gets it.
    """

    @functools.wraps(work)
    def whole(*args: P.args, **kwargs: P.kwargs) -> T:
        global _holding
        if _holding or threading.get_ident() != threading.main_thread().ident:
            return work(*args, **kwargs)
        results: tuple[T, ...] = ()
        try:
            try:
                _holding = True
                _swap_handlers()
                results = (work(*args, **kwargs),)
            finally:
                _holding = False
                _restore_handlers()
                _handle_waiting()
        except BaseException:
            if results and undo is not None:
                uninterrupted(undo)(results[0])
            raise
        return results[0]

    return whole


def _swap_handlers() -> None:
    for number in _SIGNALS:
        if callable(handler := _raw.getsignal(number)) and handler is not _postpone:
            _handlers[number] = handler
            _sigaction(number, None, _actions[number])
            _raw.signal(number, _postpone)
            _sigaction(number, _actions[number], None)


def _restore_handlers() -> None:
    for number, handler in _handlers.items():
        if _raw.getsignal(number) is _postpone:
            try:
                _raw.signal(number, handler)
            finally:
                _sigaction(number, _actions[number], None)


def _handle_waiting() -> None:
    if _waiting:
        try:
            # Not raised again: an event loop has already heard of it through its wakeup descriptor.
            _postpone(_waiting.popitem()[0], inspect.currentframe())
        finally:
            _handle_waiting()


def _postpone(number: int, frame: FrameType | None) -> None:
    now = time.monotonic()
    if _holding and now - _waiting.setdefault(number, now) < _PATIENCE_SECONDS:
        return
    _waiting.pop(number, None)
    _handlers[number](number, frame)


def _start_afresh() -> None:
    """Another thread may fork while the main one holds signals back."""
    global _holding
    _holding = False
    _waiting.clear()
    _restore_handlers()


os.register_at_fork(after_in_child=_start_afresh)
