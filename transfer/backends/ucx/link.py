"""The asking end of a connection. It alone hands out places in the two windows, so the owner never waits for room."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import socket
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import numpy as np

from blockmgr.errors import BlockmgrError, PeerError
from blockmgr.layouts.file import ALIGNMENT
from blockmgr.layouts.pages import memory_file
from blockmgr.transfer.backends.ucx import channel as channels
from blockmgr.transfer.backends.ucx.blob import Contact
from blockmgr.transfer.backends.ucx.channel import Channel, keep_from_forks
from blockmgr.transfer.backends.ucx.fabric import Memory
from blockmgr.transfer.backends.ucx.loop import Crew
from blockmgr.transfer.backends.ucx.node import PROTOCOL, Connection, Node
from blockmgr.transfer.backends.ucx.window import MAX_NETWORK_WINDOW_BYTES, MAX_WINDOW_BYTES, MIN_WINDOW_BYTES
from blockmgr.transfer.plan import Runs
from blockmgr.transfer.staging import Buffer

PIECES_IN_FLIGHT = 4

_LARGE_BYTES = 1 << 20
_TRIAL_BYTES = 2 << 20
_TRIAL_RUNS = 128


class Link(Connection):
    """`reach` is "CMA", "RDMA" or "TCP". From `break_even` bytes a run, reading in place costs less than packing."""

    def __init__(self, node: Node, sock: socket.socket, contact: Contact, on_end: Callable[[Link], None]) -> None:
        nearby = contact.host == node.network.host and not node.network.rdma
        nbytes = min(node.resources.staging.nbytes, MAX_WINDOW_BYTES if nearby else MAX_NETWORK_WINDOW_BYTES)
        nbytes = max(nbytes, MIN_WINDOW_BYTES)
        super().__init__(node, Channel(sock, f"the peer at {contact.endpoint}", self._ended), contact.name, nbytes)
        self.reach = "TCP"
        self.break_even: float | None = None
        self._on_end = on_end
        self._queue = asyncio.Lock()
        self._measuring = asyncio.Lock()
        self._room = asyncio.Event()
        self._in_ucx: list[Crew] = []
        self._written: set[int] = set()  # The addresses of the slots that either side may still write to.

    async def open(self, sock: socket.socket, contact: Contact) -> None:
        node, raw = self.node, self.node.loop.raw
        try:
            await asyncio.wait_for(raw.sock_connect(sock, (contact.host, contact.port)), channels.UNREACHABLE_SECONDS)
            await raw.create_connection(lambda: self.channel, sock=sock)
        except (OSError, asyncio.TimeoutError, asyncio.CancelledError) as error:
            sock.close()
            refused = isinstance(error, ConnectionRefusedError)
            self.channel.end("died or closed its engine" if refused else f"cannot be reached ({error!r})")
        try:
            hello = [PROTOCOL, contact.name, node.fabric.name, self.window.nbytes, self.describe()]
            window, locality = await self.channel.call("hello", hello)
            self.learn(window)
            self.reach = node.locality.reach(locality)
            if self.reach == "CMA" and not node.windows.pinned_by_adapter:
                await self._share_window()
        except (ValueError, TypeError, IndexError, OSError, BlockmgrError) as error:
            self.channel.end("refused the connection")
            if isinstance(error, BlockmgrError):
                raise
            raise PeerError(f"cannot connect to {self.channel.who}: {error!r}") from error

    async def _share_window(self) -> None:
        name = f"blockmgr-{uuid.uuid4().hex}"
        if (file := memory_file(name, self.window.nbytes)) is None:
            return
        with file:
            if await self.channel.call("share", [os.getpid(), file.fileno(), name]):
                self.channel.check()
                self.window.share(file.fileno())

    def _ended(self) -> None:
        self.clean = not self._written
        self._room.set()
        self._on_end(self)
        for crew in list(self._in_ucx):
            crew.abort(self.channel.error())
        self.let_go()

    def close(self, why: str, *, leaving: bool = False) -> None:
        idle = not self._written
        self.healthy = self.channel.why_ended is None
        self.channel.tell("bye", [idle, not leaving])
        self.channel.end(why)

    @contextlib.asynccontextmanager
    async def slot(self, crew: Crew, nbytes: int) -> AsyncIterator[Buffer]:
        """A place in both windows. Leave it only when the peer has answered, or the connection has ended."""
        with self.in_use():
            with crew.waiting():
                async with self._queue:
                    while (buffer := self.window.pool.try_take(nbytes)) is None:
                        self.channel.check()
                        self._room.clear()
                        await self._room.wait()
            try:
                self._written.add(buffer.address)
                if nbytes >= _LARGE_BYTES and self.window.has_small_pages(buffer):
                    await self.node.loop.on(self.node.lane(), self.window.enlarge_pages, buffer)
                yield buffer
            except asyncio.CancelledError:
                self.channel.end("was left when the engine closed")
                raise
            finally:
                self._written.discard(buffer.address)
                self._room.set()
                self.window.pool.give_back(buffer)

    async def fetch(self, buffer: Buffer, export: int, what: list[Any]) -> Any:
        """Have the owner pack something and WRITE it into this slot."""
        answer = await self.channel.call("fetch", [export, buffer.address - self.window.address, what])
        self._written.discard(buffer.address)  # Now, since a handle can end before its slot is given back.
        return answer

    @property
    def packing(self) -> str:
        return "shared memory" if self.window.shared else self.reach

    def can_read(self, *, on_gpu: bool, owner_digests: bool) -> bool:
        if owner_digests and self.window.shared:
            return False  # A READ and a digest on each side are three passes over the bytes, and packing is two.
        # On one machine UCX would reach a GPU's memory through TCP wherever CUDA IPC is missing.
        return self.reach == "RDMA" or (self.reach == "CMA" and not on_gpu)

    async def worth_reading(self, crew: Crew, run_bytes: float) -> bool:
        if run_bytes >= ALIGNMENT and self.break_even is None:
            with crew.waiting():
                await self._measuring.acquire()
            try:
                if self.break_even is None:
                    self.break_even = await self._measure(crew)
            finally:
                self._measuring.release()
        return run_bytes >= (math.inf if self.break_even is None else self.break_even)

    async def _measure(self, crew: Crew) -> float:
        """Packing costs about one more copy of a run, and reading in place one more descriptor."""
        async with self.slot(crew, 2 * _TRIAL_BYTES) as buffer:
            with self.in_ucx(crew):
                address, memory = await self.load_window()
            seconds = dict.fromkeys((1, _TRIAL_RUNS, 0), math.inf)
            for count in 3 * tuple(seconds):
                start = time.perf_counter()
                if count:
                    at = np.arange(count) * 2 * ALIGNMENT
                    runs = Runs(address + at, buffer.address + at, np.full(count, _TRIAL_RUNS * ALIGNMENT // count))
                    await self.read(crew, memory, self.window.memory, runs)
                else:
                    buffer.array[:_TRIAL_BYTES] = buffer.array[_TRIAL_BYTES:]
                seconds[count] = min(seconds[count], time.perf_counter() - start)
        descriptor = (seconds[_TRIAL_RUNS] - seconds[1]) / (_TRIAL_RUNS - 1)
        return max(descriptor / seconds[0] * _TRIAL_BYTES, ALIGNMENT)

    @contextlib.asynccontextmanager
    async def exposed(self, crew: Crew, export: int, spans: bytes = b"") -> AsyncIterator[Memory | None]:
        """The export's memory, which its owner keeps mapped meanwhile. None if it cannot be read in place.

        The owner checks that it holds the `spans` of tensors.
        """
        with self.in_use():
            reading = self.channel.ticket()
            try:
                with crew.waiting():
                    described = await self.channel.call("expose", [export, reading, spans])
                memory = None if described is None else Memory(*described)
                if memory is not None:
                    with crew.waiting(), self.in_ucx(crew):
                        await self.node.fabric.load(self.remote, memory)
                yield memory
            finally:
                self.channel.tell("cover", reading)

    @contextlib.contextmanager
    def in_ucx(self, crew: Crew) -> Iterator[None]:
        """UCX may wait for good on a link that is cut, so the end of the connection must reach the handle directly."""
        with self.in_use():
            self._in_ucx.append(crew)
            try:
                yield
            finally:
                self._in_ucx.remove(crew)

    async def read(self, crew: Crew, theirs: Memory, ours: Memory, runs: Runs) -> None:
        with self.in_ucx(crew):
            lists = ours.descriptors(runs.dst, runs.nbytes), theirs.descriptors(runs.src, runs.nbytes)
            await self.node.fabric.move(self.node.reads, self.remote, lists, int(runs.nbytes.sum()), write=False)


def new_socket(host: str) -> socket.socket:
    sock = keep_from_forks(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
    sock.setblocking(False)
    return sock
