"""What the chain asks of a tier, and what it gives one.

A tier is addressed by key. Its slots, files and leases are its own business. Blocks move in one way: `load` copies into
any layout, and `store` makes room and pulls from a source, which is the engine or another tier's `load`.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.breaker import CircuitBreaker
from blockmgr.cache.description import Description
from blockmgr.cache.events import EventQueue
from blockmgr.cache.groups import Groups, Mask
from blockmgr.cache.labels import UNKNOWN_TENANT, Labels
from blockmgr.cache.metrics import CACHE_COUNTERS, CACHE_GAUGES, TierStats
from blockmgr.cache.naming import Naming
from blockmgr.cache.requests import RecentRequests
from blockmgr.cache.tasks import Steps, Task
from blockmgr.errors import IntegrityError
from blockmgr.layouts.file import StrPath
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.runtime.handle import TransferHandle, finished
from blockmgr.runtime.timers import Timer
from blockmgr.transfer.digests import BlockDigests
from blockmgr.transfer.engine import TransferEngine
from blockmgr.transfer.job import TransferResult
from blockmgr.transfer.plan import Parts
from blockmgr.transfer.region import Region

T = TypeVar("T")

_log = logging.getLogger(__name__)

Rows: TypeAlias = Sequence[int]  # Positions in a list of keys or blocks, in rising order.
Copy: TypeAlias = tuple[list[int], Region, TransferHandle[TransferResult]]  # With the blocks and part that it writes.

_NO_DEADLINE = 1e9  # The chain keeps the deadlines, since a transfer waits for more than its copies.


def at(items: Sequence[T], rows: Rows) -> list[T]:
    return list(items) if len(rows) == len(items) else [items[row] for row in rows]


class Blocks(NamedTuple):
    """One end of a copy. A source is checked against `digests` [block, layer, head, 2], a file's seals carry `tags`
    [block, 2], and a destination's `on_copy` hears of each copy into it, with the ids, as that starts.

    A destination that wants the blocks' labels has a `sink`: a request's labels, and each block's row in them.
    """

    layout: PhysicalLayout
    ids: list[int]
    digests: Parts | None = None
    tags: Parts | None = None
    on_copy: Callable[[Copy], object] | None = None
    sink: tuple[Labels, NDArray[np.intp]] | None = None

    def take(self, rows: Rows) -> Blocks:
        if len(rows) == len(self.ids):
            return self
        digests, tags = (None if parts is None else parts[list(rows)] for parts in (self.digests, self.tags))
        sink = self.sink and (self.sink[0], self.sink[1][list(rows)])
        return Blocks(self.layout, at(self.ids, rows), digests, tags, self.on_copy, sink)

    def report(self, labels: Labels) -> None:
        """A tier's `load` says what it knows of these blocks, in one label or one for each, so that copies get it."""
        if self.sink is not None:
            wanted, rows = self.sink
            wanted["expires"][rows] = labels["expires"]
            wanted["keep"][rows] |= labels["keep"]
            wanted["tenant"][rows] = labels["tenant"]


# Copies the blocks at some rows of a store's keys into so many blocks, and gives the positions there that arrived.
Source: TypeAlias = Callable[[Rows, Blocks], Steps[Rows]]


class Pin(NamedTuple):
    """Keeps the keys at `rows` in a tier until `release`. A peer reads them in `blocks()`, and gets `labels()`."""

    rows: Rows
    release: Callable[[], object]
    blocks: Callable[[], Blocks] | None = None
    labels: Callable[[], Labels] | None = None


@dataclass(frozen=True)
class Selector:
    """The blocks to drop: all, a `tenant`'s, or all whose keys do not end with `keep_tag`, the present weights' tag.

    With `local`, nothing that other managers use is deleted.
    """

    keep_tag: bytes | None = None
    tenant: int | None = None
    local: bool = False

    def matches(self, tenants: NDArray[np.uint64]) -> Mask:
        """Which blocks a `forget` or a `clear` deletes."""
        if self.tenant is None:
            return np.ones(np.shape(tenants), np.bool_)
        return np.asarray((tenants == self.tenant) | (tenants == UNKNOWN_TENANT))


@dataclass(frozen=True)
class TierOptions:
    """The manager's checked options. `naming` and `describe` give its keys and its setup under the present weights.

    `identity` is equal for managers whose blocks have the same model, shape and shard. `settings` is a hash of those of
    an engine's that decide what the bytes mean. `delete` does, and waits for, what a `forget` does.
    """

    model: str
    rank: int
    world_size: int
    identity: bytes
    naming: Callable[[], Naming]
    describe: Callable[[], Description]
    eviction: str
    host_bytes: int
    disk_dir: str | None
    disk_bytes: int
    registry: StrPath | None
    shared: StrPath | None
    shared_bytes: int
    delete: Callable[[Selector], None]
    ttl: float | None
    tenant_share: float
    keep_share: float
    settings: str | None = None


@dataclass
class Epoch:
    """The time until the next weight update or clear. Any thread reads whether it is `over`, which voids its work."""

    over: bool = False


class TierContext:
    """Owns what the tiers of one manager share. `lock` guards all of their bookkeeping, on whichever thread."""

    def __init__(self, groups: Groups, options: TierOptions, engine: TransferEngine, events: EventQueue | None) -> None:
        self.groups, self.options, self.engine, self.events = groups, options, engine, events
        self.lock, self.timer, self.epoch = threading.RLock(), Timer("cache-deadlines"), Epoch()
        self.undeleted = Epoch()  # It is over from the start of a `forget` or `clear`, and new after its end.
        self.counts = dict.fromkeys(CACHE_COUNTERS | CACHE_GAUGES, 0)
        self.requests = RecentRequests(options.shared is not None)
        self.tiers: list[Tier] = []  # The fastest first.

    def usable(self, after: Tier | None = None) -> list[Tier]:
        """The tiers whose circuit breaker is closed: all, or those below one."""
        tiers = self.tiers if after not in self.tiers else self.tiers[self.tiers.index(after) + 1 :]
        return [tier for tier in tiers if tier.breaker.usable]

    def local_tiers(self) -> list[Tier]:
        return [tier for tier in self.tiers if tier.breaker.usable and not tier.remote]

    def report_failure(self, tier: Tier, why: object) -> None:
        """A tier calls this only outside `load`, `store` and `flush`, which just raise."""
        with self.lock:
            tier.stats.counts["failures"] += 1
            if (pause := tier.breaker.fail()) is not None:
                _log.warning("the %s tier's circuit breaker is open for %g s: %s", tier.name, pause, why)

    def copy(self, task: Task[Any], source: Blocks, into: Blocks) -> Steps[Rows]:
        """Copy and verify. Gives the positions that arrived: the others are corrupt. Any other failure is raised."""

        def start() -> TransferHandle[TransferResult]:
            digests, options = source.digests, task.options
            handle = self.engine.copy(
                source.layout,
                source.ids,
                into.layout,
                into.ids,
                expect=None if digests is None else BlockDigests(digests, Region.of(source.layout.config)),
                timeout=_NO_DEADLINE,
                stream=None if source.layout.device is into.layout.device is None else options.stream,
                by_layer=options.by_layer,
                background=options.background,
                _tags=into.tags if source.tags is None else source.tags,
            )
            if into.on_copy is not None:
                into.on_copy((into.ids, Region.of(source.layout.config).meet(Region.of(into.layout.config)), handle))
            return handle

        try:
            yield from task.run(start)
        except IntegrityError as error:
            return np.flatnonzero(~np.isin(into.ids, error.blocks)).tolist()
        return range(len(into.ids))


class Tier:
    """Owns the blocks kept in one place. Any thread calls it, under the context's lock, so no method may block.

    `open`, `purge` and `close` are the exceptions: they run outside the lock. `group` is a layer group's position, and
    `keys` name that group's blocks in a request's order. The defaults are those of a tier that takes no stores.
    """

    name: str
    """Its label in statistics, events and logs."""
    durable: bool = False
    """Its blocks outlive the process, so a flush brings it, unless it is remote, what the other tiers hold."""
    remote: bool = False
    """Its lookups take time. Its blocks are not served to peers, and it counts those that it stores by itself."""
    writable: bool = True
    """It takes stores. A load promotes blocks only from such a tier."""

    def __init__(self, context: TierContext) -> None:
        self.context = context
        self.stats = TierStats()  # The tier counts evicted and corrupt blocks, and the chain the rest.
        self.breaker = CircuitBreaker()  # Only the chain heeds it.

    @classmethod
    def open(cls, context: TierContext) -> Tier | None:
        """The tier, or None if the options leave it out."""
        return cls(context)

    def __str__(self) -> str:
        """For the log line at the start."""
        serving, _, capacity = self.gauges()
        return self.name + (f" of {capacity / 2**20:,.1f} MiB" if capacity else "" if serving else " (none available)")

    def contains(self, group: int, keys: list[bytes]) -> Mask:
        """Which of the keys a local tier holds."""
        return np.zeros(len(keys), np.bool_)

    def lookup(
        self, keys: Sequence[list[bytes]], wanted: Sequence[Mask], *, prefix: bool
    ) -> TransferHandle[list[Mask]]:
        """For each group, which of the `wanted` keys are held. With `prefix`, those past the hit do not matter.

        A remote tier has this in place of `contains`. Its handle ends within moments with what is known by then, since
        a scheduler may be waiting.
        """
        return finished([self.contains(group, listed) for group, listed in enumerate(keys)])

    def load(self, task: Task[Any], group: int, keys: list[bytes], into: Blocks) -> Steps[Rows]:
        """Copy the keys that are held, with `context.copy`. Gives the rows that arrived, and drops corrupt blocks.

        It tells `into.report` their labels.
        """
        raise NotImplementedError

    def room(self, group: int, keys: list[bytes], count: int, tenant: int) -> int:
        """How many of `count` blocks that it lacks a tenant's store of these keys can add now."""
        return 0

    def store(
        self, task: Task[Any], group: int, keys: list[bytes], rows: Rows, source: Source, labels: Labels
    ) -> Steps[Rows]:
        """Pull the blocks at `rows`, which it lacks and has room for. Gives the rows that are now held.

        Each key continues the one before it. Where blocks are unrelated, an empty key stands between them. `labels`
        has one for each key, and is final once `source` has ended. Blocks that are held get theirs as in `touch`.
        """
        raise NotImplementedError

    def is_erasing(self) -> bool:
        """Whether a store would have to wait for a clear, which can take seconds."""
        return False

    def announce(self, keys: list[bytes]) -> TransferHandle[None]:
        """Tells a remote tier that the local ones hold these keys now. Their store ends when the handle does."""
        return finished(None)

    def pin(self, group: int, keys: list[bytes]) -> Pin:
        """Keep those of the keys that are held. A tier that cannot promise that pins none."""
        return Pin((), lambda: None)

    def touch(self, group: int, keys: list[bytes], labels: Labels | None = None) -> None:
        """A request has loaded these keys, or with `labels` stored them again. Some may not be held.

        A label only adds: the later expiry holds, a kept block stays so, and only an unknown tenant is replaced.
        """

    def is_piece(self, group: int, parent: bytes, count: int) -> bool:
        """Whether so many new blocks belong to the request that stored `parent`, for all that a local tier knows."""
        return True

    def unkeep(self) -> None:
        """Let all kept blocks be evicted again."""

    def held(self, group: int) -> list[bytes]:
        """All the keys of a local tier."""
        return []

    def discard(self, group: int, keys: list[bytes]) -> None:
        """Forget blocks that are corrupt or cannot be read."""

    def drop(self, selector: Selector) -> None:
        """Forget these blocks at once. The next `flush` makes that last. Stores in flight get nothing more."""

    def purge(self, selector: Selector) -> None:
        """After the `drop` of a `forget` or `clear`: delete such blocks wherever else it can reach, and wait."""

    def flush(self) -> TransferHandle[None]:
        """Make what has been stored and dropped so far survive a crash."""
        return finished(None)

    def gauges(self) -> tuple[bool, int, int]:
        """Whether it can serve, the bytes of the blocks that it holds, and of those that it can hold."""
        return True, 0, 0

    def check_integrity(self) -> None:
        """Raise AssertionError if the bookkeeping contradicts itself."""

    def close(self) -> None:
        """Let go of its memory, files and threads. Its tasks have been stopped."""
