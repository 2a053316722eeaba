"""Another engine, as the rest of blockmgr sees it."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from blockmgr.errors import ClosedError, ConfigError, PeerError, TransferTimeoutError
from blockmgr.layouts import device as gpu
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import TransferHandle, seconds
from blockmgr.transfer.backends.ucx import protocol
from blockmgr.transfer.backends.ucx.blob import Contact
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.client.scope import CancelScope, failing
from blockmgr.transfer.backends.ucx.client.slices import SliceReader, SliceTarget, TensorRead
from blockmgr.transfer.backends.ucx.transport.context import PeerContext
from blockmgr.transfer.job import Work
from blockmgr.transfer.plan import Parts

T = TypeVar("T")

FAREWELL_SECONDS = 0.5


class Peer:
    """One run of another engine. It owns the connection, which opens when it is needed, and again after it was lost.

    Any thread may `call`, `send`, `release` and `read`; what one thread sends arrives in order. The rest is for the
    loop's thread.
    """

    def __init__(self, context: PeerContext, contact: Contact) -> None:
        self.name = contact.name
        self.endpoint = contact.endpoint
        self.context = context
        self.why_out_of_reach = context.locality.why_no_connection(contact)
        self._contact = contact
        self._connection: ClientConnection | None = None
        self._why_left: str | None = None
        # Tasks that will tell the peer of a lease or a copy, so that leaving it waits for them a little.
        self.owed: weakref.WeakSet[Any] = weakref.WeakSet()

    def call(
        self, call: rpc.Call[T], service: str = "", *, timeout: float = 10, on_late: Callable[[T], object] | None = None
    ) -> TransferHandle[T]:
        """The reply of the peer's handler. One that comes after a timeout or a cancel goes to `on_late`."""

        async def ask(job: Work[T]) -> None:
            reply = await self.connection().call(call, service)
            if not job.completion.end(reply) and on_late is not None:
                on_late(reply)

        return self._start(ask, timeout, f"the call {type(call).__name__!r} to")

    def send(self, message: object, service: str = "") -> None:
        """A message that has no reply. It is lost if the peer is."""

        async def send() -> None:
            self.connection().send(message, service)

        with contextlib.suppress(ClosedError):
            self.context.loop.start(send)

    def release(self, lease: int, *, timeout: float = 2) -> TransferHandle[bool]:
        """Give a lease back. The result says whether it was still live."""
        return self.call(protocol.ReleaseLease(lease), timeout=timeout)

    def read(
        self,
        export: int,
        read: TensorRead,
        *,
        expect: Parts | None = None,
        device: int | None = None,
        keep: object = None,
        timeout: float = 60,
        patient: bool = False,
    ) -> TransferHandle[Parts]:
        """Copy slices of the peer's shared tensors. The result is the digest of each move as it landed, [move, 2].

        They are checked against `expect`, or else against the owner's. `device` is the destination's GPU, which is
        written after the work on its current stream. `keep` stays alive while the destination may be touched. A
        `patient` read waits for a stalled peer until its deadline.
        """
        if expect is not None and np.shape(expect) != (read.num_moves, 2):
            raise ConfigError(f"expect has shape {np.shape(expect)}; pass [{read.num_moves}, 2]")
        target = SliceTarget(expect, device, None if device is None else gpu.record(device), keep)

        async def run(job: Work[Parts]) -> None:
            scope, connection = CancelScope(self.context.loop, job, patient=patient), self.connection()
            async with connection.transfer(scope):
                job.completion.end(await SliceReader(connection, scope, export, read, target).verified())

        return self._start(run, timeout, f"reading {read.nbytes:,} bytes from")

    def _start(self, work: Callable[[Work[T]], Awaitable[None]], timeout: float, what: str) -> TransferHandle[T]:
        resources, limit, job = self.context.resources, seconds(timeout), Work[T]()

        async def begin() -> None:
            with failing(job):
                await work(job)

        def expire() -> None:
            late = f"{what} the peer at {self.endpoint} did not end in {limit:g} s; retry, or raise timeout="
            job.abort(TransferTimeoutError(late))

        resources.check_open()
        resources.timer.call_later(limit, expire, unless=job.completion)
        self.context.loop.start(begin)
        return TransferHandle(job.completion)

    def connection(self) -> ClientConnection:
        """Messages can be sent on it at once, even while it is still opening."""
        if self._why_left is not None:
            raise PeerError(f"the peer at {self.endpoint} {self._why_left}; attach or connect again")
        if self._connection is None or self._connection.why_closed is not None:
            if self.why_out_of_reach is not None:
                raise PeerError(self.why_out_of_reach)
            self._connection = ClientConnection(self.context, self._contact)
            self._connection.on_close(lambda: self)  # The service holds a peer only weakly, and must find it to close.
        return self._connection

    async def tell(self, news: rpc.Call[Any] | None, after: Iterable[asyncio.Task[Any]] = ()) -> None:
        """Connect, and send news of a lease, if there is any, once these tasks have ended."""
        connection = self.connection()
        if news is not None:
            self.owed.add(asyncio.current_task())
            if earlier := list(after):
                await asyncio.wait(earlier)
            await connection.call(news)

    async def leave(self, why: str, *, lives_on: bool) -> None:
        self._why_left = why
        try:
            if owed := list(self.owed):
                await asyncio.wait(owed, timeout=FAREWELL_SECONDS)
        finally:
            if self._connection is not None:
                self._connection.leave(why, lives_on=lives_on)

    def __repr__(self) -> str:
        return f"<Peer {self.name} at {self.endpoint}>"
