"""Keeping the directory right about this manager's blocks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from functools import partial

from blockmgr.cache.keys import KEY_BYTES
from blockmgr.cache.tiers.base import TierContext
from blockmgr.cache.tiers.peer.directory import DirectoryView
from blockmgr.cache.tiers.peer.members import Member, OwnFleet
from blockmgr.cache.tiers.peer.messages import MAX_FINGERPRINTS, Announce, Step, respelled
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import RELEASE_SECONDS
from blockmgr.runtime.threads import WorkerPool

_FEWEST_TO_REPLACE = 4096
_PIECE = 1 << 15


class Announcer:
    """Owns what the directory has been told, and a thread that lists all keys. It belongs to the engine's loop.

    New keys are announced as they are stored. The nodes get the complete set when one lacks it, and each time that a
    quarter as many keys have been added, which rids them of those that were evicted.
    """

    def __init__(self, context: TierContext, fleet: OwnFleet, loop: rpc.EventLoop) -> None:
        self._context, self._fleet, self._loop = context, fleet, loop
        self._lister = WorkerPool("cache-keys", 1)
        self._lister.start()
        self._nodes: dict[str, Member] = {}
        self._listing: asyncio.Task[None] | None = None
        self._added = self._listed = 0

    async def announce(self, keys: list[bytes]) -> None:
        """It ends when the nodes have the keys, but for those that are late."""
        self._added += len(keys)
        if self._added > max(self._listed // 4, _FEWEST_TO_REPLACE) and self._listing and self._listing.done():
            self.replace()
        await self._send(self._fleet.view.by_node(respelled(self._context.options.naming(), b"".join(keys))))

    async def greet(self) -> None:
        """Have each node say whether it lacks the complete set. That also tells it that this manager is there."""
        await self._signal(self._nodes, "add")

    def follow_fleet(self) -> None:
        """Turn to the members that are the oldest now."""
        fleet = self._fleet
        if (view := DirectoryView(fleet.members)).id != fleet.view.id:
            fleet.view = view
            # A former node that lives must not rely on announcements that will not come.
            self._signal(self._nodes.keys() - view.nodes, "begin")
            self._nodes = {} if fleet.alone else {name: fleet.members[name] for name in view.nodes}
            self.replace()

    def replace(self) -> None:
        """Start afresh. The nodes rule this manager out for no key until they have its complete set."""
        if self._listing is not None:
            self._listing.cancel()
        self._added, self._listing = 0, self._loop.spawn(self._send_complete_set()) if self._nodes else None
        self._signal(self._nodes, "begin")

    def close(self) -> None:
        """From any other thread."""
        self._lister.close(time.monotonic() + RELEASE_SECONDS)

    def _signal(self, nodes: Iterable[str], step: Step) -> asyncio.Future[list[bool | None]]:
        return self._send(dict.fromkeys(nodes, b""), step)

    def _send(self, shares: dict[str, bytes], step: Step = "add") -> asyncio.Future[list[bool | None]]:
        own, view, calls = self._fleet.own, self._fleet.view.id, []
        for name in shares.keys() & self._nodes.keys():
            for at in range(0, len(shares[name]) or 1, 4 * MAX_FINGERPRINTS):
                part = shares[name][at : at + 4 * MAX_FINGERPRINTS]
                calls.append(self._nodes[name].call(Announce(own.name, own.contact, view, part, step)))
                calls[-1].add_done_callback(partial(self._answered, self._listing))
        return asyncio.gather(*calls)

    def _answered(self, listing: object, call: asyncio.Future[bool | None]) -> None:
        if not call.cancelled() and call.result() is False and listing is self._listing:
            self.replace()

    async def _send_complete_set(self) -> None:
        self._listed, shares = await self._lister.call(self._list, self._fleet.view)
        self._send(shares)
        self._signal(self._nodes, "end")

    def _list(self, view: DirectoryView) -> tuple[int, dict[str, bytes]]:
        with self._context.lock:
            groups, naming = range(len(self._context.groups.layouts)), self._context.options.naming()
            held = [tier.held(group) for tier in self._context.tiers for group in groups]
        # In pieces, which lets other threads run, and since joining takes 80 bytes for each item.
        pieces = (b"".join(keys[at : at + _PIECE]) for keys in held for at in range(0, len(keys), _PIECE))
        packed = b"".join([respelled(naming, piece) for piece in pieces])
        return len(packed) // KEY_BYTES, view.by_node(packed)
