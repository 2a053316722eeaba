"""The buffer that a version arrives in while the engine still serves the one before."""

from __future__ import annotations

import logging
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import FormatError, IntegrityError
from blockmgr.transfer.plan import Mode, Parts
from blockmgr.weights import delta, slices
from blockmgr.weights.passes import Destination, Pass, SliceSource, allocate, differing, digests_at
from blockmgr.weights.receive.planner import RefitPlan
from blockmgr.weights.slices import select

Deltas: TypeAlias = dict[int, NDArray[np.uint8]]  # By trainer rank.

log = logging.getLogger(__name__)


class ReceiveBuffer:
    """Owns the memory for a plan's pieces, end to end. The Receiver's caller calls it.

    It stays after a commit: as the base of a delta, and for other receivers to read. `holds` is its version's key.
    """

    def __init__(self, plan: RefitPlan, device: int, for_gpu: int) -> None:
        self.plan, self.device = plan, device
        moves, self.starts = slices.packed(plan.moves)
        self.memory = allocate(int(self.starts[-1]), device, for_gpu=for_gpu)
        self.holds: str | None = None
        self.digests: Parts = np.zeros((len(plan.sizes), 2), np.uint64)
        moves, count = moves._replace(dst=self.memory.data_ptr() + moves.dst), len(plan.sizes)
        self.whole = Destination(np.arange(count), moves, np.full(count, device), [self.memory])

    def fill(self, key: str, source: SliceSource) -> None:
        self.holds = None
        self.digests = source.pull(self.whole)
        self.holds = key

    def patch(self, source: SliceSource, deltas: Deltas, expected: Parts | None) -> Deltas:
        """Fill it by the trainer ranks' deltas, and from `source` where a rank's is missing or does not verify.

        Returns the deltas that were used. The caller says what it `holds`, once the source has confirmed that.
        """
        if not deltas or expected is None:
            self.digests = source.pull(self.whole)
            return {}
        lacking = np.ones(len(expected), np.bool_)
        for owner, data in deltas.items():
            rows = self.plan.by_owner[owner]
            try:
                delta.apply(data, self.memory[self.starts[rows.start] : self.starts[rows.stop]])
                if (digests_at(select(self.whole.moves, rows), self.whole.devices[rows]) != expected[rows]).any():
                    raise FormatError("its result differs from the digests")
                lacking[rows] = False
            except FormatError as error:
                slot = self.plan.catalog.owners[owner]
                log.warning("the delta of %s is dropped for the full version: %s", slot, error)
        if len(rest := np.flatnonzero(lacking)):
            source.pull(Destination(rest, select(self.whole.moves, rest), self.whole.devices[rest], self.whole.keep))
        self.digests = expected
        return {owner: data for owner, data in deltas.items() if not lacking[self.plan.by_owner[owner].start]}

    def pull(self, destination: Destination) -> Parts:
        rows = destination.rows
        if "buffer" not in destination.compiled:
            moves = destination.moves._replace(src=self.starts[rows], src_strides=self.whole.moves.dst_strides[rows])
            destination.compiled["buffer"] = Pass(moves, destination.devices, Mode.COPY_AND_DIGEST, self.device)
        digests: Parts = destination.compiled["buffer"].run(src_base=self.memory.data_ptr())
        for at in differing(digests, self.digests[rows])[:1]:
            self.holds = None
            name = self.plan.name_of(rows[at])
            raise IntegrityError(f"{name!r} was damaged in this receiver's memory after it had arrived; update again")
        return digests
