"""The three block shapes of every benchmark: large, small and odd-sized pieces."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from blockmgr.layouts import LayoutConfig

_OUTER, _PAGE, _ITEM_BYTES = 2, 16, 2


@dataclass(frozen=True)
class Shape:
    """A model's KV block on one rank, in bf16 with 16 tokens a page."""

    name: str
    layers: int
    heads: int
    head_dim: int

    @property
    def piece_bytes(self) -> int:
        """One layer's K, or its V."""
        return _PAGE * self.heads * self.head_dim * _ITEM_BYTES

    @property
    def block_bytes(self) -> int:
        return self.layers * _OUTER * self.piece_bytes

    def blocks_in(self, nbytes: int) -> int:
        return max(1, nbytes // self.block_bytes)

    def config(self, num_blocks: int) -> LayoutConfig:
        import torch

        from blockmgr.layouts import LayoutConfig

        return LayoutConfig(
            num_blocks=num_blocks,
            num_layers=self.layers,
            outer_dim=_OUTER,
            page_size=_PAGE,
            inner_dim=self.heads * self.head_dim,
            dtype=torch.bfloat16,
            num_heads=self.heads,
        )


LLAMA_8B = Shape("Llama-8B", layers=32, heads=8, head_dim=128)
LLAMA_70B_TP8 = Shape("Llama-70B-TP8", layers=80, heads=1, head_dim=128)
SMOLLM2 = Shape("SmolLM2-135M", layers=30, heads=3, head_dim=64)
SHAPES = (LLAMA_8B, LLAMA_70B_TP8, SMOLLM2)
