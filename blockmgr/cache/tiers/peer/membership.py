"""Who is there: this manager's entry in the registry, and those of the others."""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable
from itertools import compress
from typing import NamedTuple

from blockmgr.cache.description import Description
from blockmgr.cache.tiers.base import TierContext
from blockmgr.cache.tiers.peer.directory import DIRECTORY_NODES
from blockmgr.errors import BlockmgrError, FormatError, RegistryError
from blockmgr.layouts.file import StrPath
from blockmgr.registry import Registry
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import RELEASE_SECONDS
from blockmgr.runtime.threads import join, start_thread
from blockmgr.runtime.wakeup import Wakeup

_log = logging.getLogger(__name__)

VERSION = 2

_ROOT = "cache/"
_POLL_SECONDS = 1.0
_LARGE_FLEET = 64  # From here on, a manager polls three times less often.
_SECONDS_PER_ENTRY = 0.2  # A larger fleet is listed less often, so that each manager costs the registry the same.


class ManagerEntry(NamedTuple):
    """What a manager keeps in the registry."""

    contact: bytes
    description: Description


class Listing(NamedTuple):
    """The contacts of the managers that have an entry, of those that were `checked`, which is all if it is None."""

    contacts: dict[str, bytes]
    checked: set[str] | None


class Membership:
    """Owns a manager's registry connection and entry. After `start`, only its own thread uses them.

    `on_listed` hears of the managers with the same model, shape and shard. Their names sort by age.
    """

    def __init__(
        self, context: TierContext, url: StrPath, contact: bytes, on_listed: Callable[[Listing], object]
    ) -> None:
        self.name = f"{time.time_ns() // 10**6:012x}{secrets.token_hex(6)}"
        self._context, self._url, self._contact, self._on_listed = context, url, contact, on_listed
        self._prefix = f"{_ROOT}{VERSION}/{context.options.identity.hex()}/"
        self._registry: Registry | None = None
        self._kept: Description | None = None
        self._reported: set[tuple[str, ...]] = set()
        self._contacts: dict[str, bytes] = {}
        self._due = 0.0
        self._stop = Wakeup()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """A malformed address is an error, unlike a registry that is away."""
        self._refresh()
        self._context.counts["cold_starts"] += self._context.counts["registry_away"]
        self._thread = start_thread("cache-registry", self._watch)

    def close(self) -> None:
        self._stop.ring()
        join(self._thread, time.monotonic() + RELEASE_SECONDS)
        if self._registry is not None:
            self._registry.close()

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_SECONDS * (3 if len(self._contacts) >= _LARGE_FLEET else 1)):
            with contextlib.suppress(BlockmgrError):  # Short of threads or descriptors, or closed meanwhile.
                self._refresh()

    def _refresh(self) -> None:
        counts, own = self._context.counts, self._context.options.describe()
        joining = counts["registry_away"] or self._kept is None
        try:
            registry = self._registry = self._registry or Registry(self._url)
            # The entry comes before the listing, so of two managers that start together, one sees the other.
            if own != self._kept:
                registry.keep(self._prefix + self.name, rpc.encode(ManagerEntry(self._contact, own)))
                self._kept = own
            if not joining and time.monotonic() < self._due:
                return self._check_oldest(registry)
            entries = registry.items(_ROOT)
        except (RegistryError, FormatError) as error:
            if not counts["registry_away"]:
                _log.warning("the registry is away, so no new peers are found until it is back: %s", error)
            counts["registry_away"] = 1
            return
        entries.pop(self._prefix + self.name, None)
        self._contacts, sharing = self._compare(own, entries)
        counts["registry_away"], self._due = 0, time.monotonic() + _SECONDS_PER_ENTRY * len(entries)
        if joining:
            message = "found %d peers to share blocks with, of %d other managers in %s"
            _log.info(message, sharing, len(entries), registry.url)
        self._on_listed(Listing(self._contacts, None))

    def _check_oldest(self, registry: Registry) -> None:
        """Newcomers introduce themselves, so only the loss of one that keeps the directory is urgent."""
        left, checked, present = sorted(self._contacts), set(), dict[str, bytes]()
        while names := left[: DIRECTORY_NODES - len(present)]:
            entries = registry.get_many([self._prefix + name for name in names])
            present |= {name: self._contacts[name] for name in compress(names, entries)}
            checked.update(names)
            del left[: len(names)]
        self._on_listed(Listing(present, checked))

    def _compare(self, own: Description, entries: dict[str, bytes]) -> tuple[dict[str, bytes], int]:
        """The contacts under our prefix, and how many of those have our weights too."""
        contacts, sharing = {}, 0
        for name, entry in entries.items():
            try:
                contact, theirs = rpc.decode(ManagerEntry, entry if name.startswith(f"{_ROOT}{VERSION}/") else b"")
            except FormatError:
                self._report({"blockmgr release": "its entry in the registry has another format"})
                continue
            if alike := name.startswith(self._prefix):
                contacts[name.removeprefix(self._prefix)] = contact
            if own.weights is not None and alike and theirs.weights == own.weights:
                sharing += 1
            elif own.weights is not None:
                self._report(own.differences(theirs))
        return contacts, sharing

    def _report(self, differences: dict[str, str]) -> None:
        if (fields := tuple(differences)) not in self._reported:
            self._reported.add(fields)
            level = logging.INFO if fields == ("rank",) else logging.WARNING  # An engine's own ranks differ so.
            told = "; ".join(f"{field}: {values}" for field, values in differences.items())
            _log.log(level, "a live peer shares no blocks with this manager, since it differs in %s", told)
