"""Another engine, as the rest of blockmgr sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from blockmgr.errors import BlockmgrError, ConfigError, PeerError, TransferTimeoutError
from blockmgr.layouts import device as gpu
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import TransferHandle, seconds
from blockmgr.transfer.backends.ucx import protocol
from blockmgr.transfer.backends.ucx.blob import Contact
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.client.scope import CancelScope, PeerJob, typed
from blockmgr.transfer.backends.ucx.client.slices import SliceReader, SliceTarget, TensorRead
from blockmgr.transfer.backends.ucx.transport.context import PeerContext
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
        self._contact = contact
        self._connection: ClientConnection | None = None
        self._why_left: str | None = None
        self._owed: set[asyncio.Task[Any]] = set()

    def call(
        self, call: rpc.Call[T], service: str = "", *, timeout: float = 10, on_late: Callable[[T], object] | None = None
    ) -> TransferHandle[T]:
        """The reply of the peer's handler. One that comes after a timeout or a cancel goes to `on_late`."""
        job: PeerJob[T] = PeerJob()

        def on_reply(reply: T, error: BlockmgrError | None) -> None:
            if not job.completion.end(reply, error) and error is None and on_late is not None:
                self.context.loop.raw.call_soon(on_late, reply)

        what = f"the call {type(call).__name__!r} to"
        return self._start(job, lambda: self.connection().ask(call, service, on_reply), timeout, what)

    def send(self, message: object, service: str = "") -> None:
        """A message that has no reply. It is lost if the peer is."""
        self.context.loop.soon(lambda: None if self._why_left else self.connection().send(message, service))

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
        target = SliceTarget(expect, device, None if device is None else gpu.current_stream(device), keep)
        job: PeerJob[Parts] = PeerJob()

        async def run() -> None:
            try:
                scope, connection = CancelScope(self.context.loop, job, patient=patient), self.connection()
                async with connection.transfer(scope):
                    job.completion.end(await SliceReader(connection, scope, export, read, target).verified())
            except (Exception, asyncio.CancelledError) as error:
                job.abort(typed(error))

        return self._start(job, run, timeout, f"reading {read.nbytes:,} bytes from")

    def _start(self, job: PeerJob[T], work: Callable[[], object], timeout: float, what: str) -> TransferHandle[T]:
        resources, limit = self.context.resources, seconds(timeout)

        def begin() -> object:
            try:
                return work()
            except Exception as error:
                job.abort(typed(error))
                return None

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
        if (connection := self._connection) is None:
            connection = self._connection = ClientConnection(self.context, self._contact)
            connection.on_close(self._forget)
        return connection

    def _forget(self) -> None:
        self._connection = None

    def tell(self, news: rpc.Call[Any] | None, after: Iterable[asyncio.Task[Any]] = ()) -> None:
        """Connect, and send news of a lease, if there is any, once these tasks have ended."""

        async def deliver(news: rpc.Call[Any], earlier: set[asyncio.Task[Any]]) -> None:
            if earlier:
                await asyncio.wait(earlier)
            await connection.call(news)

        if self._why_left is None:
            connection = self.connection()
            if news is not None:
                self.owe(self.context.loop.spawn(deliver(news, set(after))))

    def owe(self, task: asyncio.Task[Any]) -> None:
        """The task will tell the peer of a lease or a copy, so leaving the peer waits for it a little."""
        self._owed.add(task)
        task.add_done_callback(self._owed.discard)

    async def leave(self, why: str, *, lives_on: bool) -> None:
        self._why_left = why
        try:
            if self._owed:
                await asyncio.wait(self._owed, timeout=FAREWELL_SECONDS)
        finally:
            if self._connection is not None:
                self._connection.leave(why, lives_on=lives_on)

    def __repr__(self) -> str:
        return f"<Peer {self.name} at {self.endpoint}>"
