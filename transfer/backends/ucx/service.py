"""The UCX backend: what an engine exports and serves, and the peers that it has attached."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from blockmgr import driver
from blockmgr.errors import ClosedError, ConfigError, LayoutError, UnavailableError
from blockmgr.layouts.config import LayoutConfig, first_difference, model_fields
from blockmgr.layouts.file import BlockFile
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.layout import NeedsMemory, PhysicalLayout
from blockmgr.layouts.storage import Kind
from blockmgr.runtime import handle, rpc
from blockmgr.runtime.handle import TransferHandle
from blockmgr.transfer.backends.base import Backend
from blockmgr.transfer.backends.ucx import blob, protocol
from blockmgr.transfer.backends.ucx.client.blocks import RemoteCopy, RemoteStorage
from blockmgr.transfer.backends.ucx.client.peer import Peer
from blockmgr.transfer.backends.ucx.server.leases import Lease
from blockmgr.transfer.backends.ucx.server.memory import Notice, SharedBlocks, SharedMemory, SharedTensors
from blockmgr.transfer.backends.ucx.server.server import Server, ServerConnection
from blockmgr.transfer.backends.ucx.transport.context import PeerContext
from blockmgr.transfer.backends.ucx.transport.network import Network
from blockmgr.transfer.backends.ucx.transport.registration import HeldMemory
from blockmgr.transfer.job import Job
from blockmgr.transfer.region import Region
from blockmgr.transfer.request import BlockIds, block_ids
from blockmgr.transfer.resources import Resources

M = TypeVar("M")

OnTransfer = Callable[[Notice], object] | None

_CLOSING = "was left when the engine closed"


class PeerService(Backend):
    """Owns the event loop, the server and the peers of one engine. Any thread may call it.

    No call waits for a peer. `metadata` lets another engine `connect`. Users see a part of it, as `Peers`.
    """

    plugin = "UCX"

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        if why := resources.capabilities.why_not("UCX"):
            raise UnavailableError(f"peers need NIXL's UCX backend, which cannot run: {why}")
        gpu = driver.active().worked_on()
        network = Network.choose(resources.net_device, None if gpu is None else gpu.bus_id)
        with contextlib.ExitStack() as undo:
            self.loop = rpc.EventLoop("peers")
            undo.callback(self.loop.close)
            self._context = PeerContext(resources, network, self.loop)
            undo.callback(self._context.close, 0)
            self._server = Server(self._context)
            undo.pop_all()
        self._contact = self._context.locality.contact(self._context.transport.name, int(self._server.where[1]))
        self.name, self.endpoint = self._contact.name, self._contact.endpoint
        self.metadata = blob.encode_contact(self._contact)
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._peers: weakref.WeakValueDictionary[str, Peer] = weakref.WeakValueDictionary()
        self._memories: weakref.WeakKeyDictionary[PhysicalLayout, int] = weakref.WeakKeyDictionary()
        self._exported: weakref.WeakKeyDictionary[PhysicalLayout, int] = weakref.WeakKeyDictionary()
        self._tensors: weakref.WeakValueDictionary[object, SharedTensors] = weakref.WeakValueDictionary()

    def probe(self, shaped: NeedsMemory, device: int) -> tuple[PhysicalLayout, PhysicalLayout]:
        return shaped.allocate_system().build(), self.attach(self.export(shaped.allocate_system().build()))

    def submit(self, job: Job) -> None:
        self.loop.start(RemoteCopy(self._context, job, self._memories).run)

    def warmup(self, layouts: Sequence[PhysicalLayout]) -> None:
        for layout in layouts:
            if layout.kind not in (Kind.DISK, Kind.REMOTE):
                self._register_ahead(HeldMemory.of(layout)).wait()

    def unregister(self, layout: PhysicalLayout) -> None:
        """Before other pages take the place of its own, with no copy in flight. The next use registers it again."""
        self._context.transport.registrations.end(HeldMemory.of(layout))

    def _register_ahead(self, holder: HeldMemory) -> TransferHandle[Any]:
        """Only an adapter or a GPU makes that slow."""
        context = self._context
        is_slow = context.network.rdma or holder.device is not None
        return context.transport.registrations.begin(holder) if is_slow else handle.finished(None)

    def memory_of(self, tensors: Iterable[Tensor]) -> SharedTensors:
        """These tensors, which are all on the host or all on one GPU. Those who use the same share one registration."""
        memory = SharedTensors(self.resources, tensors)
        with self._lock:
            self.resources.check_open()
            if (known := self._tensors.get(memory.place)) is not None and not known.moved:
                memory = known
            self._tensors[memory.place] = memory
        if len(memory.starts):
            self._register_ahead(memory.holder).wait()
        return memory

    def export(self, layout: PhysicalLayout) -> bytes:
        """The blob of the whole layout, the same each time until it is revoked."""
        _local(layout)._check_usable()
        with self._lock:
            lease = self._server.leases.get(self._exported.get(layout, 0)) or self.share(layout)
            self._exported[layout] = lease.id
            return lease.blob

    def share(
        self,
        layout: PhysicalLayout,
        allowed: Ints | None = None,
        *,
        writable: bool = True,
        on_transfer: OnTransfer = None,
    ) -> Lease:
        _local(layout)._check_usable()
        if on_transfer is not None:
            if not callable(on_transfer):
                raise ConfigError(f"on_transfer is {on_transfer!r:.80}; pass a function that takes a Notice")
            self._context.handlers.start()  # Or a shortage of threads would lose a notice.
        writable = bool(writable) and not (isinstance(layout._storage, BlockFile) and layout._storage.read_only)
        with self._lock:
            id = next(self._ids)
            memory = self._memories.setdefault(layout, id)
        if layout.kind is not Kind.DISK:
            self._register_ahead(HeldMemory.of(layout))
        flags = writable, allowed is not None, on_transfer is not None
        offer = blob.encode_offer(blob.Offer(self._contact, id, memory, layout.kind, layout._geometry, *flags))
        return self._add(id, SharedBlocks(self.resources, layout, allowed, writable, on_transfer), offer)

    def lease(
        self,
        layout: PhysicalLayout,
        blocks: BlockIds,
        *,
        seconds: float = 30,
        writable: bool = False,
        holder: rpc.Connection | None = None,
        on_transfer: OnTransfer = None,
    ) -> Lease:
        """The holder is the peer that attaches the blob, or the `holder` that a handler was called by."""
        allowed = np.unique(block_ids(blocks, _local(layout).config.num_blocks, "leased"))
        limit = handle.seconds(seconds, "seconds")
        return self._limit(self.share(layout, allowed, writable=writable, on_transfer=on_transfer), limit, holder)

    def promise(self, *, seconds: float, holder: rpc.Connection) -> Lease:
        """A lease with no memory of its own. Until it ends, the caller leaves alone whatever it stands for."""
        limit = handle.seconds(seconds, "seconds")
        return self._limit(self._add(next(self._ids), None), limit, holder)

    def share_tensors(self, tensors: Iterable[Tensor]) -> Lease:
        """Let peers read slices of these tensors, as they are at that time: no read waits for a GPU's stream."""
        return self._add(next(self._ids), self.memory_of(tensors))

    def _add(self, id: int, memory: SharedMemory | None, offer: bytes = b"") -> Lease:
        with self._lock:
            self.resources.check_open()
            return Lease(id, memory, offer, self._server.leases)

    def _limit(self, lease: Lease, seconds: float, holder: rpc.Connection | None) -> Lease:
        try:
            self.resources.timer.call_later(seconds, lambda: lease.end("expired"), unless=lease.completion)
        except BaseException:
            lease.revoke()
            raise
        if holder is not None:
            lease.hold(holder)
        return lease

    def revoke(self, layout: PhysicalLayout) -> None:
        _local(layout)
        for lease in self._server.leases.copy().values():
            if isinstance(memory := lease.memory, SharedBlocks) and memory.layout is layout:
                lease.revoke()

    def serve(
        self, kind: type[M], handler: Callable[[M, rpc.Connection], object], service: str = "", *, inline: bool = False
    ) -> None:
        """As `RpcServer.serve`. The handler runs on a worker, or with `inline` on the loop's thread."""
        self._server.serve(kind, handler, service, None if inline else self._context.handlers)

    def withdraw(self, service: str) -> None:
        self._server.withdraw(service)

    def shares_memory(self, connection: rpc.Connection) -> bool:
        """Whether the peer that called a handler runs on this machine, and can map our memory files."""
        return isinstance(connection, ServerConnection) and connection.shares_memory

    def connect(self, metadata: bytes) -> Peer:
        """The engine whose `metadata` this is."""
        return self._peer(blob.decode_contact(metadata))

    def _peer(self, contact: blob.Contact) -> Peer:
        with self._lock:
            self.resources.check_open()
            return self._peers.get(contact.name) or self._peers.setdefault(contact.name, Peer(self._context, contact))

    def attach(self, offered: bytes, *, like: PhysicalLayout | LayoutConfig | None = None) -> PhysicalLayout:
        offer = blob.decode_offer(offered)
        if like is not None:
            _check_match(offer, like.config if isinstance(like, PhysicalLayout) else like)
        peer = self._peer(offer.owner)
        self.loop.start(lambda: peer.tell(protocol.HoldLease(offer.export) if offer.leased else None))
        return PhysicalLayout(offer.geometry, RemoteStorage(peer, offer))

    def release(self, remote: PhysicalLayout) -> None:
        """Give back the lease that `remote` was attached from, after the copies that were started on it."""
        storage = _remote(remote)
        if storage.offer.leased:
            with contextlib.suppress(ClosedError):
                self.loop.start(lambda: storage.peer.tell(protocol.ReleaseLease(storage.offer.export), storage.copies))

    def remove(self, peer: Peer | PhysicalLayout) -> None:
        """The peer is given as itself or as one of its layouts."""
        gone = peer if isinstance(peer, Peer) else _remote(peer).peer
        with self._lock, contextlib.suppress(ClosedError):
            if self._peers.get(gone.name) is gone:
                del self._peers[gone.name]
            self.loop.start(lambda: gone.leave("was removed", lives_on=True))

    def close(self, deadline: float) -> None:
        async def shut_down() -> None:
            with self._lock:
                peers = list(self._peers.values())
            await asyncio.gather(*(peer.leave(_CLOSING, lives_on=False) for peer in peers))
            for lease in self._server.leases.copy().values():
                lease.revoke()
            self._server.close()
            await self.loop.drain(handle.RELEASE_SECONDS / 2)
            await self.loop.cancel_tasks()
            self._context.close(deadline)

        self.loop.close(shut_down, deadline)


def _local(layout: PhysicalLayout) -> PhysicalLayout:
    if not isinstance(layout, PhysicalLayout) or isinstance(layout._storage, RemoteStorage):
        raise LayoutError(
            f"{layout!r:.120} cannot be exported or revoked; pass a layout of this process, or hand on a peer's blob"
        )
    return layout


def _remote(layout: PhysicalLayout) -> RemoteStorage:
    if not isinstance(layout, PhysicalLayout) or not isinstance(layout._storage, RemoteStorage):
        raise LayoutError(f"{layout!r:.120} is not a peer's; pass what attach returned")
    return layout._storage


def _check_match(offer: blob.Offer, ours: LayoutConfig) -> None:
    if not isinstance(ours, LayoutConfig):
        raise LayoutError(f"like is {ours!r:.80}; pass a layout or its config")
    theirs, who = offer.geometry.config, f"the peer at {offer.owner.endpoint}"
    if difference := first_difference(model_fields(theirs), model_fields(ours)):
        name, there, here = difference
        raise LayoutError(f"{who} has {name} {there} and this side {here}; both must hold the same model's blocks")
    if not Region.of(theirs).meet(Region.of(ours)).parts:
        raise LayoutError(f"{who} holds {Region.of(theirs)} and this side {Region.of(ours)}; they share nothing")
