"""Finding out which peers hold a request's blocks."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from itertools import pairwise

import numpy as np

from blockmgr.cache.groups import Groups, Mask
from blockmgr.cache.naming import Naming
from blockmgr.cache.shards import tiling
from blockmgr.cache.tiers.base import at
from blockmgr.cache.tiers.peer.members import Fleet, Member
from blockmgr.cache.tiers.peer.messages import MAX_KEYS, Find, Locate, Located, respelled
from blockmgr.transfer.region import Region

_FIRST_CANDIDATES = 2  # Of many holders, more than one is asked, since one may be frozen.
_SECONDS_PER_KEY = 2e-6


class PeerLookup:
    """Owns the answers to one lookup in all fleets, which runs on the engine's loop. `held` has a mask for each group.

    A block is held if the parts that the fleets have of it add up to this manager's layers and heads.
    """

    def __init__(
        self, fleets: list[Fleet], groups: Groups, naming: Naming, keys: Sequence[list[bytes]], wanted: Sequence[Mask]
    ) -> None:
        self.held = list(map(np.zeros_like, wanted))
        self._regions = [Region.of(layout.config) for layout in groups.layouts]
        self._lookups = [FleetLookup(fleet, naming, keys, wanted) for fleet in fleets]

    async def run(self, find: Callable[[FleetLookup], Awaitable[object]]) -> PeerLookup:
        """Ask the first fleet, and then the others at once. Each goes on behind the gaps that the others fill."""
        due, unasked = self._lookups[:1], self._lookups[1:]
        while due:
            await (find(due[0]) if len(due) == 1 else asyncio.gather(*map(find, due)))
            for group, held in enumerate(self.held):
                for _, rows in self.sources(group):
                    held |= rows
            due, unasked = [each for each in self._lookups if each.skip(self.held) or each in unasked], []
        return self

    def sources(self, group: int) -> list[tuple[FleetLookup, Mask]]:
        """The rows to take from each fleet, so that no layer or head comes twice, and no block in part."""
        lookups = [each for each in self._lookups if each.found[group].any()]
        regions = [each.fleet.groups[group][1] for each in lookups]
        if regions in ([], [self._regions[group]]):
            return [(each, each.found[group]) for each in lookups]
        found = np.stack([each.found[group] for each in lookups])
        taken, changes = np.zeros_like(found), np.flatnonzero((found[:, 1:] != found[:, :-1]).any(axis=0)) + 1
        for start, stop in pairwise([0, *changes.tolist(), found.shape[1]]):
            offering = np.flatnonzero(found[:, start])
            chosen = tiling(self._regions[group], at(regions, offering.tolist()))
            taken[offering[chosen or []], start:stop] = True
        return list(zip(lookups, taken, strict=True))


class FleetLookup:
    """Owns one fleet's answers to a lookup, on the engine's loop. `offers` has each holder's masks, and `found` all.

    The directory is asked about a key that is missing, and the managers that it names are asked about all of them.
    """

    def __init__(self, fleet: Fleet, naming: Naming, keys: Sequence[list[bytes]], wanted: Sequence[Mask]) -> None:
        wanted = [mask if group in fleet.groups else np.zeros_like(mask) for group, mask in enumerate(wanted)]
        self.fleet, self.found = fleet, list(map(np.zeros_like, wanted))
        self.offers: dict[Member, list[Mask]] = {}
        self._naming, self._keys, self._settled = naming, keys, [~mask for mask in wanted]
        self._rows = [np.flatnonzero(mask)[: MAX_KEYS // len(wanted)] for mask in wanted]
        self._extra_seconds = _SECONDS_PER_KEY * sum(map(len, self._rows))
        self._answered = set() if fleet.own is None else {fleet.own.name}
        self._order = sorted(fleet.groups, key=lambda group: fleet.groups[group][0])  # Our groups, as they list them.

    def skip(self, held: Sequence[Mask]) -> bool:
        """Look for these keys no more. Returns whether any of them was still missing."""
        news = any((mask > settled).any() for mask, settled in zip(held, self._settled, strict=True))
        for mask, settled in zip(held, self._settled, strict=True):
            settled |= mask
        return news

    async def find_all(self) -> None:
        for group, keys in enumerate(self._keys):
            await self.find(group, len(keys), prefix=False)

    async def find_hit(self, groups: Groups) -> None:
        """Groups that need every block go first, since the hit ends at their first gap."""
        most = min(len(mask) * rule.stride for mask, rule in zip(self._settled, groups.rules, strict=True))
        for group, (stride, reach) in sorted(enumerate(groups.rules), key=lambda each: each[1].reach is not None):
            if reach is None:
                most = min(most, stride * await self.find(group, most // stride, prefix=True))
            elif groups.hit(self._settled) < most - most % groups.unit:
                await self.find(group, most // stride, prefix=False)

    async def find(self, group: int, count: int, *, prefix: bool) -> int:
        """Look for a group's first `count` keys, and give the first gap. With `prefix`, the search ends there."""
        rows = self._rows[group][self._rows[group] < count]
        while (gaps := rows[~self._settled[group][rows]]).size and await self._search(
            group, gaps[:1] if prefix else gaps
        ):
            pass
        return int(gaps[0]) if gaps.size else count

    async def _search(self, group: int, rows: np.typing.NDArray[np.intp]) -> bool:
        """Whether any of these keys was found."""
        held, width = self._settled[group], _FIRST_CANDIDATES
        skipped = await self._excluded(self._packed(group, rows)) | self._answered
        candidates = [each for name, each in self.fleet.members.items() if name not in skipped and each.usable]
        random.shuffle(candidates)
        while candidates and not held[rows].any():
            chosen, candidates, width = candidates[:width], candidates[width:], 8 * width
            find = self._question()
            calls = {member.call(find, self._extra_seconds): member for member in chosen if member.usable}
            while calls and not held[rows].all():
                for call in (await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED))[0]:
                    self._take(calls.pop(call), np.frombuffer(call.result() or b"", np.bool_))
        return bool(held[rows].any())

    def _packed(self, group: int, rows: np.typing.NDArray[np.intp]) -> bytes:
        return respelled(self._naming, b"".join(at(self._keys[group], rows.tolist())))

    def _question(self) -> Find:
        counts = {number: len(self._rows[group]) for group, (number, _) in self.fleet.groups.items()}
        keys = b"".join(self._packed(group, self._rows[group]) for group in self._order)
        return Find(keys, [counts.get(number, 0) for number in range(max(counts) + 1)])

    async def _excluded(self, keys: bytes) -> set[str]:
        """The managers that have none of these keys, as each share of the directory that they fall in says."""
        fleet, view, shares, excluded = self.fleet, self.fleet.view, [], []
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
            offers = self.offers[member] = list(map(np.zeros_like, self._settled))
            for group in self._order:
                rows = self._rows[group]
                offers[group][rows], reply = reply[: len(rows)], reply[len(rows) :]
                self._settled[group] |= offers[group]
                self.found[group] |= offers[group]


async def _first_answer(calls: list[asyncio.Future[Located | None]]) -> Located:
    for call in asyncio.as_completed(calls):
        if (located := await call) is not None:
            return located
    return Located([], [])
