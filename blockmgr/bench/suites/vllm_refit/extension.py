"""What the benchmark asks of each of vLLM's workers."""

from __future__ import annotations

import time
from typing import Any

import psutil
import torch
from vllm.distributed import get_world_group

from blockmgr.integrations.vllm.reload.layers import layers_of


def share_of(model: Any) -> int:
    """The bytes of this rank's weights, by the shapes that vLLM gave its layers."""
    return sum(each.template.nbytes for each in {w for layer in layers_of(model) for w in layer.weights.values()})


class RankFigures:
    """vLLM makes this a base class of its worker."""

    def resident_bytes(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def refit_bytes(self: Any) -> list[int]:
        """The rank's share, what it read for the last refit, and what it keeps for the next."""
        receiver = self.weight_transfer_engine._receiver
        kept = receiver._fetcher._subscription.buffer.memory.nbytes
        return [share_of(self.get_model()), receiver._installed.nbytes, kept]

    def copy_seconds(self: Any) -> float:
        """All ranks copy as many bytes as their share at once, between buffers that they have written before."""
        source, target = torch.ones((2, share_of(self.get_model())), dtype=torch.uint8, device=self.device)
        get_world_group().barrier()
        start = time.perf_counter()
        target.copy_(source)[-1].item()
        return time.perf_counter() - start
