"""The cache as a scheduler sees it: a process with no tensors, which asks the ranks that have them."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from blockmgr.cache.keys import Field, Keys, KeySpace, Media, Tokens
from blockmgr.cache.naming import AnyKeys, checked_pin, listed_keys, void_space
from blockmgr.cache.scheduler.wire import Channel, encode, parse_address
from blockmgr.errors import ClosedError, ConfigError, FormatError, PeerError
from blockmgr.runtime.forks import check_process, parent_only
from blockmgr.runtime.handle import seconds

T = TypeVar("T")

_log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.5
_CLEAR_SECONDS = 60.0


class _Reply(NamedTuple):
    result: int
    refusal: str | None
    space: KeySpace


class _Rank:
    """A connection that comes back by itself. While a reply is overdue, the rank is not asked again."""

    def __init__(self, address: str | os.PathLike[str]) -> None:
        self.address = parse_address(address)
        self.trouble: Exception | None = None
        self.retry_at = 0.0
        self._channel: Channel | None = None
        self._overdue = False

    def ask(self, message: bytes, deadline: float) -> bool:
        if self._overdue and self.reply(0) is None and self._overdue:
            return False
        if self._channel is None and time.monotonic() >= self.retry_at:
            connection = parent_only(socket.socket(self.address.family))
            try:
                connection.settimeout(max(deadline - time.monotonic(), 1e-3))
                connection.connect(self.address.where)
                self._channel = Channel(connection)
            except OSError as error:
                connection.close()
                self._lose(error)
        self._overdue = self._channel is not None
        return self.tell(message, deadline)

    def tell(self, message: bytes, deadline: float) -> bool:
        try:
            if self._channel is not None:
                self._channel.send(message, deadline)
        except OSError as error:
            self._lose(error)
        return self._channel is not None

    def reply(self, deadline: float) -> _Reply | None:
        assert self._channel is not None
        try:
            result, refusal, (model, page_size, weights, history, updates) = self._channel.receive(deadline)
            space = KeySpace(
                model=model, dtype="", page_size=page_size, weights=weights, _history=history, _updates=updates
            )
            self._overdue, self.trouble = False, None
            return _Reply(int(result), refusal, space)
        except TimeoutError as error:
            self.trouble = error
        except (OSError, ValueError, TypeError) as error:
            self._lose(error)
        return None

    def close(self) -> None:
        if self._channel is not None:
            self._channel.socket.close()
        self._channel, self._overdue = None, False

    def _lose(self, error: Exception) -> None:
        if self._channel is not None:
            _log.warning("lost the cache at %s, so nothing matches until it is back: %s", self.address.where, error)
        self.close()
        self.trouble, self.retry_at = error, time.monotonic() + _RECONNECT_SECONDS


class CacheClient:
    """Matches and pins on all ranks of an engine, whose managers `serve` at `addresses`. Any thread may use it.

    Its keys are valid on every rank. A rank that does not answer in `timeout` seconds makes a match a miss. The
    constructor waits up to `connect_timeout` seconds for the ranks to start.
    """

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
        self._ranks = [_Rank(address) for address in listed]
        self._timeout = seconds(timeout)
        self._lock = threading.RLock()
        self._pid, self._closed = os.getpid(), False
        try:
            spaces = self._connect(seconds(connect_timeout, "connect_timeout"))
        except BaseException:
            self.close()
            raise
        self._space = _agreed(spaces)
        self.block_tokens: int = self._space.page_size
        """How many tokens a key stands for."""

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
        if not known:
            self._ask("hello")
        return self._space.keys(tokens, salt=salt, lora=lora, media=media, known=known)

    def bind(self, hashes: AnyKeys, *, salt: Field = None, lora: Field = None) -> list[bytes]:
        """Keys for an engine's own hashes, under the weights that the ranks have now."""
        self._ask("hello")
        return self._space.bind(hashes, salt=salt, lora=lora)

    def is_current(self, keys: Sequence[bytes]) -> bool:
        """Whether this client's keys were made under the weights that the ranks last reported."""
        return self._space.owns(keys)

    def match(self, keys: AnyKeys, *, pin: str | None = None) -> int:
        """The longest hit that all ranks have. Under the name `pin`, each keeps it until its `load`, or `unpin`."""
        listed, pin = listed_keys(keys), None if pin is None else checked_pin(pin)
        hits, verb = {len(listed), -1}, "match"
        check_process(self._pid, "CacheClient")
        with self._lock:
            # With a window, a rank may lack a hit that is shorter than its own, so this can take several rounds.
            while len(hits) > 1:
                asked = listed if -1 in hits else listed[: min(hits)]
                replies, verb = self._ask(verb, list(asked), pin), "rematch"
                hits = {0} if replies is None else {reply.result for reply in replies}
            hit = 0 if isinstance(keys, Keys) and not self.is_current(keys) else hits.pop()
            if not hit and pin is not None:
                self.unpin(pin)
        return hit

    def unpin(self, pin: str) -> None:
        """Let go of a hit on all ranks, as when its request is aborted. This does not wait for them."""
        message = encode(["unpin", None, checked_pin(pin)])
        check_process(self._pid, "CacheClient")
        with self._lock:
            self._talk(lambda: [rank.tell(message, time.monotonic() + self._timeout) for rank in self._ranks])

    def clear(self) -> None:
        """`BlockManager.clear` on all ranks. Raises if one of them cannot be reached."""
        check_process(self._pid, "CacheClient")
        with self._lock:
            if self._ask("clear", timeout=_CLEAR_SECONDS) is None:
                raise PeerError(f"{self._trouble()}, so it may still hold blocks; try again")

    def close(self) -> None:
        """The ranks let go of this client's pins."""
        if self._pid == os.getpid():
            with self._lock:
                self._closed = True
                for rank in self._ranks:
                    rank.close()

    def __enter__(self) -> CacheClient:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _connect(self, limit: float) -> list[KeySpace]:
        deadline = time.monotonic() + limit
        while (replies := self._ask("hello", timeout=max(deadline - time.monotonic(), self._timeout))) is None:
            if time.monotonic() >= deadline or any(isinstance(rank.trouble, FormatError) for rank in self._ranks):
                raise PeerError(f"{self._trouble()}; call serve() with that address on the rank's BlockManager")
            time.sleep(0.02)
            for rank in self._ranks:
                rank.retry_at = 0.0
        if len(kinds := {(reply.space.model, reply.space.page_size) for reply in replies}) > 1:
            raise ConfigError(f"the ranks differ in model or block size: {sorted(kinds)}; pass those of one engine")
        return [reply.space for reply in replies]

    def _ask(
        self, verb: str, keys: Any = None, pin: str | None = None, timeout: float | None = None
    ) -> list[_Reply] | None:
        """Every rank's reply, or None if one is missing."""
        check_process(self._pid, "CacheClient")
        message = encode([verb, keys, pin])
        with self._lock:
            if self._closed:
                raise ClosedError("the CacheClient is closed; make a new one")
            deadline = time.monotonic() + (self._timeout if timeout is None else timeout)

            def exchange() -> list[_Reply]:
                asked = [rank for rank in self._ranks if rank.ask(message, deadline)]
                return [reply for rank in asked if (reply := rank.reply(deadline)) is not None]

            replies = self._talk(exchange)
            if refusal := next((reply.refusal for reply in replies if reply.refusal), None):
                raise (PeerError if verb == "clear" else ConfigError)(refusal)
            if len(replies) < len(self._ranks):
                return None
            self._space = _agreed([reply.space for reply in replies])
            return replies

    def _talk(self, exchange: Callable[[], T]) -> T:
        """After Ctrl-C nobody knows what was sent or taken, so the connections start afresh."""
        try:
            return exchange()
        except BaseException:
            for rank in self._ranks:
                rank.close()
            raise

    def _trouble(self) -> str:
        rank = next((rank for rank in self._ranks if rank.trouble is not None), self._ranks[0])
        return f"the cache at {rank.address.where!r} does not answer ({rank.trouble})"


def _agreed(spaces: Sequence[KeySpace]) -> KeySpace:
    """A request that begins while the ranks have different weights must be stored by none of them."""
    return spaces[0] if len({space.identity for space in spaces}) == 1 else void_space(spaces[0].page_size)
