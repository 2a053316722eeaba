"""A lossy memory of evicted keys, 8 bytes each, so that reuse which came too late is still seen."""

from __future__ import annotations

from array import array

from blockmgr.cache.eviction.reuse import ReuseModel

_PER_BLOCK = 4
_FEWEST = 1 << 16
_KIND_BITS, _MARK_BITS = 6, 22
_KIND_MASK, _MARK_MASK = (1 << _KIND_BITS) - 1, (1 << _MARK_BITS) - 1
_TICK_SHIFT = _KIND_BITS + _MARK_BITS


class Ghosts:
    """A newer ghost overwrites an older one. A rare false match misjudges a block's worth and nothing else."""

    def __init__(self, capacity: int, model: ReuseModel) -> None:
        self._size = max(capacity * _PER_BLOCK, _FEWEST) | 1
        self._cells = array("Q", [0]) * self._size
        self._model = model

    def add(self, key: bytes, kind: int, tick: int) -> None:
        """Take over the model's watch of an evicted block."""
        number = int.from_bytes(key, "little")
        at = number % self._size
        if old := self._cells[at]:
            self._model.end(old & _KIND_MASK, old >> _TICK_SHIFT, reused=False)
        self._cells[at] = tick << _TICK_SHIFT | (number % _MARK_MASK + 1) << _KIND_BITS | kind

    def pop(self, key: bytes) -> tuple[int, int] | None:
        """The kind and tick that the key was evicted with. The caller ends the watch."""
        number = int.from_bytes(key, "little")
        at = number % self._size
        cell = self._cells[at]
        if cell >> _KIND_BITS & _MARK_MASK != number % _MARK_MASK + 1:
            return None
        self._cells[at] = 0
        return cell & _KIND_MASK, cell >> _TICK_SHIFT
