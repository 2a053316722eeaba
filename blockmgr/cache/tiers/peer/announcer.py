"""Keeping the directory right about this manager's blocks."""

from __future__ import annotations

import asyncio
import time
from functools import partial

from blockmgr.cache.keys import KEY_BYTES
from blockmgr.cache.tiers.base import TierContext
from blockmgr.cache.tiers.peer.directory import DirectoryView
from blockmgr.cache.tiers.peer.members import Fleet
from blockmgr.cache.tiers.peer.messages import MAX_FINGERPRINTS, Announce
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import RELEASE_SECONDS
from blockmgr.runtime.threads import WorkerPool

_FROZEN_SECONDS = 5.0
_FEWEST_TO_REPLACE = 4096
_PIECE = 1 << 15


class Announcer:
    """Owns what the directory has been told, and a thread that lists all keys. It belongs to the engine's loop.

    New keys are announced as they are stored. A node gets the complete set when it lacks it, and each time that a
    quarter as many keys have been added, which rids it of those that were evicted.
    """

    def __init__(self, context: TierContext, members: Fleet, loop: rpc.EventLoop) -> None:
        self._context, self._members, self._loop = context, members, loop
        self._lister = WorkerPool("cache-keys", 1)
        self._lister.start()
        self._latest: dict[str, asyncio.Future[bool | None]] = {}
        self._outdated: set[str] = set()
        self._meanwhile: list[bytes] | None = None  # While the complete set is being listed.
        self._allowance = _FEWEST_TO_REPLACE
        self._listed_from: object = None

    def announce(self, keys: bytes) -> None:
        if self._meanwhile is not None:
            self._meanwhile.append(keys)
        for node, fingerprints in self._members.view.by_node(keys).items():
            self._send(node, fingerprints)
        self._allowance -= len(keys) // KEY_BYTES
        if self._allowance < 0 and self._meanwhile is None:
            self._replace(self._members.view.nodes)

    def greet(self) -> None:
        """Have each node say whether it lacks the complete set. That also tells it that this manager is there."""
        nodes = self._members.view.nodes
        self._latest = {node: call for node, call in self._latest.items() if node in nodes}
        for node in nodes:
            self._send(node, b"")
        if self._listed_from not in (None, self._sources()):
            self._replace(nodes)

    async def settle(self, patience: float) -> None:
        """Wait until the nodes have all that was sent, but not for one that has been silent for that long."""
        sent = [call for node, call in self._latest.items() if not call.done() and self._members.usable(node, patience)]
        if sent:
            await asyncio.wait(sent, timeout=patience)

    def close(self) -> None:
        """From any other thread."""
        self._lister.close(time.monotonic() + RELEASE_SECONDS)

    def _send(self, node: str, fingerprints: bytes, *, complete: bool = False) -> None:
        members, view = self._members, self._members.view.id
        if (member := members.others.get(node)) and not member.responds_within(_FROZEN_SECONDS):
            if self._latest.pop(node, None) is not None:  # One last message, so that they do not pile up.
                member.call(members.retraction)
            return
        for at in range(0, len(fingerprints) or 1, 4 * MAX_FINGERPRINTS):
            part = fingerprints[at : at + 4 * MAX_FINGERPRINTS]
            call = members.call(node, Announce(members.name, members.contact, view, part, complete and not at))
            self._latest[node] = call
            call.add_done_callback(partial(self._answered, node))

    def _answered(self, node: str, call: asyncio.Future[bool | None]) -> None:
        if call.result() is False and self._latest.get(node) is call:
            self._replace([node])

    def _replace(self, nodes: list[str]) -> None:
        self._outdated.update(nodes)
        if self._meanwhile is None:
            self._meanwhile = []
            self._loop.spawn(self._send_complete_sets(self._meanwhile))

    async def _send_complete_sets(self, meanwhile: list[bytes]) -> None:
        view = None
        try:
            while view is not self._members.view:
                view = self._members.view
                sets = await self._loop.on(self._lister, self._list, view)
        finally:
            self._meanwhile, outdated, self._outdated = None, self._outdated, set()
        later = view.by_node(b"".join(meanwhile))
        for node in outdated.intersection(view.nodes):
            self._send(node, sets.get(node, b"") + later.get(node, b""), complete=True)
        if outdated.issuperset(view.nodes):
            count = sum(map(len, sets.values())) // (4 * min(len(view.nodes), 2))
            self._allowance = max(count // 4, _FEWEST_TO_REPLACE)

    def _list(self, view: DirectoryView) -> dict[str, bytes]:
        with self._context.lock:
            self._listed_from, groups = self._sources(), range(len(self._context.groups.layouts))
            held = [tier.held(group) for tier in self._context.local_tiers() for group in groups]
        # In pieces, which lets other threads run, and since joining takes 80 bytes for each item.
        pieces = [b"".join(keys[at : at + _PIECE]) for keys in held for at in range(0, len(keys), _PIECE)]
        return view.by_node(b"".join(pieces))

    def _sources(self) -> object:
        """When this changes, blocks can have come back without a store."""
        with self._context.lock:
            return [tier.name for tier in self._context.local_tiers()], self._context.options.naming()
