"""A lossy memory of evicted keys, 8 bytes each, so that reuse which came too late is still seen."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.eviction.kinds import histories_after
from blockmgr.cache.eviction.reuse import ReuseModel

_PER_BLOCK = 4
_FEWEST = 1 << 16
_MANY = 128  # From so many keys on, NumPy is faster than a loop.
# A cell holds, from the top, the tick, the history, the kind and a mark of the key, which is never 0.
_HISTORY_BITS, _KIND_BITS, _MARK_BITS = 8, 8, 17
_HISTORY_MASK, _KIND_MASK, _MARK_MASK = (1 << _HISTORY_BITS) - 1, (1 << _KIND_BITS) - 1, (1 << _MARK_BITS) - 1
_TICK_SHIFT = _HISTORY_BITS + _KIND_BITS


class Ghosts:
    """Owns the fingerprints of blocks that were evicted lately. Only its `EvictionOrder` calls it.

    A newer ghost overwrites an older one. A rare false match misjudges a block's worth and nothing else.
    """

    def __init__(self, capacity: int, model: ReuseModel) -> None:
        self._size = max(capacity * _PER_BLOCK, _FEWEST) | 1
        self._cells = array("Q", [0]) * self._size
        self._model = model
        # A key's remainder is that of its 16-bit digits times these.
        weights = [[pow(2, bit, modulus) for modulus in (self._size, _MARK_MASK)] for bit in range(0, 128, 16)]
        self._weights = np.array(weights, np.uint64)

    def add(self, keys: Sequence[bytes], kind: int, history: int, tick: int) -> None:
        """Take over the model's watch of evicted blocks."""
        cells, size, watch = self._cells, self._size, (tick << _TICK_SHIFT | history << _KIND_BITS | kind) << _MARK_BITS
        if (located := self._locate(keys)) is not None:
            table, (places, marks) = np.frombuffer(cells, np.uint64), located
            ordered = np.sort(places)
            old = table[ordered[np.append(True, ordered[1:] != ordered[:-1])]]
            table[places] = marks + np.uint64(watch)
            self._model.end(kind, tick, len(keys) - len(old), reused=False)  # Those that overwrote each other.
            watches = (old[old != 0] >> np.uint64(_MARK_BITS)).astype(np.intp)
            self._model.lose(watches & _KIND_MASK, watches >> _TICK_SHIFT)
            return
        lost = []
        for key in keys:
            number = int.from_bytes(key, "little")
            at = number % size
            if cells[at]:
                lost.append(cells[at] >> _MARK_BITS)
            cells[at] = watch + number % _MARK_MASK + 1
        self._end(lost, reused=False)

    def pop(self, keys: Sequence[bytes]) -> dict[int, int]:
        """The positions of the keys that are found, which count as reused, and their histories after this pause."""
        cells, size = self._cells, self._size
        rows: Sequence[int] = range(len(keys))
        if (located := self._locate(keys)) is not None:
            places, marks = located
            rows = np.flatnonzero(np.frombuffer(cells, np.uint64)[places] & np.uint64(_MARK_MASK) == marks).tolist()
        found = {}
        for row in rows:
            number = int.from_bytes(keys[row], "little")
            cell = cells[at := number % size]
            if cell & _MARK_MASK == number % _MARK_MASK + 1:
                cells[at] = 0
                found[row] = cell >> _MARK_BITS
        self._end(found.values(), reused=True)
        histories = {
            watch: histories_after(self._model.now - (watch >> _TICK_SHIFT)).item(watch >> _KIND_BITS & _HISTORY_MASK)
            for watch in set(found.values())
        }
        return {row: histories[watch] for row, watch in found.items()}

    def clear(self) -> None:
        np.frombuffer(self._cells, np.uint64).fill(0)

    def _locate(self, keys: Sequence[bytes]) -> tuple[NDArray[np.uint64], NDArray[np.uint64]] | None:
        """The cells and marks of many 16-byte keys at once."""
        if len(keys) < _MANY or len(joined := b"".join(keys)) != 16 * len(keys):
            return None
        digits = np.frombuffer(joined, "<u2").reshape(-1, 8).astype(np.uint64)
        places, marks = (digits @ self._weights % np.array([self._size, _MARK_MASK], np.uint64)).T
        return places, marks + np.uint64(1)

    def _end(self, watches: Iterable[int], *, reused: bool) -> None:
        for watch, run in groupby(watches):
            self._model.end(watch & _KIND_MASK, watch >> _TICK_SHIFT, len(list(run)), reused=reused)
