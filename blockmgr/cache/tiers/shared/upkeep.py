"""What a member does to a store beside reading and writing: it marks what is used, collects, and deletes."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial

from blockmgr.cache.tiers.base import Tier
from blockmgr.cache.tiers.shared.client import StoreClient, path_of
from blockmgr.cache.tiers.shared.collector import Collection, Collector, StoreLimits
from blockmgr.cache.tiers.shared.names import Mark, ObjectName
from blockmgr.cache.tiers.shared.runs import RecentDict, RunFinder, Walk
from blockmgr.errors import BlockmgrError, ClosedError, StorageError
from blockmgr.runtime.handle import TransferHandle
from blockmgr.runtime.threads import WorkerPool

_log = logging.getLogger(__name__)

_REMARK_SECONDS = 30.0
_MAX_PENDING = 1024
_MARKS_REMEMBERED = 1 << 14
_IDLE_SHARE = 100  # Collections that no write has caused take a hundredth of the time at most.
_LONGEST_IDLE_SECONDS = 3600.0


class Upkeep:
    """Owns the thread for a store's background work, its collector, and the uses not marked yet. For any thread.

    `failed` hears of what goes wrong on that thread.
    """

    def __init__(self, tier: Tier, client: StoreClient, limits: StoreLimits, failed: Callable[[object], None]) -> None:
        self.worker = WorkerPool("shared-upkeep", 1)
        self.used_bytes = 0  # The whole store's at the last collection, and what this member has written since.
        self._tier, self._client, self._failed = tier, client, failed
        self._collector = Collector(client, limits, self._collecting, self._collected)
        self._uses: dict[tuple[bytes, int], tuple[RunFinder, list[bytes], int, bool]] = {}
        self._marked: RecentDict[str, float] = RecentDict(_MARKS_REMEMBERED)
        self._marking, self._marks_queued = threading.Lock(), False
        self._due, self._idle = math.inf, 1.0
        self._unlisted_expiry = math.inf  # The first among the objects written since a collection began.
        self._cancel: Callable[[], object] = lambda: None

    def start(self) -> None:
        def first() -> None:
            try:
                self._client.prepare()
                self.collect()
            except StorageError as error:
                with self._tier.context.lock:
                    self._tier.context.counts["cold_starts"] += 1
                self._failed(error)

        self.worker.submit(first)

    def soon(self, work: Callable[[], object]) -> bool:
        """Returns whether it will be done, which is unless the store hangs or the tier is closed."""

        def guarded() -> None:
            try:
                work()
            except ClosedError:
                pass
            except BlockmgrError as error:
                self._failed(error)

        if not self._client.stalled:
            with contextlib.suppress(ClosedError):
                self.worker.submit(guarded)
                return True
        return False

    def settled(self) -> TransferHandle[None]:
        """It ends when the work so far is done, and what was written is safe."""
        return self.worker.call(self._client.sync)

    def collect(self) -> None:
        began = time.monotonic()
        self._collector.collect()
        self._idle = max(_IDLE_SHARE * (time.monotonic() - began), 1.0)

    def recount(self) -> None:
        """What is kept has changed, which only a collection can tell."""
        with self._tier.context.lock:
            self._collect_by(time.time())

    def wrote(self, name: ObjectName, nbytes: int) -> None:
        """On the worker that wrote it, which may have to collect."""
        with self._tier.context.lock:
            self.used_bytes += nbytes
            self._tier.stats.counts["stored_blocks"] += name.blocks
            self._unlisted_expiry = min(self._unlisted_expiry, name.expires)
            self._collect_by(name.expires)
        self._collector.wrote(nbytes)

    def damaged(self, path: str, blocks: int) -> None:
        """An object does not verify. Once it is gone, the next store of its blocks writes them again."""
        with self._tier.context.lock:
            self._tier.stats.counts["corrupt_blocks"] += blocks
        _log.warning("deleting a damaged object from the shared store %r: %s", self._client.url, path)
        with contextlib.suppress(StorageError):  # This member may be allowed only to read.
            self._client.delete([path])

    def use(self, finder: RunFinder, keys: list[bytes], keep: int = 0, *, written: bool = False) -> None:
        """A request has used these keys, and wants to `keep` so many. If it has `written` the last, that shows it."""
        if keys and len(self._uses) < _MAX_PENDING and (keep or not written or self._collector.samples):
            self._uses[keys[-1], keep] = finder, keys, keep, written
        if self._uses and not self._marks_queued:  # One turn takes them all, and a deletion waits behind it.
            self._marks_queued = True
            if not self.soon(self._take_turn):
                self._marks_queued = False

    def _take_turn(self) -> None:
        self._marks_queued, keeps = False, any(keep for _, keep in list(self._uses))
        self._mark_uses()
        if keeps:
            self.recount()

    def _mark_uses(self) -> None:
        with self._marking:
            for key in list(self._uses):
                for path in self._marks(*self._uses.pop(key)):
                    self._client.mark(path)

    def _marks(self, finder: RunFinder, keys: list[bytes], keep: int, written: bool) -> list[str]:
        """A collection that sees the whole store knows what leads to the last run. Otherwise, each run must say."""
        if finder.known.get(keys[-1]) is None:
            finder.walk(Walk(keys))
        found, now, paths = list(finder.locate(keys)), time.monotonic(), []
        for row, run, places in found:
            path = path_of(run.name, str(Mark(places.stop)))
            if row < keep:
                paths.append(path_of(run.name, str(Mark(min(places.stop, places.start + keep - row), kept=True))))
            if run is found[-1][1]:
                paths += [path] * (not written)
            elif self._collector.samples and now > (self._marked.get(path) or -math.inf) + _REMARK_SECONDS:
                self._marked.update({path: now})
                paths.append(path)
        return paths

    def _collecting(self) -> None:
        self._mark_uses()
        with self._tier.context.lock:
            self._unlisted_expiry = math.inf

    def _collected(self, collection: Collection, part: float) -> None:
        with self._tier.context.lock:
            self.used_bytes, self._due, counts = round(collection.nbytes / part), math.inf, self._tier.stats.counts
            counts["evicted_blocks"] += collection.evicted
            counts["expired_blocks"] += collection.expired
            counts["kept_bytes"] = round(collection.kept_bytes / part)
            self._collect_by(min(collection.expires, self._unlisted_expiry, time.time() + _LONGEST_IDLE_SECONDS))

    def _collect_by(self, when: float) -> None:
        """So that what has expired is deleted even if nobody writes. The caller holds the cache's lock."""
        if when < self._due:
            self._cancel()
            self._due, delay = when, max(when - time.time(), self._idle)
            with contextlib.suppress(ClosedError):
                self._cancel = self._tier.context.timer.call_later(delay, partial(self.soon, self._collect_if_due))

    def _collect_if_due(self) -> None:
        if self._tier in self._tier.context.tiers:  # A timer that is closed runs its callbacks early.
            try:
                self.collect()
            except StorageError:
                with self._tier.context.lock:
                    self._due = math.inf
                    self._collect_by(time.time() + _REMARK_SECONDS)
                raise
