"""Batches of slots. A request's blocks are handled at once by NumPy, and single slots through plain arrays."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Slots: TypeAlias = NDArray[np.int64]

NO_SLOT = -1
ONE = np.intc(1)  # With a plain 1, `np.add.at` takes a path that is many times slower.
_FEW = 128  # Below this, a set is faster than a sort.


def column(typecode: str, fill: int, length: int) -> tuple[array[int], NDArray[Any]]:
    """A number for each slot, as an array for single slots and as NumPy's view of the same memory."""
    cells = array(typecode, [fill]) * length
    return cells, np.frombuffer(cells, typecode)


def batch(slots: Iterable[int]) -> Slots:
    return np.frombuffer(slots if isinstance(slots, memoryview) else array("q", slots), np.int64)


def distinct(slots: Slots) -> Slots:
    """The first of each."""
    repeats = len(set(slots.tolist())) < len(slots) if len(slots) < _FEW else not np.diff(np.sort(slots)).all()
    return batch(dict.fromkeys(slots.tolist())) if repeats else slots


def runs(differs: NDArray[np.bool_]) -> Iterable[tuple[int, int]]:
    """The start and stop of each run in a batch that is not empty, given where a slot differs from the next."""
    if not len(differs):
        return [(0, 1)]
    stops = [at + 1 for at in differs.nonzero()[0].tolist()]
    return zip([0, *stops], [*stops, len(differs) + 1], strict=True)
