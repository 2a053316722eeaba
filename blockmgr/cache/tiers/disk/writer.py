"""The thread that keeps a directory's index files up to date."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from blockmgr.cache.tiers.disk.directory import CacheDirectory
from blockmgr.cache.tiers.disk.index import Change
from blockmgr.errors import ClosedError
from blockmgr.runtime.gil import short_switch_interval
from blockmgr.runtime.handle import RELEASE_SECONDS, Completion, TransferHandle
from blockmgr.runtime.threads import WorkerPool
from blockmgr.runtime.wakeup import Wakeup

_GATHER_SECONDS = 0.02  # Changes that nobody waits for are written together, so that a hit costs no system call.


class IndexWriter:
    """Owns the one thread that writes to an open directory, and what it has yet to write. Callers hold `lock`.

    `journals` has each group's changes, in order, and `repairs` what is to follow them. Both stay until they succeed.
    """

    def __init__(self, directory: CacheDirectory, lock: threading.RLock, on_failure: Callable[[object], None]) -> None:
        self.journals: list[list[Change]] = [[] for _ in directory.indexes]
        self.repairs: list[Callable[[], object]] = []
        self._directory, self._lock, self._on_failure = directory, lock, on_failure
        self._next: Completion[None] | None = None
        self._sync = self._awaited = False
        self._hurry = Wakeup()
        self._worker = WorkerPool("cache-index", 1)
        self._worker.start()

    def write(self, *, sync: bool = False, awaited: bool = True) -> TransferHandle[None]:
        """Ends when all that is pending now is in the files. Calls that come before that write begins share it."""
        if (done := self._next) is None:
            done, self._sync, self._awaited = Completion(), False, False
            try:
                self._worker.submit(self._work)
                self._next = done
            except ClosedError as error:
                done.end(error=error)
        self._sync |= sync
        self._awaited |= awaited
        if awaited:
            self._hurry.ring()
        return TransferHandle(done)

    def mend_first(self) -> None:
        """After a failure, the block file may have lost its size."""
        if self._directory.mend not in self.repairs:
            self.repairs.append(self._directory.mend)

    def close(self) -> None:
        self._hurry.ring()
        self._worker.close(time.monotonic() + RELEASE_SECONDS)

    def _work(self) -> None:
        self._hurry.wait(_GATHER_SECONDS)
        with self._lock:
            done, self._next, sync, awaited = self._next, None, self._sync, self._awaited
            counts, repairs = list(map(len, self.journals)), len(self.repairs)
        assert done is not None
        try:
            self._append(counts)
            for _ in range(repairs):
                self.repairs[0]()
                del self.repairs[0]
            if sync:
                self._directory.sync()
        except Exception as error:
            if not awaited:
                self._on_failure(error)
            done.end(error=error)
        else:
            done.end()

    @short_switch_interval
    def _append(self, counts: list[int]) -> None:
        self._directory.check_owned()
        # Others only append to these lists, so their beginnings can be read and cut without the lock.
        for journal, count, file in zip(self.journals, counts, self._directory.indexes, strict=True):
            file.append(journal[:count])
            del journal[:count]
