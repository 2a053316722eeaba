"""Answering peers: what is held here, and leases that keep blocks in place while a peer reads them."""

from __future__ import annotations

import asyncio
import time
from itertools import islice

import numpy as np

from blockmgr.cache.keys import unpack_keys
from blockmgr.cache.tiers.base import Pin, Selector, TierContext, at
from blockmgr.cache.tiers.peer.messages import Find, Forget, LeaseBlocks, RemoteLease, ReportCorrupt, respelled
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import RELEASE_SECONDS, TransferHandle
from blockmgr.runtime.threads import WorkerPool
from blockmgr.transfer.backends.ucx import Lease, PeerService

_MAX_LEASE_SECONDS = 600.0


class PeerServer:
    """Owns the leases on this manager's blocks. Its handlers run on the engine's loop, and any thread may close it."""

    def __init__(self, context: TierContext, service: PeerService) -> None:
        self._context, self._service = context, service
        self._leases: set[Lease] = set()
        self._deleting = WorkerPool("cache-clear", 1)
        self._waiting: dict[int, TransferHandle[None]] = {}

    def find(self, message: Find, caller: rpc.Connection) -> bytes:
        following, masks = iter(self._own(message.keys)), []
        for group, count in enumerate(message.counts):
            keys = list(islice(following, count))
            masks.append(mask := np.zeros(len(keys), np.bool_))
            with self._context.lock:
                for tier in self._context.local_tiers():
                    mask |= tier.contains(group, keys)
        return b"".join(mask.tobytes() for mask in masks)

    def lease(self, message: LeaseBlocks, caller: rpc.Connection) -> list[RemoteLease]:
        """Each key is leased from the first tier that has it."""
        keys, leases = self._own(message.keys), []
        left = np.arange(len(keys))
        with self._context.lock:
            for tier in self._context.local_tiers():
                pin = tier.pin(message.group, at(keys, left.tolist()))
                if pin.rows and pin.blocks is not None:
                    leases.append(self._lease(tier.name, left[list(pin.rows)].tolist(), pin, message.seconds, caller))
                    left = np.delete(left, list(pin.rows))
                else:
                    pin.release()
                tier.touch(message.group, keys)
        return leases

    def discard(self, message: ReportCorrupt, caller: rpc.Connection) -> None:
        keys = self._own(message.keys)
        with self._context.lock:
            for tier in self._context.local_tiers():
                if tier.name == message.tier:
                    tier.stats.counts["corrupt_blocks"] += int(tier.contains(message.group, keys).sum())
                    tier.discard(message.group, keys)

    async def forget(self, message: Forget, caller: rpc.Connection) -> bool:
        """All ranks of an engine ask at once, so those that ask before a deletion begins share it."""

        def delete() -> None:
            with self._context.lock:
                del self._waiting[message.tenant]
            self._context.options.delete(Selector(tenant=message.tenant, local=True))

        with self._context.lock:
            if (deletion := self._waiting.get(message.tenant)) is None:
                deletion = self._waiting[message.tenant] = self._deleting.call(delete)
        await asyncio.shield(deletion)
        return True

    def close(self) -> None:
        self._deleting.close(time.monotonic() + RELEASE_SECONDS)
        for lease in self._leases.copy():
            lease.revoke()

    def _own(self, keys: bytes) -> list[bytes]:
        return unpack_keys(respelled(self._context.options.naming(), keys))

    def _lease(self, tier: str, rows: list[int], pin: Pin, seconds: float, caller: rpc.Connection) -> RemoteLease:
        def end(_: object) -> None:
            with self._context.lock:
                self._leases.discard(lease)
                pin.release()

        assert pin.blocks is not None and pin.labels is not None
        try:
            blocks = pin.blocks()
            lease = self._service.lease(
                blocks.layout, blocks.ids, seconds=min(seconds, _MAX_LEASE_SECONDS), holder=caller
            )
        except BaseException:
            pin.release()
            raise
        self._leases.add(lease)
        lease.ended.add_done_callback(end, released=True)
        digests, tags = (None if parts is None else parts.tobytes() for parts in (blocks.digests, blocks.tags))
        return RemoteLease(lease.id, lease.blob, tier, rows, blocks.ids, digests, tags, pin.labels().tobytes())
