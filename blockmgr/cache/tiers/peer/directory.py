"""Who may hold which key, without asking everybody and without everybody hearing of each store.

The oldest managers share the work. One byte of a key chooses two of them, so that one frozen process delays no lookup.
They keep four other bytes, the key's fingerprint, for each holder. An answer can name a manager that lacks the key,
since evictions are not announced and fingerprints can be equal. It excludes only those whose keys are all known.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.tiers.peer.messages import Announce, Locate, Located
from blockmgr.runtime import rpc

Fingerprints: TypeAlias = NDArray[np.uint32]

DIRECTORY_NODES = 16

_KEY = np.dtype([("fingerprint", np.uint32), ("share", "u1"), ("rest", "V11")])
_MAX_UNSORTED = 512
_FEW = 8


class DirectoryView:
    """Which managers keep the directory, as one manager sees it. It never changes. Names sort by age."""

    def __init__(self, names: Iterable[str]) -> None:
        self.nodes = sorted(names)[:DIRECTORY_NODES]
        self.id = hashlib.sha256(" ".join(self.nodes).encode()).digest()[:8]

    def shares(self, keys: bytes) -> Iterator[tuple[list[str], Fingerprints]]:
        """The fingerprints of packed keys, in parts, each with the nodes that keep it."""
        fields = np.frombuffer(keys, _KEY)
        shares = fields["share"] % len(self.nodes)
        for share in np.flatnonzero(np.bincount(shares)).tolist():
            yield list({self.nodes[share], self.nodes[share - 1]}), fields["fingerprint"][shares == share]

    def by_node(self, keys: bytes) -> dict[str, bytes]:
        parts: dict[str, list[Fingerprints]] = {}
        for nodes, fingerprints in self.shares(keys):
            for node in nodes:
                parts.setdefault(node, []).append(fingerprints)
        return {node: np.sort(np.concatenate(each)).tobytes() for node, each in parts.items()}


class _AnnouncedKeys:
    """One manager's fingerprints, since it began to send them under `view` and on `connection`."""

    def __init__(self, message: Announce, connection: rpc.Connection) -> None:
        self.contact, self.view, self.connection = message.contact, message.view, connection
        self.begun, self.complete = message.step == "begin", False
        self.sorted: Fingerprints = np.empty(0, np.uint32)
        self.recent: set[int] = set()

    def add(self, fingerprints: Fingerprints) -> None:
        if len(self.recent) + len(fingerprints) <= _MAX_UNSORTED:
            self.recent.update(fingerprints.tolist())
        else:
            self.sorted = np.concatenate([self.sorted, fingerprints, np.fromiter(self.recent, np.uint32)])
            self.sorted.sort(kind="stable")  # This kind merges what is sorted already.
            self.recent = set()

    def has_any(self, wanted: Fingerprints, listed: list[int]) -> bool:
        if not self.recent.isdisjoint(listed):
            return True
        if not (count := len(own := self.sorted)):
            return False
        if len(listed) > _FEW:
            return bool((own.take(own.searchsorted(wanted), mode="clip") == wanted).any())
        # NumPy would let go of the GIL for each holder, and beside a busy thread that takes 5 ms to come back.
        items = own.data
        return any(items[bisect_left(items, each, 0, count - 1)] == each for each in listed)


class KeyDirectory:
    """Owns this manager's share of the directory. It belongs to the engine's loop."""

    def __init__(self) -> None:
        self._holders: dict[str, _AnnouncedKeys] = {}

    def announce(self, message: Announce, connection: rpc.Connection) -> bool:
        holder = self._holders.get(message.owner)
        # Announcements may have been lost with an earlier connection.
        if holder is None or message.step == "begin" or (holder.view, holder.connection) != (message.view, connection):
            holder = self._holders[message.owner] = _AnnouncedKeys(message, connection)
        if holder.begun:
            holder.add(np.frombuffer(message.fingerprints, np.uint32))
            holder.complete |= message.step == "end"
        return holder.begun

    def locate(self, message: Locate) -> Located:
        wanted = np.frombuffer(message.fingerprints, np.uint32)
        listed, found = wanted.tolist(), Located([], [])
        for name, holder in self._holders.items():
            if holder.connection.why_closed is not None:
                continue
            if holder.complete and holder.view == message.view and not holder.has_any(wanted, listed):
                found.excluded.append(name)
            else:
                found.possible.append((name, holder.contact))
        return found

    def forget(self, name: str) -> None:
        self._holders.pop(name, None)
