"""The kinds of block whose reuse is learnt apart: by pace, by the size of the request, and by whether a block ends it.

A block's pace is the running mean of the logarithm of the pauses between its uses. It is 0 before the first pause.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

HORIZON = 512  # ticks; an older block is worth nothing

SIZES = 6  # A request's count of new blocks, by powers of four.
SHAPES = 2 * SIZES  # The second half is for a request's last block.
OCTAVES = 10  # Of pace, with one for the unknown.
KINDS = OCTAVES * SHAPES

_STEPS = 6  # of pace in an octave
_NEWEST = 1 / 3  # the weight of the newest pause

_PACES = np.arange((OCTAVES - 1) * _STEPS + 1)
_PAUSES = np.minimum(1 + _STEPS * np.log2(np.arange(HORIZON + 1) + 1), _PACES[-1])[:, None]
_NEXT_PACES = np.where(_PACES, _PACES + _NEWEST * (_PAUSES - _PACES), _PAUSES).round().astype(np.uint8)

FIRST_KIND_OF_PACE = ((_PACES + _STEPS - 1) // _STEPS * SHAPES).astype(np.uint8)


def size_of(new_blocks: int) -> int:
    return min((new_blocks.bit_length() + 1) // 2, SIZES - 1)


def paces_after(pause: int) -> NDArray[np.uint8]:
    """What each pace becomes after a pause of so many ticks."""
    paces: NDArray[np.uint8] = _NEXT_PACES[min(pause, HORIZON)]
    return paces
