"""The registry as its users see it."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from blockmgr.errors import ClosedError, ConfigError
from blockmgr.registry import entry as form
from blockmgr.registry.directory import DirectoryStore
from blockmgr.registry.keeper import Keeper
from blockmgr.registry.redis_store import RedisStore
from blockmgr.registry.store import RegistryStore, UnreachableError
from blockmgr.registry.url import parse
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.signals import interruptible
from blockmgr.runtime.threads import join, start_thread
from blockmgr.runtime.wakeup import Wakeup

T = TypeVar("T")

# Notices do not cover expiry or another machine's write to a network file system, so a wait also looks by itself,
# after a tenth of the time that it has waited, within these bounds.
_POLL_SECONDS = (0.01, 0.25)
_MAX_TTL = 10 * 365 * 86400


class Registry:
    """Named blobs shared between processes, at `file:///path`, `redis://host` or `rediss://host`. Thread-safe.

    A name is any non-empty text of up to 64 KiB, and a value is up to 256 MiB of bytes. It owns a connection, a thread
    that renews kept entries and one that hears of changes; each thread starts when it is first needed.
    """

    @entry_point
    def __init__(self, url: str | os.PathLike[str]) -> None:
        address = parse(url)
        self._store: RegistryStore = DirectoryStore(address) if isinstance(address, Path) else RedisStore(address)
        self._keeper = Keeper(self._store)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._waiters: dict[Wakeup, bytes] = {}
        self._listener: threading.Thread | None = None

    @property
    def url(self) -> str:
        """The address without credentials or options: fit for a log, not for connecting."""
        return self._store.url

    @entry_point
    def put(self, name: str, value: bytes, *, ttl: float | None = None) -> None:
        """Write an entry, atomically, that lasts `ttl` seconds or until it is deleted."""
        self._check_open()
        self._keeper.put(form.check_name(name), value, 0 if ttl is None else _milliseconds(ttl))

    @entry_point
    def keep(self, name: str, value: bytes, *, ttl: float = 15.0) -> None:
        """Write an entry that lasts while this object is open, and `ttl` seconds past the death of its process.

        It is written again if the registry loses it. Call again to change it; `put` or `delete` ends the keeping.
        Where several live processes keep one name, it has the value of the last to call this.
        """
        self._check_open()
        self._keeper.keep(form.check_name(name), value, _milliseconds(ttl))

    def get(self, name: str) -> bytes | None:
        """The value, or None if there is no such entry."""
        return self.get_many([name])[0]

    @entry_point
    def get_many(self, names: Iterable[str]) -> list[bytes | None]:
        """`get` for each name, in one round trip."""
        self._check_open()
        wanted = _checked(names)
        found = zip(wanted, self._store.read(wanted, form.MAX_ENTRY_BYTES), strict=True)
        return [form.decode_value(name, data) if data else None for name, data in found]

    @entry_point
    def names(self, prefix: str = "") -> list[str]:
        """The names that start with `prefix`, sorted."""
        self._check_open()
        return sorted(self._store.names(_checked_prefix(prefix)))

    def items(self, prefix: str = "") -> dict[str, bytes]:
        """The entries whose names start with `prefix`, sorted by name."""
        names = self.names(prefix)
        return {name: value for name, value in zip(names, self.get_many(names), strict=True) if value is not None}

    @entry_point
    def delete(self, *names: str) -> None:
        """Remove these entries, where they exist."""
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

    @entry_point
    def wait_until(self, check: Callable[[], T | None], *, prefix: str = "", timeout: float) -> T | None:
        """Call `check` whenever a name under `prefix` may have changed, and return its first result other than None
        or False. None when `timeout` seconds pass first.

        The wait outlasts a restart of the registry, and raises RegistryError if it is still away at the deadline.
        """
        if not isinstance(timeout, numbers.Real) or math.isnan(timeout):
            raise ConfigError(f"timeout is {timeout!r:.80}; give a number of seconds")
        start = time.monotonic()
        woken = Wakeup()
        try:
            self._subscribe(woken, _checked_prefix(prefix))
            while True:
                self._check_open()
                try:
                    result = interruptible(check)
                except UnreachableError:
                    if time.monotonic() - start >= timeout:
                        raise
                else:
                    if result is not None and result is not False:
                        return result
                    if time.monotonic() - start >= timeout:
                        return None
                waited = time.monotonic() - start
                pause = min(max(waited / 10, _POLL_SECONDS[0]), _POLL_SECONDS[1], max(timeout - waited, 0))
                woken.wait(pause)
        finally:
            self._waiters.pop(woken, None)

    @entry_point(closes=True)
    def close(self) -> None:
        """Delete the kept entries and end every wait with ClosedError."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
        self._changed(b"")
        with contextlib.ExitStack() as steps:  # Ctrl-C cuts one step short, and not the others.
            steps.callback(self._store.close)
            if self._listener is not None:
                steps.callback(interruptible, join, self._listener, math.inf)
                steps.callback(self._store.interrupt)
            self._keeper.close()

    def __enter__(self) -> Registry:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Registry({self.url!r})"

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ClosedError(f"{self!r} is closed")

    def _subscribe(self, woken: Wakeup, prefix: str) -> None:
        with self._lock:
            if self._listener is None and not self._closed.is_set():
                self._listener = start_thread("registry-listener", self._listen)
            self._waiters[woken] = form.name_to_bytes(prefix)

    def _listen(self) -> None:
        for start in self._store.changes(self._closed):
            self._changed(start)

    def _changed(self, start: bytes) -> None:
        for woken, wanted in self._waiters.copy().items():
            if start.startswith(wanted) or wanted.startswith(start):
                woken.ring()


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
