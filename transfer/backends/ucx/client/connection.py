"""The asking end of a connection."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

import numpy as np

from blockmgr.errors import BlockmgrError, PeerError, TransferTimeoutError
from blockmgr.layouts.file import ALIGNMENT
from blockmgr.transfer.backends.ucx import protocol
from blockmgr.transfer.backends.ucx.blob import Contact
from blockmgr.transfer.backends.ucx.client.scope import CancelScope
from blockmgr.transfer.backends.ucx.client.trials import ReadTrials
from blockmgr.transfer.backends.ucx.client.windows import ClientWindows
from blockmgr.transfer.backends.ucx.transport.agent import UcxConnection, UcxRequest
from blockmgr.transfer.backends.ucx.transport.context import PeerContext
from blockmgr.transfer.backends.ucx.transport.locality import Whereabouts
from blockmgr.transfer.backends.ucx.transport.registration import BlockRuns, RegisteredMemory
from blockmgr.transfer.plan import Runs

T = TypeVar("T")

_LOOKS = 8  # In `STALL_SECONDS`. Looks are counted, not time, so that a pause of our own is not held against a peer.
_TRIAL_BYTES = 2 << 20
_TRIAL_RUNS = 128
_LONG_RUN_BYTES = 1 << 20  # These need no trial.
_CUDA_IPC_RUN_BYTES = 32 << 10  # UCX calls the driver for each run, which takes as long as staging about this much.


class StalledError(PeerError, TransferTimeoutError):
    """A peer has stopped making progress: it is frozen, cut off, or stuck on its disk."""


class ClientConnection(UcxConnection):
    """Owns the socket to one peer, its windows, and the watch on its transfers. It belongs to the loop's thread.

    `reach` is "CMA", "RDMA" or "TCP". From `break_even` bytes a run, reading in place costs less than packing.
    """

    def __init__(self, context: PeerContext, contact: Contact) -> None:
        where = contact.host, contact.port
        super().__init__(context.transport, where, f"the peer at {contact.endpoint}", contact.name)
        self.context = context
        self.windows = ClientWindows(context, self, contact.host)
        self.trials = ReadTrials(context.transport, self)
        self.tickets = itertools.count(1)
        self.reach, self._may_use_cuda_ipc = "TCP", False
        self._contact, self._why_no_bytes = contact, ""
        self.break_even: float | None = None
        self._greeted = asyncio.Event()
        self._measuring = asyncio.Lock()
        self._scopes: dict[CancelScope, tuple[int, int]] = {}  # Its pieces at the last look, and its idle looks.
        self._next_look: asyncio.TimerHandle | None = None
        self._moving: bool | None = False  # What the peer has said since the last look. None while it is asked.
        self.on_close(self.windows.close)
        self.ask(protocol.Hello(contact.name, context.transport.name, context.locality.describe()), "", self._on_hello)

    def error(self) -> PeerError:
        return PeerError(f"{super().error()}; retry, with a new blob if it has restarted")

    def _on_hello(self, whereabouts: Whereabouts, error: BlockmgrError | None) -> None:
        if error is not None:
            self.close(f"refused the connection{str(error).removeprefix(self.who)}")
        else:
            locality = self.context.locality
            self.reach, self._may_use_cuda_ipc = locality.reach(whereabouts), locality.may_use_cuda_ipc(whereabouts)
            self.windows.shared = locality.can_share(whereabouts)
            self._why_no_bytes = locality.why_no_bytes(self._contact, whereabouts) or ""
        self._greeted.set()

    def leave(self, why: str, *, lives_on: bool) -> None:
        self.windows.close()
        self.lives_on = lives_on
        if lives_on:
            self.send(protocol.Goodbye())
        self.close(why)

    @contextlib.asynccontextmanager
    async def transfer(self, scope: CancelScope) -> AsyncIterator[None]:
        """Around a transfer with this peer, which is given up on if neither it nor the peer makes progress."""
        self._scopes[scope] = 0, 0
        self._next_look = self._next_look or self.loop.raw.call_later(protocol.STALL_SECONDS / _LOOKS, self._look)
        try:
            with scope.waiting():
                await self._greeted.wait()
            self.check()
            if self._why_no_bytes and not self.windows.shared:
                raise PeerError(self._why_no_bytes)
            yield
        finally:
            self._scopes.pop(scope, None)

    @property
    def transfers(self) -> int:
        return len(self._scopes)

    def _look(self) -> None:
        for scope, (pieces, idle) in list(self._scopes.items()):
            idle = 0 if self._moving or scope.patient or scope.pieces_done != pieces else idle + 1
            self._scopes[scope] = scope.pieces_done, idle
            if idle == _LOOKS:
                why = f"{self.who} has made no progress for {protocol.STALL_SECONDS:g} s; recompute, or retry later"
                scope.job.abort(StalledError(why))
        self._next_look = None
        if self._scopes and self.why_closed is None:
            if self._moving is not None:
                self._moving = None
                self.ask(protocol.AskProgress(), "", lambda moving, _: setattr(self, "_moving", bool(moving)))
            self._next_look = self.loop.raw.call_later(protocol.STALL_SECONDS / _LOOKS, self._look)

    @property
    def packing(self) -> str:
        return "shared memory" if self.windows.shared else self.reach

    @property
    def compresses(self) -> bool:
        """Only TCP takes longer for a quarter of the bytes than the codec does for all of them."""
        return self.reach == "TCP"

    def way_in_place(self, from_gpu: bool, to_gpu: bool, *, owner_digests: bool) -> str | None:
        """How a READ would go, for a route to say. With a GPU at either end, it has yet to pass its trial."""
        if from_gpu and to_gpu and self._may_use_cuda_ipc:
            return "CUDA IPC or the adapter, as UCX chooses" if self.reach == "RDMA" else "CUDA IPC"
        if self.windows.shared and (owner_digests or self.reach == "RDMA"):
            return None  # A READ and a digest on each side are three passes over the bytes, and packing is two.
        return self.reach if self.reach == "RDMA" or (self.reach == "CMA" and not (from_gpu or to_gpu)) else None

    async def shortest_run(self, scope: CancelScope, way: str, run_bytes: list[float]) -> float:
        """From this length, runs are read in place. It is measured, unless all `run_bytes` leave no doubt."""
        if way != self.reach:
            return _CUDA_IPC_RUN_BYTES
        # Over RDMA this also opens the endpoint, which a frozen peer can hold up, before any block is touched.
        sure = math.inf if way == "RDMA" else _LONG_RUN_BYTES
        if self.break_even is None and any(ALIGNMENT <= each < sure for each in run_bytes):
            with scope.waiting():
                await self._measuring.acquire()
            try:
                if self.break_even is None:
                    self.break_even = await self._measure(scope)
            finally:
                self._measuring.release()
        return _LONG_RUN_BYTES if self.break_even is None else min(self.break_even, _LONG_RUN_BYTES) or 1

    async def _measure(self, scope: CancelScope) -> float:
        """Packing costs about one more copy of a run, and reading in place one more descriptor.

        Both are taken in CPU time, which leaves out the waits for the GIL beside a busy thread.
        """
        async with self.windows.slot(scope, 2 * _TRIAL_BYTES) as slot:
            buffer, ours, theirs = slot.buffer, slot.pair.ours, slot.pair.theirs
            seconds = dict.fromkeys((1, _TRIAL_RUNS, 0), math.inf)
            for count in 3 * tuple(seconds):
                if count:
                    at = np.arange(count) * 2 * ALIGNMENT
                    sizes = np.full(count, _TRIAL_RUNS * ALIGNMENT // count)
                    runs = BlockRuns.once(Runs(theirs.address + at, buffer.address + at, sizes))
                    request = UcxRequest(theirs.memory, ours.memory, lambda _: runs)  # noqa: B023
                    with self.in_ucx(scope):
                        await self.context.transport.run(self, request, scope.waiting())
                    took = request.cpu_seconds
                else:
                    start = time.thread_time()
                    buffer.array[:_TRIAL_BYTES] = buffer.array[_TRIAL_BYTES:]
                    took = time.thread_time() - start
                seconds[count] = min(seconds[count], took)
        descriptor = (seconds[_TRIAL_RUNS] - seconds[1]) / (_TRIAL_RUNS - 1)
        return max(descriptor / max(seconds[0], 1e-6) * _TRIAL_BYTES, ALIGNMENT)

    async def read(
        self,
        scope: CancelScope,
        theirs: RegisteredMemory,
        ours: RegisteredMemory,
        runs: BlockRuns,
        then: Callable[[], T],
    ) -> T:
        """READ, and `then` go on with what has landed, on a worker."""
        with self.in_ucx(scope):
            request = UcxRequest(theirs, ours, lambda _: runs, first=scope.check, then=then)
            result: T = await self.context.transport.run(self, request, scope.waiting())
            return result

    @contextlib.contextmanager
    def in_ucx(self, scope: CancelScope) -> Iterator[None]:
        """UCX may wait for good on a link that is cut, so the end of the connection must reach the handle directly."""
        self.check()
        stop_watching = self.on_close(lambda: scope.job.abort(self.error()))
        try:
            yield
        finally:
            stop_watching()
