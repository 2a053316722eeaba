"""A lossy memory of evicted keys, 8 bytes each, so that reuse which came too late is still seen."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from itertools import groupby

from blockmgr.cache.eviction.reuse import ReuseModel

_PER_BLOCK = 4
_FEWEST = 1 << 16
# A cell holds, from the top, the tick, the kind and a mark of the key, which is never 0.
_KIND_BITS, _MARK_BITS = 6, 22
_KIND_MASK, _MARK_MASK = (1 << _KIND_BITS) - 1, (1 << _MARK_BITS) - 1


class Ghosts:
    """A newer ghost overwrites an older one. A rare false match misjudges a block's worth and nothing else."""

    def __init__(self, capacity: int, model: ReuseModel) -> None:
        self._size = max(capacity * _PER_BLOCK, _FEWEST) | 1
        self._cells = array("Q", [0]) * self._size
        self._model = model

    def add(self, keys: Iterable[bytes], kind: int, tick: int) -> None:
        """Take over the model's watch of evicted blocks."""
        cells, size, watch = self._cells, self._size, (tick << _KIND_BITS | kind) << _MARK_BITS
        lost = []
        for key in keys:
            number = int.from_bytes(key, "little")
            at = number % size
            if cells[at]:
                lost.append(cells[at] >> _MARK_BITS)
            cells[at] = watch + number % _MARK_MASK + 1
        self._end(lost, reused=False)

    def pop(self, keys: Iterable[bytes]) -> list[int | None]:
        """The kind that each key was evicted with, or None. Those found count as reused."""
        cells, size = self._cells, self._size
        kinds: list[int | None] = []
        found = []
        for key in keys:
            number = int.from_bytes(key, "little")
            cell = cells[at := number % size]
            if cell & _MARK_MASK == number % _MARK_MASK + 1:
                cells[at] = 0
                found.append(cell >> _MARK_BITS)
                kinds.append(found[-1] & _KIND_MASK)
            else:
                kinds.append(None)
        self._end(found, reused=True)
        return kinds

    def _end(self, watches: list[int], *, reused: bool) -> None:
        for watch, run in groupby(watches):
            self._model.end(watch & _KIND_MASK, watch >> _KIND_BITS, len(list(run)), reused=reused)
