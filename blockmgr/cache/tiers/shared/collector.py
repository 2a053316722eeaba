"""Keeps a store within its budget. Every writer does a share of this, and none knows of the others.

A collection lists some buckets, or all of a small store, and brings them down to their part of the budget. A writer
collects each time that it has written a 64th of that part. So a fleet of any size collects as often as one writer of
all its bytes would, and no collection's cost grows with the store.
"""

from __future__ import annotations

import math
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from blockmgr.cache.labels import NO_TENANT, UNKNOWN_TENANT
from blockmgr.cache.tiers.shared.client import BUCKETS, Listed, StoreClient
from blockmgr.cache.tiers.shared.names import Mark, ObjectName, parse_name

STEPS = 64
SAMPLE_FILES = 8192
_ABANDONED_SECONDS = 600  # By then, the writer of a partial file is dead.


class StoreLimits(NamedTuple):
    """The bytes of the whole store, and the shares of them for one tenant and for kept prefixes."""

    nbytes: int
    tenant_share: float
    keep_share: float

    @property
    def after_collection(self) -> float:
        return self.nbytes * (1 - 2 / STEPS)

    def share(self, tenant: int) -> float:
        return 1.0 if tenant in (NO_TENANT, UNKNOWN_TENANT) else self.tenant_share


class Collection(NamedTuple):
    """The files to delete, the blocks that this evicts, and the bytes and the first expiry of what stays."""

    paths: list[str]
    evicted: int
    nbytes: int
    expires: float


def choose(files: Iterable[Listed], limits: StoreLimits, part: float, now: float) -> Collection:
    """Bring a `part` of the store within its limits. What was used last stays, and a prefix outlasts what follows."""
    named = [(file, name) for file in files if (name := parse_name(file.name))]
    objects = [
        (file, name)
        for file, name in named
        if isinstance(name, ObjectName)
        and name.expires > now
        and not (name.partial and file.written < now - _ABANDONED_SECONDS)
    ]
    marks = [(file, name) for file, name in named if isinstance(name, Mark)]
    ranked = _by_worth(objects, marks)
    budget = limits.after_collection * part
    kept, kept_bytes = [], 0
    for file, name, is_kept in ranked:
        kept_bytes += file.size * is_kept
        kept.append(is_kept and kept_bytes <= limits.keep_share * limits.nbytes * part)
    staying: dict[Listed, ObjectName] = {}
    by_tenant, total, evicted = Counter[int](), 0, 0
    for _, (file, name, _) in sorted(zip(kept, ranked, strict=True), key=lambda each: not each[0]):
        by_tenant[name.tenant] += file.size
        within_share = by_tenant[name.tenant] <= limits.share(name.tenant) * budget
        if within_share and (total := total + file.size) <= budget:
            staying[file] = name
        else:
            evicted += name.blocks
    runs = {file.run for file in staying}
    paths = [file.path for file, name in named if not (file.run in runs if isinstance(name, Mark) else file in staying)]
    expires = min((name.expires for name in staying.values()), default=math.inf)
    return Collection(paths, evicted, sum(file.size for file in staying), expires)


def _by_worth(
    objects: list[tuple[Listed, ObjectName]], marks: list[tuple[Listed, Mark]]
) -> list[tuple[Listed, ObjectName, bool]]:
    """The most recently used first, and whether each is kept. The use of a block counts for all that lead to it."""
    parents = {file.run[:16]: name.parent for file, name in objects}
    uses: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    kept_ends: defaultdict[str, int] = defaultdict(int)
    for file, named in (*objects, *marks):
        uses[file.run[:16]].append((named.end, file.written))
        if isinstance(named, Mark) and named.kept:
            kept_ends[file.run[:16]] = max(kept_ends[file.run[:16]], named.end)
    depths: dict[str, int] = {}
    for run in parents:
        path = []
        while run in parents and run not in depths:
            depths[run] = 0  # For now. Keys that an engine has made up can lead in a circle.
            path.append(run)
            run = parents[run][0]
        depths.update({each: depth for depth, each in enumerate(reversed(path), depths.get(run, 0) + 1)})
    for run in sorted(parents, key=depths.__getitem__, reverse=True):
        parent, lead = parents[run]
        uses[parent].append((lead, max(written for _, written in uses[run])))

    def worth(item: tuple[Listed, ObjectName]) -> tuple[float, int, int, str]:
        file, name = item
        run = file.run[:16]
        used = max(written for end, written in uses[run] if end > min(name.first, name.end - 1))
        return -used, depths[run], name.first, run

    return [(file, name, name.first < kept_ends[file.run[:16]]) for file, name in sorted(objects, key=worth)]


class Collector:
    """Owns one writer's count of what it has written. The workers call it, and it blocks them while it collects.

    `before` brings the marks up to date, and `after` hears of each collection, with its estimate of the store's bytes.
    """

    def __init__(
        self,
        client: StoreClient,
        limits: StoreLimits,
        before: Callable[[], object],
        after: Callable[[Collection, int], object],
    ) -> None:
        self._client, self._limits, self._before, self._after = client, limits, before, after
        self._lock, self._random = threading.RLock(), random.SystemRandom()
        self._part = 1.0
        self._progress = self._random.random()  # So that writers which start together do not all collect late.

    @property
    def samples(self) -> bool:
        """Whether the store is too large for a collection to see all of it."""
        return self._part < 1

    def wrote(self, nbytes: int) -> None:
        with self._lock:
            self._progress += nbytes * STEPS / (self._limits.nbytes * self._part)
            if self._progress >= 1:
                self.collect()
                self._progress %= 1

    def collect(self) -> None:
        with self._lock:
            self._before()
            files, buckets = [], 0
            for listed in self._client.scan(self._random.randrange(BUCKETS) if self.samples else 0):
                files += listed
                buckets += 1
                if len(files) >= SAMPLE_FILES:
                    break
            self._part = buckets / BUCKETS
            collection = choose(files, self._limits, self._part, time.time())
            self._client.delete(collection.paths)
            self._after(collection, round(collection.nbytes / self._part))


def purge(client: StoreClient, chosen: Callable[[ObjectName], bool], *, only_unkeep: bool = False) -> None:
    """Delete the chosen objects from the whole store with their runs' marks, or only the marks that keep them."""
    paths: list[str] = []
    for files in client.scan():
        named = [(file, parse_name(file.name)) for file in files]
        objects = [file for file, name in named if isinstance(name, ObjectName) and chosen(name)]
        runs = {file.run for file in objects}
        marks = [(file, name) for file, name in named if isinstance(name, Mark) and file.run in runs]
        paths += [file.path for file, name in marks if name.kept or not only_unkeep]
        paths += [] if only_unkeep else [file.path for file in objects]
        if len(paths) >= SAMPLE_FILES:
            client.delete(paths)
            paths = []
    client.delete(paths)
