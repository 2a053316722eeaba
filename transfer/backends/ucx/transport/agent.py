"""The NIXL agent, its endpoints, and its requests, which nothing can cancel."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from blockmgr.errors import CapacityError, PeerError
from blockmgr.runtime import rpc
from blockmgr.runtime.forks import keep_for_ever, skip_destructors_in_children
from blockmgr.runtime.rpc.loop import resolve
from blockmgr.runtime.threads import WorkerPool, join, start_thread
from blockmgr.transfer.backends.nixl import Agent, bindings, variable
from blockmgr.transfer.backends.ucx.transport.network import Network
from blockmgr.transfer.backends.ucx.transport.registration import (
    BlockRuns,
    DescriptorLists,
    RegisteredMemory,
    Registrations,
)

_log = logging.getLogger(__name__)
_MAX_PARKED = 64
_START_DESCRIPTORS, _START_THREADS = 48, 3
_SHORTEST_PAUSE, _WATCH_SECONDS = 50e-6, 0.1


@dataclass(eq=False)
class UcxEndpoint:
    """A peer's agent, loaded under an `alias`, so that a new endpoint can open while a broken one drains.

    READs with a GPU at either end have an endpoint of their own, since a trial that fails breaks it.
    """

    name: str
    for_gpus: bool
    alias: str
    loaded: set[int] = field(default_factory=set)
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)
    reads: set[asyncio.Future[Any]] = field(default_factory=set)
    users: int = 0
    since: float = 0  # When its oldest pending request became that.
    rate: float = 0  # In bytes a second, as last seen.


class UcxConnection(rpc.Connection):
    """Either end of a connection to the engine `name`, whose endpoint it gives up as it closes. For the loop's thread.

    If that engine `lives_on`, the endpoint is kept for its return.
    """

    def __init__(self, transport: UcxTransport, end: socket.socket | tuple[str, int], who: str, name: str = "") -> None:
        super().__init__(transport.loop, end, who)
        self.name, self.lives_on = name, False
        self.on_close(lambda: transport.park(self.name) if self.lives_on else transport.forget(self.name))


@dataclass
class UcxRequest:
    """A READ, or with a `pool` a WRITE, which runs `first` there. Once it is posted, the poller's thread owns it.

    `runs` is called as it is posted, with what `first` returned. A worker calls `then` once it has succeeded.
    """

    src: RegisteredMemory
    dst: RegisteredMemory
    runs: Callable[[Any], BlockRuns]
    pool: WorkerPool | None = None
    first: Callable[[], Any] = lambda: None
    then: Callable[[], Any] | None = None
    is_trial: bool = False  # Its failure leaves the connection open.
    ended: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    handle: Any = None
    result: object = None
    nbytes: int = 0
    cpu_seconds: float = 0  # Of posting it.


class _BrokenEndpointError(PeerError):
    """NIXL failed, so the connection that uses this endpoint must end."""


class UcxTransport:
    """Owns the NIXL agent, its endpoints, and a thread that polls its requests. It is called on the loop's thread."""

    def __init__(self, network: Network, loop: rpc.EventLoop, reader: WorkerPool, registrar: WorkerPool) -> None:
        self.loop = loop
        self._agent = _start_agent(network)
        self.name = self._agent.name
        self._reader = reader
        self._serials = itertools.count(1)
        self.registrations = Registrations(self._agent, network, loop, registrar)
        self._lists = DescriptorLists()
        self._endpoints: dict[tuple[str, bool], UcxEndpoint] = {}
        self._parked: deque[str] = deque()
        self._pending: dict[UcxEndpoint, deque[UcxRequest]] = {}
        self._unfinished = 0
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._poller = start_thread("ucx", self._poll)

    def park(self, name: str) -> None:
        """The peer has disconnected but lives on. The endpoints of the last few such peers are kept for their return.

        NIXL frees an endpoint's socket only when its peer dies, so each one that is closed and opened again leaks.
        That is also why the endpoint of a connected peer is never closed to make room.
        """
        if self._endpoints.keys() & {(name, False), (name, True)} and name not in self._parked:
            self._parked.append(name)
            if len(self._parked) > _MAX_PARKED:
                self.forget(self._parked.popleft())

    def forget(self, name: str) -> None:
        """Close the endpoint to a peer, once nothing uses it. The next transfer opens a new one."""
        for for_gpus in (False, True):
            if (endpoint := self._endpoints.pop((name, for_gpus), None)) is not None:
                self._invalidate_if_forgotten(endpoint)

    def _invalidate_if_forgotten(self, endpoint: UcxEndpoint) -> None:
        is_current = self._endpoints.get((endpoint.name, endpoint.for_gpus)) is endpoint
        if endpoint.loaded and not endpoint.users and not is_current:
            with contextlib.suppress(Exception):  # NIXL drops an agent by itself when a transfer finds it dead.
                self._agent.raw.invalidateRemoteMD(endpoint.alias)

    async def run(self, link: UcxConnection, request: UcxRequest, waiting: AbstractContextManager[None]) -> Any:
        """Return what `then` or else `first` did, once NIXL has let go. A failure of NIXL closes the connection.

        Inside `waiting` nothing is posted, so it may be cancelled. UCX opens the endpoint for the first request.
        """
        link.check()
        if (name := link.name) in self._parked:
            self._parked.remove(name)
        key = name, (request.src.device, request.dst.device) != (None, None)
        if (endpoint := self._endpoints.get(key)) is None:
            endpoint = self._endpoints[key] = UcxEndpoint(*key, self._alias(name))
        endpoint.users += 1
        self._unfinished += 1
        try:
            with waiting:
                async with endpoint.loading:
                    await self._load(endpoint, request.dst if request.pool else request.src)
                    if request.is_trial:  # It runs alone, for the same reason as a load.
                        if endpoint.reads:
                            await asyncio.wait(endpoint.reads)
                        self._reader.submit(lambda: self._post(endpoint, request))
                        return await request.ended
            (request.pool or self._reader).submit(lambda: self._post(endpoint, request))
            if request.pool is None:  # With no await since the load, so the next one sees it.
                endpoint.reads.add(request.ended)
            return await request.ended
        except _BrokenEndpointError as error:
            if request.is_trial:  # Those that wait for their turn go on under a new alias.
                with contextlib.suppress(Exception):
                    self._agent.raw.invalidateRemoteMD(endpoint.alias)
                endpoint.alias, endpoint.loaded = self._alias(name), set()
                raise
            if self._endpoints.get(key) is endpoint:
                self.forget(name)
            link.close(str(error))
            raise link.error() from None
        finally:
            if not request.ended.cancelled():  # Only closing cancels, and then the request stays unfinished.
                endpoint.reads.discard(request.ended)
                endpoint.users -= 1
                self._unfinished -= 1
                self._invalidate_if_forgotten(endpoint)

    def _alias(self, name: str) -> str:
        return f"peer-{next(self._serials)}".ljust(len(name), "-")

    async def _load(self, endpoint: UcxEndpoint, memory: RegisteredMemory) -> None:
        """Never beside a READ: if this fails, NIXL forgets the peer, and calls a READ ended that is still landing."""
        if memory.serial not in endpoint.loaded:
            if endpoint.reads:
                await asyncio.wait(endpoint.reads)
            metadata = memory.metadata.replace(endpoint.name.encode(), endpoint.alias.encode(), 1)
            try:
                self._agent.raw.loadRemoteMD(metadata)
            except Exception as error:
                raise _BrokenEndpointError(f"cannot be reached by UCX ({error})") from error
            endpoint.loaded.add(memory.serial)

    def _post(self, endpoint: UcxEndpoint, request: UcxRequest) -> None:
        try:
            request.result = request.first()
            runs = request.runs(request.result)
        except Exception as error:
            return self.loop.soon(resolve, request.ended, None, error)

        def post() -> Any:
            nixl, start = bindings(), time.thread_time()
            src, dst = self._lists.of(runs, request.src, request.dst)
            how = (nixl.NIXL_WRITE, src, dst) if request.pool else (nixl.NIXL_READ, dst, src)
            request.handle = self._agent.raw.createXferReq(*how, endpoint.alias)
            del src, dst, how
            status = self._agent.raw.postXferReq(request.handle, "")
            request.cpu_seconds = time.thread_time() - start
            return status

        if not self._ended(request, post) and not (request.then and self._watch(request)):
            request.nbytes = runs.nbytes
            with self._changed:
                if endpoint not in self._pending:
                    self._pending[endpoint], endpoint.since = deque(), time.monotonic()
                    self._changed.notify()
                self._pending[endpoint].append(request)

    def _watch(self, request: UcxRequest) -> bool:
        """Whether it ends soon. Beside a busy thread each look waits for the GIL, so one poller would be too slow."""
        start = time.monotonic()
        while not self._closed and (waited := time.monotonic() - start) < _WATCH_SECONDS:
            time.sleep(max(waited / 4, _SHORTEST_PAUSE))
            if self._ended(request):
                return True
        return False

    def _ended(self, request: UcxRequest, post: Callable[[], Any] | None = None) -> bool:
        """Post the request, or ask about it. One that has ended is freed, and its caller told."""
        failure = None
        try:
            if (post() if post else self._agent.raw.getXferStatus(request.handle)) == bindings().NIXL_IN_PROG:
                return False
        except Exception as error:
            failure = _BrokenEndpointError(f"died, or UCX lost it ({error})")
        if request.handle is not None:
            with contextlib.suppress(Exception):
                self._agent.raw.releaseXferReq(request.handle)
        if failure or request.then is None:
            self.loop.soon(resolve, request.ended, request.result, failure)
        elif threading.current_thread() is not self._poller:
            self._follow(request.ended, request.then)
        else:
            self._reader.submit(partial(self._follow, request.ended, request.then))
        return True

    def _follow(self, ended: asyncio.Future[Any], then: Callable[[], object]) -> None:
        try:
            self.loop.soon(resolve, ended, then())
        except Exception as error:
            self.loop.soon(resolve, ended, None, error)

    def _poll(self) -> None:
        """UCX's own thread moves the bytes. Requests to one peer end in order, so only its oldest is asked about."""
        while True:
            with self._changed:
                if not self._closed:
                    self._changed.wait(min(map(self._pause, self._pending), default=None))
                if self._closed:
                    return
                queues = list(self._pending.items())
            for endpoint, queue in queues:
                moved, since = 0, endpoint.since
                while self._ended(queue[0]):
                    with self._changed:
                        moved, endpoint.since = moved + queue.popleft().nbytes, time.monotonic()
                        endpoint.rate = moved / max(endpoint.since - since, _SHORTEST_PAUSE)
                        if not queue:
                            del self._pending[endpoint]
                            break

    def _pause(self, endpoint: UcxEndpoint) -> float:
        """Each look contends with UCX's thread, so none comes before a request is half done at the link's last rate.

        Pauses also grow with the wait, so a stuck request is cheap.
        """
        waited = time.monotonic() - endpoint.since
        half = self._pending[endpoint][0].nbytes / endpoint.rate / 2 if endpoint.rate else 0
        return min(max(waited / 4, half - waited, _SHORTEST_PAUSE), 0.1)

    def close(self, deadline: float) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        join(self._poller, deadline)
        if self._unfinished:
            _log.warning("closed with %d UCX requests that a peer has not answered; they are kept", self._unfinished)
            keep_for_ever(self._agent.raw)
        self._agent.close()


def check_descriptors(count: int) -> None:
    """UCX does not survive running out: it aborts the process while it starts, and later stops listening for good."""
    try:
        with contextlib.ExitStack() as held:
            for _ in range(count):
                held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        raise CapacityError(f"UCX needs {count} free file descriptors ({error.strerror}); raise `ulimit -n`") from error


def _check_threads(count: int) -> None:
    """UCX aborts the process if it cannot start its own."""
    done, threads = threading.Event(), []
    try:
        for _ in range(count):
            threads.append(start_thread("ucx-trial", done.wait))
    finally:
        done.set()
        for thread in threads:
            thread.join()
            while os.path.exists(f"/proc/self/task/{thread.native_id}"):  # It counts until the kernel has let it go.
                time.sleep(1e-4)


def _start_agent(network: Network) -> Agent:
    check_descriptors(_START_DESCRIPTORS)
    _check_threads(_START_THREADS)
    network.check_locked_memory()
    if network.rdma:  # With an adapter open, they crash.
        skip_destructors_in_children()
    # NIXL's own parameters give way to UCX's variables, and cannot hold a list.
    with contextlib.ExitStack() as meanwhile:
        for name, value in network.variables().items():
            meanwhile.enter_context(variable(name, value))
        # A mutex, since a thread that spins on UCX's lock would take the core that a kernel needs.
        # Left to itself, UCX READs by CUDA IPC only on a machine that has NVLink.
        config = "USE_MT_MUTEX=y,CUDA_IPC_ENABLE_GET_ZCOPY=on" + ",TCP_CONN_NB=y" * (not network.rdma)
        return Agent("UCX", {"engine_config": config})
