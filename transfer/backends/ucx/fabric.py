"""All that touches NIXL: registered memory, remote agents, and requests, which nothing can cancel."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from blockmgr.errors import PeerError, UnavailableError
from blockmgr.layouts.geometry import Ints
from blockmgr.runtime.forks import keep_for_ever
from blockmgr.runtime.threads import WorkerPool, join
from blockmgr.transfer.backends.nixl import Agent, bindings, variable
from blockmgr.transfer.backends.ucx.loop import Loop, resolve
from blockmgr.transfer.backends.ucx.network import Network

_log = logging.getLogger(__name__)
_MAX_IDLE_REMOTES = 64
_FASTEST_BYTES_PER_SECOND = 50e9


class Memory(NamedTuple):
    """Registered memory, ours or a peer's. `metadata` lets a peer reach it."""

    serial: int
    device: int | None
    metadata: bytes

    def descriptors(self, addresses: Ints, sizes: Ints) -> Any:
        segment, number = _segment(self.serial, self.device)
        rows = np.empty((len(sizes), 3), np.uint64)
        rows[:, 0], rows[:, 1], rows[:, 2] = addresses, sizes, number
        return bindings().nixlXferDList(segment, rows)


def _segment(serial: int, device: int | None) -> tuple[Any, int]:
    # Host memory is numbered by its registration, so that a reused address never meets an old key.
    return (bindings().DRAM_SEG, serial) if device is None else (bindings().VRAM_SEG, device)


@dataclass(eq=False)
class Remote:
    """A peer's agent, loaded under an `alias`, so that a new endpoint can open while a broken one drains."""

    name: str
    alias: str
    loaded: set[int] = field(default_factory=set)
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)
    reads: set[asyncio.Future[Any]] = field(default_factory=set)
    users: int = 0
    retired: bool = False
    since: float = 0  # When its oldest pending request became that.


class _Pending(NamedTuple):
    request: Any
    remote: Remote
    future: asyncio.Future[Any]
    result: object
    nbytes: int


class Fabric:
    """Remotes belong to the loop's thread."""

    def __init__(self, network: Network, loop: Loop) -> None:
        self._loop = loop
        self._agent = _start_agent(network)
        self.name = self._agent.name
        self._serials = itertools.count(1)
        self._regions: dict[int, Any] = {}
        self._remotes: dict[str, Remote] = {}
        self._pending: dict[Remote, deque[_Pending]] = {}
        self._unfinished = 0
        self._lock = threading.Lock()  # Taken directly: Ctrl-C inside a Condition's own `with` leaves it held.
        self._changed = threading.Condition(self._lock)
        self._closed = False
        self._poller = threading.Thread(target=self._poll, name="blockmgr-ucx", daemon=True)
        self._poller.start()

    def register(self, starts: Ints, ends: Ints, device: int | None = None) -> Memory:
        serial, raw = next(self._serials), self._agent.raw
        segment, number = _segment(serial, device)
        spans = [(start, end - start, number, "") for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        try:
            regions = bindings().nixlRegDList(segment, spans)
            raw.registerMem(regions, [])
            self._regions[serial] = regions
            return Memory(serial, device, raw.getLocalPartialMD(regions, True, []))
        except Exception as error:  # NIXL's exception classes share no base of their own.
            raise UnavailableError(f"NIXL cannot register memory with UCX: {error}") from error

    def deregister(self, memory: Memory) -> None:
        if (regions := self._regions.pop(memory.serial, None)) is not None and (raw := self._agent.raw) is not None:
            raw.deregisterMem(regions, [])

    def acquire(self, name: str) -> Remote:
        remote = self._remotes.pop(name, None) or Remote(name, f"peer-{next(self._serials)}".ljust(len(name), "-"))
        self._remotes[name] = remote
        remote.users += 1
        return remote

    def release(self, remote: Remote, *, broken: bool = False) -> None:
        """UCX never closes the socket of a healthy endpoint, so one is kept for the next connection to that peer."""
        remote.users -= 1
        idle = [other for other in self._remotes.values() if not other.users]
        for other in {*idle[:-_MAX_IDLE_REMOTES], *([remote] if broken or remote.retired else [])}:
            other.retired = True
            if self._remotes.get(other.name) is other:
                del self._remotes[other.name]
            if not other.users and other.loaded and self._agent.raw is not None:
                with contextlib.suppress(Exception):  # NIXL drops an agent by itself when a transfer finds it dead.
                    self._agent.raw.invalidateRemoteMD(other.alias)

    async def load(self, remote: Remote, memory: Memory) -> None:
        """Never beside a READ: if this fails, NIXL forgets the peer, and calls a READ ended that is still landing."""
        if memory.serial in remote.loaded:
            return
        async with remote.loading:
            if memory.serial in remote.loaded:
                return
            if remote.reads:
                await asyncio.wait(remote.reads)
            try:
                self._agent.raw.loadRemoteMD(memory.metadata.replace(remote.name.encode(), remote.alias.encode(), 1))
            except Exception as error:
                raise BrokenEndpointError(f"UCX cannot reach it ({error})") from error
            remote.loaded.add(memory.serial)

    async def move(
        self,
        lane: WorkerPool,
        remote: Remote,
        lists: tuple[Any, Any],
        nbytes: int,
        *,
        write: bool,
        first: Callable[[], Any] | None = None,
    ) -> Any:
        """Run `first` on the lane, then WRITE or READ, and return what `first` did once NIXL has let go.

        `lists` are our descriptors and theirs.
        """
        future = self._loop.raw.create_future()

        def post() -> None:
            try:
                result = first() if first is not None else None
            except Exception as error:
                return self._loop.soon(resolve, future, None, error)
            nixl, raw, request = bindings(), self._agent.raw, None
            try:
                request = raw.createXferReq(nixl.NIXL_WRITE if write else nixl.NIXL_READ, *lists, remote.alias)
                running = raw.postXferReq(request, "") == nixl.NIXL_IN_PROG
            except Exception as error:
                return self._finish(_Pending(request, remote, future, None, 0), error)
            pending = _Pending(request, remote, future, result, nbytes)
            if not running:
                return self._finish(pending)
            with self._lock:
                if remote not in self._pending:
                    self._pending[remote], remote.since = deque(), time.monotonic()
                    self._changed.notify()
                self._pending[remote].append(pending)

        if not write:
            async with remote.loading:
                remote.reads.add(future)
                future.add_done_callback(remote.reads.discard)
        lane.submit(post)
        remote.users += 1
        self._unfinished += 1
        try:
            return await future
        finally:
            if not future.cancelled():  # Only closing cancels, and then the request stays unfinished.
                self._unfinished -= 1
                self.release(remote)

    def _finish(self, pending: _Pending, error: Exception | None = None) -> None:
        if pending.request is not None:
            with contextlib.suppress(Exception):
                self._agent.raw.releaseXferReq(pending.request)
        failure = None if error is None else BrokenEndpointError(f"died, or UCX lost it ({error})")
        self._loop.soon(resolve, pending.future, pending.result, failure)

    def _poll(self) -> None:
        """UCX's own thread moves the bytes. Requests to one peer end in order, so only its oldest is asked about."""
        while True:
            with self._lock:
                if not self._closed:
                    self._changed.wait(min(map(self._pause, self._pending), default=None))
                if self._closed:
                    return
                queues = list(self._pending.items())
            for remote, queue in queues:
                while self._ended(queue[0]):
                    with self._lock:
                        queue.popleft()
                        remote.since = time.monotonic()
                        if not queue:
                            del self._pending[remote]
                            break

    def _pause(self, remote: Remote) -> float:
        """Each look contends with UCX's thread, so none comes before the fastest link could run dry.

        Pauses also grow with the wait, so a stuck request is cheap.
        """
        queued = sum(pending.nbytes for pending in self._pending[remote]) / _FASTEST_BYTES_PER_SECOND
        return min(max((time.monotonic() - remote.since) / 4, queued, 50e-6), 0.1)

    def _ended(self, pending: _Pending) -> bool:
        try:
            if self._agent.raw.getXferStatus(pending.request) == bindings().NIXL_IN_PROG:
                return False
            self._finish(pending)
        except Exception as error:
            self._finish(pending, error)
        return True

    def close(self, deadline: float) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify()
        join(self._poller, deadline)
        if self._unfinished:
            _log.warning("closed with %d UCX requests that a peer has not answered; they are kept", self._unfinished)
            keep_for_ever(self._agent.raw)
        self._agent.close()


class BrokenEndpointError(PeerError):
    """NIXL failed, so the connection that uses this endpoint must end."""


def _start_agent(network: Network) -> Agent:
    # A mutex, since a thread that spins on UCX's lock would take the core that a kernel needs.
    params = {"engine_config": "USE_MT_MUTEX=y,TCP_CONN_NB=y"}
    # NIXL's own parameters cannot name an Ethernet device, and give way to this variable anyway.
    with variable("UCX_NET_DEVICES", ",".join(network.devices)):
        return Agent("UCX", params)
