"""A worker's part in handing a prompt from a prefill server to a decode server."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence

from blockmgr.cache.manager import BlockManager, internals_of
from blockmgr.errors import TransferTimeoutError
from blockmgr.integrations.vllm.metadata import HandOffJob, StepMetadata
from blockmgr.runtime.handle import RELEASE_SECONDS, TransferHandle, finished


class WorkerLoans:
    """Owns the handles of what one rank has lent. The thread that runs the model calls it.

    `indexes` has the vLLM group of each of the manager's layer groups. A rank without a registry has no `id`.
    """

    def __init__(self, manager: BlockManager, indexes: Sequence[int]) -> None:
        self._manager, self._indexes, peers = manager, indexes, internals_of(manager).peers
        self._handoff = None if peers is None else peers.handoff
        self.id = self._handoff and self._handoff.id
        self.lent: dict[bytes, TransferHandle[None]] = {}

    def begin(self, metadata: StepMetadata) -> None:
        if (handoff := self._handoff) is not None:
            for job in metadata.loans:
                self.lent[job.ticket] = handoff.lend(job.ticket, job.name, [job.runs[each] for each in self._indexes])
                if not self._manager.is_current([job.weights]):
                    handoff.recall(job.ticket)
            for ticket in metadata.recalled:
                handoff.recall(ticket)
            for ticket, ranks in metadata.given_back:
                handoff.give_back(ticket, ranks)

    def borrow(self, job: HandOffJob) -> TransferHandle[bool]:
        if self._handoff is None or not self._manager.is_current([job.weights]):
            return finished(False)
        return self._handoff.borrow(job.ticket, job.name, job.ranks, [job.runs[each] for each in self._indexes])

    def ended(self) -> Counter[bytes]:
        tickets = Counter(ticket for ticket, handle in self.lent.items() if handle.released())
        for ticket in tickets:
            del self.lent[ticket]
        return tickets

    def revoke(self) -> bool:
        """End all loans now. Returns whether no reader touches their blocks any more."""
        with contextlib.suppress(TransferTimeoutError):
            for ticket in self.lent:
                assert self._handoff
                self._handoff.recall(ticket, revoke=True)
            for handle in self.lent.values():
                handle.wait_released(RELEASE_SECONDS)
            return True
        return False
