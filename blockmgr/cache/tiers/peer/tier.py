"""The peer tier as the chain sees it: lookups, announcements and loads."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from blockmgr.cache.groups import Mask
from blockmgr.cache.labels import LABEL
from blockmgr.cache.naming import Naming
from blockmgr.cache.tasks import Steps, Task
from blockmgr.cache.tiers.base import Blocks, Rows, Selector, Tier, TierContext, at
from blockmgr.cache.tiers.peer.announcer import Announcer
from blockmgr.cache.tiers.peer.handoff import HandOff
from blockmgr.cache.tiers.peer.lookup import FleetLookup, PeerLookup
from blockmgr.cache.tiers.peer.members import Fleets, Listing, Member
from blockmgr.cache.tiers.peer.membership import Membership
from blockmgr.cache.tiers.peer.messages import (
    MAX_LEASED_KEYS,
    Announce,
    Find,
    Forget,
    Introduce,
    LeaseBlocks,
    Locate,
    RemoteLease,
    ReportCorrupt,
    respelled,
)
from blockmgr.cache.tiers.peer.server import PeerServer
from blockmgr.cache.tiers.slots import SlotTier
from blockmgr.errors import BlockmgrError, ClosedError, PeerError
from blockmgr.layouts.file import StrPath
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import Completion, TransferHandle, completion_of, finished
from blockmgr.transfer.backends.ucx import service_of
from blockmgr.transfer.region import Region

T = TypeVar("T")

_LEASE_SECONDS = 4.0
_FORGET_SECONDS = 60.0
_MAX_DIGEST_BYTES = 32 << 20  # In one reply.


class _Read(NamedTuple):
    """What one peer gives of a load: a `region` of the blocks at `rows`. `group` is its number for the layer group."""

    member: Member
    group: int
    region: Region
    naming: Naming
    keys: list[bytes]
    rows: list[int]

    def packed(self, rows: Rows) -> bytes:
        return respelled(self.naming, b"".join(at(self.keys, rows)))


class PeerTier(Tier):
    """Owns this manager's part in a fleet. It is called as any tier is, and does its talking on the engine's loop."""

    name = "peers"
    remote = True
    writable = False

    @classmethod
    def open(cls, context: TierContext) -> PeerTier | None:
        return None if context.options.registry is None else cls(context, context.options.registry)

    def __init__(self, context: TierContext, url: StrPath) -> None:
        super().__init__(context)
        self._service = service = service_of(context.engine.peers)
        pools = [pool for tier in context.tiers if isinstance(tier, SlotTier) for pool in tier.pools]
        service.warmup([*context.groups.layouts, *(pool.layout for pool in pools)])
        self._fleets = Fleets(context, service, self.stats)
        self._fleet = fleet = self._fleets.own
        self._introduction: asyncio.Future[Any] | None = None
        self._membership = membership = Membership(
            context, url, self._fleets, partial(service.loop.soon, self._take_listing)
        )
        server = PeerServer(context, service)
        with contextlib.ExitStack() as parts:
            self._announcer = Announcer(context, fleet, service.loop)
            parts.callback(self._announcer.close)
            parts.callback(server.close)
            parts.callback(service.withdraw, fleet.own.name)
            serve = partial(service.serve, service=fleet.own.name, inline=True)
            serve(Announce, self._take_announcement)
            serve(Introduce, self._fleets.take_introduction)
            serve(Locate, lambda message, _: fleet.directory.locate(message))
            serve(Find, server.find)
            serve(LeaseBlocks, server.lease)
            serve(Forget, server.forget)
            serve(ReportCorrupt, server.discard)
            self.handoff = HandOff(context, service, self._fleets, membership, self.stats)
            parts.callback(self.handoff.close)
            parts.callback(membership.close)
            membership.start()
            # Once the directory has heard of this manager, every other can find its blocks.
            self._on_loop(self._greet, None).wait()
            self._parts = parts.pop_all()

    def gauges(self) -> tuple[bool, int, int]:
        return any(member.usable for fleet in self._fleets.to_ask for member in fleet.others), 0, 0

    def lookup(
        self, keys: Sequence[list[bytes]], wanted: Sequence[Mask], *, prefix: bool
    ) -> TransferHandle[list[Mask]]:
        async def search() -> list[Mask]:
            lookup = PeerLookup(fleets, groups, naming, keys, wanted)
            return (
                await lookup.run(partial(FleetLookup.find_hit, groups=groups) if prefix else FleetLookup.find_all)
            ).held

        fleets, groups, naming = self._fleets.to_ask, self.context.groups, self.context.options.naming()
        nothing = list(map(np.zeros_like, wanted))
        return self._on_loop(search, nothing) if fleets else finished(nothing)

    def announce(self, keys: list[bytes]) -> TransferHandle[None]:
        # The first peer changes the view, so the directory starts afresh then.
        return finished(None) if self._fleet.alone else self._on_loop(partial(self._announcer.announce, keys), None)

    def drop(self, selector: Selector) -> None:
        """The peers keep their blocks. Ours have gone, or under other weights have come back without a store."""
        self._service.loop.soon(self._announcer.replace)

    def purge(self, selector: Selector) -> None:
        if selector.tenant is None or selector.local:
            return
        call, errors = Forget(selector.tenant), []
        handles = [
            self._service.connect(contact).call(call, service=name, timeout=_FORGET_SECONDS)
            for name, contact in self._membership.contacts().items()
        ]
        for handle in handles:
            try:
                handle.wait()
            except BlockmgrError as error:
                errors.append(error)
        if errors:
            raise PeerError(f"{len(errors)} of {len(handles)} peers may still hold its blocks ({errors[0]}); try again")

    def load(self, task: Task[Any], group: int, keys: list[bytes], into: Blocks) -> Steps[Rows]:
        async def plan() -> list[_Read]:
            asked = [keys if each == group else [] for each in range(len(groups.layouts))]
            wanted = [np.ones(len(each), np.bool_) for each in asked]
            lookup = PeerLookup(self._fleets.to_ask, groups, naming, asked, wanted)
            await lookup.run(lambda each: each.find(group, len(keys), prefix=True))
            reads = []
            for source, left in lookup.sources(group):
                # The peer with the most goes first, so that few connections serve a request.
                for member, offers in sorted(source.offers.items(), key=lambda each: -int(each[1][group].sum())):
                    rows, left = np.flatnonzero(left & offers[group]).tolist(), left & ~offers[group]
                    pieces = (rows[start : start + most] for start in range(0, len(rows), most))
                    reads += [_Read(member, *source.fleet.groups[group], naming, keys, piece) for piece in pieces]
            return reads

        groups, naming, config = self.context.groups, self.context.options.naming(), into.layout.config
        most = min(max(_MAX_DIGEST_BYTES // (16 * config.model_layers * config.model_heads), 1), MAX_LEASED_KEYS)
        nothing: list[_Read] = []
        reads = yield from task.run(lambda: self._on_loop(plan, nothing))
        handles = [task.spawn(partial(self._read, read, into)) for read in reads]
        yield from task.wait(handles)
        parts = np.zeros(len(keys), np.int64)
        for read, handle in zip(reads, handles, strict=True):
            parts[list(completion_of(handle).result or ())] += read.region.parts
        return np.flatnonzero(parts == Region.of(config).parts).tolist()

    def unregister(self) -> None:
        """Before the engine's memory is unmapped, with no load or loan in flight. Not under the lock."""
        for layout in self.context.groups.layouts:
            self._service.unregister(layout)

    def register(self) -> None:
        """Register the engine's memory now, so that the next request need not. Not under the lock."""
        self._service.warmup(self.context.groups.layouts)

    def close(self) -> None:
        self._parts.close()

    def _read(self, read: _Read, into: Blocks, task: Task[Rows]) -> Steps[Rows]:
        """Lease blocks from one peer, and copy them. Its failure is a miss, and no other peer's."""
        member = read.member

        def give_back(leases: list[RemoteLease]) -> None:
            with contextlib.suppress(BlockmgrError):
                for lease in leases:
                    member.peer.release(lease.id)

        def ask() -> TransferHandle[list[RemoteLease]]:
            call = LeaseBlocks(read.group, read.packed(read.rows), task.options.timeout + 1)
            return member.peer.call(call, service=member.name, timeout=_LEASE_SECONDS, on_late=give_back)

        try:
            leases = yield from task.run(ask)
        except BlockmgrError as error:
            return self._miss(task, member, error)
        task.on_release(partial(give_back, leases))
        copies = [task.spawn(partial(self._copy, read, lease, into)) for lease in leases]
        yield from task.wait(copies)
        return [row for copy in copies for row in completion_of(copy).result or ()]

    def _copy(self, read: _Read, lease: RemoteLease, into: Blocks, task: Task[Rows]) -> Steps[Rows]:
        member, rows = read.member, at(read.rows, lease.rows)
        try:
            config = (layout := self._service.attach(lease.blob)).config
            if Region.of(config).meet(Region.of(into.layout.config)) != read.region:
                raise PeerError(f"it was to have {read.region}, and has lent {Region.of(config)}")
            digests, tags = (
                None if packed is None else np.frombuffer(packed, np.uint64).reshape(len(rows), *shape)
                for packed, shape in ((lease.digests, (config.num_layers, config.num_heads, 2)), (lease.tags, (2,)))
            )
            source, labels = Blocks(layout, lease.ids, digests, tags), np.frombuffer(lease.labels, LABEL).copy()
            labels["keep"] = False  # That is each manager's own choice.
            (into := into.take(rows)).report(labels)
            arrived = at(rows, (yield from self.context.copy(task, source, into)))
        except (BlockmgrError, ValueError) as error:
            return self._miss(task, member, error)
        self._service.loop.soon(member.breaker.succeed)
        if corrupt := sorted(set(rows).difference(arrived)):
            self.stats.counts["corrupt_blocks"] += len(corrupt)
            member.peer.send(ReportCorrupt(read.group, lease.tier, read.packed(corrupt)), service=member.name)
        return arrived

    def _miss(self, task: Task[Rows], member: Member, error: Exception) -> Rows:
        if not task.stopped:
            self._service.loop.soon(member.fail, error)
        return ()

    def _on_loop(self, work: Callable[[], Awaitable[T]], otherwise: T) -> TransferHandle[T]:
        """A handle that never fails. The work touches no blocks and ends by itself, so a cancel leaves it running."""

        def let_go() -> None:
            completion.end()

        completion: Completion[T] = Completion(on_cancel=let_go)

        async def run() -> None:
            result = otherwise
            try:
                result = await work()
            finally:
                completion.end(result)

        try:
            self._service.loop.start(run)
        except ClosedError:
            return finished(otherwise)
        return TransferHandle(completion)

    async def _greet(self) -> None:
        await self._announcer.greet()
        if self._introduction is not None:
            await self._introduction

    def _take_listing(self, listing: Listing, whole: bool) -> None:
        self._fleets.take_listing(listing)
        self._announcer.follow_fleet()
        if whole:
            self._service.loop.spawn(self._announcer.greet())
            self._introduction = self._introduction or self._fleets.introduce()

    def _take_announcement(self, message: Announce, caller: rpc.Connection) -> bool:
        if message.owner not in self._fleet.members:
            self._fleet.meet(message.owner, message.contact)
            self._announcer.follow_fleet()
        return self._fleet.directory.announce(message, caller)
