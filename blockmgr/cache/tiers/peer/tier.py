"""The peer tier as the chain sees it: lookups, announcements and loads."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from blockmgr.cache.groups import Mask
from blockmgr.cache.tasks import Steps, Task
from blockmgr.cache.tiers.base import Blocks, Rows, Selector, Tier, TierContext, at
from blockmgr.cache.tiers.peer.announcer import Announcer
from blockmgr.cache.tiers.peer.lookup import PeerLookup
from blockmgr.cache.tiers.peer.members import Fleet, Member
from blockmgr.cache.tiers.peer.membership import Listing, Membership
from blockmgr.cache.tiers.peer.messages import (
    MAX_LEASED_KEYS,
    Announce,
    Find,
    LeaseBlocks,
    Locate,
    RemoteLease,
    ReportCorrupt,
)
from blockmgr.cache.tiers.peer.server import PeerServer
from blockmgr.errors import BlockmgrError, ClosedError
from blockmgr.layouts.file import StrPath
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import Completion, TransferHandle, completion_of, finished
from blockmgr.transfer.backends.ucx import service_of

T = TypeVar("T")

_LEASE_SECONDS = 4.0
_MAX_DIGEST_BYTES = 32 << 20  # In one reply.


class PeerTier(Tier):
    """Owns this manager's part in a fleet. It is called as any tier is, and does its talking on the engine's loop."""

    name = "peers"
    remote = True

    @classmethod
    def open(cls, context: TierContext) -> PeerTier | None:
        return None if context.options.registry is None else cls(context, context.options.registry)

    def __init__(self, context: TierContext, url: StrPath) -> None:
        super().__init__(context)
        self._service = service = service_of(context.engine.peers)
        self._fleet = fleet = Fleet(service, self.stats)
        membership = Membership(context, url, fleet, partial(service.loop.soon, self._take_listing))
        server = PeerServer(context, service)
        with contextlib.ExitStack() as parts:
            self._announcer = Announcer(context, fleet, service.loop)
            parts.callback(self._announcer.close)
            parts.callback(server.close)
            parts.callback(service.withdraw, fleet.own.name)
            serve = partial(service.serve, service=fleet.own.name, inline=True)
            serve(Announce, self._take_announcement)
            serve(Locate, lambda message, _: fleet.directory.locate(message))
            serve(Find, server.find)
            serve(LeaseBlocks, server.lease)
            serve(ReportCorrupt, server.discard)
            parts.callback(membership.close)
            membership.start()
            # Once the directory has heard of this manager, every other can find its blocks.
            self._on_loop(self._announcer.greet, None).wait()
            self._parts = parts.pop_all()

    def gauges(self) -> tuple[bool, int, int]:
        return any(each.usable for each in self._fleet.members.copy().values() if each is not self._fleet.own), 0, 0

    def lookup(
        self, keys: Sequence[list[bytes]], wanted: Sequence[Mask], *, prefix: bool
    ) -> TransferHandle[list[Mask]]:
        async def search() -> list[Mask]:
            lookup = PeerLookup(self._fleet, keys, wanted)
            if prefix:
                await lookup.find_hit(self.context.groups)
            for group, listed in enumerate(() if prefix else keys):
                await lookup.find(group, len(listed), prefix=False)
            return [held & mask for held, mask in zip(lookup.held, wanted, strict=True)]

        nothing = list(map(np.zeros_like, wanted))
        return finished(nothing) if self._fleet.alone else self._on_loop(search, nothing)

    def announce(self, keys: list[bytes]) -> TransferHandle[None]:
        # The first peer changes the view, so the directory starts afresh then.
        return finished(None) if self._fleet.alone else self._on_loop(partial(self._announcer.announce, keys), None)

    def drop(self, selector: Selector) -> None:
        """The peers keep their blocks. Ours have gone, or under other weights have come back without a store."""
        self._service.loop.soon(self._announcer.replace)

    def load(self, task: Task[Any], group: int, keys: list[bytes], into: Blocks) -> Steps[Rows]:
        async def holders() -> dict[Member, list[Mask]]:
            asked: list[list[bytes]] = [[] for _ in range(group)] + [keys]
            lookup = PeerLookup(self._fleet, asked, [np.ones(len(each), np.bool_) for each in asked])
            await lookup.find(group, len(keys), prefix=True)
            return lookup.offers

        nobody: dict[Member, list[Mask]] = {}
        offers = yield from task.run(lambda: self._on_loop(holders, nobody))
        config, left, reads = self.context.groups.layouts[group].config, np.ones(len(keys), np.bool_), []
        most = min(max(_MAX_DIGEST_BYTES // (16 * config.num_layers * config.num_heads), 1), MAX_LEASED_KEYS)
        # The peer with the most goes first, so that few connections serve a request.
        for member in sorted(offers, key=lambda member: -int(offers[member][group].sum())):
            rows = np.flatnonzero(left & offers[member][group]).tolist()
            left[rows] = False
            for start in range(0, len(rows), most):
                reads.append(task.spawn(partial(self._read, member, group, keys, into, rows[start : start + most])))
        yield from task.wait(reads)
        return sorted(row for read in reads for row in completion_of(read).result or ())

    def close(self) -> None:
        self._parts.close()

    def _read(
        self, member: Member, group: int, keys: list[bytes], into: Blocks, rows: list[int], task: Task[Rows]
    ) -> Steps[Rows]:
        """Lease the keys at these rows from one peer, and copy them. Its failure is a miss, and no other peer's."""

        def give_back(leases: list[RemoteLease]) -> None:
            with contextlib.suppress(BlockmgrError):
                for lease in leases:
                    member.peer.release(lease.id)

        def ask() -> TransferHandle[list[RemoteLease]]:
            call = LeaseBlocks(group, b"".join(at(keys, rows)), task.options.timeout + 1)
            return member.peer.call(call, service=member.name, timeout=_LEASE_SECONDS, on_late=give_back)

        try:
            leases = yield from task.run(ask)
        except BlockmgrError as error:
            return self._miss(task, member, error)
        task.on_release(partial(give_back, leases))
        copies = [task.spawn(partial(self._copy, member, lease, group, keys, into, rows)) for lease in leases]
        yield from task.wait(copies)
        return [row for copy in copies for row in completion_of(copy).result or ()]

    def _copy(
        self,
        member: Member,
        lease: RemoteLease,
        group: int,
        keys: list[bytes],
        into: Blocks,
        asked: list[int],
        task: Task[Rows],
    ) -> Steps[Rows]:
        config, rows = into.layout.config, at(asked, lease.rows)
        try:
            digests, tags = (
                None if packed is None else np.frombuffer(packed, np.uint64).reshape(len(rows), *shape)
                for packed, shape in ((lease.digests, (config.num_layers, config.num_heads, 2)), (lease.tags, (2,)))
            )
            source = Blocks(self._service.attach(lease.blob), lease.ids, digests, tags)
            arrived = at(rows, (yield from self.context.copy(task, source, into.take(rows))))
        except (BlockmgrError, ValueError) as error:
            return self._miss(task, member, error)
        self._service.loop.soon(member.breaker.succeed)
        if corrupt := sorted(set(rows).difference(arrived)):
            self.stats.counts["corrupt_blocks"] += len(corrupt)
            member.peer.send(ReportCorrupt(group, lease.tier, b"".join(at(keys, corrupt))), service=member.name)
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

    def _take_listing(self, listing: Listing, whole: bool) -> None:
        self._fleet.take_listing(listing)
        self._announcer.follow_fleet()
        if whole:
            self._service.loop.spawn(self._announcer.greet())

    def _take_announcement(self, message: Announce, caller: rpc.Connection) -> bool:
        if message.owner not in self._fleet.members:
            self._fleet.meet(message.owner, message.contact)
            self._announcer.follow_fleet()
        return self._fleet.directory.announce(message, caller)
