"""Who is there: this manager's entry in the registry, and those of the others."""

from __future__ import annotations

import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from blockmgr.cache.description import Description
from blockmgr.cache.tiers.base import TierContext
from blockmgr.cache.tiers.peer.directory import DirectoryView
from blockmgr.cache.tiers.peer.members import Fleets, Listed, Listing, fleet_id
from blockmgr.cache.tiers.peer.messages import HeldShards, ManagerId
from blockmgr.errors import BlockmgrError, FormatError, RegistryError
from blockmgr.layouts.file import StrPath
from blockmgr.registry import Registry
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import RELEASE_SECONDS, TransferHandle
from blockmgr.runtime.threads import WorkerPool, join, start_thread
from blockmgr.runtime.wakeup import Wakeup

_log = logging.getLogger(__name__)

VERSION = 2

_ROOT = "cache/"
_PREFIX = f"{_ROOT}{VERSION}/"
_HEX = re.compile("[0-9a-f]+")
_POLL_SECONDS = 1.0
_LARGE_FLEET = 64  # From here on, a manager polls three times less often.
_SECONDS_PER_ENTRY = 0.2  # A larger fleet is listed less often, so that each manager costs the registry the same.


class ManagerEntry(NamedTuple):
    """What a manager keeps in the registry."""

    contact: bytes
    description: Description
    shards: HeldShards


class Membership:
    """Owns a manager's registry connection and entry. After `start`, only its own threads use them.

    `on_listed` hears of the managers that hold some of its layers and heads, and of whether those are all of them.
    """

    def __init__(
        self, context: TierContext, url: StrPath, fleets: Fleets, on_listed: Callable[[Listing, bool], object]
    ) -> None:
        self._context, self._url, self._fleets, self._on_listed = context, url, fleets, on_listed
        self._registry: Registry | None = None
        self._kept: Description | None = None
        self._reported: set[tuple[str, ...]] = set()
        self._due = 0.0
        self._stop, self._reader = Wakeup(), WorkerPool("cache-lookup", 1)
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """A malformed address is an error, unlike a registry that is away."""
        self._refresh()
        self._context.counts["cold_starts"] += self._context.counts["registry_away"]
        self._thread = start_thread("cache-registry", self._watch)

    def look_up(self, managers: Sequence[ManagerId]) -> TransferHandle[dict[ManagerId, Listed]]:
        """Those that the registry has now. Any thread may call it."""

        def read() -> dict[ManagerId, Listed]:
            wanted = [each for each in managers if _HEX.fullmatch(each.fleet + each.name)]
            found = self._registry.get_many(f"{_PREFIX}{'/'.join(each)}" for each in wanted) if self._registry else []
            entries = {
                each: rpc.decode(ManagerEntry, entry) for each, entry in zip(wanted, found, strict=False) if entry
            }
            listed = {each: Listed(entry.contact, entry.shards) for each, entry in entries.items()}
            for (fleet, name), entry in listed.items():
                if self._fleets.is_useful(entry.shards):
                    self._on_listed({fleet: {name: entry}}, False)
            return listed

        return self._reader.call(read)

    def close(self) -> None:
        self._stop.ring()
        join(self._thread, deadline := time.monotonic() + RELEASE_SECONDS)
        self._reader.close(deadline)
        if self._registry is not None:
            self._registry.close()

    def contacts(self) -> dict[str, bytes]:
        """For any thread: all other managers, of any model and rank, as the registry has them now."""
        found = {}
        with contextlib.closing(Registry(self._url)) as registry:
            for name, entry in registry.items(_PREFIX).items():
                with contextlib.suppress(FormatError):
                    found[name.rpartition("/")[2]] = rpc.decode(ManagerEntry, entry).contact
        found.pop(self._fleets.own.own.name, None)
        return found

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_SECONDS * (3 if len(self._fleets.own.members) > _LARGE_FLEET else 1)):
            with contextlib.suppress(BlockmgrError):  # Short of threads or descriptors, or closed meanwhile.
                self._refresh()

    def _refresh(self) -> None:
        counts, own = self._context.counts, self._context.options.describe()
        fleets, member = self._fleets, self._fleets.own.own
        known = {key: fleet.members.copy() for key, fleet in fleets.by_id.copy().items()}
        own_name = f"{_PREFIX}{fleets.own_id}/{member.name}"
        joining = counts["registry_away"] or self._kept is None
        try:
            registry = self._registry = self._registry or Registry(self._url)
            # The entry comes before the listing, so of two managers that start together, one sees the other.
            if own != self._kept:
                registry.keep(own_name, rpc.encode(ManagerEntry(member.contact, own, fleets.shards)))
                self._kept = own
            if not joining and time.monotonic() < self._due:
                # Newcomers introduce themselves, so only the loss of one that keeps the directory is urgent.
                nodes = [(key, name) for key, members in known.items() for name in DirectoryView(members).nodes]
                found = registry.get_many(f"{_PREFIX}{key}/{name}" for key, name in nodes)
                listing: Listing = {key: {} for key in known}
                for (key, name), entry in zip(nodes, found, strict=True):
                    listing[key][name] = Listed(known[key][name].contact, []) if entry else None
                self._on_listed(listing, False)
                return
            entries = registry.items(_ROOT)
        except (RegistryError, FormatError) as error:
            if not counts["registry_away"]:
                _log.warning("the registry is away, so no new peers are found until it is back: %s", error)
            counts["registry_away"] = 1
            return
        entries.pop(own_name, None)
        listing = {key: dict.fromkeys(members) for key, members in known.items()}
        sharing = self._compare(own, entries, listing)
        counts["registry_away"], self._due = 0, time.monotonic() + _SECONDS_PER_ENTRY * len(entries)
        if joining:
            message = "found %d peers to share blocks with, of %d other managers in %s"
            _log.info(message, sharing, len(entries), registry.url)
        self._on_listed(listing, True)

    def _compare(self, own: Description, entries: dict[str, bytes], listing: Listing) -> int:
        """Add the managers that hold some of our layers and heads. Returns how many of those have our weights too."""
        sharing, names = 0, {shard.name for shard in self._fleets.shards}
        for name, entry in entries.items():
            try:
                contact, theirs, shards = rpc.decode(ManagerEntry, entry if name.startswith(_PREFIX) else b"")
            except FormatError:
                self._report({"blockmgr release": "its entry in the registry has another format"})
                continue
            if useful := self._fleets.is_useful(shards):
                listing.setdefault(fleet_id(shards), {})[name.rpartition("/")[2]] = Listed(contact, shards)
            any_split = self._fleets.portable and any(shard.name in names for shard in shards)
            if own.weights is not None and (useful or any_split) and theirs.weights == own.weights:
                sharing += useful
            elif own.weights is not None:
                differences = (own.without_split() if any_split else own).differences(theirs)
                # Pipeline stages differ in their layers too. Any other difference shows between equal ranks.
                stage = "rank" in differences and theirs.weights == own.weights
                self._report({"rank": differences["rank"]} if stage else differences)
        return sharing

    def _report(self, differences: dict[str, str]) -> None:
        if (fields := tuple(differences)) not in self._reported:
            self._reported.add(fields)
            level = logging.INFO if fields == ("rank",) else logging.WARNING  # An engine's own ranks differ so.
            told = "; ".join(f"{field}: {values}" for field, values in differences.items())
            _log.log(level, "a live peer shares no blocks with this manager, since it differs in %s", told)
