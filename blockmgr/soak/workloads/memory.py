"""The oracle's memory, as the product takes it."""

from __future__ import annotations

from typing import Any

import torch

from blockmgr import LayoutConfig, PhysicalLayout, TransferEngine
from blockmgr.soak.oracle import OracleBlocks, Words
from blockmgr.soak.worker import Worker

BLOCK_FIRST = "block layer outer page head dim"
ORDERS = ("layer outer block page head dim", "layer block outer head page dim", BLOCK_FIRST)


def tensor(words: Words) -> torch.Tensor:
    return torch.from_numpy(words).view(torch.bfloat16)


def wrap(blocks: OracleBlocks, **shard: Any) -> PhysicalLayout:
    count, layers, outer, page, heads, dim = blocks.live.shape
    config = LayoutConfig(
        num_blocks=count,
        num_layers=layers,
        outer_dim=outer,
        page_size=page,
        inner_dim=heads * dim,
        dtype=torch.bfloat16,
        num_heads=heads,
        **shard,
    )
    builder, whole = PhysicalLayout.builder(config), tensor(blocks.memory)
    if blocks.order.startswith("layer "):
        return builder.layer_separate(blocks.order.removeprefix("layer ")).wrap(list(whole)).build()
    return builder.fully_contiguous(blocks.order).wrap(whole).build()


def small_engine(worker: Worker) -> TransferEngine:
    """Its pools fill within seconds, so that they are not taken for leaks, and copies have to wait for room."""
    return worker.resources.enter_context(TransferEngine(staging_bytes=4 << 20, threads=2))
