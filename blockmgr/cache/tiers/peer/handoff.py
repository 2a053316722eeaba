"""Handing one request's blocks from a prefiller's own memory to a decoder, past the tiers.

Each rank of the prefiller lends its blocks under a secret `ticket`, and a `name` for all that went into them. Each rank
of the decoder reads its layers and heads from the ranks that have them. It is told only those ranks' names, and takes
their addresses from the registry.
"""

from __future__ import annotations

import contextlib
import hmac
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from blockmgr.cache.metrics import TierStats
from blockmgr.cache.shards import tiling
from blockmgr.cache.tasks import Steps, Task, TaskOptions
from blockmgr.cache.tiers.base import Blocks, TierContext
from blockmgr.cache.tiers.peer.members import Fleets, overlaps
from blockmgr.cache.tiers.peer.membership import Membership
from blockmgr.cache.tiers.peer.messages import BorrowBlocks, EndLoan, LentBlocks, ManagerId
from blockmgr.errors import BlockmgrError, IntegrityError, PeerError
from blockmgr.layouts import device
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import Completion, TransferHandle, completion_of
from blockmgr.transfer.backends.ucx import Lease, Peer, PeerService
from blockmgr.transfer.region import Region

_log = logging.getLogger(__name__)

LOAN_SECONDS = 30.0  # For a decoder to begin, and then again for it to end.
_ANSWER_SECONDS = 4.0


class BlockSpan(NamedTuple):
    """The blocks `ids` of one layer group, which are a request's from its `first` on."""

    first: int
    ids: list[int]


@dataclass
class _Loan:
    """It has `ended` once it is no longer `open` to new readers, and the last of their `leases` has ended."""

    name: bytes
    runs: Sequence[BlockSpan]
    open: bool = True
    leases: set[Lease] = field(default_factory=set)
    ended: Completion[None] = field(default_factory=Completion)


class _Lender(NamedTuple):
    """A rank of the prefiller. `groups` says what it holds of ours, as `overlaps` does."""

    peer: Peer
    name: str
    groups: dict[int, tuple[int, Region]]


class HandOff:
    """Owns a rank's loans, under the cache's lock. Any thread may call it, and no call waits."""

    def __init__(
        self, context: TierContext, service: PeerService, fleets: Fleets, membership: Membership, stats: TierStats
    ) -> None:
        self._context, self._service, self._stats = context, service, stats
        self._fleets, self._membership = fleets, membership
        self._loans: dict[bytes, _Loan] = {}
        self.id = ManagerId(fleets.own_id, fleets.own.own.name)
        service.serve(BorrowBlocks, self._lease, self.id.name, inline=True)
        service.serve(EndLoan, lambda message, _: self.recall(message.ticket), self.id.name, inline=True)

    # The prefiller's end.

    def lend(self, ticket: bytes, name: bytes, runs: Sequence[BlockSpan]) -> TransferHandle[None]:
        """The blocks may be reused once the handle ends. Nobody may learn the ticket before they are written."""
        with self._context.lock:
            loan = self._loans[ticket] = _Loan(name, runs)
        try:
            self._context.timer.call_later(LOAN_SECONDS, partial(self.recall, ticket), unless=loan.ended)
        except (BlockmgrError, MemoryError):
            self.recall(ticket)
        return TransferHandle(loan.ended)

    def recall(self, ticket: bytes, *, revoke: bool = False) -> None:
        """Take no more readers. With `revoke`, those that have begun fail."""
        with self._context.lock:
            if (loan := self._loans.get(ticket)) is not None:
                loan.open = False
                for lease in list(loan.leases) if revoke else ():
                    lease.revoke()
                if not loan.leases:
                    self._loans.pop(ticket, None)
                    loan.ended.end()

    def close(self) -> None:
        for ticket in self._loans.copy():
            self.recall(ticket, revoke=True)

    def _lease(self, asked: BorrowBlocks, caller: rpc.Connection) -> LentBlocks:
        def ended(_: object) -> None:
            with self._context.lock:
                loan.leases.discard(lease)
                if not loan.open:
                    self.recall(asked.ticket)

        with self._context.lock:
            found = self._loans.get(asked.ticket)
            if found is None or not found.open or not hmac.compare_digest(found.name, asked.name):
                raise PeerError("it has no loan for this prompt and these weights, or has taken it back")
            loan = found
            first, ids = loan.runs[asked.group] if 0 <= asked.group < len(loan.runs) else BlockSpan(0, [])
            if not first <= asked.first < asked.stop <= first + len(ids):
                raise PeerError(f"it has not lent the blocks from {asked.first} to {asked.stop - 1}")
            layout, ids = self._context.groups.layouts[asked.group], ids[asked.first - first : asked.stop - first]
            loan.leases.add(lease := self._service.lease(layout, ids, seconds=LOAN_SECONDS, holder=caller))
        lease.ended.add_done_callback(ended, released=True)
        return LentBlocks(lease.id, lease.blob, ids)

    # The decoder's end.

    def borrow(
        self, ticket: bytes, name: bytes, ranks: Sequence[ManagerId], runs: Sequence[BlockSpan]
    ) -> TransferHandle[bool]:
        """Read a loan into our blocks. The result is whether all of them arrived and verified. A failure is logged."""
        context, gpu = self._context, self._context.groups.layouts[0].device
        options = TaskOptions(LOAN_SECONDS, None if gpu is None else device.current_stream(gpu))
        task: Task[bool] = Task(context.lock, context.timer, options)
        with context.lock:
            task.begin(self._borrow(task, ticket, name, ranks, runs))
        task.start()
        return task.handle

    def give_back(self, ticket: bytes, ranks: Sequence[ManagerId]) -> None:
        """No rank of the decoder needs the loan any more."""
        for lender in self._known(ranks):
            lender.peer.send(EndLoan(ticket), service=lender.name)

    def _borrow(
        self, task: Task[bool], ticket: bytes, name: bytes, ranks: Sequence[ManagerId], runs: Sequence[BlockSpan]
    ) -> Steps[bool]:
        epoch = self._context.epoch
        try:
            if (sources := self._sources(self._known(ranks))) is None:
                sources = self._sources((yield from self._listed(task, ranks)))
            if sources is None:
                raise PeerError("the registry has no such prefiller, or none with pages like this engine's")
            reads = [
                task.spawn(partial(self._read, lender, group, ticket, name, runs[group]))
                for group, lender in sources
                if runs[group].ids
            ]
            yield from task.wait(reads, LOAN_SECONDS)
            for read in reads:
                read.wait(0)
        except BlockmgrError as error:
            self._stats.counts["failures"] += not isinstance(error, IntegrityError)
            _log.warning("a hand-off from a prefiller failed: %s", error)
            task.stop()
            return False
        counts = [len(run.ids) for run in runs]
        self._stats.counts["hit_blocks"] += sum(counts)
        self._stats.record("load", sum(map(int.__mul__, counts, self._context.groups.block_bytes)), task.options.began)
        return not epoch.over

    def _known(self, ranks: Sequence[ManagerId]) -> list[_Lender]:
        fleets = ((self._fleets.by_id.get(rank.fleet), rank.name) for rank in ranks)
        found = ((fleet.members.get(name), fleet.groups) for fleet, name in fleets if fleet is not None)
        return [_Lender(member.peer, member.name, groups) for member, groups in found if member is not None]

    def _listed(self, task: Task[Any], ranks: Sequence[ManagerId]) -> Steps[list[_Lender]]:
        """A large fleet is listed seldom, so a prefiller can be newer than the last listing."""
        yield from task.wait([asked := self._membership.look_up(ranks)], _ANSWER_SECONDS)
        asked.cancel()
        return [
            _Lender(self._service.connect(entry.contact), rank.name, overlaps(self._fleets.shards, entry.shards))
            for rank, entry in (completion_of(asked).result or {}).items()
        ]

    def _sources(self, lenders: list[_Lender]) -> list[tuple[int, _Lender]] | None:
        """For each layer group, lenders whose parts add up to ours. Our ranks take turns among equal ones."""
        sources = []
        for group, layout in enumerate(self._context.groups.layouts):
            offering = [lender for lender in lenders if group in lender.groups]
            turn = self._context.options.rank % (len(offering) or 1)
            offering = offering[turn:] + offering[:turn]
            if (chosen := tiling(Region.of(layout.config), [each.groups[group][1] for each in offering])) is None:
                return None
            sources += [(group, offering[position]) for position in chosen]
        return sources

    def _read(
        self, lender: _Lender, group: int, ticket: bytes, name: bytes, run: BlockSpan, task: Task[None]
    ) -> Steps[None]:
        def release(lent: LentBlocks) -> None:
            with contextlib.suppress(BlockmgrError):
                lender.peer.release(lent.lease)

        (number, region), into = lender.groups[group], Blocks(self._context.groups.layouts[group], run.ids)
        call = BorrowBlocks(ticket, name, number, run.first, run.first + len(run.ids))
        lent = yield from task.run(
            partial(lender.peer.call, call, lender.name, timeout=_ANSWER_SECONDS, on_late=release)
        )
        task.on_release(partial(release, lent))
        layout = self._service.attach(lent.blob)
        if Region.of(layout.config).meet(Region.of(into.layout.config)) != region:
            raise PeerError(f"the prefiller was to have {region}, and has lent {Region.of(layout.config)}")
        arrived = yield from self._context.copy(task, Blocks(layout, lent.ids), into)
        if corrupt := len(run.ids) - len(arrived):
            self._stats.counts["corrupt_blocks"] += corrupt
            raise IntegrityError(f"{corrupt} blocks did not match their digests")
