"""Where the parts of a packed block lie. The host kernel packs bfloat16 to 12 bits a value; docs/formats.md has how.

A packed block is a body and notes. The body has a fixed size for each layer, so some layers can be read without the
rest. The notes hold what varies: a table of where each layer's notes end, and the exponents that the body cannot code.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch

from blockmgr.layouts.config import LayoutConfig
from blockmgr.layouts.file import ALIGNMENT, SEAL_BYTES, FileShape, round_up, slot_bytes
from blockmgr.layouts.geometry import Geometry

_GROUP, _PACKED_GROUP, _ROW = 256, 192, 4096
_TABLE_ENTRY = 4
_MAX_READS = 4


class Packing(NamedTuple):
    """Block i is at `step` × i from a base address. From there, its first layer's body is at `body`, and its notes are
    at `notes`, with room for `notes_bytes`. Where only later layers were read, `body` is negative.
    """

    layer_bytes: int
    layers: int
    step: int
    body: int
    notes: int
    notes_bytes: int


def packs(config: LayoutConfig, values: torch.dtype | None = None) -> bool:
    """Only bfloat16 has exponent bits to spare. `values` is the real dtype of a config of plain bytes."""
    return (values or config.dtype) == torch.bfloat16 and config.layer_bytes >= _GROUP and config.block_bytes < 1 << 32


def body_bytes(config: LayoutConfig) -> int:
    """Of one layer."""
    return config.layer_bytes // _GROUP * _PACKED_GROUP + config.layer_bytes % _GROUP


def least_notes_bytes(config: LayoutConfig) -> int:
    """The notes of a block in which every exponent has a code. Each other one adds a byte."""
    return config.num_layers * (_TABLE_ENTRY + -(-(config.layer_bytes // _GROUP * _GROUP) // _ROW))


def least_read_width(shape: FileShape, layers: int) -> int:
    """How few of so many layers to read at a time. Each read of a packed block takes all of its notes again."""
    return -(-layers // _MAX_READS) if shape.packed_bytes else 1


def packed_shape(config: LayoutConfig) -> FileShape:
    """The smallest slots that leave 1% of a block for escapes, and cost a block that does not pack 2.5% at most.

    Blocks that are too small to gain keep unpacked slots. Stored files depend on this rule.
    """
    data = round_up(config.num_layers * body_bytes(config), SEAL_BYTES)
    rest = config.num_layers * config.num_heads * SEAL_BYTES + least_notes_bytes(config) + config.block_bytes // 100
    for size in range(round_up(data + rest, ALIGNMENT), unpacked := slot_bytes(config), ALIGNMENT):
        cells = size // (unpacked - size)
        if 40 * size * (cells + 1) <= 41 * unpacked * cells:
            return FileShape(config, size)
    return FileShape(config)


@lru_cache(maxsize=1024)
def logical_block(config: LayoutConfig) -> Geometry:
    """What stands for the packed side when a copy is planned."""
    return Geometry.packed(config)
