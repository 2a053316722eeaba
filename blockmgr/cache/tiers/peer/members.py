"""The managers that are like this one, and whether each can be relied on to answer."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from typing import TypeVar

from blockmgr.cache.breaker import CircuitBreaker
from blockmgr.cache.metrics import TierStats
from blockmgr.cache.tiers.peer.directory import DirectoryView, KeyDirectory
from blockmgr.cache.tiers.peer.messages import Announce
from blockmgr.errors import BlockmgrError
from blockmgr.runtime import rpc
from blockmgr.transfer.backends.ucx import PeerService

T = TypeVar("T")

_log = logging.getLogger(__name__)

PATIENCE_SECONDS = 0.5  # Only silence tells a frozen peer from a busy one, so this must be ample for a busy one.


class Member:
    """Owns the health of one manager. It belongs to the engine's loop; other threads only read it.

    One that lets a call wait too long is `overdue`, and is passed over until its next reply.
    """

    def __init__(self, name: str, contact: bytes, service: PeerService, stats: TierStats, *, listed: bool) -> None:
        self.name, self.contact, self.peer, self.listed = name, contact, service.connect(contact), listed
        self.breaker = CircuitBreaker()
        self.overdue = False
        self._stats = stats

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
            if error is not None and isinstance(call, Announce):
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


class Fleet:
    """Owns the `members`, of which this manager is one, and its share of their directory. It belongs to the loop."""

    def __init__(self, service: PeerService, stats: TierStats) -> None:
        name = f"{time.time_ns() // 10**6:012x}{secrets.token_hex(6)}"  # Names sort by age.
        self.own = Member(name, service.metadata, service, stats, listed=True)
        self.members = {name: self.own}
        self.view = DirectoryView([name])
        self.directory = KeyDirectory()
        self._service, self._stats = service, stats

    @property
    def alone(self) -> bool:
        return len(self.members) == 1

    def meet(self, name: str, contact: bytes, *, listed: bool = True) -> None:
        if name not in self.members:
            with contextlib.suppress(BlockmgrError):
                self.members[name] = Member(name, contact, self._service, self._stats, listed=listed)

    def take_listing(self, contacts: dict[str, bytes | None]) -> None:
        """One that still works must be missing twice, since a registry that has restarted takes a second to refill."""
        for name, contact in contacts.items():
            if contact is not None:
                self.meet(name, contact)
            if (member := self.members.get(name, self.own)) is not self.own:
                if contact is None and (not member.listed or member.breaker.failures):
                    del self.members[name]
                    self.directory.forget(name)
                member.listed = contact is not None
