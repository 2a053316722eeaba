"""Keeps a store within its budget. Every writer does a share of this, and none knows of the others.

A collection lists some buckets, or all of a small store, and brings them down to their part of the budget. A writer
collects before it has written another 64th to a 16th of that part. So a fleet of any size collects as often as
one writer of all its bytes would, and no collection's cost grows with the store.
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
from blockmgr.cache.tiers.shared.client import BUCKETS, StoreClient, StoredFile
from blockmgr.cache.tiers.shared.names import RUN_BLOCKS, Mark, ObjectName, parse_name

STEPS, _FEWEST_STEPS = 64, 16
SAMPLE_FILES = 8192
_DUE = 0.75  # Of a step. The rest of it may be written while the collection runs.
_ABANDONED_SECONDS = 600  # By then, the writer of a partial file is dead.
_REUSE_SECONDS = 86_400
_TAIL_AGEING = 0.1  # For each doubling of a block's depth. It is well above the differences between samples.


class StoreLimits(NamedTuple):
    """The bytes of the whole store, and the shares of them for one tenant and for kept prefixes."""

    nbytes: int
    tenant_share: float
    keep_share: float

    def step(self, part: float) -> float:
        """What is written between two collections of a `part`. Many small parts even out, so each can swing more."""
        return self.nbytes * part / max(STEPS * math.sqrt(part), _FEWEST_STEPS)

    def after_collection(self, part: float = 1.0) -> float:
        return self.nbytes * part * (1 - 1 / STEPS) - self.step(part)

    def share(self, tenant: int) -> float:
        return 1.0 if tenant in (NO_TENANT, UNKNOWN_TENANT) else self.tenant_share


class Collection(NamedTuple):
    """The files to delete, with the blocks that this has `evicted` and those that had `expired`.

    The rest is of what stays: its bytes, those of them that are kept, and its first expiry.
    """

    paths: list[str]
    evicted: int
    expired: int
    nbytes: int
    kept_bytes: int
    expires: float


class Ranked(NamedTuple):
    """An object, and whether a mark says that it is to be `kept`, or that a request has lately `reused` it."""

    file: StoredFile
    name: ObjectName
    kept: bool
    reused: bool


def choose(files: Iterable[StoredFile], limits: StoreLimits, part: float, now: float) -> Collection:
    """Bring a `part` of the store within its limits."""
    named = [(file, name) for file in files if (name := parse_name(file.name))]
    objects = [
        (file, name)
        for file, name in named
        if isinstance(name, ObjectName)
        and name.expires > now
        and not (name.partial and file.written < now - _ABANDONED_SECONDS)
    ]
    ranked = _by_use(objects, [(file, name) for file, name in named if isinstance(name, Mark)], now, part < 1)
    budget = limits.after_collection(part)
    staying: dict[StoredFile, ObjectName] = {}
    by_tenant, total, evicted, kept_bytes = Counter[int](), 0, 0, 0
    for file, name, kept, _ in _by_right(ranked, budget, most_kept := limits.keep_share * limits.nbytes * part):
        by_tenant[name.tenant] += file.size
        within_share = by_tenant[name.tenant] <= limits.share(name.tenant) * budget
        if within_share and (total := total + file.size) <= budget:
            staying[file] = name
            kept_bytes += file.size * (kept and kept_bytes + file.size <= most_kept)
        else:
            evicted += name.blocks
    runs = {file.run for file in staying}
    paths = [file.path for file, name in named if not (file.run in runs if isinstance(name, Mark) else file in staying)]
    expires = min((name.expires for name in staying.values()), default=math.inf)
    expired = sum(name.blocks for _, name in named if isinstance(name, ObjectName) and name.expires <= now)
    return Collection(paths, evicted, expired, sum(file.size for file in staying), kept_bytes, expires)


def _by_use(
    objects: list[tuple[StoredFile, ObjectName]], marks: list[tuple[StoredFile, Mark]], now: float, sample: bool
) -> list[Ranked]:
    """The most recently used first. The use of a block counts for all that lead to it, so heads come before tails.

    A `sample` has a request's runs one at a time. There, a block's age counts for more the deeper it lies.
    """
    uses: defaultdict[str, dict[int, float]] = defaultdict(dict)  # When a run was last used up to some place.
    kept, reused = Counter[str](), Counter[str]()

    def use(run: str, end: int, when: float) -> None:
        uses[run][end] = max(uses[run].get(end, when), when)

    for file, name in objects:
        use(file.run[:16], name.end, file.written)
    for file, mark in marks:
        use(run := file.run[:16], mark.end, file.written)
        if mark.kept or file.written > now - _REUSE_SECONDS:
            ends = kept if mark.kept else reused
            ends[run] = max(ends[run], mark.end)
    parents = {file.run[:16]: name.parent for file, name in objects}
    for run, parent in sorted(parents.items(), key=lambda each: -each[1].depth):
        use(parent.run, parent.lead, max(uses[run].values()))
        if reused[run]:
            reused[parent.run] = max(reused[parent.run], parent.lead)

    def order(each: Ranked) -> tuple[float, int, str]:
        name, depth = each.name, each.name.parent.depth + each.name.first
        age = now - max(when for end, when in uses[each.file.run[:16]].items() if end > min(name.first, name.end - 1))
        if sample and age > 0:
            age *= 1 + _TAIL_AGEING * math.log2(1 + depth / RUN_BLOCKS)
        return age, depth, name.chain

    found = (
        Ranked(file, name, name.first < kept[file.run[:16]], name.first < reused[file.run[:16]])
        for file, name in objects
    )
    return sorted(found, key=order)


def _by_right(ranked: list[Ranked], budget: float, keep_bytes: float) -> list[Ranked]:
    """Kept objects go first. What a tenant holds over half of the budget cannot push out what others have reused."""
    first, second, last = list[Ranked](), list[Ranked](), list[Ranked]()
    by_tenant = Counter[int]()
    for each in ranked:
        by_tenant[each.name.tenant] += each.file.size
        if each.kept and (keep_bytes := keep_bytes - each.file.size) >= 0:
            first.append(each)
        elif by_tenant[each.name.tenant] > budget / 2 or (last and not each.reused):
            last.append(each)
        else:
            second.append(each)
    return first + second + last


class Collector:
    """Owns one writer's count of what it has written. The workers call it, and one of them collects.

    The others go on meanwhile. They wait only with a whole step uncollected, since more would break the budget.

    `before` brings the marks up to date, and `after` hears of each collection, with the part of the store that it saw.
    """

    def __init__(
        self,
        client: StoreClient,
        limits: StoreLimits,
        before: Callable[[], object],
        after: Callable[[Collection, float], object],
    ) -> None:
        self._client, self._limits, self._before, self._after = client, limits, before, after
        self._lock, self._random = threading.RLock(), random.SystemRandom()
        self._part = 1.0
        self._counting = threading.Lock()
        self._progress = _DUE * self._random.random()  # So that writers which start together do not all collect late.

    @property
    def samples(self) -> bool:
        """Whether the store is too large for a collection to see all of it."""
        return self._part < 1

    def wrote(self, nbytes: int) -> None:
        with self._counting:
            self._progress = progress = self._progress + nbytes / self._limits.step(self._part)
        if progress >= _DUE and self._lock.acquire(blocking=progress >= 1):
            try:
                if (seen := self._progress) >= _DUE:  # One collection serves all that waited for it.
                    self.collect()
                    with self._counting:
                        self._progress -= seen - seen % _DUE
            finally:
                self._lock.release()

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
            self._after(collection, self._part)


def purge(client: StoreClient, chosen: Callable[[ObjectName], bool], *, only_unkeep: bool = False) -> int:
    """Delete the chosen objects from the whole store with their runs' marks, or only the marks that keep them.

    Returns how many blocks were chosen.
    """
    paths, blocks = list[str](), 0
    for files in client.scan():
        named = [(file, parse_name(file.name)) for file in files]
        objects = {file: name for file, name in named if isinstance(name, ObjectName) and chosen(name)}
        blocks += sum(name.blocks for name in objects.values())
        runs = {file.run for file in objects}
        marks = [(file, name) for file, name in named if isinstance(name, Mark) and file.run in runs]
        paths += [file.path for file, name in marks if name.kept or not only_unkeep]
        paths += [] if only_unkeep else [file.path for file in objects]
        if len(paths) >= SAMPLE_FILES:
            client.delete(paths)
            paths = []
    client.delete(paths)
    if not only_unkeep:
        client.check_present()
    return blocks
