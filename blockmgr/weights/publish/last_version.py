"""Keep a closing trainer's last version on offer for as long as somebody may still need it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

from blockmgr.transfer.engine import TransferEngine, resources_of
from blockmgr.weights.agreement import RankAgreement
from blockmgr.weights.discovery import ModelDirectory, Version

_RANKS_SECONDS = 600.0  # One rank may be refitting servers, each of which first finishes its requests.


@dataclass(frozen=True)
class LastVersion:
    """The newest version of a run, and who has it. It owns nothing, and any thread may call it."""

    key: str
    version: Version
    directory: ModelDirectory
    agreement: RankAgreement
    engine: TransferEngine

    def is_needed(self) -> bool:
        return not (self._ranks_are_done() and self._readers_are_done())

    def wait_for_fetches(self, timeout: float) -> None:
        """Wait for the receivers that are in `prepare` and would take this version."""
        wishes = ("", str(self.version))
        self._wait(
            lambda: all(it.has == self.key or it.wants not in wishes for it in self.directory.readers()), timeout
        )

    def wait_while_needed(self, timeout: float) -> None:
        self._wait(self._ranks_are_done, max(timeout, _RANKS_SECONDS))
        self._wait(self._readers_are_done, timeout)

    def _wait(self, check: Callable[[], bool], timeout: float) -> None:
        self.directory.registry.wait_until(check, prefix=self.directory.prefix, timeout=timeout)

    def _ranks_are_done(self) -> bool:
        return self.agreement.all_left() or self._is_lost()

    def _readers_are_done(self) -> bool:
        return not any(each.awaits(self.key, self.version) for each in self.directory.readers()) or self._is_lost()

    def _is_lost(self) -> bool:
        """Whether nobody can read it any more: a rank has gone, or another trainer has taken over."""
        if hasattr(sys, "last_value") and not threading.main_thread().is_alive():  # This one has died of an exception.
            return True
        head = None if resources_of(self.engine).closed else self.directory.head()
        return head is None or head.key != self.key or not self.directory.has_ranks(head.run, len(head.slots))
