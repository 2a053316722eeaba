"""Where each element of a layout sits, as numbers that a planner can use without touching the memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from blockmgr.layouts.config import LayoutConfig, axis_sizes

Ints: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Geometry:
    """Element [block, outer, page, head, dim] of the i-th held layer is at `starts[i] + index · strides[i]`.

    All in bytes. Geometries compare by identity, which makes them cheap keys for the caches of plans.
    """

    config: LayoutConfig
    starts: Ints
    strides: Ints

    @classmethod
    def of_views(cls, config: LayoutConfig, views: Sequence[Tensor]) -> Geometry:
        starts = np.array([view.data_ptr() for view in views], np.int64)
        return cls(config, starts, np.array([view.stride() for view in views], np.int64) * config.dtype.itemsize)

    @classmethod
    def packed(cls, config: LayoutConfig, *, start: int = 0, block_stride: int | None = None) -> Geometry:
        """Blocks whose elements lie in the logical order."""
        size = config.dtype.itemsize
        token = config.inner_dim * size
        strides = (block_stride or config.block_bytes, config.page_size * token, token, config.head_dim * size, size)
        starts = start + np.arange(config.num_layers, dtype=np.int64) * config.layer_bytes
        return cls(config, starts, np.tile(np.array(strides, np.int64), (config.num_layers, 1)))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one layer."""
        return tuple(size for axis, size in axis_sizes(self.config).items() if axis != "layer")

    @property
    def ends(self) -> Ints:
        """One past the last byte of each layer."""
        ends: Ints = self.starts + self.strides @ (np.array(self.shape) - 1) + self.config.dtype.itemsize
        return ends

    def may_overlap(self, other: Geometry) -> bool:
        """Whether the address range of any layer meets that of one of the other's."""
        return bool(((self.starts[:, None] < other.ends) & (other.starts < self.ends[:, None])).any())

    def aliased_layers(self) -> tuple[int, int] | None:
        """Two layers that share bytes, or the same layer twice if its own elements do."""
        for layer, strides in enumerate(self.strides.tolist()):
            reach = self.config.dtype.itemsize
            for stride, size in sorted(zip(strides, self.shape, strict=True)):
                if size > 1 and stride < reach:
                    return layer, layer
                reach += stride * (size - 1)
        starts, ends = self.starts.tolist(), self.ends.tolist()
        outlines = [self._outline(layer) for layer in range(len(starts))]
        for one, other in itertools.combinations(range(len(starts)), 2):
            meet = starts[one] < ends[other] and starts[other] < ends[one]
            if meet and np.shares_memory(outlines[one], outlines[other]):
                return one, other
        return None

    def _outline(self, layer: int) -> NDArray[np.void]:
        """An array over the layer's addresses. It must never be read: they may be a device's."""
        interface = {
            "version": 3,
            "data": (int(self.starts[layer]), True),
            "shape": self.shape,
            "strides": tuple(self.strides[layer].tolist()),
            "typestr": f"|V{self.config.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))
