"""The thread that writes the disk tier's index files, in the order of the ledger's changes."""

from __future__ import annotations

from collections.abc import Callable

from blockmgr.cache.ledger import Ledger
from blockmgr.cache.tier import DISK
from blockmgr.cache.tiers.disk.directory import CacheDirectory
from blockmgr.errors import ClosedError
from blockmgr.runtime.handle import Completion, TransferHandle
from blockmgr.runtime.signals import uninterrupted
from blockmgr.transfer.workers import Lane


class Scribe:
    def __init__(self, ledger: Ledger, directory: CacheDirectory | None) -> None:
        self._ledger = ledger
        self._directory = directory
        self._journals = [s.journal for shelves in ledger.shelves for s in shelves if s.journal is not None]
        self._lane = Lane("cache-index", 1)
        self._due = False

    def after_writing(self, then: Callable[[], object], failed: Callable[[Exception], object]) -> None:
        """Bring the index files up to date, and call back on this thread."""

        def work() -> None:
            try:
                self._write()
                then()
            except Exception as error:
                failed(error)

        try:
            self._lane.put(work)
        except ClosedError as error:
            failed(error)

    def write_soon(self) -> None:
        if any(self._journals) and not self._due:
            self._due = True
            self.after_writing(lambda: None, self._fail)

    @uninterrupted
    def sync(self) -> TransferHandle[None]:
        """Make what has landed on disk survive a power cut."""
        done: Completion[None] = Completion()

        def work() -> None:
            if self._directory is not None:
                self._directory.sync()
            done.end()

        self.after_writing(work, lambda error: done.end(error=error))
        return TransferHandle(done)

    def close(self, deadline: float) -> None:
        self._lane.close(deadline)

    def _write(self) -> None:
        if self._directory is None:
            return
        self._due = False
        if self._ledger.tiers[DISK].strikes:
            self._directory.mend()
        for journal, file in zip(self._journals, self._directory.indexes, strict=True):
            with self._ledger.lock:
                changes = list(journal)
            file.append(changes)
            with self._ledger.lock:
                for _ in changes:
                    journal.popleft()

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, ClosedError):
            with self._ledger.lock:
                self._ledger.set_aside(self._ledger.tiers[DISK], error)
