"""The other managers, and whether each can be relied on to answer."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from blockmgr.cache.breaker import CircuitBreaker
from blockmgr.cache.metrics import TierStats
from blockmgr.cache.tiers.peer.directory import DirectoryView, KeyDirectory
from blockmgr.cache.tiers.peer.messages import Announce, Locate
from blockmgr.errors import BlockmgrError
from blockmgr.runtime import rpc
from blockmgr.transfer.backends.ucx import Peer, PeerService

T = TypeVar("T")

_log = logging.getLogger(__name__)

_MAX_LAG_SECONDS = 0.2
_OUTLIER_SECONDS = 1.0
_HALF_LIFE_SECONDS = 5.0


class ReplyLag:
    """How long the slowest replies have lately taken. It tells a busy fleet from a frozen peer, on the loop."""

    def __init__(self) -> None:
        self._worst = self._at = 0.0

    @property
    def seconds(self) -> float:
        return self._worst * math.pow(0.5, (time.monotonic() - self._at) / _HALF_LIFE_SECONDS)

    def add(self, seconds: float) -> None:
        if self.seconds < seconds < _OUTLIER_SECONDS:
            self._worst, self._at = min(seconds, _MAX_LAG_SECONDS), time.monotonic()


class Member:
    """Owns the health of one other manager. It belongs to the engine's loop; other threads only read it.

    Calls have no deadline. A frozen manager is passed over while it is silent, and is back with its first reply.
    """

    def __init__(self, name: str, peer: Peer, stats: TierStats, lag: ReplyLag) -> None:
        self.name, self.peer = name, peer
        self.breaker = CircuitBreaker()
        self.listed = True
        self.overdue = False
        self._stats, self._lag = stats, lag
        self._unanswered = 0
        self._heard = 0.0

    def responds_within(self, seconds: float) -> bool:
        return not self._unanswered or time.monotonic() - self._heard < seconds

    def call(self, call: rpc.Call[T]) -> asyncio.Future[T | None]:
        """The reply, or None if the call fails."""
        future: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()

        def settle(reply: T | None, error: BlockmgrError | None) -> None:
            self._unanswered, self._heard, self.overdue = self._unanswered - 1, time.monotonic(), False
            self._lag.add(self._heard - sent)
            if error is not None and isinstance(call, Announce):
                self.breaker.fail()  # This is how a manager that has left shows, and no request is the worse for it.
            elif error is not None:
                self.fail(error)
            future.set_result(reply)

        sent = time.monotonic()
        if not self._unanswered:
            self._heard = sent
        self._unanswered += 1
        try:
            self.peer.connection().ask(call, self.name, settle)
        except BlockmgrError as error:
            settle(None, error)
        return future

    def fail(self, why: object) -> None:
        self._stats.counts["failures"] += 1
        if (pause := self.breaker.fail()) is not None:
            _log.warning("a peer is not asked for %g s: %s", pause, why)

    def give_up(self) -> None:
        if not self.overdue:
            self.overdue = True
            self._stats.counts["failures"] += 1
            _log.info("the peer at %s is late, and is passed over until it answers", self.peer.endpoint)


class Fleet:
    """Owns the list of managers that are like this one, and its share of their directory. It belongs to the loop."""

    def __init__(self, name: str, service: PeerService, stats: TierStats) -> None:
        self.name, self.contact = name, service.metadata
        self.others: dict[str, Member] = {}
        self.view = DirectoryView([name])
        self.directory = KeyDirectory()
        self.lag = ReplyLag()
        self.retraction = Announce(name, self.contact, b"", b"", complete=False)  # No view has this name.
        self._service, self._stats = service, stats

    def meet(self, name: str, contact: bytes) -> None:
        if name not in self.others and name != self.name:
            with contextlib.suppress(BlockmgrError):
                self.others[name] = Member(name, self._service.connect(contact), self._stats, self.lag)

    def take_listing(self, contacts: dict[str, bytes], checked: set[str] | None) -> None:
        """One that still works must be missing twice, since a registry that has restarted takes a second to refill."""
        for name in [name for name in self.others if checked is None or name in checked]:
            member = self.others[name]
            if name not in contacts and (not member.listed or member.breaker.failures):
                if name in self.view.nodes:  # If it lives, it must not rely on announcements that will not come.
                    member.call(self.retraction)
                del self.others[name]
                self.directory.forget(name)
            member.listed = name in contacts
        for name, contact in contacts.items():
            self.meet(name, contact)

    def update_view(self) -> bool:
        """Whether it has changed."""
        if (view := DirectoryView([self.name, *self.others])).id == self.view.id:
            return False
        for name in set(self.view.nodes).difference(view.nodes):
            if name == self.name or name in self.others:
                self.call(name, self.retraction)
        self.view = view
        return True

    def usable(self, name: str, patience: float) -> bool:
        member = self.others.get(name)
        return name == self.name or (member is not None and member.breaker.usable and member.responds_within(patience))

    def call(self, name: str, call: rpc.Call[T]) -> asyncio.Future[T | None]:
        """As `Member.call`. This manager answers its own calls to the directory at once."""
        if name != self.name:
            return self.others[name].call(call)
        future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        assert isinstance(call, Announce | Locate)
        directory = self.directory
        future.set_result(directory.locate(call) if isinstance(call, Locate) else directory.announce(call, None))
        return future

    async def replies(
        self, calls: dict[asyncio.Future[T | None], str], patience: float, enough: Callable[[], object]
    ) -> AsyncIterator[tuple[asyncio.Future[T | None], T]]:
        """The replies as they come, until there are `enough` or the patience is over. `calls` says whom each is to."""
        pending, deadline = set(calls), time.monotonic() + patience
        while pending and not enough():
            if not any(future.done() for future in pending):
                await asyncio.wait(pending, timeout=deadline - time.monotonic(), return_when=asyncio.FIRST_COMPLETED)
            if not (done := {future for future in pending if future.done()}):
                for member in filter(None, (self.others.get(calls[future]) for future in pending)):
                    member.give_up()
                return
            pending -= done
            for future in done:
                if (reply := future.result()) is not None:
                    yield future, reply
