"""Reach the bytes of any layout, one layer of one block at a time."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.transfer.region import Region
from blockmgr.transfer.request import BlockIds, Layers, block_ids, narrow


def selection(layout: PhysicalLayout, blocks: BlockIds | None, layers: Layers | None) -> tuple[list[int], range]:
    config = layout.config
    ids = block_ids(range(config.num_blocks) if blocks is None else blocks, config.num_blocks, "chosen")
    return ids.tolist(), config.layers if layers is None else narrow(Region.of(config), layers).layers


def byte_view(layout: PhysicalLayout, layer: int) -> Tensor:
    """[block, outer, page, head, dim, byte], which torch can index and compare whatever the dtype."""
    return layout.view(layer).unsqueeze(-1).view(torch.uint8)


def scratch_block(layout: PhysicalLayout) -> PhysicalLayout:
    config = dataclasses.replace(layout.config, num_blocks=1)
    return PhysicalLayout.builder(config).fully_contiguous().allocate_system().build()
