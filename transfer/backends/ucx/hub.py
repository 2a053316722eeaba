"""What an engine exports and serves, and the peers that it has attached. Users see a part of it, as `Peers`."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np
from torch import Tensor

from blockmgr.errors import BlockmgrError, ConfigError, LayoutError, UnavailableError
from blockmgr.layouts import device as gpu
from blockmgr.layouts.config import LayoutConfig, first_difference, model_fields
from blockmgr.layouts.file import BlockFile
from blockmgr.layouts.layout import NeedsMemory, PhysicalLayout
from blockmgr.runtime import handle
from blockmgr.runtime.forks import keep_for_ever
from blockmgr.runtime.signals import uninterrupted
from blockmgr.transfer.backends.base import Backend
from blockmgr.transfer.backends.ucx.blob import (
    Contact,
    Offer,
    decode_contact,
    decode_offer,
    encode_contact,
    encode_offer,
)
from blockmgr.transfer.backends.ucx.blocks import RemoteCopy, RemoteStorage
from blockmgr.transfer.backends.ucx.exports import Grant, Notice, SharedBlocks, SharedTensors
from blockmgr.transfer.backends.ucx.link import new_socket
from blockmgr.transfer.backends.ucx.loop import Crew, Loop
from blockmgr.transfer.backends.ucx.network import Network
from blockmgr.transfer.backends.ucx.node import Node, merged
from blockmgr.transfer.backends.ucx.owner import Caller, Owner
from blockmgr.transfer.backends.ucx.peer import Peer
from blockmgr.transfer.job import Job
from blockmgr.transfer.region import Region
from blockmgr.transfer.request import BlockIds, block_ids
from blockmgr.transfer.resources import Resources

if TYPE_CHECKING:
    from blockmgr.transfer.backends.ucx.public import Export

P = ParamSpec("P")
Revocable = TypeVar("Revocable", bound="Grant | Export")

_FAREWELL_SECONDS = 0.5

_hubs: weakref.WeakSet[Hub] = weakref.WeakSet()


def _leave_hubs_to_the_parent() -> None:
    """Freeing one would run its coroutines' clean-up, on an epoll set that the parent still uses."""
    for hub in _hubs:
        keep_for_ever(hub)


os.register_at_fork(after_in_child=_leave_hubs_to_the_parent)


def granting(offer: Callable[P, Revocable]) -> Callable[P, Revocable]:
    """A caller whom Ctrl-C robs of an export could not revoke it."""
    return uninterrupted(offer, undo=lambda export: export.revoke())


class Hub(Backend):
    """Many threads may call it, and nothing here waits for a peer. `metadata` lets another engine `connect`."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        if why := resources.capabilities.why_not("UCX"):
            raise UnavailableError(f"peers need NIXL's UCX backend, which cannot run: {why}")
        network = Network.choose(resources.net_device)
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(new_socket(network.host))
            listener.bind((network.host, 0))
            listener.listen(1024)
            self._loop = Loop()
            undo.callback(self._loop.close, lambda: asyncio.sleep(0), time.monotonic() + 5)
            self._node = Node(resources, network, self._loop)
            undo.pop_all()
        self._owner = Owner(self._node, listener)
        self._contact = Contact(self._node.fabric.name, network.host, listener.getsockname()[1])
        self.name, self.endpoint = self._contact.name, self._contact.endpoint
        self.metadata = encode_contact(self._contact)
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._peers: weakref.WeakValueDictionary[str, Peer] = weakref.WeakValueDictionary()
        self._memories: weakref.WeakKeyDictionary[PhysicalLayout, int] = weakref.WeakKeyDictionary()
        self._plain: weakref.WeakKeyDictionary[PhysicalLayout, int] = weakref.WeakKeyDictionary()
        self._listening: asyncio.Task[None] | None = None
        self._loop.soon(self._listen)
        _hubs.add(self)

    @property
    def _running(self) -> bool:
        """A closed engine, or a forked child's copy of one, has nothing to give back, and its locks may be held."""
        resources = self._node.resources
        return not resources.closed and resources._pid == os.getpid()

    def _listen(self) -> None:
        self._listening = self._loop.spawn(self._owner.listen())

    @uninterrupted
    def export(self, layout: PhysicalLayout) -> bytes:
        """The blob of the whole layout, the same each time until it is revoked."""
        _check_local(layout)
        layout._check_usable()
        with self._lock:
            export = self._owner.exports.get(self._plain.get(layout, 0)) or self.share(layout)
            self._plain[layout] = export.id
            return export.blob

    @granting
    def share(
        self, layout: PhysicalLayout, *, writable: bool = True, on_transfer: Callable[[Notice], object] | None = None
    ) -> Grant:
        _check_local(layout)
        return self._offer(layout, None, writable, on_transfer)

    @granting
    def lease(
        self,
        layout: PhysicalLayout,
        blocks: BlockIds,
        *,
        seconds: float = 30,
        writable: bool = False,
        holder: Caller | None = None,
        on_transfer: Callable[[Notice], object] | None = None,
    ) -> Grant:
        """The holder is the peer that attaches the blob, or the `holder` that a handler was called by."""
        _check_local(layout)
        limit = handle.seconds(seconds, "seconds")
        allowed = np.unique(block_ids(blocks, layout.config.num_blocks, "leased"))
        lease = self._offer(layout, allowed, writable, on_transfer)

        def watch() -> None:
            timer = self._loop.raw.call_later(limit, lease.end, "expired")
            lease.ended.add_done_callback(lambda _: self._loop.soon(timer.cancel))
            if holder is not None:
                holder.hold(lease)

        self._loop.soon(watch)
        return lease

    def _offer(
        self, layout: PhysicalLayout, allowed: Any, writable: bool, on_transfer: Callable[[Notice], object] | None
    ) -> Grant:
        self._node.resources.check_open()  # Before the lock, which a fork may have copied while it was held.
        layout._check_usable()
        if on_transfer is not None and not callable(on_transfer):
            raise ConfigError(f"on_transfer is {on_transfer!r:.80}; pass a function that takes a Notice")
        writable = bool(writable) and not (isinstance(layout._storage, BlockFile) and layout._storage.read_only)
        with self._lock:
            id = next(self._ids)
            memory = self._memories.setdefault(layout, id)
        flags = writable, allowed is not None, on_transfer is not None
        blob = encode_offer(Offer(self._contact, id, memory, layout.kind, layout._geometry, *flags))
        return self._add(id, SharedBlocks(layout, allowed, writable, on_transfer), blob)

    @granting
    def share_tensors(self, tensors: Iterable[Tensor]) -> Grant:
        """Let peers read boxes of these tensors, which are all on the host or all on one GPU."""
        kept = tuple(tensor.detach() for tensor in tensors if tensor.numel())
        if len(devices := {gpu.device_of(tensor) for tensor in kept}) > 1:
            raise LayoutError("the tensors are on several devices; share those of each on their own")
        starts = np.array([tensor.data_ptr() for tensor in kept], np.int64)
        ends = starts + np.array([_reach(tensor) for tensor in kept], np.int64)
        shared = SharedTensors(kept, starts.tolist(), *merged(starts, ends), next(iter(devices), None))
        return self._add(next(self._ids), shared, b"")

    def _add(self, id: int, shared: SharedBlocks | SharedTensors, blob: bytes) -> Grant:
        exports = self._owner.exports
        with self._lock:
            self._node.resources.check_open()
            export = exports[id] = Grant(id, shared, blob, lambda id: exports.pop(id, None))
        return export

    @uninterrupted
    def revoke(self, layout: PhysicalLayout) -> None:
        _check_local(layout)
        for export in list(self._owner.exports.values()):
            if isinstance(shared := export.shared, SharedBlocks) and shared.layout is layout:
                export.revoke()

    def serve(self, topic: str, handler: Callable[[Any, Caller], Any] | None) -> None:
        """Answer `Peer.call(topic, message)` with `handler(message, caller)`, which may be a handle of the reply."""
        if handler is None:
            self._owner.handlers.pop(topic, None)
        else:
            self._owner.handlers[topic] = handler

    def connect(self, metadata: bytes) -> Peer:
        """The engine whose `metadata` this is."""
        return self._peer(decode_contact(metadata))

    def _peer(self, contact: Contact) -> Peer:
        self._node.resources.check_open()
        with self._lock:
            if (peer := self._peers.get(contact.name)) is None:
                peer = self._peers[contact.name] = Peer(self._node, contact)
            return peer

    @uninterrupted
    def attach(self, blob: bytes, *, like: PhysicalLayout | LayoutConfig | None = None) -> PhysicalLayout:
        offer = decode_offer(blob)
        if like is not None:
            _check_match(offer, like.config if isinstance(like, PhysicalLayout) else like)
        storage = RemoteStorage(self._peer(offer.owner), offer)
        self._loop.start(lambda: self._tell(storage, "claim" if offer.leased else None))
        return PhysicalLayout(offer.geometry, storage)

    @uninterrupted
    def release(self, remote: PhysicalLayout) -> None:
        storage = _remote(remote)
        if storage.offer.leased and self._running:
            with contextlib.suppress(BlockmgrError):  # The engine has begun to close.
                self._loop.start(lambda: self._tell(storage, "release"))

    async def _tell(self, storage: RemoteStorage, verb: str | None) -> None:
        if verb is not None:
            storage.peer.owe_news()
        earlier = list(filter(None, storage.transfers)) if verb == "release" else []
        link = await storage.peer.connected(Crew(self._loop))
        if earlier:
            await asyncio.wait(earlier)
        if verb is not None:
            link.channel.tell(verb, storage.offer.export)

    @uninterrupted
    def remove(self, peer: Peer | PhysicalLayout) -> None:
        """The peer is given as itself or as one of its layouts."""
        if not isinstance(peer, Peer):
            peer = _remote(peer).peer
        if not self._running:
            return
        with self._lock:
            if self._peers.get(peer.name) is peer:
                del self._peers[peer.name]
            self._loop.soon(lambda: self._loop.spawn(peer.remove(_FAREWELL_SECONDS)))

    def probe(self, shaped: NeedsMemory, device: int) -> tuple[PhysicalLayout, PhysicalLayout]:
        return shaped.allocate_system().build(), self.attach(self.export(shaped.allocate_system().build()))

    def submit(self, job: Job) -> None:
        self._loop.start(RemoteCopy(self._node, job, self._memories).run)

    def close(self, deadline: float) -> None:
        self._loop.close(lambda: self._shut_down(deadline), deadline)

    async def _shut_down(self, deadline: float) -> None:
        async def drain(seconds: float) -> None:
            if others := self._loop.tasks - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=seconds)

        if self._listening is not None:
            self._listening.cancel()
        await drain(_FAREWELL_SECONDS)  # For notices and releases that are on their way out.
        with self._lock:
            exports = list(self._owner.exports.values())
        for export in exports:
            export.revoke()
        for caller in list(self._owner.callers):
            caller._channel.end("was left when the engine closed")
        for connection in list(self._node.connections):
            connection.close("was left when the engine closed", leaving=True)
        await drain((deadline - time.monotonic()) / 2)
        for task in self._loop.tasks - {asyncio.current_task()}:
            task.cancel()
        await drain(_FAREWELL_SECONDS)
        self._owner.handlers.clear()
        self._node.windows.close()
        self._node.fabric.close(deadline)


def _check_local(layout: PhysicalLayout) -> None:
    if not isinstance(layout, PhysicalLayout) or isinstance(layout._storage, RemoteStorage):
        raise LayoutError(
            f"{layout!r:.120} cannot be exported or revoked; pass a layout of this process, or hand on a peer's blob"
        )


def _remote(layout: PhysicalLayout) -> RemoteStorage:
    if not isinstance(layout, PhysicalLayout) or not isinstance(layout._storage, RemoteStorage):
        raise LayoutError(f"{layout!r:.120} is not a peer's; pass what attach returned")
    return layout._storage


def _check_match(offer: Offer, ours: LayoutConfig) -> None:
    if not isinstance(ours, LayoutConfig):
        raise LayoutError(f"like is {ours!r:.80}; pass a layout or its config")
    theirs, who = offer.geometry.config, f"the peer at {offer.owner.endpoint}"
    if difference := first_difference(model_fields(theirs), model_fields(ours)):
        name, there, here = difference
        raise LayoutError(f"{who} has {name} {there} and this side {here}; both must hold the same model's blocks")
    if not Region.of(theirs).meet(Region.of(ours)).parts:
        raise LayoutError(f"{who} holds {Region.of(theirs)} and this side {Region.of(ours)}; they share nothing")


def _reach(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
