"""The registry as its users see it."""

from __future__ import annotations

import itertools
import math
import numbers
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from blockmgr.errors import ClosedError, ConfigError
from blockmgr.registry import entry as form
from blockmgr.registry.directory import DirectoryStore
from blockmgr.registry.keeper import Keeper
from blockmgr.registry.server import ServerStore
from blockmgr.registry.store import Store, UnreachableError
from blockmgr.registry.url import parse

T = TypeVar("T")

# Notices do not cover expiry or another machine's write to a network file system, so a wait also looks by itself,
# after a tenth of the time that it has waited, within these bounds.
_POLL_SECONDS = (0.01, 0.25)
_MAX_TTL = 10 * 365 * 86400


class Registry:
    """Named blobs shared between processes, at `file:///path`, `redis://host` or `rediss://host`. Thread-safe."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        address = parse(url)
        self._store: Store = DirectoryStore(address) if isinstance(address, Path) else ServerStore(address)
        self._keeper = Keeper(self._store)
        self._writer = secrets.token_bytes(8)
        self._serials = itertools.count(1)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._closed = False
        self._waiters: dict[threading.Event, bytes] = {}
        self._listener: threading.Thread | None = None

    @property
    def url(self) -> str:
        """The address without credentials or options: fit for a log, not for connecting."""
        return self._store.url

    def put(self, name: str, value: bytes, *, ttl: float | None = None) -> None:
        """Write an entry that lasts `ttl` seconds, or until it is deleted."""
        self.put_many({form.check_name(name): value}, ttl=ttl)

    def put_many(self, values: Mapping[str, bytes], *, ttl: float | None = None) -> None:
        """Write entries in order, in one round trip. Each is atomic; the batch is not."""
        self._check_open()
        ttl_ms = 0 if ttl is None else _milliseconds(ttl)
        serial = next(self._serials)
        if entries := [form.encode(name, value, self._writer, serial, ttl_ms) for name, value in values.items()]:
            self._keeper.drop(values)
            self._store.write(entries)

    def keep(self, name: str, value: bytes, *, ttl: float = 15.0) -> None:
        """Write an entry that lasts while this object is open, and `ttl` seconds past the death of its process.

        It is written again if the registry loses it. Call again to change it; `put` or `delete` ends the keeping.
        """
        self._check_open()
        self._keeper.keep(form.encode(name, value, self._writer, next(self._serials), _milliseconds(ttl)))

    def get(self, name: str) -> bytes | None:
        return self.get_many([name])[0]

    def get_many(self, names: Iterable[str]) -> list[bytes | None]:
        self._check_open()
        wanted = _checked(names)
        found = zip(wanted, self._store.read(wanted), strict=True)
        return [None if data is None else form.decode_value(name, data) for name, data in found]

    def names(self, prefix: str = "") -> list[str]:
        """The names that start with `prefix`, sorted."""
        self._check_open()
        return sorted(self._store.names(_checked_prefix(prefix)))

    def items(self, prefix: str = "") -> dict[str, bytes]:
        """The entries whose names start with `prefix`, sorted by name."""
        names = self.names(prefix)
        return {name: value for name, value in zip(names, self.get_many(names), strict=True) if value is not None}

    def delete(self, *names: str) -> None:
        self._check_open()
        if _checked(names):
            self._keeper.drop(names)
            self._store.delete(names)

    def wait(self, name: str, *, timeout: float, unlike: bytes | None = None) -> bytes | None:
        """The value, as soon as there is one that differs from `unlike`. None when `timeout` seconds pass first."""

        def changed() -> bytes | None:
            value = self.get(name)
            return None if value == unlike else value

        return self.wait_until(changed, prefix=name, timeout=timeout)

    def wait_all(self, names: Iterable[str], *, timeout: float) -> list[bytes | None]:
        """The first value seen under each name. Those that had none after `timeout` seconds are None."""
        wanted = _checked(names)
        found: dict[str, bytes | None] = dict.fromkeys(wanted)

        def complete() -> bool:
            missing = [name for name, value in found.items() if value is None]
            found.update(zip(missing, self.get_many(missing), strict=True))
            return None not in found.values()

        self.wait_until(complete, prefix=os.path.commonprefix(wanted), timeout=timeout)  # noqa: RUF071
        return [found[name] for name in wanted]

    def wait_until(self, check: Callable[[], T | None], *, prefix: str = "", timeout: float) -> T | None:
        """Call `check` whenever a name under `prefix` may have changed, and return its first result other than None
        or False. None when `timeout` seconds pass first.

        The wait outlasts a restart of the registry, and raises RegistryError if it is still away at the deadline.
        """
        if not isinstance(timeout, numbers.Real) or math.isnan(timeout):
            raise ConfigError(f"timeout is {timeout!r:.80}; give a number of seconds")
        start = time.monotonic()
        woken = self._subscribe(_checked_prefix(prefix))
        try:
            while True:
                woken.clear()
                self._check_open()
                try:
                    result = check()
                except UnreachableError:
                    if time.monotonic() - start >= timeout:
                        raise
                else:
                    if result is not None and result is not False:
                        return result
                    if time.monotonic() - start >= timeout:
                        return None
                waited = time.monotonic() - start
                woken.wait(min(max(waited / 10, _POLL_SECONDS[0]), _POLL_SECONDS[1], timeout - waited))
        finally:
            with self._lock:
                del self._waiters[woken]

    def close(self) -> None:
        """Delete the kept entries and end every wait with ClosedError."""
        if self._pid != os.getpid():
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._changed(b"")
        self._keeper.close()
        if self._listener is not None:
            self._store.interrupt()
            self._listener.join()
        self._store.close()

    def __enter__(self) -> Registry:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Registry({self.url!r})"

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"{self!r} is closed")
        if self._pid != os.getpid():
            raise ClosedError(f"{self!r} belongs to the process that this one was forked from; open another")

    def _subscribe(self, prefix: str) -> threading.Event:
        self._check_open()  # before the lock, which a fork may have copied while it was held
        woken = threading.Event()
        with self._lock:
            if self._listener is None and not self._closed:
                self._listener = threading.Thread(
                    target=self._store.listen, args=(self._changed,), name="blockmgr-registry-listener", daemon=True
                )
                self._listener.start()
            self._waiters[woken] = self._store.topic(prefix)
        return woken

    def _changed(self, topic: bytes) -> None:
        with self._lock:
            for woken, wanted in self._waiters.items():
                if topic.startswith(wanted) or wanted.startswith(topic):
                    woken.set()


def _checked(names: Iterable[str]) -> list[str]:
    if isinstance(names, str | bytes):
        raise ConfigError(f"names is {names!r:.80}; give a list of names")
    return [form.check_name(name) for name in names]


def _checked_prefix(prefix: str) -> str:
    return prefix if prefix == "" else form.check_name(prefix)


def _milliseconds(ttl: float) -> int:
    if not isinstance(ttl, numbers.Real) or not 0 < float(ttl) <= _MAX_TTL:
        raise ConfigError(f"ttl is {ttl!r:.80}; give a number of seconds, over 0 and up to ten years")
    return math.ceil(float(ttl) * 1000)
