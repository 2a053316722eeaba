"""Finding a request's blocks in the store, by a walk from its first key.

The run that is named by that key says how far it agrees with the request. The next run is named by the key where it
ends or branches off. So a miss costs one listing, and a hit one for each 64 blocks.
"""

from __future__ import annotations

import heapq
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

from blockmgr.cache.requests import common_length
from blockmgr.cache.shards import tiling
from blockmgr.cache.tiers.shared.client import StoreClient, path_of
from blockmgr.cache.tiers.shared.names import NO_PARENT, RUN_BLOCKS, ObjectName, Parent, chain_hash, parse_name
from blockmgr.cache.tiers.shared.objects import read_header
from blockmgr.errors import FormatError
from blockmgr.layouts.config import LayoutConfig
from blockmgr.runtime.handle import TransferHandle
from blockmgr.runtime.threads import WorkerPool
from blockmgr.transfer.region import Region

K = TypeVar("K")
V = TypeVar("V")

_KNOWN_KEYS = 1 << 15
_KNOWN_HEADERS = 512
_FAR_SECONDS = 0.002  # Where a listing takes longer, later runs are listed ahead of the walk.
_MAX_AHEAD = 32


class RecentDict(Generic[K, V]):
    """Owns about the last `size` entries, and at most twice as many. Any thread may use it."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._new: dict[K, V] = {}
        self._old: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        return self._new.get(key) or self._old.get(key)

    def update(self, entries: dict[K, V]) -> None:
        with self._lock:
            if len(self._new) >= self._size:
                self._old, self._new = self._new, {}
            self._new.update(entries)


class Extent(NamedTuple):
    """A run's blocks from `first` up to `end`, with the objects that together hold a rank's region of them."""

    first: int
    end: int
    objects: tuple[ObjectName, ...]

    @property
    def expires(self) -> float:
        return min(name.expires for name in self.objects)


@dataclass(eq=False)
class BlockRun:
    """What one request found of a run: the `keys` that the two have in common, and the `extents` that can be loaded.

    It has `room` for so many keys, since runs end at multiples of 64 in a request. It has `branched` if it goes on with
    other keys. One worker fills it in, and it does not change after that.
    """

    name: str
    room: int
    parent: Parent
    keys: list[bytes] = field(default_factory=list)
    extents: list[Extent] = field(default_factory=list)
    branched: bool = False

    def after(self, lead: int) -> Parent:
        """As the parent of the run that follows so many of its blocks."""
        return Parent(self.name[:16], lead, self.parent.depth + lead)


class Walk:
    """Owns the runs along one request's `keys`, by the row where each starts. One worker adds them; any may look.

    Keys that come `before` the caller's are put in front, so that the caller's begin at the row `lead`.
    """

    def __init__(self, keys: list[bytes], before: Sequence[bytes] = ()) -> None:
        self.keys, self.before, self.lead = keys, before, 0
        self.runs: list[tuple[int, BlockRun]] = []
        self.stopped = False

    def held(self) -> Iterator[tuple[range, BlockRun, Extent]]:
        """The request's rows that can be loaded."""
        for row, run in self.runs.copy():
            for extent in run.extents:
                if rows := range(max(row + extent.first - self.lead, 0), row + extent.end - self.lead):
                    yield rows, run, extent


class RunFinder:
    """Owns what recent walks have seen of one layer group's runs. Workers call it, and it blocks them.

    `damaged` is told of each object that must go, with the number of its blocks.
    """

    def __init__(
        self, client: StoreClient, config: LayoutConfig, listers: WorkerPool, damaged: Callable[[str, int], object]
    ) -> None:
        self.known: RecentDict[bytes, BlockRun] = RecentDict(_KNOWN_KEYS)
        self._client, self._config, self._listers, self._damaged = client, config, listers, damaged
        self._headers: RecentDict[str, list[bytes]] = RecentDict(_KNOWN_HEADERS)

    def walk(self, walk: Walk) -> Walk:
        """Every run that it reaches is listed afresh."""
        start, lead = BlockRun("", RUN_BLOCKS, NO_PARENT), list(walk.before)
        if known := self.known.get(walk.keys[0]):
            start, lead = known, known.keys[: known.keys.index(walk.keys[0])]
        keys = walk.keys = lead + walk.keys
        walk.lead = len(lead)
        ahead: dict[int, TransferHandle[list[str]]] = {}
        parents, todo, far = {len(lead): NO_PARENT, 0: start.parent}, sorted({0, len(lead)}), False
        try:
            while todo and not walk.stopped:
                row, began = heapq.heappop(todo), time.monotonic()
                run = BlockRun(keys[row].hex(), RUN_BLOCKS - (row - start.room) % RUN_BLOCKS, parents[row])
                files = ahead.pop(row).wait() if row in ahead else self._client.names(run.name)
                far = far or time.monotonic() - began > _FAR_SECONDS
                ends = self._read_run(run, files, keys[row : row + RUN_BLOCKS])
                if run.keys or not row:
                    walk.runs.append((row, run))
                for end in ends:
                    if row + end < len(keys):
                        if row + end not in parents:
                            heapq.heappush(todo, row + end)
                        parents[row + end] = run.after(end)
                if far and len(run.keys) == run.room:
                    for later in range(row + run.room, len(keys), RUN_BLOCKS)[: min(3 * len(walk.runs), _MAX_AHEAD)]:
                        if later not in ahead:
                            ahead[later] = self._listers.call(self._client.names, keys[later].hex())
        finally:
            for listing in ahead.values():
                listing.cancel()
            self.remember([run for _, run in walk.runs])
        return walk

    def remember(self, runs: Sequence[BlockRun]) -> None:
        found: dict[bytes, BlockRun] = {}
        for run in runs:
            found.update(dict.fromkeys(run.keys, run))
        for run in runs if sum(len(run.keys) for run in runs) > len(found) else ():  # Writers raced, so runs overlap.
            for extent in run.extents:
                found.update(dict.fromkeys(run.keys[extent.first : extent.end], run))
        self.known.update(found)

    def locate(self, keys: list[bytes]) -> Iterator[tuple[int, BlockRun, range]]:
        """Where earlier walks saw these keys: from a row on, at some places of a run."""
        row = 0
        while row < len(keys):
            if (run := self.known.get(keys[row])) is None:
                row += 1
                continue
            first = run.keys.index(keys[row])
            count = common_length(run.keys[first:], keys[row : row + RUN_BLOCKS])
            yield row, run, range(first, first + count)
            row += count

    def _read_run(self, run: BlockRun, files: list[str], keys: list[bytes]) -> set[int]:
        """Fill in a run from its listing. Returns the places where the request may go on in another."""
        objects = [name for name in map(parse_name, files) if isinstance(name, ObjectName) and not name.partial]
        reach, ends, usable, now = 0, set[int](), [], time.time()
        for name in sorted(objects, key=lambda name: name.first):
            if (ends or reach == len(keys)) and name.first >= reach and not self._matches(name, keys):
                continue
            if common := self._common_keys(run.name, name, keys):
                reach, run.parent = max(reach, common), name.parent if run.parent == NO_PARENT else run.parent
                if common < name.end:
                    ends.add(common)
                if common > name.first and name.expires > now:
                    usable.append(Extent(name.first, common, (name,)))
        run.keys, run.branched = keys[:reach], any(name.end > reach for name in objects)
        run.extents = _extents(usable, Region.of(self._config))
        return (ends | {reach}) - {0}

    def _matches(self, name: ObjectName, keys: list[bytes]) -> bool:
        return name.end <= len(keys) and chain_hash(keys[: name.end]) == name.chain

    def _common_keys(self, run: str, name: ObjectName, keys: list[bytes]) -> int:
        """How many keys an object has in common with the request, or 0 if it is gone or damaged."""
        config, (layers, heads) = self._config, name.region
        try:
            if layers.stop > config.model_layers or heads.stop > config.model_heads:
                raise FormatError("the object is of another model")
            if self._matches(name, keys):
                return name.end
            if (theirs := self._headers.get(name.chain)) is None:
                if (header := read_header(self._client, run, name)) is None:
                    return 0
                self._headers.update({name.chain: (theirs := header.keys)})
        except FormatError:
            self._damaged(path_of(run, str(name)), name.blocks)
            return 0
        return common_length(theirs, keys)


_tiling = lru_cache(maxsize=256)(tiling)


def _extents(parts: list[Extent], region: Region) -> list[Extent]:
    """The blocks of which the objects cover a region. An object of just that region goes first, then the newest."""
    parts.sort(key=lambda part: (part.objects[0].region != region, -part.objects[0].expires, part.first - part.end))
    found: list[Extent] = []
    for first, end in pairwise(sorted({edge for part in parts for edge in part[:2]})):
        offered = [part.objects[0] for part in parts if part.first <= first < part.end]
        if chosen := _tiling(region, tuple(name.region for name in offered)):
            objects = tuple(offered[position] for position in chosen)
            if found and found[-1][1:] == (first, objects):
                first = found.pop().first
            found.append(Extent(first, end, objects))
    return found
