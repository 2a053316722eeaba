"""A client that needs no thread, so that a scheduler's round trip wakes nobody on its own side."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Callable
from typing import Generic, TypeVar, cast

from blockmgr.errors import BlockmgrError, TransferTimeoutError
from blockmgr.runtime.rpc import sockets
from blockmgr.runtime.rpc.framing import FramedSocket
from blockmgr.runtime.rpc.messages import Call
from blockmgr.runtime.signals import interruptible

T = TypeVar("T")

_LONGEST_POLL_SECONDS = 3600


class BlockingConnection(FramedSocket):
    """A connection that its caller's thread drives, while it waits for a reply. Callers take turns under a lock.

    An absent server shows as a closed connection. So does an exception that leaves a frame half sent or read.
    """

    def __init__(self, address: str | os.PathLike[str]) -> None:
        where = sockets.parse(address)
        super().__init__(where, f"the server at {sockets.spelt(where)!r}")

    def call(self, call: Call[T], service: str = "") -> PendingReply[T]:
        """Send it, without waiting. Several calls may be outstanding."""
        reply: PendingReply[T] = PendingReply(self)
        self.ask(call, service, reply._settle)
        return reply

    def _flush(self) -> None:
        self._whole(super()._flush)

    def _advance(self, seconds: float) -> None:
        ready = select.poll()
        ready.register(self._socket, select.POLLIN | (select.POLLOUT if self._backlog else 0))
        if interruptible(ready.poll, 1000 * min(max(seconds, 0), _LONGEST_POLL_SECONDS)):
            self._whole(self._receive)
            if self._backlog:
                self._flush()

    def _whole(self, step: Callable[[], None]) -> None:
        try:
            step()
        except BaseException:
            self.close("was left at an interrupt")
            raise


class PendingReply(Generic[T]):
    """The reply to one call of a `BlockingConnection`, used by whichever thread has that connection."""

    def __init__(self, connection: BlockingConnection) -> None:
        self._connection = connection
        self._outcome: tuple[T | None, BlockmgrError | None] | None = None

    def done(self, seconds: float = 0) -> bool:
        """Whether the reply has come, or the connection has closed, within so many seconds."""
        connection, deadline = self._connection, time.monotonic() + seconds
        while self._outcome is None and connection.why_closed is None:
            connection._advance(deadline - time.monotonic())
            if time.monotonic() >= deadline:
                break
        return self._outcome is not None or connection.why_closed is not None

    def wait(self, seconds: float) -> T:
        """The reply, or the server's error. After a `TransferTimeoutError` it can be waited for again."""
        if not self.done(seconds):
            raise TransferTimeoutError(f"{self._connection.who} has not answered")
        reply, error = self._outcome or (None, self._connection.error())
        if error is not None:
            raise error
        return cast(T, reply)

    def _settle(self, reply: T | None, error: BlockmgrError | None) -> None:
        self._outcome = reply, error
