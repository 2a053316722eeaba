"""Arithmetic on many slices at once. Coordinates are arrays [slice, axis], padded at the end to one number of axes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.plan import Moves

ALIGNMENT = 64
CASTS = (None, torch.bfloat16, torch.float16, torch.float32, torch.float64)
"""What a receiver may ask a trainer to cast a slice to, by its number here. 0 leaves it as it was published."""
_ITEMSIZES = np.array([0 if dtype is None else dtype.itemsize for dtype in CASTS], np.int64)


def padded(rows: Sequence[Sequence[int]], axes: int, fill: int) -> Ints:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    result = np.full((len(rows), axes), fill, np.int64)
    result[np.arange(axes) < lengths[:, None]] = np.fromiter(chain.from_iterable(rows), np.int64)
    return result


def dense_strides(shape: Ints, itemsize: Ints) -> Ints:
    """In bytes, for row-major slices without gaps."""
    strides = np.empty_like(shape)
    strides[:, -1] = itemsize
    for axis in range(shape.shape[1] - 2, -1, -1):
        strides[:, axis] = strides[:, axis + 1] * shape[:, axis + 1]
    return strides


def nbytes_of(shape: Ints, itemsize: Ints) -> Ints:
    return np.asarray(shape.prod(axis=1) * itemsize, np.int64)


def spans(shape: Ints, itemsize: Ints, strides: Ints) -> Ints:
    """From the first byte of each slice to one past its last."""
    return np.asarray(((shape - 1) * strides).sum(axis=1) + itemsize, np.int64)


def has_gaps(shape: Ints, itemsize: Ints, strides: Ints) -> NDArray[np.bool_]:
    return np.asarray(((strides != dense_strides(shape, itemsize)) & (shape > 1)).any(axis=1))


def end_to_end(nbytes: Ints) -> Ints:
    """Where each of n aligned pieces starts in one buffer, and as entry n the buffer's size."""
    return np.concatenate([[0], np.cumsum(-(-nbytes // ALIGNMENT) * ALIGNMENT)]).astype(np.int64)


def select(moves: Moves, rows: Ints | slice) -> Moves:
    return Moves(*(column[rows] for column in moves))


def strided(moves: Moves) -> Ints:
    """The moves whose source has gaps."""
    return np.flatnonzero(has_gaps(moves.shape, moves.itemsize, moves.src_strides))


def packed(moves: Moves) -> tuple[Moves, Ints]:
    """The moves with their destinations end to end from address 0, and `end_to_end` of them."""
    starts = end_to_end(nbytes_of(moves.shape, moves.itemsize))
    return moves._replace(dst=starts[:-1], dst_strides=dense_strides(moves.shape, moves.itemsize)), starts


def after_casts(moves: Moves, cast: Ints, owner: Ints) -> Moves:
    """The moves in the dtypes `cast`. Each owner has its cast slices end to end, and their `src` counts from there."""
    rows = np.flatnonzero(cast)
    itemsize = np.where(cast, _ITEMSIZES[cast], moves.itemsize)
    shape, _, src, src_strides, dst, dst_strides, pos, positions = moves
    starts = end_to_end(nbytes_of(shape[rows], itemsize[rows]))[:-1]
    src, src_strides = src.copy(), src_strides.copy()
    src[rows] = starts - starts[np.searchsorted(owner[rows], owner[rows])]
    src_strides[rows] = dense_strides(shape[rows], itemsize[rows])
    pos, positions = pos // moves.itemsize * itemsize, positions // moves.itemsize[:, None] * itemsize[:, None]
    return Moves(shape, itemsize, src, src_strides, dst, dst_strides, pos, positions)


def encode(shard: Ints, offset: Ints, shape: Ints) -> bytes:
    return np.concatenate([shard[:, None], offset, shape], axis=1).tobytes()


def fingerprints(offset: Ints, shape: Ints) -> NDArray[np.uint64]:
    """A hash of each slice that adds: slices tile a larger one exactly when their hashes sum to its hash.

    Each element has a pseudo-random weight that is a product over the axes, so a slice's total is a product of
    differences of running sums. That finds gaps and overlaps without comparing pairs of slices.
    """

    def running(at: Ints) -> NDArray[np.uint64]:
        x = (at * at.shape[1] + np.arange(at.shape[1]) + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return np.asarray(x ^ (x >> np.uint64(31)), np.uint64)

    return np.asarray((running(offset + shape) - running(offset)).prod(axis=1), np.uint64)
