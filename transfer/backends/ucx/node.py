"""What an engine's connections share, in both directions."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from blockmgr.errors import TransferCancelledError, UnavailableError
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.storage import Kind
from blockmgr.runtime.threads import WorkerPool
from blockmgr.transfer.backends.ucx.channel import Channel
from blockmgr.transfer.backends.ucx.fabric import BrokenEndpointError, Fabric, Memory
from blockmgr.transfer.backends.ucx.loop import Loop
from blockmgr.transfer.backends.ucx.network import Locality, Network
from blockmgr.transfer.backends.ucx.window import Window, Windows
from blockmgr.transfer.resources import Resources

PROTOCOL = 1

_log = logging.getLogger(__name__)
_WORKERS = 4


class Node:
    def __init__(self, resources: Resources, network: Network, loop: Loop) -> None:
        self.resources = resources
        self.loop = loop
        self.network = network
        self.locality = Locality(network)
        self.fabric = Fabric(network, loop)
        self.windows = Windows(self.fabric, pinned_by_adapter=network.rdma)
        self.connections: set[Connection] = set()
        self.handlers = resources.pool("peer-handlers", _WORKERS)
        # UCX runs one READ at a time, so a second thread would only wait for it, when it could be digesting.
        self.reads = resources.pool("peer-reads", 1)
        self._host = resources.pool("peer-host", max(min(resources.host.threads, _WORKERS), 2))
        self._blocking = {kind: resources.pool(f"peer-{kind}", _WORKERS) for kind in (Kind.DISK, Kind.DEVICE)}
        self._registered: weakref.WeakKeyDictionary[object, Memory | None] = weakref.WeakKeyDictionary()

    def check_open(self) -> None:
        if self.resources.closed:
            raise TransferCancelledError("the engine was closed before the transfer ended")

    def lane(self, kind: Kind = Kind.SYSTEM) -> WorkerPool:
        """Work that waits for a disk or a stream has its own threads."""
        return self._blocking.get(kind, self._host)

    def registered(self, holder: object, spans: Callable[[], tuple[Ints, Ints]], device: int | None) -> Memory | None:
        """The holder's memory, registered once and for as long as it lives. None if UCX refuses it."""
        if holder not in self._registered:
            try:
                memory = self._registered[holder] = self.fabric.register(*spans(), device)
                weakref.finalize(holder, self.loop.soon, self.fabric.deregister, memory).atexit = False
            except UnavailableError as error:
                _log.warning("%s; this memory goes through staging", error)
                self._registered[holder] = None
        return self._registered[holder]


def merged(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """The union of address ranges, as sorted ranges that do not touch."""
    order = np.argsort(starts)
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    first = np.ones(len(starts), np.bool_)
    first[1:] = starts[1:] > ends[:-1]
    return starts[first], ends[np.roll(first, -1)]


class Connection:
    """Either end of a connection: its channel, its window and the other side's. It belongs to the loop's thread."""

    def __init__(self, node: Node, channel: Channel, name: str, nbytes: int) -> None:
        self.node = node
        self.channel = channel
        self.window: Window = node.windows.take(nbytes)
        self.remote = node.fabric.acquire(name)
        self.clean = False
        self.healthy = False
        self._theirs: tuple[int, Memory] | None = None
        self._users = 1
        node.connections.add(self)

    def describe(self) -> list[Any]:
        return [self.window.address, list(self.window.memory)]

    def learn(self, described: list[Any]) -> None:
        self._theirs = described[0], Memory(*described[1])

    async def load_window(self) -> tuple[int, Memory]:
        """UCX opens an endpoint only when bytes first move."""
        assert self._theirs is not None
        await self.node.fabric.load(self.remote, self._theirs[1])
        return self._theirs

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the window. A failure of NIXL ends the connection, and the next one opens a new endpoint."""
        self.channel.check()
        self._users += 1
        try:
            yield
        except BrokenEndpointError as error:
            self.healthy = False
            self.channel.end(str(error))
            self.channel.check()
        finally:
            self.let_go()

    async def write(self, lane: WorkerPool, offset: int, nbytes: int, fill: Callable[[], Any]) -> Any:
        """Fill a piece of our window on the lane, and WRITE it into the other side's."""
        if self.window.shared:
            return await self.node.loop.on(lane, fill)
        address, memory = await self.load_window()
        size = np.array([nbytes])
        ours = self.window.memory.descriptors(np.array([self.window.address + offset]), size)
        theirs = memory.descriptors(np.array([address + offset]), size)
        return await self.node.fabric.move(lane, self.remote, (ours, theirs), nbytes, write=True, first=fill)

    def let_go(self) -> None:
        self._users -= 1
        if not self._users:
            self.node.connections.discard(self)
            self.node.windows.give_back(self.window, clean=self.clean)
            self.node.fabric.release(self.remote, broken=not self.healthy)

    def close(self, why: str, *, leaving: bool = False) -> None:
        self.channel.end(why)
