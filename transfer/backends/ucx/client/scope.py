"""Stopping a transfer's coroutines, without letting go of memory that is still being touched."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from blockmgr.errors import TransferCancelledError
from blockmgr.runtime.rpc.loop import EventLoop
from blockmgr.transfer.job import Work

T = TypeVar("T")


@contextlib.contextmanager
def failing(job: Work[Any]) -> Iterator[None]:
    """Around a job's coroutine. What it raises fails the job, and goes no further."""
    try:
        yield
    except asyncio.CancelledError:
        job.fail(TransferCancelledError("the engine was closed before the transfer ended"))
    except Exception as error:
        job.fail(error)


class CancelScope:
    """Owns the coroutines of one transfer, and stops them when its job ends. It belongs to the loop's thread.

    Those that only wait are interrupted. One that has a piece in flight goes on until the peer has let go of it.
    A `patient` transfer waits for a stalled peer until its deadline.
    """

    def __init__(self, loop: EventLoop, job: Work[Any], *, patient: bool = False) -> None:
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

    def check(self) -> None:
        """On any thread."""
        if self.job.stopped:
            raise TransferCancelledError("the transfer was stopped")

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
            self.job.fail(error)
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
