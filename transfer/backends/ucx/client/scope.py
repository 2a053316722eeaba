"""Stopping a transfer's coroutines, without letting go of memory that is still being touched."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from blockmgr.errors import BlockmgrError, TransferCancelledError, TransferError
from blockmgr.runtime.entry import shortage
from blockmgr.runtime.handle import Completion
from blockmgr.runtime.rpc.loop import EventLoop
from blockmgr.transfer.job import Job

T = TypeVar("T")


def typed(error: BaseException) -> BlockmgrError:
    if isinstance(error, BlockmgrError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return TransferCancelledError("the engine was closed before the transfer ended")
    wrapped = shortage(error) or TransferError(f"the transfer failed: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped


class PeerJob(Generic[T]):
    """As a `Job`, for a call or a read of slices: it owns the outcome and the holds on memory. For any thread."""

    def __init__(self) -> None:
        self.completion: Completion[T] = Completion(on_cancel=self._settle)
        self._lock = threading.Lock()
        self._holds = 0

    def hold(self) -> bool:
        with self._lock:
            held = not self.completion.ended
            self._holds += held
        return held

    def let_go(self) -> None:
        with self._lock:
            self._holds -= 1
        self._settle()

    def abort(self, error: BaseException) -> None:
        self.completion.end(error=error, released=False)
        self._settle()

    fail = abort

    def _settle(self) -> None:
        with self._lock:
            idle = self.completion.ended and not self._holds
        if idle:
            self.completion.end()


class CancelScope:
    """Owns the coroutines of one transfer, and stops them when its job ends. It belongs to the loop's thread.

    Those that only wait are interrupted. One that has a piece in flight goes on until the peer has let go of it.
    A `patient` transfer waits for a stalled peer until its deadline.
    """

    def __init__(self, loop: EventLoop, job: Job | PeerJob[Any], *, patient: bool = False) -> None:
        self.job = job
        self.patient = patient
        self.stopped = False
        self.pieces_done = 0
        self._loop = loop
        self._waiting: set[asyncio.Task[Any] | None] = set()
        job.completion.when(lambda: job.completion.ended, lambda: loop.soon(self._stop))

    def _stop(self) -> None:
        self.stopped = True
        for task in filter(None, self._waiting):
            task.cancel()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        if self.stopped:
            raise TransferCancelledError("the transfer was stopped")
        self._waiting.add(task := asyncio.current_task())
        try:
            yield
        finally:
            self._waiting.discard(task)

    @contextlib.contextmanager
    def touching(self) -> Iterator[None]:
        """Around work on the caller's memory, on any thread. Waiting for a peer outside it never delays a release."""
        if not self.job.hold():
            raise TransferCancelledError("the transfer was stopped")
        try:
            yield
        except Exception as error:
            self.job.fail(typed(error))
            raise
        finally:
            self.job.let_go()

    async def each(self, pieces: Sequence[T], width: int, work: Callable[[T], Awaitable[None]]) -> None:
        """Work on the pieces in order, `width` at a time. The first error is raised at once."""
        if len(pieces) == 1:
            return await work(pieces[0])
        pending = list(reversed(pieces))

        async def take_turns() -> None:
            while pending:
                await work(pending.pop())
                self.pieces_done += 1

        try:
            await asyncio.gather(*(self._loop.spawn(take_turns()) for _ in range(min(width, len(pieces)))))
        finally:
            pending.clear()
