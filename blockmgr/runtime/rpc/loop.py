"""One thread that waits for many connections. Waiting costs a coroutine, so a frozen peer ties up no worker."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import selectors
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from blockmgr.errors import BlockmgrError, CapacityError, ClosedError
from blockmgr.runtime.handle import RELEASE_SECONDS
from blockmgr.runtime.rpc import sockets
from blockmgr.runtime.threads import WorkerPool, join, start_thread

T = TypeVar("T")

_log = logging.getLogger(__name__)
_CANCEL_SECONDS = 0.5
_LOOK_SECONDS = 0.001
_WAKES_AT_ONCE = 256


def resolve(future: asyncio.Future[T], result: T | None, error: BaseException | None = None) -> None:
    if not future.done():
        future.set_result(result) if error is None else future.set_exception(error)  # type: ignore[arg-type]


class _SparingSelector(selectors.EpollSelector):
    """The loop's own. While callbacks are ready it seldom looks at the sockets, since each look gives up the GIL."""

    _looked_at = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0 and time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return []
        ready = super().select(timeout)
        self._looked_at = time.monotonic()
        return ready


class _Loop(asyncio.SelectorEventLoop):
    """Other threads wake it as they do any loop, but neither side gives up the GIL for that."""

    _csock: socket.socket | None
    _ssock: socket.socket

    def _write_to_self(self) -> None:
        with contextlib.suppress(OSError):  # It is full, so the loop will wake; or the loop has closed.
            if (waker := self._csock) is not None:
                sockets.send(waker, bytearray(1))

    def _read_from_self(self) -> None:
        with contextlib.suppress(BlockingIOError):
            sockets.receive(self._ssock, bytearray(_WAKES_AT_ONCE))


class EventLoop:
    """Owns an asyncio loop, `raw`, and the thread that runs it. `spawn` and `on` are for that thread alone.

    A forked child never frees it, nor what it refers to, since the vanished thread's frame still holds it. That
    matters: cleaning up there would empty the epoll set that the parent uses.
    """

    def __init__(self, name: str) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self._lock = threading.RLock()
        self._closing = False
        try:
            self.raw = _Loop(_SparingSelector())
        except OSError as error:
            raise CapacityError(f"cannot start the {name} loop: {error.strerror}; see `ulimit -n`") from error
        try:
            self._thread = start_thread(name, self._run)
        except CapacityError:
            self.raw.close()
            raise

    def _run(self) -> None:
        try:
            self.raw.run_forever()
        finally:
            self.raw.close()

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        """Call it on the loop's thread. After the loop has closed, nothing is left to tell."""
        with contextlib.suppress(RuntimeError):
            self.raw.call_soon_threadsafe(callback, *args)

    def here(self, callback: Callable[[], object]) -> None:
        """As `soon`, but at once if this is the loop's thread."""
        callback() if threading.get_ident() == self._thread.ident else self.soon(callback)

    def start(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """`spawn` for any thread. The work is certain to begin, in the order of these calls, or this raises."""
        with self._lock:
            if self._closing:
                raise ClosedError("the engine is closed; make a new one")
            self.soon(lambda: self.spawn(work()))

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.raw.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, BlockmgrError):
            _log.error("a task of %s failed", self._thread.name, exc_info=error)

    def on(self, pool: WorkerPool, work: Callable[..., T], *args: object) -> asyncio.Future[T]:
        """Run blocking work on a pool."""
        future: asyncio.Future[T] = self.raw.create_future()

        def task() -> None:
            try:
                self.soon(resolve, future, work(*args))
            except BaseException as error:
                # A future refuses StopIteration, and SystemExit would end the loop.
                fit = isinstance(error, Exception) and not isinstance(error, StopIteration)
                self.soon(resolve, future, None, error if fit else RuntimeError(repr(error)))

        pool.submit(task)
        return future

    async def drain(self, seconds: float) -> None:
        """Wait for the other tasks, at most so long."""
        if others := self.tasks - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=seconds)

    async def cancel_tasks(self) -> None:
        for task in self.tasks - {asyncio.current_task()}:
            task.cancel()
        await self.drain(_CANCEL_SECONDS)

    def close(self, last: Callable[[], Awaitable[None]] | None = None, deadline: float | None = None) -> None:
        """Run `last`, cancel the tasks that are left, and wait for the thread to end."""

        async def stop() -> None:
            try:
                if last is not None:
                    await last()
                await self.cancel_tasks()
            finally:
                self.raw.call_soon(self.raw.stop)

        with self._lock:
            if not self._closing:
                self.start(stop)
            self._closing = True
        join(self._thread, deadline or time.monotonic() + RELEASE_SECONDS)
