"""Runs the transfers that the chain decides on, and keeps account of those in flight."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeVar

import numpy as np

from blockmgr.cache import transfers
from blockmgr.cache.labels import Labels
from blockmgr.cache.tasks import Steps, Task, TaskOptions
from blockmgr.cache.tiers.base import Blocks, Epoch, Rows, Selector, Tier, TierContext, at
from blockmgr.cache.transfers import TierTransfer
from blockmgr.errors import ClosedError, StorageError, TransferCancelledError, TransferTimeoutError
from blockmgr.runtime.gil import short_switch_interval
from blockmgr.runtime.handle import RELEASE_SECONDS, TransferHandle
from blockmgr.transfer.deadlines import deadline_for

T = TypeVar("T")

_FAILURES_TO_FORGET = 3  # Blocks whose read keeps failing lie on a bad spot.


class InFlight:
    """Owns the tasks until they are released, their count of bytes, and the blocks on their way to each tier.

    Any thread calls `patience`, `run`, `start` and `close`. The other methods need the cache's lock.
    """

    def __init__(self, context: TierContext) -> None:
        self.tasks: set[Task[Any]] = set()
        self.writes: set[TierTransfer] = set()
        self.arriving: defaultdict[tuple[Tier, int], dict[bytes, TierTransfer]] = defaultdict(dict)
        self.queued_bytes = 0
        self._bytes = 0
        self._closed = False
        self._context, self._lock, self._timer = context, context.lock, context.timer
        self._timer.start()  # Now, so that no store can fail to get its deadline.

    def patience(self, nbytes: int = 0) -> float:
        """The seconds that so many bytes may take, behind all that is in flight."""
        return deadline_for(nbytes + self._bytes, transfers.BASE_SECONDS)

    def run(self, steps: Callable[[Task[T]], Steps[T]], options: TaskOptions | None = None) -> Task[T]:
        task: Task[T] = Task(self._lock, self._timer, options or TaskOptions(self.patience()))
        self.start(task, steps(task))
        return task

    @short_switch_interval
    def start(self, task: Task[T], steps: Steps[T]) -> None:
        with self._lock:
            self._track(task, 0)
            task.begin(steps)
        task.start()

    def transfer(
        self,
        parent: Task[Any],
        tier: Tier,
        group: int,
        keys: list[bytes],
        options: TaskOptions | None,
        steps: Callable[[TierTransfer], Steps[Rows]],
    ) -> TierTransfer:
        """A transfer that `tier` answers for. With no options, it runs in the background and outlives its parent."""
        nbytes = len(keys) * self._context.groups.block_bytes[group]
        transfer = TierTransfer(options or TaskOptions(self.patience(nbytes), background=True), tier, group, keys)
        self._track(transfer, nbytes)
        parent.adopt(transfer, self._guarded(transfer, steps(transfer)), detached=options is None)
        return transfer

    def read(self, read: TierTransfer, into: Blocks, keys: list[bytes] | None = None) -> Steps[Rows]:
        """Copy a transfer's keys, or some of them, out of its tier."""
        tier, keys = read.tier, keys or read.keys
        try:
            rows = yield from tier.load(read, read.group, keys, into)
        except StorageError:
            if tier in self._context.usable() and tier.breaker.failures + 1 >= _FAILURES_TO_FORGET:
                tier.discard(read.group, keys)
            raise
        read.record(tier, "load", rows)
        return rows

    def write(
        self, write: TierTransfer, source: Blocks | Tier, tier: Tier, keys: list[bytes], rows: Rows, labels: Labels
    ) -> Steps[Rows]:
        """Store some rows of a request's keys in a tier. Meanwhile, others who want them there join this write."""

        def pull(rows: Rows, into: Blocks) -> Steps[Rows]:
            if isinstance(source, Tier):
                into = into._replace(sink=(labels, np.asarray(rows, np.intp)))
            if isinstance(source, Blocks):
                arrived = yield from self._context.copy(write, source.take(rows), into)
            elif source is write.tier:
                arrived = yield from self.read(write, into, at(keys, rows))
            else:
                arrived = yield from source.load(write, write.group, at(keys, rows), into)
            return () if write.epoch.over else arrived

        if isinstance(source, Tier):
            write.on_release(source.pin(write.group, write.keys).release)
        arriving = self.arriving[tier, write.group]
        arriving.update(dict.fromkeys(write.keys, write))
        self.writes.add(write)
        write.labels = labels
        try:
            stored = yield from tier.store(write, write.group, keys, rows, pull, labels)
        finally:
            self.writes.remove(write)
            if not write.epoch.over:
                _take_out(arriving, write)
        if not tier.remote:
            tier.stats.counts["stored_blocks"] += len(stored)
            write.record(tier, "store", stored)
        return stored

    def void(self, selector: Selector) -> list[TierTransfer]:
        """The unreleased writes that may hold such blocks. They get nothing more, and no store joins them."""
        writes = [
            task
            for task in self.tasks
            if isinstance(task, TierTransfer) and task.labels is not None
            if _moves_up(task) or selector.matches(task.labels["tenant"]).any()
        ]
        if selector.tenant is None:
            self._context.epoch.over, self._context.epoch = True, Epoch()
            self.arriving.clear()
        for arriving in self.arriving.values():
            for write in self.writes.intersection(writes):
                if arriving.get(write.keys[0]) is write:
                    _take_out(arriving, write)
        for write in writes:
            write.epoch = Epoch(over=True)
        return writes

    def lacking(self, tier: Tier, group: int, keys: list[bytes], rows: Rows) -> tuple[Rows, list[TierTransfer]]:
        """The rows that a tier lacks, one for each key; and for each that is on its way there, its transfer."""
        if 1 in (held := tier.contains(group, at(keys, rows))).tobytes():
            rows = list(compress(rows, (~held).tolist()))
        lacking, arriving = at(keys, rows), self.arriving[tier, group]
        if len(different := set(lacking)) == len(rows) and arriving.keys().isdisjoint(different):
            return rows, []
        first = dict(zip(reversed(lacking), reversed(rows), strict=True))
        joined = [arriving[key] for key in first if key in arriving]
        return sorted(row for key, row in first.items() if key not in arriving), joined

    def prefetches(self, keys: Sequence[list[bytes]]) -> list[TransferHandle[Rows]]:
        """The prefetches that are bringing some of a request's blocks."""
        writes = {write for (_, group), each in self.arriving.items() if each for write in map(each.get, keys[group])}
        return [write.handle for write in writes if write and _moves_up(write)]

    def arriving_bytes(self, tier: Tier) -> int:
        sizes = self._context.groups.block_bytes
        return sum(len(self.arriving[tier, group]) * size for group, size in enumerate(sizes))

    def check_integrity(self) -> None:
        arriving = {write for writes in self.arriving.values() for write in writes.values()}
        assert arriving <= self.writes <= self.tasks, "a block waits for a transfer that is over"
        assert self.tasks or not (self._bytes or self.queued_bytes), "bytes are in flight, but no task is"

    def close(self) -> None:
        """Stop every task, those yet to come too, and wait a while for them to let go."""
        with self._lock:
            self._closed, tasks = True, list(self.tasks)
        for task in tasks:
            task.stop()
        released_within(tasks, RELEASE_SECONDS)
        self._timer.close(time.monotonic() + RELEASE_SECONDS)

    def _guarded(self, transfer: TierTransfer, steps: Steps[Rows]) -> Steps[Rows]:
        """Tell the tier's circuit breaker how its transfer went."""
        try:
            rows = yield from steps
        except Exception as error:
            if isinstance(error, TransferCancelledError | ClosedError) or transfer.epoch.over:
                return ()
            self._context.report_failure(transfer.tier, error)
            raise
        if rows:
            transfer.tier.breaker.succeed()
        return rows

    def _track(self, task: Task[Any], nbytes: int) -> None:
        queued = nbytes if task.options.offload else 0

        def forget() -> None:
            self.tasks.remove(task)
            self._bytes -= nbytes
            self.queued_bytes -= queued

        task.stopped = self._closed
        task.on_release(forget)
        self.tasks.add(task)
        self._bytes += nbytes
        self.queued_bytes += queued


def released_within(tasks: Sequence[Task[Any]], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    try:
        for task in tasks:
            task.handle.wait_released(max(deadline - time.monotonic(), 0))
    except TransferTimeoutError:
        return False
    return True


def _moves_up(write: TierTransfer) -> bool:
    """Whether a load or a prefetch began it. Only the tier that it reads can tell whose its blocks are."""
    return not (write.options.background or write.options.offload)


def _take_out(arriving: dict[bytes, TierTransfer], write: TierTransfer) -> None:
    if len(arriving) == len(write.keys):
        arriving.clear()
    else:
        for key in write.keys:
            del arriving[key]
