"""The one thread that waits for all peers. Waiting costs a coroutine, so a frozen peer ties up no worker."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

from blockmgr.errors import BlockmgrError, TransferCancelledError, TransferError, TransferTimeoutError
from blockmgr.runtime.handle import Completion, TransferHandle, seconds
from blockmgr.runtime.threads import WorkerPool, join

T = TypeVar("T")

_log = logging.getLogger(__name__)


def typed(error: BaseException) -> BlockmgrError:
    if isinstance(error, BlockmgrError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return TransferCancelledError("the engine was closed before the transfer ended")
    wrapped = TransferError(f"the transfer failed: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped


def resolve(future: asyncio.Future[T], result: T | None, error: BaseException | None = None) -> None:
    if not future.done():
        future.set_result(result) if error is None else future.set_exception(error)  # type: ignore[arg-type]


class Loop:
    def __init__(self) -> None:
        self.raw = asyncio.SelectorEventLoop()
        self.tasks: set[asyncio.Task[Any]] = set()
        self._lock = threading.RLock()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="blockmgr-peers", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self.raw.run_forever()
        finally:
            self.raw.close()

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        """From any thread. After the loop has closed, nothing is left to tell."""
        with contextlib.suppress(RuntimeError):
            self.raw.call_soon_threadsafe(callback, *args)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """On the loop's thread."""
        task = self.raw.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, BlockmgrError):
            _log.error("a task for a peer failed", exc_info=error)

    def start(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """From any thread. The work is certain to begin, or this raises."""
        with self._lock:
            if self._closing:
                raise TransferCancelledError("the engine was closed before the transfer began")
            self.soon(lambda: self.spawn(work()))

    def on(self, lane: WorkerPool, work: Callable[..., T], *args: object) -> asyncio.Future[T]:
        """Run blocking work on a lane."""
        future: asyncio.Future[T] = self.raw.create_future()

        def task() -> None:
            try:
                self.soon(resolve, future, work(*args))
            except BaseException as error:
                # A future refuses StopIteration, and SystemExit would end the loop.
                fit = isinstance(error, Exception) and not isinstance(error, StopIteration)
                self.soon(resolve, future, None, error if fit else RuntimeError(repr(error)))

        lane.submit(task)
        return future

    def when(self, completion: Completion[Any], condition: Callable[[], bool]) -> asyncio.Future[None]:
        future: asyncio.Future[None] = self.raw.create_future()
        completion.when(condition, lambda: self.soon(resolve, future, None))
        return future

    def handle(self, work: Callable[[Crew], Awaitable[T]], timeout: float, what: str) -> TransferHandle[T]:
        """Run work that is not a block copy behind a handle with a deadline. From any thread."""
        limit = seconds(timeout)
        completion: Completion[T] = Completion(on_cancel=lambda: self.soon(crew.stop))

        def abort(error: BaseException) -> None:
            completion.end(error=error, released=not crew.touching)
            crew.stop()

        def expire() -> None:
            abort(TransferTimeoutError(f"{what} did not end in {limit:g} s; retry, or raise timeout="))

        async def run() -> None:
            timer = self.raw.call_later(limit, expire)
            try:
                completion.end(await work(crew))
            except (Exception, asyncio.CancelledError) as error:
                abort(typed(error))
            finally:
                timer.cancel()

        crew = Crew(self, abort, on_idle=completion.end)
        self.start(run)
        return TransferHandle(completion)

    def close(self, shut_down: Callable[[], Awaitable[None]], deadline: float) -> None:
        async def last() -> None:
            try:
                await shut_down()
            finally:
                self.raw.call_soon(self.raw.stop)

        with self._lock:
            self._closing = True
            self.soon(lambda: self.spawn(last()))
        join(self._thread, deadline)


class Crew:
    """The coroutines of one transfer.

    Stopping interrupts those that only wait. One that has a piece in flight goes on until the peer has let go of it.
    `abort` ends its handle. `on_idle` is called once it has stopped and nothing is `touching` the user's memory.
    """

    def __init__(
        self,
        loop: Loop,
        abort: Callable[[BaseException], object] = lambda error: None,
        on_idle: Callable[[], object] = lambda: None,
    ) -> None:
        self.stopped = False
        self.touching = 0
        self.abort = abort
        self.on_idle = on_idle
        self._loop = loop
        self._waiting: set[asyncio.Task[Any] | None] = set()

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            for task in filter(None, self._waiting):
                task.cancel()
        if not self.touching:
            self.on_idle()

    def check(self) -> None:
        if self.stopped:
            raise TransferCancelledError("the transfer was stopped")

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self.check()
        task = asyncio.current_task()
        self._waiting.add(task)
        try:
            yield
        finally:
            self._waiting.discard(task)

    @contextlib.contextmanager
    def touch(self) -> Iterator[None]:
        self.check()
        self.touching += 1
        try:
            yield
        finally:
            self.touching -= 1
            if self.stopped and not self.touching:
                self.on_idle()

    async def each(self, pieces: list[T], work: Callable[[T], Awaitable[None]], width: int) -> None:
        """Work on the pieces in order, `width` at a time. The first error is raised at once."""
        if len(pieces) == 1:
            return await work(pieces[0])
        pending, done = iter(pieces), self._loop.raw.create_future()
        left = width

        async def take_turns() -> None:
            nonlocal left
            try:
                for piece in pending:
                    if not done.done():
                        await work(piece)
            except (Exception, asyncio.CancelledError) as error:
                resolve(done, None, typed(error))
            if not (left := left - 1):
                resolve(done, None)

        for _ in range(width):
            self._loop.spawn(take_turns())
        await done
