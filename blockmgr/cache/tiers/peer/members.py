"""The managers that hold some of this one's layers and heads, and whether each can be relied on to answer."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from blockmgr.cache.breaker import CircuitBreaker
from blockmgr.cache.metrics import TierStats
from blockmgr.cache.shards import shards_of
from blockmgr.cache.tiers.base import TierContext
from blockmgr.cache.tiers.peer.directory import DirectoryView, KeyDirectory
from blockmgr.cache.tiers.peer.messages import Announce, HeldShard, Introduce
from blockmgr.errors import BlockmgrError
from blockmgr.runtime import rpc
from blockmgr.transfer.backends.ucx import PeerService
from blockmgr.transfer.region import Region

T = TypeVar("T")

_log = logging.getLogger(__name__)

PATIENCE_SECONDS = 0.5  # Only silence tells a frozen peer from a busy one, so this must be ample for a busy one.


class Listed(NamedTuple):
    contact: bytes
    shards: list[HeldShard]


Listing: TypeAlias = dict[str, dict[str, Listed | None]]  # By fleet and name; None for a manager that has no entry.


class Member:
    """Owns the health of one manager. It belongs to the engine's loop; other threads only read it.

    One that lets a call wait too long is `overdue`, and is passed over until its next reply.
    """

    def __init__(self, name: str, contact: bytes, service: PeerService, stats: TierStats, *, listed: bool) -> None:
        self.name, self.contact, self.peer, self.listed = name, contact, service.connect(contact), listed
        self.breaker = CircuitBreaker()
        self.overdue = False
        self._stats = stats
        if self.peer.why_out_of_reach is not None:
            _log.warning("a peer shares no blocks with this manager: %s", self.peer.why_out_of_reach)

    @property
    def usable(self) -> bool:
        return self.breaker.usable and not self.overdue

    def call(self, call: rpc.Call[T], extra_seconds: float = 0) -> asyncio.Future[T | None]:
        """The reply, or None if the call fails or is late. An overdue manager gets the call, but is not waited for."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T | None] = loop.create_future()

        def end(reply: T | None) -> None:
            deadline.cancel()
            if not future.done():
                future.set_result(reply)

        def give_up() -> None:
            if not self.overdue:
                self.overdue = True
                self._stats.counts["failures"] += 1
                _log.info("the peer at %s is late, and is passed over until it answers", self.peer.endpoint)
            end(None)

        def settle(reply: T | None, error: BlockmgrError | None) -> None:
            self.overdue = False
            if error is not None and isinstance(call, Announce | Introduce):
                self.breaker.fail()  # This is how a manager that has left shows, and no request is the worse for it.
            elif error is not None:
                self.fail(error)
            end(reply)

        deadline = loop.call_later(PATIENCE_SECONDS + extra_seconds, give_up)
        try:
            if self.overdue:
                self.peer.connection().send(call, self.name)
                end(None)
            else:
                self.peer.connection().ask(call, self.name, settle)
        except BlockmgrError as error:
            settle(None, error)
        return future

    def fail(self, why: object) -> None:
        self._stats.counts["failures"] += 1
        if (pause := self.breaker.fail()) is not None:
            _log.warning("a peer is not asked for %g s: %s", pause, why)


def fleet_id(shards: Sequence[HeldShard]) -> str:
    return hashlib.sha256(rpc.encode(list(shards))).hexdigest()[:32]


def overlaps(own: Sequence[HeldShard], theirs: Sequence[HeldShard]) -> dict[int, tuple[int, Region]]:
    """For each of our layer groups that they hold some of: their number for it, and the region that both hold."""
    named = {shard.name: (group, shard.region) for group, shard in enumerate(theirs)}
    found = ((group, shard.region, *named[shard.name]) for group, shard in enumerate(own) if shard.name in named)
    return {group: (number, both) for group, ours, number, region in found if (both := ours.meet(region)).parts}


class Fleet:
    """Owns the `members` that hold the same layers and heads, and so keep one directory. It belongs to the loop.

    `groups` says what they hold of this manager's, as `overlaps` does.
    """

    def __init__(self, service: PeerService, stats: TierStats, groups: dict[int, tuple[int, Region]]) -> None:
        self.groups = groups
        self.members: dict[str, Member] = {}
        self.view = DirectoryView([])
        self.own: Member | None = None
        self._service, self._stats = service, stats

    @property
    def others(self) -> list[Member]:
        """For any thread."""
        return [member for member in self.members.copy().values() if member is not self.own]

    @property
    def alone(self) -> bool:
        """Whether it has nobody to ask."""
        return len(self.members) == (self.own is not None)

    def meet(self, name: str, contact: bytes, *, listed: bool = True) -> None:
        if name not in self.members:
            with contextlib.suppress(BlockmgrError):
                self.members[name] = Member(name, contact, self._service, self._stats, listed=listed)

    def take_listing(self, contacts: dict[str, bytes | None]) -> None:
        """One that still works must be missing twice, since a registry that has restarted takes a second to refill."""
        for name, contact in contacts.items():
            if contact is not None:
                self.meet(name, contact)
            if (member := self.members.get(name)) is not None and member is not self.own:
                if contact is None and (not member.listed or member.breaker.failures):
                    self.forget(name)
                member.listed = contact is not None

    def forget(self, name: str) -> None:
        del self.members[name]


class OwnFleet(Fleet):
    """The fleet of which this manager is a member. It also owns this manager's share of the directory."""

    own: Member

    def __init__(self, service: PeerService, stats: TierStats, shards: list[HeldShard]) -> None:
        super().__init__(service, stats, overlaps(shards, shards))
        name = f"{time.time_ns() // 10**6:012x}{secrets.token_hex(6)}"  # Names sort by age.
        self.own = self.members[name] = Member(name, service.metadata, service, stats, listed=True)
        self.view = DirectoryView([name])
        self.directory = KeyDirectory()

    def forget(self, name: str) -> None:
        super().forget(name)
        self.directory.forget(name)


class Fleets:
    """Owns this manager's fleet, and those of other splits that hold some of its layers and heads, `by_id`.

    It belongs to the loop; other threads only read it.
    """

    def __init__(self, context: TierContext, service: PeerService, stats: TierStats) -> None:
        options, groups = context.options, context.groups
        shards = shards_of(groups, options.rank, options.world_size)
        model = rpc.encode([options.model, groups.block_tokens])
        self.shards = [
            HeldShard(hashlib.sha256(model + each.name).digest()[:16], *((at.start, at.stop) for at in each.region))
            for each in shards
        ]
        self.portable = all(shard.portable for shard in shards)  # A hit needs every group.
        self.own, self.own_id = OwnFleet(service, stats, self.shards), fleet_id(self.shards)
        self.by_id: dict[str, Fleet] = {self.own_id: self.own}
        self._service, self._stats = service, stats

    @property
    def to_ask(self) -> list[Fleet]:
        """Its own comes first, and then those that hold more."""
        fleets = [fleet for fleet in self.by_id.copy().values() if not fleet.alone]
        return sorted(fleets, key=lambda fleet: -sum(region.parts for _, region in fleet.groups.values()))

    def is_useful(self, shards: list[HeldShard]) -> bool:
        return shards == self.shards or (self.portable and bool(overlaps(self.shards, shards)))

    def take_listing(self, listing: Listing) -> None:
        for key, entries in listing.items():
            if key not in self.by_id and (entry := next(filter(None, entries.values()), None)) and entry.shards:
                self.by_id[key] = Fleet(self._service, self._stats, overlaps(self.shards, entry.shards))
            if (fleet := self.by_id.get(key)) is not None:
                fleet.take_listing({name: entry and entry.contact for name, entry in entries.items()})
                if not fleet.members:
                    del self.by_id[key]
                elif fleet is not self.own:  # The announcer turns that one to a new view.
                    fleet.view = DirectoryView(fleet.members)

    def introduce(self) -> asyncio.Future[list[bool | None]]:
        """A later member need not, since the directory names it."""
        own, others = self.own.own, [fleet for fleet in self.by_id.values() if fleet is not self.own]
        told = [member for fleet in others for member in fleet.others] if own.name in self.own.view.nodes else []
        return asyncio.gather(*(member.call(Introduce(own.name, own.contact, self.shards)) for member in told))

    def take_introduction(self, message: Introduce, caller: rpc.Connection) -> bool:
        if useful := self.is_useful(message.shards) and message.shards != self.shards:
            self.take_listing({fleet_id(message.shards): {message.name: Listed(message.contact, message.shards)}})
        return useful
