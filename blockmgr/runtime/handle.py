"""The one handle type, and its other end."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Generator
from numbers import Real
from typing import Any, Generic, TypeVar, cast

from blockmgr.errors import ConfigError, TransferCancelledError, TransferTimeoutError
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.forks import check_process
from blockmgr.runtime.signals import run_deferring
from blockmgr.runtime.wakeup import Waitable, Wakeup

T = TypeVar("T")

RELEASE_SECONDS = 5  # How long closing or withdrawing waits for hardware to let go.

_log = logging.getLogger(__name__)
_MAX_SECONDS = 1e9  # Locks refuse much longer waits.


def seconds(timeout: float, name: str = "timeout") -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or math.isnan(timeout) or timeout < 0:
        raise ConfigError(f"{name} is {timeout!r:.80}; pass a number of seconds, 0 or more")
    return min(float(timeout), _MAX_SECONDS)


class Completion(Generic[T]):
    """The worker's end of a handle: it reports layers, then the outcome, then that the memory is let go.

    Any thread may call it. `on_cancel` stops the work, and must not wait for it.
    `gate(stream, layer)` makes a CUDA stream wait. `wakeup` is what a waiter sleeps on, if not a `Wakeup`.
    """

    def __init__(self, layers: range = range(0), on_cancel: Callable[[], None] | None = None) -> None:
        self.layers = layers
        self.on_cancel = on_cancel
        self.gate: Callable[[Any, int | None], None] | None = None
        self.wakeup: Callable[[], Waitable] | None = None
        self.layers_ready = 0
        self.ended = False
        self.released = False
        self.result: T | None = None
        self.error: BaseException | None = None
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._sleepers: set[Waitable] = set()
        self._watchers: list[tuple[Callable[[], bool], Callable[[], object]]] = []

    def reach(self, layers_ready: int) -> None:
        """The first `layers_ready` layers have arrived and verified."""
        with self._lock:
            if not self.ended:
                self.layers_ready = max(self.layers_ready, layers_ready)
        self._announce()

    def offer(self, wakeup: Callable[[], Waitable] | None) -> None:
        """Let those who wait do so in a way that moves the work on."""
        if wakeup is not None:
            self.wakeup = wakeup
            self._announce()

    def follow(self, handle: TransferHandle[Any]) -> None:
        """This work waits for that, so its waiters take up what that offers."""
        other = handle._completion
        other.when(lambda: other.ended or other.wakeup is not None, lambda: self.offer(other.wakeup))

    def end(self, result: T | None = None, error: BaseException | None = None, *, released: bool = True) -> bool:
        """Set the outcome, unless there is one. Returns whether this one counts."""
        with self._lock:
            first = not self.ended
            if first:
                self.result, self.error = result, error
                if error is None:
                    self.layers_ready = len(self.layers)
            self.released |= released
            self.ended = True
        self._announce()
        return first

    @entry_point
    def cancel(self) -> bool:
        if not self.end(error=TransferCancelledError("the transfer was cancelled"), released=False):
            return False
        if (on_cancel := self.on_cancel) is not None:
            on_cancel()
        return True

    @entry_point
    def when(self, condition: Callable[[], bool], callback: Callable[[], object]) -> None:
        """Call back once, as soon as a condition on this object holds, on whichever thread made it so."""
        with self._lock:
            self._watchers.append((condition, callback))
        self._announce()

    def _announce(self) -> None:
        with self._lock:
            for wakeup in self._sleepers.copy():
                wakeup.ring()
                self._sleepers.discard(wakeup)
            if self.released:
                self.on_cancel = self.wakeup = None  # A handle that is kept must not keep the layouts alive.
            due = [watcher for watcher in self._watchers if watcher[0]()]
            if due:
                self._watchers = [watcher for watcher in self._watchers if watcher not in due]
        interrupt = None
        for _, callback in due:
            try:
                callback()
            except BaseException as error:  # Even SystemExit must not end an engine thread, or skip the others.
                if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                    interrupt = error
                else:
                    _log.exception("a transfer's callback failed")
        if interrupt is not None:
            raise interrupt

    def wait_until(self, condition: Callable[[], bool], timeout: float | None) -> None:
        deadline = time.monotonic() + (_MAX_SECONDS if timeout is None else seconds(timeout))
        while not condition():
            check_process(self._pid, "transfer")
            wakeup = (self.wakeup or Wakeup)()
            # No lock is taken: on Python 3.14, Ctrl-C at the start of a `with` can leave it held.
            self._sleepers.add(wakeup)
            woken = condition() or wakeup.wait(deadline - time.monotonic())
            self._sleepers.discard(wakeup)
            if not woken and not condition():
                raise TransferTimeoutError(f"still running after a wait of {timeout} s; wait again, or cancel it")


class _Finished(Completion[T]):
    """Work that ended before anyone could wait for it, and so needs no lock."""

    gate = on_cancel = wakeup = error = None
    ended = released = True

    def __init__(self, result: T, layers: range) -> None:
        self.result, self.layers, self.layers_ready = result, layers, len(layers)

    def cancel(self) -> bool:
        return False

    def when(self, condition: Callable[[], bool], callback: Callable[[], object]) -> None:
        Completion[T]().when(condition, callback)


class TransferHandle(Generic[T]):
    """Work in progress. It always ends: done, failed, cancelled or timed out. Any thread may use it."""

    __slots__ = ("_completion",)

    def __init__(self, completion: Completion[T]) -> None:
        self._completion = completion

    def done(self) -> bool:
        """Whether it has ended, in any way. `wait` then tells how, at once."""
        return self._completion.ended

    def wait(self, timeout: float | None = None) -> T:
        """The result, or the error. `timeout` limits this wait only: the transfer goes on to its own deadline."""
        completion = self._completion
        if not completion.ended or timeout is not None:
            completion.wait_until(self.done, timeout)
        if completion.error is not None:
            raise completion.error.with_traceback(None)
        return cast(T, completion.result)

    def cancel(self) -> bool:
        """End it now, unless it has ended. Its blocks are in use until `wait_released` returns."""
        return not self.done() and self._completion.cancel()

    def wait_layer(self, layer: int, timeout: float | None = None) -> None:
        """Wait until this layer and those before it have arrived and verified, or raise what kept them from it."""
        completion, index = self._completion, self._index(layer)
        completion.wait_until(lambda: completion.layers_ready > index or completion.ended, timeout)
        if completion.layers_ready <= index:
            self.wait()

    def stream_wait(self, stream: Any = None, layer: int | None = None) -> None:
        """Make a CUDA stream (the current one) wait for the transfer, or for one layer, without blocking the host.

        A stream cannot be told of a failure, so call `wait` before trusting what it computed. Where no GPU takes part,
        or the route is staged (a disk, a peer, pageable memory), this waits on the host.
        """
        if layer is not None:
            self._index(layer)
        if (gate := self._completion.gate) is not None:
            run_deferring(gate, (stream, layer), {})
        elif layer is None:
            self.wait()
        else:
            self.wait_layer(layer)

    def released(self) -> bool:
        """Whether nothing can touch the blocks any more. After a cancel or a timeout this comes later than `done`."""
        return self._completion.released

    def wait_released(self, timeout: float | None = None) -> None:
        """Wait until `released`, after which the blocks may be reused. It raises only if `timeout` passes."""
        self._completion.wait_until(self.released, timeout)

    def add_done_callback(self, callback: Callable[[TransferHandle[T]], object], *, released: bool = False) -> None:
        """Call back when it ends, or when it is `released`. This may be on an engine thread, so do not block there."""
        self._completion.when(self.released if released else self.done, lambda: callback(self))

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task that awaits it cancels the transfer."""
        if not self.done():
            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(ended.set)

            self.add_done_callback(wake)
            try:
                yield from ended.wait().__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
        return self.wait()

    def _index(self, layer: int) -> int:
        layers = self._completion.layers
        if layer not in layers:
            raise ConfigError(f"layer {layer!r} is not part of this transfer, which moves {layers}")
        return layers.index(layer)

    def __repr__(self) -> str:
        error = self._completion.error
        return f"<TransferHandle: {type(error).__name__ if error else 'done' if self.done() else 'running'}>"


def finished(result: T, layers: range = range(0)) -> TransferHandle[T]:
    return TransferHandle(_Finished(result, layers))


def withdraw(handle: TransferHandle[Any]) -> None:
    """The `undo` of an entry point that returns a handle: a caller who never got it takes its blocks to be free."""
    handle.cancel()
    with contextlib.suppress(TransferTimeoutError):
        handle.wait_released(RELEASE_SECONDS)


def completion_of(handle: TransferHandle[T]) -> Completion[T]:
    """For work that is built on other handles."""
    return handle._completion
