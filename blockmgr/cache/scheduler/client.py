"""The cache as a scheduler sees it: a process with no tensors, which asks the ranks that have them."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from blockmgr.cache.keys import KEY_BYTES, Field, Keys, KeySpace, Media, Tokens, forgettable, tenant_of
from blockmgr.cache.naming import AnyKeys, checked_pin, listed_keys, void_space
from blockmgr.cache.scheduler.messages import (
    MAX_KEYS,
    Delete,
    GetStats,
    GetWeights,
    Match,
    RankReply,
    Unkeep,
    Unpin,
    space_of,
)
from blockmgr.errors import BlockmgrError, ClosedError, ConfigError, PeerError, TransferTimeoutError
from blockmgr.runtime import rpc, signals
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.handle import seconds

_log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.5
_DELETE_SECONDS = 120.0
_MOST_SOURCES = 1 << 14  # A client does not hear of the loads that end its pins.
_GLANCE_SECONDS = 0.002  # Enough for ranks to answer from their own tiers, so that such a hit takes no second call.


class _RankConnection:
    """Owns the connection to one rank, which comes back by itself. It is used under its client's lock."""

    def __init__(self, address: str | os.PathLike[str]) -> None:
        self.connection = rpc.BlockingConnection(address)
        self.trouble: BlockmgrError | None = None
        self.retry_at = 0.0
        self.address = address
        self._overdue: rpc.PendingReply[RankReply] | None = None

    def ask(self, call: rpc.Call[RankReply]) -> rpc.PendingReply[RankReply] | None:
        """While a reply is overdue, the rank is not asked again."""
        if self._overdue is not None and not self._overdue.done():
            return None
        if self.connection.why_closed is not None and time.monotonic() >= self.retry_at:
            self.connection = rpc.BlockingConnection(self.address)
            self.retry_at = time.monotonic() + _RECONNECT_SECONDS
        return self.connection.call(call)

    def take(self, pending: rpc.PendingReply[RankReply] | None, *, quiet: bool) -> RankReply | None:
        if pending is None:
            return None
        try:
            reply, self.trouble = pending.wait(0), None
        except BlockmgrError as error:
            if self.trouble is None and not quiet:
                _log.warning("nothing matches until a rank's cache answers again: %s", error)
            if isinstance(error, TransferTimeoutError):
                self._overdue = pending
            self.trouble = error
            return None
        return reply


class _Round:
    """Owns the replies to one call to all ranks. It is used under its client's lock."""

    def __init__(self, ranks: list[_RankConnection], call: rpc.Call[RankReply], limit: float) -> None:
        self._pending = {rank: rank.ask(call) for rank in ranks}
        self._deadline = time.monotonic() + limit

    def wait(self, seconds: float = math.inf, *, quiet: bool = False) -> list[RankReply] | None:
        """Every rank's reply; an empty list if one has failed or is overdue; None if the seconds pass first."""
        until = min(time.monotonic() + seconds, self._deadline)
        for pending in filter(None, self._pending.values()):
            if not pending.done(until - time.monotonic()) and until < self._deadline:
                return None
        replies = [rank.take(pending, quiet=quiet) for rank, pending in self._pending.items()]
        return [] if None in replies else list(filter(None, replies))


@dataclass
class _PendingMatch:
    """The keys that the caller gave, and the latest round for them. It is used under its client's lock."""

    keys: list[Any]
    call: Match
    round: _Round


class CacheClient:
    """Matches and pins on all ranks of an engine, whose managers `serve` at `addresses`. Any thread may use it.

    Its keys are valid on every rank. A rank that does not answer in `timeout` seconds makes a match a miss. The
    constructor waits up to `connect_timeout` seconds for the ranks to start. It owns their connections, and no thread.
    """

    @entry_point
    def __init__(
        self,
        addresses: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        timeout: float = 1.0,
        connect_timeout: float = 60.0,
    ) -> None:
        listed: Sequence[Any] = addresses if isinstance(addresses, list | tuple) else [addresses]
        if not listed:
            raise ConfigError("addresses is empty; pass what serve() returned on each rank")
        self._timeout, limit = seconds(timeout), seconds(connect_timeout, "connect_timeout")
        self._lock = threading.RLock()
        self._lookups: dict[str, _PendingMatch] = {}
        self._sources: OrderedDict[str, list[tuple[str, int]]] = OrderedDict()
        self._ranks: list[_RankConnection] = []
        self._closed = False
        self.deletions = 0
        """How often the ranks together had begun to forget or clear, when keys were last made."""
        try:
            self._ranks += map(_RankConnection, listed)
            self._space = self._connect(time.monotonic() + limit)
        except BaseException:
            self.close()
            raise
        self.block_tokens: int = self._space.page_size
        """How many tokens a key stands for."""

    @entry_point(pure=True)
    def keys(
        self,
        tokens: Tokens,
        *,
        salt: Field = None,
        lora: Field = None,
        media: Media = None,
        known: Sequence[bytes] = (),
    ) -> list[bytes]:
        """As `BlockManager.keys`. Without `known`, the ranks are first asked which weights they have."""
        return self._made(lambda space: space.keys(tokens, salt=salt, lora=lora, media=media, known=known), salt, known)

    @entry_point(pure=True)
    def bind(self, hashes: AnyKeys, *, salt: Field = None, lora: Field = None) -> list[bytes]:
        """Keys for an engine's own hashes, under the weights that the ranks have now."""
        listed = listed_keys(hashes)
        return self._made(lambda space: space.bind(listed, salt=salt, lora=lora), salt)

    def is_current(self, keys: Sequence[bytes]) -> bool:
        """Whether this client's keys were made under the weights that the ranks last reported."""
        return self._space.owns(keys)

    @entry_point
    def match(self, keys: AnyKeys, *, pin: str | None = None) -> int:
        """The longest hit that all ranks have. Under the name `pin`, each keeps it until its `load`, or `unpin`."""
        with signals.locked(self._lock):
            if pin is not None:
                self._lookups.pop(checked_pin(pin), None)
            return self._agree(self._begin(listed_keys(keys), pin), math.inf) or 0

    @entry_point
    def lookup(self, keys: AnyKeys, *, pin: str, after: Sequence[bytes] = ()) -> int | None:
        """`match` for a scheduler that must not wait. None means "not yet": call again with the same arguments.

        A frozen rank or peer then delays this request alone. `unpin` abandons it. If the keys are only the end of a
        request, the shared store needs those that they come `after`.
        """
        listed, glance = listed_keys(keys), 0.0 if self._lookups else _GLANCE_SECONDS
        with signals.locked(self._lock):
            if checked_pin(pin) not in self._lookups or self._lookups[pin].keys != listed:
                self._lookups[pin] = self._begin(listed[:], pin, after)
            if (hit := self._agree(self._lookups[pin], glance)) is not None:
                self._lookups.pop(pin, None)
            return hit

    def hit_tiers(self, pin: str) -> list[tuple[str, int]]:
        """As `BlockManager.hit_tiers`, for the last match under this name and the rank that has the least in memory."""
        return list(self._sources.get(checked_pin(pin), ()))

    @entry_point
    def unpin(self, pin: str) -> None:
        """Let go of a hit on all ranks, as when its request is aborted. This does not wait for them."""
        with signals.locked(self._lock):
            self._lookups.pop(checked_pin(pin), None)
            self._sources.pop(pin, None)
            for rank in self._ranks:
                rank.connection.send(Unpin(pin))

    def clear(self, *, local: bool = False) -> None:
        """`BlockManager.clear` on all ranks. Raises if one of them fails or cannot be reached."""
        self._order(Delete(None, bool(local)))

    def forget(self, *, salt: Field) -> None:
        """`BlockManager.forget` on all ranks. Raises if one of them fails or cannot be reached."""
        self._order(Delete(forgettable(salt), False))

    def unkeep(self) -> None:
        """`BlockManager.unkeep` on all ranks. Raises if one of them cannot be reached."""
        self._order(Unkeep())

    def stats(self) -> list[dict[str, float]]:
        """Each rank's `BlockManager.stats`, or none while a rank does not answer."""
        return [dict(reply.stats) for reply in self._ask(GetStats(), self._timeout)]

    @entry_point(closes=True)
    def close(self) -> None:
        """The ranks let go of this client's pins."""
        with signals.locked(self._lock):
            self._closed, self._lookups = True, {}
            for rank in self._ranks:
                rank.connection.close()

    def __enter__(self) -> CacheClient:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, call: rpc.Call[RankReply], limit: float) -> _Round:
        if self._closed:
            raise ClosedError("the CacheClient is closed; make a new one")
        return _Round(self._ranks, call, limit)

    @entry_point
    def _order(self, call: rpc.Call[RankReply]) -> None:
        """It has connections of its own, so that other threads' matches do not wait for it."""
        if self._closed:
            raise ClosedError("the CacheClient is closed; make a new one")
        with contextlib.ExitStack() as connections:
            ranks = []
            for rank in self._ranks:
                ranks.append(own := _RankConnection(rank.address))
                own.retry_at = math.inf
                connections.callback(own.connection.close)
            _Round(ranks, GetWeights(b"", 0), self._timeout).wait(quiet=True)  # A frozen rank is not asked again.
            if not _Round(ranks, call, _DELETE_SECONDS).wait(quiet=True):
                raise PeerError(f"{_trouble(ranks)}, so it may still hold blocks; try again")

    def _made(self, make: Callable[[KeySpace], Keys], salt: Field, known: Sequence[bytes] = ()) -> Keys:
        """A new request's keys go by the ranks' weights. The ranks learn its tenant, which a plain list cannot say."""
        keys, tenant = make(space := self._space), tenant_of(salt)
        for _ in () if known else range(2):
            self._ask(GetWeights(keys[0] if keys else b"", tenant), self._timeout)
            if self._space == space:
                break
            keys = make(space := self._space)
        keys.tenant = tenant
        return keys

    def _connect(self, deadline: float) -> KeySpace:
        call = GetWeights(b"", 0)
        while not (replies := self._ask(call, max(deadline - time.monotonic(), self._timeout), quiet=True)):
            if time.monotonic() >= deadline or any(rank.connection.why_closed == rpc.FOREIGN for rank in self._ranks):
                raise PeerError(f"{_trouble(self._ranks)}; call serve() with that address on the rank's BlockManager")
            signals.interruptible(time.sleep, 0.02)
            for rank in self._ranks:
                rank.retry_at = 0.0
        spaces = [space_of(reply.weights) for reply in replies]
        if len(kinds := {(space.model, space.page_size) for space in spaces}) > 1:
            raise ConfigError(f"the ranks differ in model or block size: {sorted(kinds)}; pass those of one engine")
        return _agreed(replies)

    @entry_point
    def _ask(self, call: rpc.Call[RankReply], limit: float, *, quiet: bool = False) -> list[RankReply]:
        with signals.locked(self._lock):
            if replies := self._send(call, limit).wait(quiet=quiet):
                self._space, self.deletions = _agreed(replies), sum(reply.deletions for reply in replies)
            return replies or []

    def _begin(self, keys: list[Any], pin: str | None, after: Sequence[bytes] = ()) -> _PendingMatch:
        """A hit is a prefix, so the answer for the keys that fit in a message holds for a longer list too."""
        sent = keys[:MAX_KEYS] if len(keys) > MAX_KEYS else keys
        if not _are_keys(sent):
            sent = self.bind(sent)
        if not _are_keys(after):
            after = self.bind(after)
        call = Match(b"".join(sent), pin, counted=True, after=b"".join(after) if len(after) <= MAX_KEYS else b"")
        return _PendingMatch(keys, call, self._send(call, self._timeout))

    def _agree(self, match: _PendingMatch, seconds: float) -> int | None:
        """The hit, unless a round takes more than so many seconds."""
        # With a window, a rank may lack a hit that is shorter than its own, so this can take several rounds.
        while (replies := match.round.wait(seconds)) and len(hits := {reply.hit for reply in replies}) > 1:
            match.call = replace(match.call, keys=match.call.keys[: min(hits) * KEY_BYTES], counted=False)
            match.round = self._send(match.call, self._timeout)
        if replies is None:
            return None
        hit = 0
        if replies:
            space = _agreed(replies)
            if seconds == math.inf:  # A lookup's replies may be older than what is known by now.
                self._space = space
            if not isinstance(match.keys, Keys) or space.owns(match.keys):
                hit = replies[0].hit
        if not hit and match.call.pin is not None:
            self.unpin(match.call.pin)
        elif match.call.pin is not None:
            runs = [reply.sources for reply in replies]
            self._sources[match.call.pin] = min(
                runs, key=lambda own: sum(count for tier, count in own if tier == "host")
            )
            if len(self._sources) > _MOST_SOURCES:
                self._sources.popitem(last=False)
        return hit


def _are_keys(keys: Sequence[Any]) -> bool:
    if not keys or (isinstance(keys, Keys) and keys.made == keys):
        return True
    return set(map(type, keys)) <= {bytes} and set(map(len, keys)) <= {KEY_BYTES}


def _trouble(ranks: Sequence[_RankConnection]) -> str:
    why = next((rank.trouble for rank in ranks if rank.trouble), "an earlier call is overdue")
    return f"a rank's cache does not answer ({why})"


def _agreed(replies: Sequence[RankReply]) -> KeySpace:
    """A request that begins while the ranks have different weights must be stored by none of them."""
    space = space_of(replies[0].weights)
    return space if len({reply.weights for reply in replies}) == 1 else void_space(space.page_size)
