"""Entries in a Redis or Valkey server, with an index of their names, so that a listing never visits other keys."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from typing import Any

from blockmgr.errors import RegistryError
from blockmgr.registry import entry as form
from blockmgr.registry.entry import Entry
from blockmgr.registry.store import UnreachableError
from blockmgr.runtime.signals import interruptible

log = logging.getLogger(__name__)

_Command = tuple[object, ...]

_PREFIX = b"blockmgr:"
# No name has the byte 0xff in it. The index is a sorted set, which holds _COMPLETE once a scan has filled it.
_INDEX, _COMPLETE = _PREFIX + b"\xffnames", b"\xff"
_SWEEP_SECONDS = 10.0
_SWEEP_NAMES = 1024
_TOPIC_BYTES = 256
_RECONNECT_SECONDS = 0.25
_REFUSED_SECONDS = 30.0


def _key(name: str) -> bytes:
    return _PREFIX + form.name_to_bytes(name)


def _decoded(raw: Iterable[bytes]) -> list[str]:
    return list(filter(None, map(form.name_from_bytes, raw)))


def _indexing(names: Iterable[str]) -> list[_Command]:
    return [("ZADD", _INDEX, 0, form.name_to_bytes(name)) for name in names]


class RedisStore:
    """Owns a pool of connections, which any thread may use."""

    def __init__(self, options: dict[str, Any]) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        host = f"[{options['host']}]" if ":" in options["host"] else options["host"]
        self.url = f"{'rediss' if 'ssl' in options else 'redis'}://{host}:{options['port']}/{options['db']}"
        self._password = options.get("password")
        self._failures = redis.exceptions
        # One more try replaces a connection that a restart broke. A timeout is not retried, so deadlines hold.
        retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
        self._client: Any = redis.Redis(
            **options,
            protocol=2,
            retry=retry,
            retry_on_error=[redis.ConnectionError],  # redis-py 5 retries nothing without it.
            max_connections=2**31,  # One for each thread that is calling; redis-py 8 would refuse the 101st.
        )
        self._channel = _PREFIX + b"changed:%d" % options["db"]  # channels are shared by all databases
        self._swept, self._warned = -_SWEEP_SECONDS, False
        try:
            self._check_server()
        except BaseException:
            self.close()
            raise

    def _check_server(self) -> None:
        _, info = self._run([("PING",)], optional=[("INFO",)])
        info = info if isinstance(info, dict) else {}
        # A cluster's node would list only its own share of the names, without a word.
        if (mode := info.get("redis_mode") or info.get("server_mode")) in ("cluster", "sentinel"):
            raise RegistryError(f"{self.url} runs in {mode} mode, which is not supported; use a standalone server")
        if info.get("maxmemory") and (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            log.warning("%s may drop entries when it is full (%s); set maxmemory-policy noeviction", self.url, policy)

    def write(self, entries: Sequence[Entry], *, replace: bool = True) -> None:
        def command(entry: Entry) -> _Command:
            expiry = ("PX", entry.header.ttl_ms) if entry.header.ttl_ms else ()
            return "SET", _key(entry.name), entry.data, *expiry, *(() if replace else ("NX",))

        names = [entry.name for entry in entries]
        self._run(list(map(command, entries)), optional=[*_indexing(names), self._notice(names)])
        if time.monotonic() - self._swept > _SWEEP_SECONDS:
            self._swept = time.monotonic()
            # A part of the index is pruned, so that names which nobody lists do not pile up.
            if isinstance(some := self._run([], optional=[("ZRANDMEMBER", _INDEX, _SWEEP_NAMES)])[0], list):
                self._prune(_decoded(some))

    def read(self, names: Sequence[str], limit: int) -> list[bytes]:
        return self._run([("GETRANGE", _key(name), 0, limit - 1) for name in names])

    def renew(self, entries: Sequence[Entry]) -> None:
        renewals = [("PEXPIRE", _key(entry.name), entry.header.ttl_ms) for entry in entries]
        self._run(renewals, optional=_indexing([entry.name for entry in entries]))

    def names(self, prefix: str) -> list[str]:
        start = form.name_to_bytes(prefix)
        listing = ("ZRANGEBYLEX", _INDEX, b"[" + start, b"(" + start + b"\xff")
        complete, found = self._run([], optional=[("ZSCORE", _INDEX, _COMPLETE), listing])
        refusal = next((reply for reply in (complete, found) if isinstance(reply, Exception)), None)
        if refusal is not None and not self._warned:
            self._warned = True
            log.warning("each listing scans all of %s, which refuses its index; allow +@sortedset", self.url)
        if complete is None or refusal is not None:
            return [name for name in self._build_index() if name.startswith(prefix)]
        return self._prune(_decoded(found))

    def delete(self, names: Sequence[str]) -> None:
        self._run([("DEL", *map(_key, names))], optional=[self._notice(names)])

    def changes(self, stopped: threading.Event) -> Iterator[bytes]:
        while not stopped.is_set():
            try:
                with self._errors(), self._client.pubsub() as feed:
                    feed.subscribe(self._channel)
                    while not stopped.is_set():
                        if message := feed.get_message(timeout=1.0):
                            # Anything may have changed before a subscription took effect.
                            yield message["data"] if message["type"] == "message" else b""
            except (RegistryError, ValueError) as error:  # ValueError: closed under us
                log.debug("no change notices: %s", error)
                passing = isinstance(error, UnreachableError | ValueError)
                stopped.wait(_RECONNECT_SECONDS if passing else _REFUSED_SECONDS)

    def interrupt(self) -> None:
        with suppress(RegistryError):
            self._run([("PUBLISH", self._channel, b"\xff")])  # No name starts so.

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _notice(self, names: Sequence[str]) -> _Command:
        start = os.path.commonprefix(list(names))  # noqa: RUF071
        return "PUBLISH", self._channel, form.name_to_bytes(start)[:_TOPIC_BYTES]

    def _build_index(self) -> list[str]:
        """The one scan of a server, which finds the entries that release 0.1 wrote."""
        with self._errors():
            keys = interruptible(set, self._client.scan_iter(match=_PREFIX + b"*", count=4096))
        names = _decoded(key[len(_PREFIX) :] for key in keys)
        self._run([], optional=[*_indexing(names), ("ZADD", _INDEX, 0, _COMPLETE)])
        return names

    def _prune(self, indexed: list[str]) -> list[str]:
        """Those of the names that have entries. The others leave the index."""
        live = list(compress(indexed, self.read(indexed, 1)))
        if gone := list(set(indexed).difference(live)):
            self._run([], optional=[("ZREM", _INDEX, *map(form.name_to_bytes, gone))])
            self._run([], optional=_indexing(compress(gone, self.read(gone, 1))))  # If written again meanwhile.
        return live

    def _run(self, commands: Sequence[_Command], optional: Sequence[_Command] = ()) -> list[Any]:
        """The replies, in one round trip. If an ACL refuses an `optional` command, its reply is the error."""
        with self._errors():
            batch = self._client.pipeline(transaction=False)
            for command in (*commands, *optional):
                batch.execute_command(*command)
            replies: list[Any] = interruptible(batch.execute, raise_on_error=False)
            for reply in replies[: len(commands)]:
                if isinstance(reply, Exception):
                    raise reply
            return replies

    @contextmanager
    def _errors(self) -> Iterator[None]:
        failures = self._failures
        try:
            yield
        except (failures.RedisError, OSError) as error:
            # The cause is left off: a server can quote the command that carried the password.
            reason = (str(error).replace(self._password, "***") if self._password else str(error))[:300]
            if self._password and "unknown command" in reason:  # It may have cut the password short.
                reason = "unknown command"
            if isinstance(error, failures.AuthenticationError):
                raise RegistryError(f"{self.url} refused the user or password; check them: {reason}") from None
            if isinstance(error, failures.ReadOnlyError):
                self._drop_idle_connections()  # After a failover, only a new one reaches the new primary.
                raise UnreachableError(f"{self.url} is a read-only replica; give the primary's address") from None
            if isinstance(error, failures.ResponseError):
                raise RegistryError(f"{self.url} refused a request: {reason}") from None
            raise UnreachableError(f"{self.url} cannot be reached: {reason}") from None
        except BaseException:
            self._drop_idle_connections()  # After Ctrl-C between a request and its reply, the next call would get that.
            raise

    def _drop_idle_connections(self) -> None:
        self._client.connection_pool.disconnect(inuse_connections=False)
