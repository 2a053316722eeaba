"""Hypothesis strategies for configs, axis orders, layouts and block ids."""

from __future__ import annotations

import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from blockmgr.errors import ConfigError
from blockmgr.layouts.config import LayoutConfig, axis_sizes
from blockmgr.layouts.file import StrPath
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.layouts.order import LAYER_ORDER, WHOLE_ORDER

__all__ = ["LayoutSpec", "block_moves", "configs", "layout_pairs", "layouts", "orders"]

DTYPES = (
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex128, torch.int8, torch.uint8),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2),
)
STORAGES = ("system", "pinned", "wrapped", "disk")


@dataclass(frozen=True)
class LayoutSpec:
    """A layout that is not built yet. `storage` is one of `STORAGES`, or "device"."""

    config: LayoutConfig
    order: str
    storage: str

    def build(self, directory: StrPath | None = None) -> PhysicalLayout:
        """A disk layout is a new file in `directory`. A wrapped one has padded, unaligned pages."""
        builder = PhysicalLayout.builder(self.config)
        whole = "layer" in self.order
        shaped = builder.fully_contiguous(self.order) if whole else builder.layer_separate(self.order)
        if self.storage == "wrapped":
            return shaped.wrap([self._padded() for _ in range(1 if whole else self.config.num_layers)]).build()
        if self.storage == "disk":
            if directory is None:
                raise ConfigError("a disk layout needs a directory; pass one to build()")
            return shaped.allocate_disk(os.path.join(directory, f"{uuid.uuid4().hex}.blocks")).build()
        steps = {"system": shaped.allocate_system, "pinned": shaped.allocate_pinned, "device": shaped.allocate_device}
        if self.storage not in steps:
            raise ConfigError(f"storage is {self.storage!r}; choose from {', '.join(STORAGES)} and device")
        return steps[self.storage]().build()

    def _padded(self) -> torch.Tensor:
        first, *rest = (axis_sizes(self.config)[axis] for axis in self.order.split())
        page = torch.Size(rest).numel()
        memory = torch.zeros(first, (page + 3) * self.config.dtype.itemsize, dtype=torch.uint8)
        return memory.view(self.config.dtype)[:, 1 : 1 + page].view(first, *rest)


@st.composite
def configs(draw: st.DrawFn, dtypes: Sequence[torch.dtype] = DTYPES) -> LayoutConfig:
    """Small ones, with both round and ragged sizes."""
    heads = draw(st.integers(1, 4))
    return LayoutConfig(
        num_blocks=draw(st.integers(1, 6)),
        num_layers=draw(st.integers(1, 4)),
        outer_dim=draw(st.integers(1, 2)),
        page_size=draw(st.sampled_from([1, 3, 4, 16])),
        inner_dim=heads * draw(st.sampled_from([1, 5, 32, 64, 72, 131])),
        dtype=draw(st.sampled_from(dtypes)),
        num_heads=heads,
    )


def orders() -> st.SearchStrategy[str]:
    """The orders that engines use, and every other. One that names "layer" is for `fully_contiguous`."""
    usual = [WHOLE_ORDER, LAYER_ORDER, "outer block page head dim", "block outer head page dim"]
    others = [st.permutations(order.split()).map(" ".join) for order in (WHOLE_ORDER, LAYER_ORDER)]
    return st.one_of(st.sampled_from(usual), *others)


def layouts(config: LayoutConfig, storages: Sequence[str] = STORAGES) -> st.SearchStrategy[LayoutSpec]:
    return st.builds(LayoutSpec, st.just(config), orders(), st.sampled_from(storages))


@st.composite
def layout_pairs(
    draw: st.DrawFn, src: Sequence[str] = STORAGES, dst: Sequence[str] = STORAGES
) -> tuple[LayoutSpec, LayoutSpec]:
    """Two layouts of one config, on these storages."""
    config = draw(configs())
    return draw(layouts(config, src)), draw(layouts(config, dst))


@st.composite
def block_moves(draw: st.DrawFn, num_blocks: int) -> tuple[list[int], list[int]]:
    """Source ids, which may repeat, and as many distinct destination ids."""
    ids = st.integers(0, num_blocks - 1)
    targets = draw(st.lists(ids, min_size=1, max_size=num_blocks, unique=True))
    return draw(st.lists(ids, min_size=len(targets), max_size=len(targets))), targets
