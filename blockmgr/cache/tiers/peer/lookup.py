"""Finding out which peers hold a request's blocks."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np

from blockmgr.cache.groups import Groups, Mask
from blockmgr.cache.tiers.base import at
from blockmgr.cache.tiers.peer.members import Fleet, Member
from blockmgr.cache.tiers.peer.messages import MAX_KEYS, Find, Locate

_FIRST_CANDIDATES = 2  # Of many holders, more than one is asked, since one may be frozen.
_SECONDS_PER_KEY = 2e-6


class PeerLookup:
    """Owns the answers to one lookup, which runs on the engine's loop. `offers` has the masks of each holder.

    The directory is asked about a key that is missing, and the managers that it names are asked about all of them.
    """

    def __init__(self, members: Fleet, keys: Sequence[list[bytes]], wanted: Sequence[Mask], patience: float) -> None:
        self.held = [~mask for mask in wanted]
        self.offers: dict[Member, list[Mask]] = {}
        self._members, self._keys = members, keys
        self._rows = [np.flatnonzero(mask)[: MAX_KEYS // len(wanted)] for mask in wanted]
        self._patience = patience + 2 * members.lag.seconds + _SECONDS_PER_KEY * sum(map(len, self._rows))
        self._asked: set[str] = {members.name}

    async def find_hit(self, groups: Groups) -> None:
        """Groups that need every block go first, since the hit ends at their first gap."""
        most = min(len(mask) * rule.stride for mask, rule in zip(self.held, groups.rules, strict=True))
        for group, (stride, reach) in sorted(enumerate(groups.rules), key=lambda each: each[1].reach is not None):
            if reach is None:
                most = min(most, stride * await self.find_prefix(group, most // stride))
            elif groups.hit(self.held) < most - most % groups.unit:
                await self.find_each(group, most // stride)

    async def find_prefix(self, group: int, count: int) -> int:
        """How many of a group's first `count` keys are held, up to the first that is not."""
        while (gaps := self._gaps(group, count)).size and await self._search(group, gaps[:1]):
            pass
        return int(gaps[0]) if gaps.size else count

    async def find_each(self, group: int, count: int) -> None:
        while (gaps := self._gaps(group, count)).size and await self._search(group, gaps):
            pass

    def _gaps(self, group: int, count: int) -> np.typing.NDArray[np.intp]:
        rows = self._rows[group]
        return rows[~self.held[group][rows] & (rows < count)]

    async def _search(self, group: int, rows: np.typing.NDArray[np.intp]) -> bool:
        """Whether any of these keys was found."""
        members, held, width = self._members, self.held[group], _FIRST_CANDIDATES
        candidates = list(await self._locate(b"".join(at(self._keys[group], rows.tolist()))) - self._asked)
        random.shuffle(candidates)
        while candidates and not held[rows].any():
            chosen, candidates, width = candidates[:width], candidates[width:], 8 * width
            packed = b"".join(
                b"".join(at(keys, own.tolist())) for keys, own in zip(self._keys, self._rows, strict=True)
            )
            find = Find(packed, list(map(len, self._rows)))
            calls = {members.call(name, find): name for name in chosen if members.usable(name, self._patience)}
            async for call, reply in members.replies(calls, self._patience, lambda: held[rows].all()):
                self._take(calls[call], np.frombuffer(reply, np.bool_))
            # One whose reply was not waited for may be asked again.
            self._asked.update(name for call, name in calls.items() if call.done())
        return bool(held[rows].any())

    async def _locate(self, keys: bytes) -> set[str]:
        """The managers that may hold some of these keys: all but those that each share of the directory excludes."""
        members, view = self._members, self._members.view
        shares, calls, share_of = list(view.shares(keys)), {}, {}
        for share, (nodes, fingerprints) in enumerate(shares):
            for node in [members.name] if members.name in nodes else nodes:
                if members.usable(node, self._patience):
                    calls[call := members.call(node, Locate(view.id, fingerprints.tobytes()))] = node
                    share_of[call] = share
        excluded: dict[int, set[str]] = {}
        async for call, located in members.replies(calls, self._patience, lambda: len(excluded) == len(shares)):
            excluded.setdefault(share_of[call], set()).update(located.excluded)
            for name, contact in located.possible:
                members.meet(name, contact)  # It may be newer than our listing.
        return members.others.keys() - (set.intersection(*excluded.values()) if len(excluded) == len(shares) else ())

    def _take(self, name: str, reply: Mask) -> None:
        if (member := self._members.others.get(name)) and len(reply) == sum(map(len, self._rows)) and reply.any():
            offers = self.offers[member] = list(map(np.zeros_like, self.held))
            for offer, held, rows in zip(offers, self.held, self._rows, strict=True):
                offer[rows], reply = reply[: len(rows)], reply[len(rows) :]
                held |= offer
