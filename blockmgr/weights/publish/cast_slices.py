"""Slices that a receiver wants in another dtype, cast where they are published so that only the result travels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from blockmgr.driver import NO_STREAM
from blockmgr.errors import FormatError
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.plan import Mode, Moves, Parts
from blockmgr.weights import slices
from blockmgr.weights.casts import check_casts, is_wide_float
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.passes import Pass, allocate
from blockmgr.weights.slices import CASTS, after_casts, select
from blockmgr.weights.table import DTYPES, HOST

_BATCH_BYTES = 1 << 20  # Of results. What is gathered for them is still in the processor's cache when it is cast.


class _Batch(NamedTuple):
    """Neighbours in the buffer that are cast alike. `gather` lays them out in scratch memory as they lie there."""

    rows: slice
    before: torch.dtype
    after: torch.dtype
    gather: Pass


class CastSlices:
    """Owns the buffer that the slices `rows` of a request are cast into, end to end. Its SliceSet calls it.

    `moves` are all of the request's, with the cast ones read from that buffer.
    """

    def __init__(self, catalog: Catalog, shard: Ints, moves: Moves, cast: Ints) -> None:
        self.rows = rows = np.flatnonzero(cast)
        tensors, devices = catalog.tensor[shard[rows]].tolist(), catalog.device[shard[rows]]
        self._names = [catalog.names[tensor] for tensor in tensors]
        kinds = [(DTYPES[catalog.kinds[at][0]], CASTS[to]) for at, to in zip(tensors, cast[rows], strict=True)]
        if not all(is_wide_float(before) for before, _ in kinds):
            raise FormatError("a request asks for a cast of a tensor that is not a float of 16 bits or more")
        self.moves = after_casts(moves, cast, 0 * cast)
        self._sizes = slices.nbytes_of(moves.shape[rows], self.moves.itemsize[rows])
        self._starts = starts = slices.end_to_end(self._sizes)
        self.buffer = allocate(int(starts[-1]), HOST)
        self.moves.src[rows] += self.buffer.data_ptr()
        self._batches: list[_Batch] = []
        first = self._scratch_bytes = 0
        for end in range(1, len(rows) + 1):
            if end == len(rows) or kinds[end] != kinds[first] or starts[end + 1] - starts[first] > _BATCH_BYTES:
                before, after = kinds[first]
                assert after is not None
                places = (starts[first : end + 1] - starts[first]) // after.itemsize * before.itemsize
                gathered = slices.packed(select(moves, rows[first:end]))[0]._replace(dst=places[:-1])
                gather = Pass(gathered, devices[first:end], Mode.COPY_AND_DIGEST)
                self._batches.append(_Batch(slice(first, end), before, after, gather))
                first, self._scratch_bytes = end, max(self._scratch_bytes, int(places[-1]))

    def refresh(self) -> Parts:
        """Cast the present version, and return the digests of what was read. An overflow is a RefitError."""
        # Not page-locked: unlocking it would wait for the whole GPU, on which the trainer has gone on.
        scratch, starts = allocate(self._scratch_bytes, HOST), self._starts
        digests = np.empty((len(self.rows), 2), np.uint64)
        for rows, before, after, gather in self._batches:
            digests[rows] = gather.run(dst_base=scratch.data_ptr(), stream=NO_STREAM)
            result = self.buffer[starts[rows.start] : starts[rows.stop]].view(after)
            values = scratch[: len(result) * before.itemsize].view(before)
            result.copy_(values)
            # A sum is the cheapest way to see that no value has become infinite.
            if torch.finfo(after).max < torch.finfo(before).max and not result.sum().isfinite():
                begins = (starts[rows] - starts[rows.start]) // after.itemsize
                for name, begin, size in zip(self._names[rows], begins, self._sizes[rows], strict=True):
                    check_casts({name: values[begin : begin + size // after.itemsize]}, after)
        return digests
