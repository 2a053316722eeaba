"""One owner's writes. Kept entries are held from expiring, and written again when the registry has lost them."""

from __future__ import annotations

import logging
import math
import secrets
import threading
import time
from collections.abc import Iterable

from blockmgr.errors import RegistryError
from blockmgr.registry.entry import HEADER_BYTES, Entry, Header, decode_header, encode
from blockmgr.registry.store import RegistryStore
from blockmgr.runtime.signals import interruptible, locked
from blockmgr.runtime.threads import join, start_thread
from blockmgr.runtime.wakeup import Wakeup

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 1.0
_HEAD_START_SECONDS = 2 * _LONGEST_PAUSE  # For a successor to write a lost entry, before the one it replaced does.


class Keeper:
    """Owns the kept entries, and the thread that renews them. Any thread may call it."""

    def __init__(self, store: RegistryStore) -> None:
        self._store = store
        self._writer = secrets.token_bytes(8)
        self._serial = 0
        self._entries: dict[str, Entry] = {}
        self._replaced: dict[str, float | None] = {}  # By a successor; with the time since which its entry is gone.
        # Held across writes, so that a refill never lands on top of a newer value or after a delete.
        self._lock = threading.Lock()
        self._wake = Wakeup()
        self._stopped = False
        self._pause = _LONGEST_PAUSE
        self._thread: threading.Thread | None = None

    def put(self, name: str, value: bytes, ttl_ms: int) -> None:
        entry = encode(name, value, self._writer, max(time.time_ns(), self._serial + 1), ttl_ms)
        self.drop([name])
        self._store.write([entry])

    def keep(self, name: str, value: bytes, ttl_ms: int) -> None:
        with locked(self._lock):
            self._thread = self._thread or start_thread("registry-keeper", self._run)
            # It must count as later than the entry that it replaces, even where that writer's clock is ahead.
            before = self._headers([name])[0]
            self._serial = max(time.time_ns(), self._serial + 1, before.serial % 2**63 + 1 if before else 0)
            entry = encode(name, value, self._writer, self._serial, ttl_ms)
            self._store.write([entry])
            self._entries[name] = entry
            self._replaced.pop(name, None)
        if ttl_ms / 4000 < self._pause:
            self._wake.ring()

    def drop(self, names: Iterable[str]) -> None:
        """Stop keeping these names, for a caller that is about to write or delete them."""
        if kept := [name for name in names if name in self._entries]:
            with locked(self._lock):
                for name in kept:
                    self._entries.pop(name, None)
                    self._replaced.pop(name, None)

    def close(self) -> None:
        """Delete the kept entries, but for those that a successor has written since."""
        self._stopped = True
        self._wake.ring()
        interruptible(join, self._thread, math.inf)
        with locked(self._lock):
            names, self._entries = list(self._entries), {}
        try:
            found = zip(names, self._headers(names), strict=True)
            if mine := [name for name, header in found if header and header.writer == self._writer]:
                self._store.delete(mine)
        except RegistryError as error:
            log.warning("%d registry entries are left to expire: %s", len(names), error)

    def _headers(self, names: list[str]) -> list[Header | None]:
        return list(map(decode_header, self._store.read(names, HEADER_BYTES)))

    def _run(self) -> None:
        failing = False
        while not self._stopped:
            with self._lock:
                self._pause = min([_LONGEST_PAUSE, *(e.header.ttl_ms / 4000 for e in self._entries.values())])
            self._wake.wait(self._pause)
            try:
                with self._lock:
                    self._renew([] if self._stopped else list(self._entries.values()))
                failing = False
            except RegistryError as error:
                if not failing:
                    log.warning("registry entries cannot be renewed, and will be tried again: %s", error)
                failing = True

    def _renew(self, entries: list[Entry]) -> None:
        held, lost, outdated, now = [], [], [], time.monotonic()
        for entry, header in zip(entries, self._headers([entry.name for entry in entries]), strict=True):
            if header is None:
                if entry.name in self._replaced:
                    since = self._replaced[entry.name] = self._replaced[entry.name] or now
                    if now - since < _HEAD_START_SECONDS:
                        continue
                lost.append(entry)
            elif header == entry.header:
                held.append(entry)
                self._replaced.pop(entry.name, None)
            elif _order(header) < _order(entry.header):  # From an old snapshot, or a predecessor that refilled first.
                outdated.append(entry)
            else:
                self._replaced[entry.name] = None
        self._store.renew(held)
        if lost:
            self._store.write(lost, replace=False)
        if outdated:
            self._store.write(outdated)


def _order(header: Header) -> tuple[int, bytes]:
    return header.serial, header.writer
