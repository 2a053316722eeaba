"""Finding out which peers hold a request's blocks."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Sequence

import numpy as np

from blockmgr.cache.groups import Groups, Mask
from blockmgr.cache.tiers.base import at
from blockmgr.cache.tiers.peer.members import Fleet, Member
from blockmgr.cache.tiers.peer.messages import MAX_KEYS, Find, Locate, Located

_FIRST_CANDIDATES = 2  # Of many holders, more than one is asked, since one may be frozen.
_SECONDS_PER_KEY = 2e-6


class PeerLookup:
    """Owns the answers to one lookup, which runs on the engine's loop. `offers` has the masks of each holder.

    The directory is asked about a key that is missing, and the managers that it names are asked about all of them.
    """

    def __init__(self, fleet: Fleet, keys: Sequence[list[bytes]], wanted: Sequence[Mask]) -> None:
        self.held = [~mask for mask in wanted]
        self.offers: dict[Member, list[Mask]] = {}
        self._fleet, self._keys = fleet, keys
        self._rows = [np.flatnonzero(mask)[: MAX_KEYS // len(wanted)] for mask in wanted]
        self._extra_seconds = _SECONDS_PER_KEY * sum(map(len, self._rows))
        self._answered = {fleet.own.name}

    async def find_hit(self, groups: Groups) -> None:
        """Groups that need every block go first, since the hit ends at their first gap."""
        most = min(len(mask) * rule.stride for mask, rule in zip(self.held, groups.rules, strict=True))
        for group, (stride, reach) in sorted(enumerate(groups.rules), key=lambda each: each[1].reach is not None):
            if reach is None:
                most = min(most, stride * await self.find(group, most // stride, prefix=True))
            elif groups.hit(self.held) < most - most % groups.unit:
                await self.find(group, most // stride, prefix=False)

    async def find(self, group: int, count: int, *, prefix: bool) -> int:
        """Look for a group's first `count` keys, and give the first gap. With `prefix`, the search ends there."""
        rows = self._rows[group][self._rows[group] < count]
        while (gaps := rows[~self.held[group][rows]]).size and await self._search(group, gaps[:1] if prefix else gaps):
            pass
        return int(gaps[0]) if gaps.size else count

    async def _search(self, group: int, rows: np.typing.NDArray[np.intp]) -> bool:
        """Whether any of these keys was found."""
        held, width = self.held[group], _FIRST_CANDIDATES
        skipped = await self._excluded(b"".join(at(self._keys[group], rows.tolist()))) | self._answered
        candidates = [each for name, each in self._fleet.members.items() if name not in skipped and each.usable]
        random.shuffle(candidates)
        while candidates and not held[rows].any():
            chosen, candidates, width = candidates[:width], candidates[width:], 8 * width
            packed = (b"".join(at(keys, own.tolist())) for keys, own in zip(self._keys, self._rows, strict=True))
            find = Find(b"".join(packed), list(map(len, self._rows)))
            calls = {member.call(find, self._extra_seconds): member for member in chosen if member.usable}
            while calls and not held[rows].all():
                for call in (await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED))[0]:
                    self._take(calls.pop(call), np.frombuffer(call.result() or b"", np.bool_))
        return bool(held[rows].any())

    async def _excluded(self, keys: bytes) -> set[str]:
        """The managers that have none of these keys, as each share of the directory that they fall in says."""
        fleet, view, shares, excluded = self._fleet, self._fleet.view, [], []
        for names, fingerprints in view.shares(keys):
            locate, nodes = Locate(view.id, fingerprints.tobytes()), map(fleet.members.get, names)
            shares.append([node.call(locate, self._extra_seconds) for node in nodes if node and node.usable])
        for calls in shares:
            located = await _first_answer(calls)
            excluded.append(set(located.excluded))
            for name, contact in located.possible:
                fleet.meet(name, contact, listed=False)  # It may be newer than our listing, or have left.
        return set.intersection(*excluded)

    def _take(self, member: Member, reply: Mask) -> None:
        self._answered.add(member.name)
        if len(reply) == sum(map(len, self._rows)) and reply.any():
            offers = self.offers[member] = list(map(np.zeros_like, self.held))
            for offer, held, rows in zip(offers, self.held, self._rows, strict=True):
                offer[rows], reply = reply[: len(rows)], reply[len(rows) :]
                held |= offer


async def _first_answer(calls: list[asyncio.Future[Located | None]]) -> Located:
    for call in asyncio.as_completed(calls):
        if (located := await call) is not None:
            return located
    return Located([], [])
