"""The account of a chain's work in flight: its tasks, their bytes, and the blocks on their way to each tier."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, TypeVar

from blockmgr.cache import transfers
from blockmgr.cache.tasks import Steps, Task, TaskOptions
from blockmgr.cache.tiers.base import Rows, Tier, at
from blockmgr.cache.transfers import TierTransfer
from blockmgr.errors import TransferTimeoutError
from blockmgr.runtime.handle import RELEASE_SECONDS
from blockmgr.runtime.timers import Timer
from blockmgr.transfer.deadlines import deadline_for

T = TypeVar("T")


class InFlight:
    """Owns the tasks until they are released, and the timer of their deadlines.

    Any thread calls `patience`, `run` and `close`. The other methods need the cache's lock.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self.tasks: set[Task[Any]] = set()
        self.writes: set[TierTransfer] = set()
        self.arriving: defaultdict[tuple[Tier, int], dict[bytes, TierTransfer]] = defaultdict(dict)
        self.queued_bytes = 0
        self._bytes = 0
        self._closed = False
        self._lock, self._timer = lock, Timer("cache-deadlines")
        self._timer.start()  # Now, so that no store can fail to get its deadline.

    def patience(self, nbytes: int = 0) -> float:
        """The seconds that so many bytes may take, behind all that is in flight."""
        return deadline_for(nbytes + self._bytes, transfers.BASE_SECONDS)

    def run(self, steps: Callable[[Task[T]], Steps[T]], options: TaskOptions | None = None) -> Task[T]:
        task: Task[T] = Task(self._lock, self._timer, options or TaskOptions(self.patience()))
        with self._lock:
            self._track(task, 0)
            task.begin(steps(task))
        task.start()
        return task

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
        own = options or TaskOptions(self.patience(len(keys) * tier.context.groups.block_bytes[group]), background=True)
        transfer = TierTransfer(self._lock, self._timer, own, tier, group, keys)
        self._track(transfer, len(keys) * transfer.block_bytes)
        parent.adopt(transfer, steps(transfer), detached=options is None)
        return transfer

    @contextlib.contextmanager
    def writing(self, write: TierTransfer, tier: Tier) -> Iterator[None]:
        """Meanwhile, others who want these blocks in the tier join this write."""
        arriving = self.arriving[tier, write.group]
        arriving.update(dict.fromkeys(write.keys, write))
        self.writes.add(write)
        try:
            yield
        finally:
            self.writes.remove(write)
            if len(arriving) == len(write.keys):
                arriving.clear()
            else:
                for key in write.keys:
                    del arriving[key]

    def lacking(self, tier: Tier, group: int, keys: list[bytes], rows: Rows) -> tuple[Rows, list[TierTransfer]]:
        """The rows that a tier lacks, one for each key; and for each that is on its way there, its transfer."""
        if (held := tier.contains(group, at(keys, rows))).any():
            rows = list(compress(rows, (~held).tolist()))
        lacking, arriving = at(keys, rows), self.arriving[tier, group]
        if len(different := set(lacking)) == len(rows) and arriving.keys().isdisjoint(different):
            return rows, []
        first = dict(zip(reversed(lacking), reversed(rows), strict=True))
        joined = [arriving[key] for key in first if key in arriving]
        return sorted(row for key, row in first.items() if key not in arriving), joined

    def prefetches(self, keys: Sequence[list[bytes]]) -> set[TierTransfer]:
        """The prefetches that are bringing some of a request's blocks."""
        writes = {write for (_, group), each in self.arriving.items() if each for write in map(each.get, keys[group])}
        return {write for write in writes if write and not (write.options.background or write.options.offload)}

    def check_integrity(self) -> None:
        arriving = {write for writes in self.arriving.values() for write in writes.values()}
        assert arriving <= self.writes <= self.tasks, "a block waits for a transfer that is over"
        assert self.tasks or not (self._bytes or self.queued_bytes), "bytes are in flight, but no task is"

    def close(self) -> None:
        """Stop every task, those yet to come too, and wait a while for them to let go."""
        deadline = time.monotonic() + RELEASE_SECONDS
        with self._lock:
            self._closed, tasks = True, list(self.tasks)
        for task in tasks:
            task.stop()
        for task in tasks:
            with contextlib.suppress(TransferTimeoutError):
                task.handle.wait_released(max(deadline - time.monotonic(), 0))
        self._timer.close(time.monotonic() + RELEASE_SECONDS)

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
