"""Who is there: this manager's entry in the registry, and those of the others."""

from __future__ import annotations

import contextlib
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable

from blockmgr.cache.description import Description
from blockmgr.errors import ClosedError, FormatError, RegistryError
from blockmgr.layouts.file import StrPath
from blockmgr.registry import Registry
from blockmgr.registry.url import parse
from blockmgr.runtime.threads import join, start_thread
from blockmgr.runtime.wakeup import Wakeup

_log = logging.getLogger(__name__)

VERSION = 2

_ROOT = "cache/"
_POLL_SECONDS = 0.5
_SECONDS_PER_ENTRY = 0.05  # A larger fleet is listed less often, so that each manager costs the registry the same.
_CLOSE_SECONDS = 5.0


class Membership:
    """Owns a manager's registry connection and entry. After `start`, only its own thread uses them.

    `on_listed` gets the names and contacts of the other managers whose blocks have the same shape and shard.
    """

    def __init__(
        self,
        url: StrPath,
        identity: bytes,
        contact: bytes,
        describe: Callable[[], Description],
        on_listed: Callable[[dict[str, bytes]], object],
    ) -> None:
        parse(url)  # A malformed address is an error, unlike a registry that is away.
        self._url, self._contact, self._describe, self._on_listed = url, contact, describe, on_listed
        self._prefix = f"{_ROOT}{VERSION}/{identity.hex()}/"
        self.name = self._prefix + secrets.token_hex(8)
        self.away = False
        self._registry: Registry | None = None
        self._kept: Description | None = None
        self._reported: set[tuple[str, ...]] = set()
        self._pause = _POLL_SECONDS
        self._stop = Wakeup()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._refresh()
        self._thread = start_thread("cache-registry", self._watch)

    def close(self) -> None:
        self._stop.ring()
        join(self._thread, time.monotonic() + _CLOSE_SECONDS)
        if self._registry is not None:
            self._registry.close()

    def _watch(self) -> None:
        with contextlib.suppress(ClosedError):
            while not self._stop.wait(self._pause):
                self._refresh()

    def _refresh(self) -> None:
        joining, own = self.away or self._kept is None, self._describe()
        try:
            if self._registry is None:
                self._registry = Registry(self._url)
            # The entry comes before the listing, so of two managers that start together, one sees the other.
            if own != self._kept:
                self._registry.keep(self.name, json.dumps([self._contact.hex(), *own]).encode())
                self._kept = own
            entries = self._registry.items(_ROOT)
        except (RegistryError, FormatError) as error:
            if not self.away:
                _log.warning("the registry is away, so no new peers are found until it is back: %s", error)
            self.away = True
            return
        self.away, self._pause = False, _POLL_SECONDS + _SECONDS_PER_ENTRY * len(entries)
        entries.pop(self.name, None)
        contacts, sharing = {}, 0
        for name, entry in entries.items():
            try:
                contact, theirs = _decode(name, entry)
            except (ValueError, TypeError):
                self._report({"blockmgr release": "its entry in the registry has another format"})
                continue
            if name.startswith(self._prefix):
                contacts[name] = contact
            if own.weights is not None:
                if name in contacts and theirs.weights == own.weights:
                    sharing += 1
                else:
                    self._report(own.differences(theirs))
        if joining:
            url = self._registry.url
            _log.info("found %d peers to share blocks with, of %d other managers in %s", sharing, len(entries), url)
        self._on_listed(contacts)

    def _report(self, differences: dict[str, str]) -> None:
        if (fields := tuple(differences)) not in self._reported:
            self._reported.add(fields)
            level = logging.INFO if fields == ("rank",) else logging.WARNING  # An engine's own ranks differ so.
            told = "; ".join(f"{field}: {values}" for field, values in differences.items())
            _log.log(level, "a live peer shares no blocks with this manager, since it differs in %s", told)


def _decode(name: str, entry: bytes) -> tuple[bytes, Description]:
    if not name.startswith(f"{_ROOT}{VERSION}/"):
        raise ValueError(name)
    contact, weights, fields = json.loads(entry)
    return bytes.fromhex(contact), Description(weights, [(str(field), str(value)) for field, value in fields])
