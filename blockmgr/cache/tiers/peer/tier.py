"""The peer tier: asking equal managers, found through the registry, for their blocks.

The registry lists only who is there. Who holds what is asked at each lookup, so the answer is never out of date.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from blockmgr.cache.description import Description
from blockmgr.cache.groups import Mask
from blockmgr.cache.keys import unpack_keys
from blockmgr.cache.ledger import Ledger, Request
from blockmgr.cache.metrics import Tally
from blockmgr.cache.scribe import Scribe
from blockmgr.cache.tier import PEERS, Loan, Tier
from blockmgr.cache.tiers.peer.membership import Membership
from blockmgr.cache.tiers.peer.server import MAX_KEYS, Lender
from blockmgr.errors import BlockmgrError, ClosedError
from blockmgr.layouts.file import StrPath
from blockmgr.runtime.handle import Completion, TransferHandle
from blockmgr.runtime.signals import uninterrupted
from blockmgr.transfer.backends.ucx.public import hub_of
from blockmgr.transfer.engine import TransferEngine
from blockmgr.transfer.workers import Lane

if TYPE_CHECKING:
    from blockmgr.transfer.backends.ucx.peer import Peer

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
    tier: Tier
    silent: bool = False
    greeting: TransferHandle[Any] | None = None


class PeerTier:
    def __init__(
        self,
        ledger: Ledger,
        scribe: Scribe,
        engine: TransferEngine,
        url: StrPath,
        identity: bytes,
        describe: Callable[[], Description],
        private: Callable[[], bool],
    ) -> None:
        self.tally = Tally()
        self._ledger, self._engine, self._network, self._private = ledger, engine, hub_of(engine), private
        self._members: dict[str, _Member] = {}
        self._lane = Lane("cache-peers", 4)
        with contextlib.ExitStack() as parts:
            self.membership = Membership(url, identity, self._network.metadata, describe, self._admit)
            lender = Lender(ledger, scribe, self._network)
            parts.callback(lender.close)
            self._own_name = self.membership.name
            self._network.serve(self._own_name, lender.answer)
            parts.callback(self._network.serve, self._own_name, None)
            parts.callback(self.membership.close)
            self.membership.start()
            deadline = time.monotonic() + _GREETING_SECONDS
            for greeting in filter(None, [member.greeting for member in self._members.values()]):
                with contextlib.suppress(BlockmgrError):
                    greeting.wait(max(deadline - time.monotonic(), 0))
            self._parts = parts.pop_all()

    @property
    def available(self) -> bool:
        return any(member.tier.usable and not member.silent for member in self._members.values())

    def find(self, request: Request) -> list[Mask] | None:
        """Which blocks peers hold, of those that are not held here. It waits for them at most `LOOKUP_SECONDS`."""
        held = self._held_here(request)
        if request.epoch != self._ledger.epoch or not (offers := self._survey(request, held)):
            return None
        return [np.logical_or.reduce(masks) for masks in zip(*offers.values(), strict=True)]

    def borrow(self, request: Request, held: list[Mask], seconds: float) -> Completion[list[Loan]]:
        """Have peers keep in place, for `seconds`, the blocks that extend the hit."""
        asked: Completion[list[Loan]] = Completion()

        def work() -> None:
            loans: list[Loan] = []
            try:
                self._collect(request, held, seconds, loans)
            finally:
                asked.end(loans)

        try:
            self._lane.put(work)
        except ClosedError:
            asked.end([])
        return asked

    def give_back(self, loans: Sequence[Loan] | None) -> None:
        with contextlib.suppress(BlockmgrError):
            for loan in loans or ():
                self._network.release(loan.layout)
                if loan.corrupt and (member := self._members.get(loan.lender)):
                    message = {"verb": "drop", "group": loan.group, "tier": loan.home, "keys": b"".join(loan.corrupt)}
                    member.peer.call(loan.lender, message, timeout=_LOAN_SECONDS)

    def close(self) -> None:
        self._parts.close()
        self._lane.close(time.monotonic() + _CLOSE_SECONDS)

    @uninterrupted
    def _held_here(self, request: Request) -> list[Mask]:
        with self._ledger.lock:
            return self._ledger.held(request)

    @uninterrupted
    def _set_aside(self, tier: Tier, why: object) -> None:
        with self._ledger.lock:
            self._ledger.set_aside(tier, why)

    def _admit(self, listed: dict[str, bytes]) -> None:
        """Take the registry's list, and greet those who are new, so that no lookup waits for a connection."""
        # Each manager takes those that follow it in the order of names, which spreads a large fleet's questions.
        names = sorted(listed.keys() - {self._own_name}, key=lambda name: (name < self._own_name, name))[:MAX_PEERS]
        members = {name: self._members[name] for name in names if name in self._members}
        for name in set(names).difference(members):
            try:
                members[name] = _Member(self._network.connect(listed[name]), Tier(PEERS, self.tally))
                members[name].greeting = members[name].peer.call(name, {"verb": "hello"}, timeout=_GREETING_SECONDS)
            except BlockmgrError as error:
                _log.warning("a peer in the registry cannot be used: %s", error)
        self._members = members

    def _survey(self, request: Request, held: list[Mask]) -> dict[str, list[Mask]]:
        """For each peer that answers, which of the blocks that we lack it holds."""
        members = {name: member for name, member in self._members.items() if self._can_ask(name, member)}
        if not members or self._private() or self._ledger.groups.is_whole(held):
            return {}
        lacking = [np.flatnonzero(~mask)[: MAX_KEYS // len(held)] for mask in held]
        message = {"verb": "find", "chains": [_keys_at(*pair) for pair in zip(request.chains, lacking, strict=True)]}
        calls = {name: member.peer.call(name, message, timeout=LOOKUP_SECONDS) for name, member in members.items()}
        offers = {}
        for name, call in calls.items():
            try:
                masks = [np.zeros_like(mask) for mask in held]
                for mask, rows, found in zip(masks, lacking, call.wait(), strict=True):
                    mask[rows] = np.frombuffer(found, np.uint8) != 0
                offers[name] = masks
            except (BlockmgrError, *_MALFORMED) as error:
                members[name].silent = True
                self._set_aside(members[name].tier, error)
        return offers

    def _can_ask(self, name: str, member: _Member) -> bool:
        def answered(greeting: TransferHandle[Any]) -> None:
            try:
                greeting.wait()
                member.silent = False
            except BlockmgrError as error:
                self._set_aside(member.tier, error)

        if member.silent and member.tier.usable and (member.greeting is None or member.greeting.done()):
            member.greeting = member.peer.call(name, {"verb": "hello"}, timeout=_GREETING_SECONDS)
            member.greeting.add_done_callback(answered)
        return member.tier.usable and not member.silent

    def _collect(self, request: Request, held: list[Mask], seconds: float, loans: list[Loan]) -> None:
        groups, offers = self._ledger.groups, self._survey(request, held)
        hit = groups.hit([np.logical_or.reduce(masks) for masks in zip(held, *offers.values(), strict=True)])
        wanted = [np.zeros_like(mask) for mask in held]
        for want, mask, rule in zip(wanted, held, groups.rules, strict=True):
            needed = rule.needed(hit)
            want[needed.start : needed.stop] = ~mask[needed.start : needed.stop]
        # The peer with the most goes first, so that few connections serve a request.
        for name in sorted(offers, key=lambda name: -sum(int(mask.sum()) for mask in offers[name])):
            if (member := self._members.get(name)) is None:
                continue
            for group, (chain, want, offer) in enumerate(zip(request.chains, wanted, offers[name], strict=True)):
                if (rows := np.flatnonzero(want & offer)).size:
                    try:
                        loans += self._lease(name, member, group, _keys_at(chain, rows), seconds)
                        want[rows] = False
                    except (BlockmgrError, *_MALFORMED) as error:
                        self._set_aside(member.tier, error)
                        break

    def _lease(self, name: str, member: _Member, group: int, keys: bytes, seconds: float) -> list[Loan]:
        config, loans = self._ledger.groups.layouts[group].config, []
        message = {"verb": "lend", "group": group, "keys": keys, "seconds": seconds}
        for home, blob, lent, slots, sums in member.peer.call(name, message, timeout=_LOAN_SECONDS).wait():
            places = dict(zip(unpack_keys(lent), map(int, slots), strict=True))
            digests = None
            if sums is not None:
                digests = np.frombuffer(sums, np.uint64).reshape(len(places), config.num_layers, config.num_heads, 2)
            loans.append(Loan(member.tier, group, self._engine.attach(blob), places, digests, name, home))
        return loans


def _keys_at(chain: list[bytes], rows: np.typing.NDArray[np.intp]) -> bytes:
    return b"".join([chain[row] for row in rows.tolist()])
