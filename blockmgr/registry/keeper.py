"""Keep a live owner's entries from expiring, and write them again when the registry has lost them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable

from blockmgr.errors import RegistryError
from blockmgr.registry.entry import Entry
from blockmgr.registry.store import Store

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 1.0


class Keeper:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries: dict[str, Entry] = {}
        # Held across writes, so that a refill never lands on top of a newer value or after a delete.
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._pause = _LONGEST_PAUSE
        self._thread: threading.Thread | None = None

    def keep(self, entry: Entry) -> None:
        with self._lock:
            self._store.write([entry])
            self._entries[entry.name] = entry
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="blockmgr-registry-keeper", daemon=True)
                self._thread.start()
            if entry.header.ttl_ms / 4000 < self._pause:
                self._wake.set()

    def drop(self, names: Iterable[str]) -> None:
        """Stop keeping these names, for a caller that is about to write or delete them."""
        if kept := [name for name in names if name in self._entries]:
            with self._lock:
                for name in kept:
                    self._entries.pop(name, None)

    def close(self) -> None:
        """Delete the kept entries, but for those that a successor has written since."""
        self._closed = True
        self._wake.set()
        if self._thread is not None:
            self._thread.join()
        with self._lock:
            entries, self._entries = list(self._entries.values()), {}
        try:
            found = zip(entries, self._store.headers([entry.name for entry in entries]), strict=True)
            if mine := [entry.name for entry, header in found if header and header.writer == entry.header.writer]:
                self._store.delete(mine)
        except RegistryError as error:
            log.warning("%d registry entries are left to expire: %s", len(entries), error)

    def _run(self) -> None:
        failing = False
        while True:
            with self._lock:
                self._pause = min([_LONGEST_PAUSE, *(e.header.ttl_ms / 4000 for e in self._entries.values())])
            self._wake.wait(self._pause)
            self._wake.clear()
            if self._closed:
                return
            try:
                with self._lock:
                    self._renew(list(self._entries.values()))
                failing = False
            except RegistryError as error:
                if not failing:
                    log.warning("registry entries cannot be renewed, and will be tried again: %s", error)
                failing = True

    def _renew(self, entries: list[Entry]) -> None:
        held, lost, outdated = [], [], []
        for entry, header in zip(entries, self._store.headers([entry.name for entry in entries]), strict=True):
            if header is None:
                lost.append(entry)
            elif header == entry.header:
                held.append(entry)
            elif header.writer == entry.header.writer:  # the server came back from an old snapshot
                outdated.append(entry)
        self._store.renew(held)
        if lost:
            self._store.write(lost, replace=False)
        if outdated:
            self._store.write(outdated)
