"""The peer tier: asking equal managers, found through the registry, for their blocks.

The registry lists only who is there. Who holds what is asked at each lookup, so the answer is never out of date.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from blockmgr.cache.breaker import CircuitBreaker
from blockmgr.cache.groups import Mask
from blockmgr.cache.keys import unpack_keys
from blockmgr.cache.tasks import Steps, Task
from blockmgr.cache.tiers.base import Blocks, Rows, Tier, TierContext, at
from blockmgr.cache.tiers.peer.membership import Membership
from blockmgr.cache.tiers.peer.server import MAX_KEYS, AskPeer, Lender
from blockmgr.errors import BlockmgrError
from blockmgr.layouts.file import StrPath
from blockmgr.runtime.handle import TransferHandle, completion_of
from blockmgr.runtime.threads import WorkerPool

if TYPE_CHECKING:
    from blockmgr.transfer.backends.ucx import Peer

_log = logging.getLogger(__name__)

MAX_PEERS = 64
LOOKUP_SECONDS = 0.5
_LOAN_SECONDS = 5.0
_GREETING_SECONDS = 5.0
_CLOSE_SECONDS = 5.0
_MALFORMED = (ValueError, TypeError, KeyError)


@dataclass
class _Member:
    """A peer that has been `silent` is not asked again until it answers a `greeting`, for which nobody waits."""

    peer: Peer
    breaker: CircuitBreaker
    silent: bool = False
    greeting: TransferHandle[Any] | None = None


class _Lease(NamedTuple):
    """Blocks that the peer `lender` keeps in place for us in its tier `home`."""

    lender: str
    home: str
    keys: list[bytes]
    blocks: Blocks


class PeerTier(Tier):
    """Owns the connections to the peers, and the threads that ask them. It is called as any tier is."""

    name = "peers"
    remote = True

    @classmethod
    def open(cls, context: TierContext) -> PeerTier | None:
        return None if context.options.registry is None else cls(context, context.options.registry)

    def __init__(self, context: TierContext, url: StrPath) -> None:
        from blockmgr.transfer.backends.ucx import service_of

        super().__init__(context)
        self._network, identity = service_of(context.engine.peers), context.options.identity
        self._members: dict[str, _Member] = {}
        self._lane = WorkerPool("cache-peers", 4)
        with contextlib.ExitStack() as parts:
            self.membership = Membership(url, identity, self._network.metadata, context.options.describe, self._admit)
            lender = Lender(context, self._network)
            parts.callback(lender.close)
            self._own_name = self.membership.name
            self._network.serve(AskPeer, lender.answer, self._own_name)
            parts.callback(self._network.withdraw, self._own_name)
            parts.callback(self.membership.close)
            self.membership.start()
            deadline = time.monotonic() + _GREETING_SECONDS
            for greeting in filter(None, [member.greeting for member in self._members.values()]):
                with contextlib.suppress(BlockmgrError):
                    greeting.wait(max(deadline - time.monotonic(), 0))
            self._parts = parts.pop_all()

    def gauges(self) -> tuple[bool, int, int]:
        self.context.counts["registry_away"] = int(self.membership.away)
        return any(member.breaker.usable and not member.silent for member in self._members.values()), 0, 0

    def lookup(
        self, keys: Sequence[list[bytes]], wanted: Sequence[Mask], *, prefix: bool, patient: bool
    ) -> TransferHandle[list[Mask]]:
        def work() -> list[Mask]:
            offers = self._survey(keys, wanted).values()
            return [np.logical_or.reduce(masks) for masks in zip(map(np.zeros_like, wanted), *offers, strict=True)]

        return self._lane.call(work)

    def load(self, task: Task[Any], group: int, keys: list[bytes], into: Blocks) -> Steps[Rows]:
        leases: list[_Lease] = []
        task.on_release(lambda: self._give_back(leases))
        yield from task.run(lambda: self._lane.call(self._collect, group, keys, task.options.timeout + 1, leases))
        reads = [task.spawn(partial(self._read, lease, group, keys, into)) for lease in leases]
        yield from task.wait(reads)
        return sorted(row for read in reads for row in completion_of(read).result or ())

    def close(self) -> None:
        self._parts.close()
        self._lane.close(time.monotonic() + _CLOSE_SECONDS)

    def _read(self, lease: _Lease, group: int, keys: list[bytes], into: Blocks, task: Task[Rows]) -> Steps[Rows]:
        places = {key: row for row, key in enumerate(keys)}
        rows, member = [places[key] for key in lease.keys], self._members[lease.lender]
        try:
            good = yield from self.context.copy(task, lease.blocks, into.take(rows))
        except BlockmgrError as error:
            if not task.stopped:
                self._fail(member, error)
            return ()
        if corrupt := set(lease.keys).difference(at(lease.keys, good)):
            self.stats.counts["corrupt_blocks"] += len(corrupt)
            message = AskPeer("drop", [b"".join(corrupt)], group, tier=lease.home)
            member.peer.call(message, lease.lender, timeout=_LOAN_SECONDS)
        return at(rows, good)

    def _give_back(self, leases: list[_Lease]) -> None:
        with contextlib.suppress(BlockmgrError):
            for lease in leases:
                self._network.release(lease.blocks.layout)

    def _fail(self, member: _Member, why: object) -> None:
        with self.context.lock:
            self.stats.counts["failures"] += 1
            if (pause := member.breaker.fail()) is not None:
                _log.warning("a peer's circuit breaker is open for %g s: %s", pause, why)

    def _admit(self, listed: dict[str, bytes]) -> None:
        """Take the registry's list, and greet those who are new, so that no lookup waits for a connection."""
        # Each manager takes those that follow it in the order of names, which spreads a large fleet's questions.
        names = sorted(listed.keys() - {self._own_name}, key=lambda name: (name < self._own_name, name))[:MAX_PEERS]
        members = {name: self._members[name] for name in names if name in self._members}
        for name in set(names).difference(members):
            try:
                members[name] = _Member(self._network.connect(listed[name]), CircuitBreaker())
                members[name].greeting = members[name].peer.call(AskPeer("hello", []), name, timeout=_GREETING_SECONDS)
            except BlockmgrError as error:
                _log.warning("a peer in the registry cannot be used: %s", error)
        self._members = members

    def _survey(self, keys: Sequence[list[bytes]], wanted: Sequence[Mask]) -> dict[str, list[Mask]]:
        """For each peer that answers, which of the wanted blocks it holds."""
        members = {name: member for name, member in self._members.items() if self._can_ask(name, member)}
        lacking = [np.flatnonzero(mask)[: MAX_KEYS // len(wanted)] for mask in wanted]
        message: Any = AskPeer("find", [_keys_at(*pair) for pair in zip(keys, lacking, strict=True)])
        calls = {name: member.peer.call(message, name, timeout=LOOKUP_SECONDS) for name, member in members.items()}
        offers = {}
        for name, call in calls.items():
            try:
                masks = [np.zeros_like(mask) for mask in wanted]
                for mask, rows, found in zip(masks, lacking, call.wait(), strict=True):
                    mask[rows] = np.frombuffer(found, np.uint8) != 0
                offers[name] = masks
            except (BlockmgrError, *_MALFORMED) as error:
                members[name].silent = True
                self._fail(members[name], error)
        return offers

    def _can_ask(self, name: str, member: _Member) -> bool:
        def answered(greeting: TransferHandle[Any]) -> None:
            try:
                greeting.wait()
                member.silent = False
            except BlockmgrError as error:
                self._fail(member, error)

        if member.silent and member.breaker.usable and (member.greeting is None or member.greeting.done()):
            member.greeting = member.peer.call(AskPeer("hello", []), name, timeout=_GREETING_SECONDS)
            member.greeting.add_done_callback(answered)
        return member.breaker.usable and not member.silent

    def _collect(self, group: int, keys: list[bytes], seconds: float, leases: list[_Lease]) -> None:
        asked = [keys if each == group else [] for each in range(group + 1)]
        wanted = [np.ones(len(listed), np.bool_) for listed in asked]
        offers = {name: masks[group] for name, masks in self._survey(asked, wanted).items()}
        # The peer with the most goes first, so that few connections serve a request.
        for name in sorted(offers, key=lambda name: -int(offers[name].sum())):
            if (member := self._members.get(name)) and (rows := np.flatnonzero(wanted[group] & offers[name])).size:
                try:
                    leases += self._lease(name, member, group, _keys_at(keys, rows), seconds)
                    wanted[group][rows] = False
                    member.breaker.succeed()
                except (BlockmgrError, *_MALFORMED) as error:
                    self._fail(member, error)

    def _lease(self, name: str, member: _Member, group: int, keys: bytes, seconds: float) -> list[_Lease]:
        config, leases = self.context.groups.layouts[group].config, []
        message: Any = AskPeer("lend", [keys], group, seconds)
        for home, blob, lent, slots, sums in member.peer.call(message, name, timeout=_LOAN_SECONDS).wait():
            digests, tags = None, np.frombuffer(lent, np.uint64).reshape(len(slots), 2)
            if sums is not None:
                digests = np.frombuffer(sums, np.uint64).reshape(len(slots), config.num_layers, config.num_heads, 2)
            blocks = Blocks(self.context.engine.attach(blob), slots, digests, tags if digests is None else None)
            leases.append(_Lease(name, home, unpack_keys(lent), blocks))
        return leases


def _keys_at(chain: list[bytes], rows: np.typing.NDArray[np.intp]) -> bytes:
    return b"".join([chain[row] for row in rows.tolist()])
