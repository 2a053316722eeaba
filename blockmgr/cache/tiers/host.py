"""The tier in host memory."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from blockmgr.cache.tasks import Steps, Task
from blockmgr.cache.tiers.base import Blocks, Copy, Rows, Source, TierContext
from blockmgr.cache.tiers.slots import SlotTier
from blockmgr.layouts.file import SEAL_BYTES
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.runtime.handle import completion_of
from blockmgr.transfer.region import Region


class HostTier(SlotTier):
    """Owns blocks in host memory and their digests, which `host_bytes` covers too. It is called as any tier is."""

    name = "host"

    @classmethod
    def open(cls, context: TierContext) -> HostTier | None:
        return cls(context) if context.options.host_bytes else None

    def __init__(self, context: TierContext) -> None:
        groups, layouts = context.groups, []
        configs = [layout.config for layout in groups.layouts]
        sizes = [config.block_bytes + config.num_layers * config.num_heads * SEAL_BYTES for config in configs]
        self._digests = []
        for group, slots in enumerate(groups.split(context.options.host_bytes, sizes, 0, "host_bytes")):
            config, device = replace(configs[group], num_blocks=slots), groups.layouts[group].device
            memory = PhysicalLayout.builder(config).fully_contiguous()
            # Page-locking needs a CUDA context, which an engine on the CPU has no other use for.
            layouts.append((memory.allocate_system() if device is None else memory.allocate_pinned(device)).build())
            self._digests.append(np.zeros((slots, config.num_layers, config.num_heads, 2), np.uint64))
        super().__init__(context, layouts)

    def close(self) -> None:
        self.pools, self._digests = [], []

    def _blocks(self, group: int, keys: list[bytes], slots: list[int]) -> Blocks:
        return Blocks(self.pools[group].layout, slots, self._digests[group].take(slots, axis=0))

    def _fill(self, task: Task[Any], group: int, keys: list[bytes], slots: list[int], pull: Source) -> Steps[Rows]:
        copies: list[Copy] = []
        digests, whole = self._digests[group], Region.of(self.pools[group].layout.config)
        good = yield from pull(range(len(slots)), Blocks(self.pools[group].layout, slots, on_copy=copies.append))
        # A copy with a corrupt block gives no digests at all, so none of its blocks can be kept.
        unknown = set[int]()
        for ids, region, handle in copies:
            if (result := completion_of(handle).result) is None:
                unknown.update(ids)
            else:
                digests[(ids, *region.within(whole))] = result.digests._parts
        return [row for row in good if slots[row] not in unknown] if unknown else good
