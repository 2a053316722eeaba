"""The one planner. KV blocks and weight shards are both boxes of strided tensors, and both lower to a `Plan`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blockmgr.layouts.geometry import Geometry, Ints
from blockmgr.runtime.forks import cached_property
from blockmgr.transfer.region import Region, within

Parts: TypeAlias = NDArray[np.uint64]  # Digests, as an array whose last axis is the two lanes.

AXES = 4
COUNT, SRC, DST, POS, PART = range(5)
AXIS = np.dtype([(name, np.int64) for name in ("count", "src", "dst", "pos", "part")])
BOX = np.dtype(
    [(name, np.int64) for name in ("src", "dst", "src_step", "dst_step", "pos", "part", "run")] + [("axes", AXIS, AXES)]
)
MAX_BOX_BYTES = 1 << 20  # Tensors are cut to this size, so that threads can share one and a cancel is prompt.


class Mode(IntEnum):
    """What a kernel does with the bytes."""

    COPY = 1
    DIGEST = 2
    COPY_AND_DIGEST = 3


class Runs(NamedTuple):
    """Contiguous pieces, by address."""

    src: Ints
    dst: Ints
    nbytes: Ints


@dataclass(frozen=True, eq=False)
class Plan:
    """What to do for one pair of blocks; a kernel repeats it for every pair (src_id, dst_id).

    A box is `run` contiguous bytes, repeated over four nested axes, outermost first. It is read at `src` + src_id ×
    `src_step` and written at `dst` + dst_id × `dst_step`. Its first byte has the logical position `pos` and adds to
    the digest part `part`. Each step along an axis adds that axis's fields to those four. No two boxes share a part.
    """

    boxes: NDArray[np.void]
    num_parts: int
    mode: Mode

    @cached_property
    def packed(self) -> bytes:
        return self.boxes.tobytes()

    @cached_property
    def nbytes(self) -> int:
        """For one pair."""
        return int((self.boxes["run"] * self.boxes["axes"]["count"].prod(axis=1)).sum())

    @cached_property
    def num_runs(self) -> int:
        """For one pair, before neighbours are merged."""
        return int(self.boxes["axes"]["count"].prod(axis=1).sum())

    def runs(self, src_ids: Ints, dst_ids: Ints) -> Runs:
        """The plan spelt out for hardware that takes a list, merged where neighbours touch on both sides."""
        boxes = self.boxes
        box, rest = repeats(boxes["axes"]["count"].prod(axis=1))
        src, dst = boxes["src"][box], boxes["dst"][box]
        for axis in reversed(range(AXES)):
            steps = boxes["axes"][box, axis]
            rest, index = np.divmod(rest, steps["count"])
            src, dst = src + index * steps["src"], dst + index * steps["dst"]
        src = (src + src_ids[:, None] * boxes["src_step"][box]).ravel()
        dst = (dst + dst_ids[:, None] * boxes["dst_step"][box]).ravel()
        nbytes = np.tile(boxes["run"][box], len(src_ids))
        starts = np.ones(len(src), np.bool_)
        starts[1:] = (src[1:] != (src + nbytes)[:-1]) | (dst[1:] != (dst + nbytes)[:-1])
        first = np.flatnonzero(starts)
        return Runs(src[first], dst[first], np.add.reduceat(nbytes, first) if len(first) else nbytes)


@lru_cache(maxsize=4096)
def plan_blocks(src: Geometry, dst: Geometry, region: Region, mode: Mode) -> Plan:
    """One box a layer, and one part a layer and head. To digest alone, pass the source as `dst` too."""
    config, size = src.config, src.config.dtype.itemsize
    layers, heads = np.arange(len(region.layers)), len(region.heads)
    head = config.head_dim * size
    token = config.model_heads * head
    boxes = np.zeros(len(layers), BOX)
    axes = np.zeros((len(layers), 4, 5), np.int64)
    axes[:, :, COUNT] = config.outer_dim, config.page_size, heads, config.head_dim
    for side, column, geometry in (("src", SRC, src), ("dst", DST, dst)):
        held = within(region.layers, geometry.config.layers)
        strides = geometry.strides[held]
        boxes[side] = geometry.starts[held] + (region.heads.start - geometry.config.first_head) * strides[:, 3]
        boxes[f"{side}_step"] = strides[:, 0]
        axes[:, :, column] = strides[:, 1:]
    axes[:, :, POS] = config.page_size * token, token, head, size
    axes[:, 2, PART] = 1
    boxes["pos"] = (region.layers.start + layers) * config.model_heads * config.part_bytes + region.heads.start * head
    boxes["part"] = layers * heads
    boxes["run"], axes = _simplify(axes, np.full(len(layers), size), mode)
    boxes["axes"] = np.ascontiguousarray(axes).view(AXIS)[..., 0]
    return Plan(boxes, region.parts, mode)


class Moves(NamedTuple):
    """n boxes of tensors: arrays [n], and [n, rank] with smaller ranks padded by axes of size 1. All in bytes.

    `pos` and `pos_strides` place each box in its logical tensor. To digest alone, repeat the source as destination.
    """

    shape: Ints
    itemsize: Ints
    src: Ints
    src_strides: Ints
    dst: Ints
    dst_strides: Ints
    pos: Ints
    pos_strides: Ints


@dataclass(frozen=True, eq=False)
class TensorPlan(Plan):
    """A plan to run for the single pair (0, 0). `moves[i]` is the move that box i was cut from."""

    moves: Ints
    num_moves: int

    def totals(self, parts: Parts) -> Parts:
        """The digest of each move, [num_moves, 2], from the parts that a kernel gave."""
        totals = np.zeros((self.num_moves, 2), np.uint64)
        np.add.at(totals, self.moves, parts.reshape(-1, 2))
        return totals


def plan_tensors(moves: Moves, mode: Mode) -> TensorPlan:
    rank = moves.shape.shape[1]
    kept = np.flatnonzero(moves.shape.all(axis=1))
    axes = np.zeros((len(kept), max(rank, AXES), 5), np.int64)
    axes[:, :, COUNT] = 1
    for column, values in enumerate((moves.shape, moves.src_strides, moves.dst_strides, moves.pos_strides)):
        axes[:, :rank, column] = values[kept]
    run, axes = _simplify(axes, moves.itemsize[kept], mode)
    # With the run as one more axis, a single rule cuts boxes that are too big or have too many axes.
    axes = with_run(axes, run)
    origins = np.stack([kept, moves.src[kept], moves.dst[kept], moves.pos[kept], 0 * kept], axis=1)
    for axis in range(axes.shape[1]):
        inside = axes[:, axis + 1 :, COUNT].prod(axis=1)
        step = np.maximum(MAX_BOX_BYTES // inside * (axis >= axes.shape[1] - 1 - AXES), 1)
        if (axes[:, axis, COUNT] > step).any():
            origins, axes = split(origins, axes, axis, step)
    boxes = np.zeros(len(axes), BOX)
    boxes["src"], boxes["dst"], boxes["pos"] = origins[:, SRC:PART].T
    boxes["part"], boxes["run"] = np.arange(len(boxes)), axes[:, -1, COUNT]
    boxes["axes"] = np.ascontiguousarray(axes[:, -1 - AXES : -1]).view(AXIS)[..., 0]
    return TensorPlan(boxes, len(boxes), mode, origins[:, 0], len(moves.shape))


def with_run(axes: Ints, run: Ints) -> Ints:
    """Axes [box, axis, field], with each box's run as one more: an axis of single bytes."""
    ones = np.ones_like(run)
    return np.concatenate([axes, np.stack([run, ones, ones, ones, 0 * ones], axis=1)[:, None]], axis=1)


def split(origins: Ints, axes: Ints, axis: int, step: Ints) -> tuple[Ints, Ints]:
    """Cut each box along one axis, into pieces of at most `step`. An origin has an axis's fields, but any count."""
    box, index = repeats(-(-axes[:, axis, COUNT] // step))
    origins, axes, step = origins[box], axes[box], step[box]
    origins[:, SRC:] += (index * step)[:, None] * axes[:, axis, SRC:]
    axes[:, axis, COUNT] = np.minimum(step, axes[:, axis, COUNT] - index * step)
    return origins, axes


def logical_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]


def _simplify(axes: Ints, run: Ints, mode: Mode) -> tuple[Ints, Ints]:
    """Fold contiguous axes [box, axis, field] into the run, and order the rest for the kernel."""
    if mode is Mode.COPY:
        axes[:, :, POS], axes[:, :, PART] = axes[:, :, DST], 0
    while True:
        folds = (axes[:, :, SRC:PART] == run[:, None, None]).all(axis=2) & (axes[:, :, PART] == 0)
        folds &= axes[:, :, COUNT] > 1
        if not folds.any():
            break
        run = run * np.where(folds, axes[:, :, COUNT], 1).prod(axis=1)
        axes[folds, COUNT] = 1
    unused = axes[:, :, COUNT] == 1
    axes[unused, SRC:] = 0
    # Writes go in address order. Single elements go in logical order, so that they can be digested many at a time.
    stride = np.where(run[:, None] <= 16, axes[:, :, POS], axes[:, :, DST])
    order = np.argsort(np.where(unused, np.iinfo(np.int64).min, -stride), axis=1, kind="stable")
    return run, np.take_along_axis(axes, order[:, :, None], axis=1)


def repeats(counts: Ints) -> tuple[Ints, Ints]:
    """Every (i, j) with j < counts[i]."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
