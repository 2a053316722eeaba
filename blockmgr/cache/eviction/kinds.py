"""The kinds of block whose reuse is learnt apart: by pace, by how often it came back, and by its request's size.

A block's *history* is one byte: 0 before its first reuse, and then its count of reuses and its pace, which is the
running mean of the logarithm of the pauses between its uses.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

HORIZON = 512  # ticks; an older block is worth nothing

SIZES = 6  # A request's count of new blocks, by powers of four.
_CLASS_OF_REUSES = np.array([0, 0, 1, 1, 2])  # By powers of two. More count as the last.
LAST_BLOCK = 3 * SIZES  # The shapes from here on are those of a request's last block, by size alone.
SHAPES = LAST_BLOCK + SIZES
OCTAVES = 10  # Of pace, with one for the unknown.
KINDS = OCTAVES * SHAPES

_STEPS = 6  # of pace in an octave
_SLOWEST = (OCTAVES - 1) * _STEPS
_MOST_REUSES = len(_CLASS_OF_REUSES) - 1
_NEWEST = 1 / 3  # the weight of the newest pause

_HISTORIES = np.arange(_MOST_REUSES * _SLOWEST + 1)
_REUSES = (_HISTORIES + _SLOWEST - 1) // _SLOWEST
_PACES = _HISTORIES - np.maximum(_REUSES - 1, 0) * _SLOWEST
_PAUSES = np.minimum(1 + _STEPS * np.log2(np.arange(HORIZON + 1) + 1), _SLOWEST)[:, None]
_NEXT_PACES = np.where(_PACES, _PACES + _NEWEST * (_PAUSES - _PACES), _PAUSES).round()
_NEXT_HISTORIES = (_NEXT_PACES + np.minimum(_REUSES, _MOST_REUSES - 1) * _SLOWEST).astype(np.uint8)

FIRST_KIND = ((_PACES + _STEPS - 1) // _STEPS * SHAPES + _CLASS_OF_REUSES[_REUSES] * SIZES).astype(np.uint8)
"""For each history. A block's kind is that plus its size."""


def size_of(new_blocks: int) -> int:
    return min((new_blocks.bit_length() + 1) // 2, SIZES - 1)


def histories_after(pause: int) -> NDArray[np.uint8]:
    """What each history becomes at a reuse after so many ticks."""
    histories: NDArray[np.uint8] = _NEXT_HISTORIES[min(pause, HORIZON)]
    return histories
