"""A whole tier that shares no code with the product's: compressed blocks of any size, in a dict, with no slots."""

import zlib
from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from blockmgr import PhysicalLayout
from blockmgr.cache.tiers.base import Blocks, Pin, Tier, at


class ZippedTier(Tier):
    """Keeps up to `capacity` blocks with their digests, and evicts the oldest."""

    name = "zipped"
    capacity = 8

    def __init__(self, context):
        super().__init__(context)
        self.blocks, self.pins, self.coming = {}, Counter(), 0

    def contains(self, group, keys):
        return np.array([(group, key) in self.blocks for key in keys], np.bool_)

    def held(self, group):
        return [key for own, key in self.blocks if own == group]

    def pin(self, group, keys):
        rows = np.flatnonzero(self.contains(group, keys)).tolist()
        names = [(group, key) for key in at(keys, rows)]
        self.pins.update(names)
        return Pin(rows, lambda: self.pins.subtract(names))

    def room(self, group, keys, count, tenant):
        return min(count, self.capacity - self.coming - len(self.blocks) + len(self._evictable(keys)))

    def store(self, task, group, keys, rows, source, labels):
        self.coming += len(rows)
        for name in self._evictable(keys)[: max(len(self.blocks) + self.coming - self.capacity, 0)]:
            del self.blocks[name]
            self.stats.counts["evicted_blocks"] += 1
        staging, copies, digests = self._staging(group, len(rows)), [], {}
        try:
            arrived = yield from source(rows, Blocks(staging, list(range(len(rows))), on_copy=copies.append))
        finally:
            self.coming -= len(rows)
        for ids, _, copy in copies:
            if copy._completion.error is None:
                digests.update(zip(ids, copy.wait().digests._parts, strict=True))
        arrived = [block for block in arrived if block in digests]
        for block in arrived:
            layers = torch.stack([staging.view(layer)[block] for layer in staging.config.layers])
            data = zlib.compress(layers.view(torch.uint8).numpy())
            self.blocks[group, keys[rows[block]]] = data, digests[block], labels[rows[block]]
        return at(rows, arrived)

    def load(self, task, group, keys, into):
        if not (rows := np.flatnonzero(self.contains(group, keys)).tolist()):
            return []
        keys, staging = at(keys, rows), self._staging(group, len(rows))
        for block, key in enumerate(keys):
            data = torch.frombuffer(bytearray(zlib.decompress(self.blocks[group, key][0])), dtype=staging.config.dtype)
            for layer, values in zip(staging.config.layers, data.chunk(staging.config.num_layers), strict=True):
                staging.view(layer)[block] = values.view_as(staging.view(layer)[block])
        digests = np.stack([self.blocks[group, key][1] for key in keys])
        (into := into.take(rows)).report(np.array([self.blocks[group, key][2] for key in keys]))
        good = yield from self.context.copy(task, Blocks(staging, list(range(len(rows))), digests), into)
        self.discard(group, set(keys).difference(at(keys, good)))
        self.stats.counts["corrupt_blocks"] += len(rows) - len(good)
        return at(rows, good)

    def discard(self, group, keys):
        for key in keys:
            self.blocks.pop((group, key), None)

    def drop(self, selector):
        self.blocks = {name: block for name, block in self.blocks.items() if name[1][-3:] == selector.keep_tag}

    def gauges(self):
        return True, sum(len(data) for data, _, _ in self.blocks.values()), 0

    def check_integrity(self):
        assert len(self.blocks) + self.coming <= self.capacity

    def _evictable(self, keys):
        return [name for name in self.blocks if not self.pins[name] and name[1] not in keys]

    def _staging(self, group, blocks):
        config = replace(self.context.groups.layouts[group].config, num_blocks=blocks)
        return PhysicalLayout.builder(config).fully_contiguous().allocate_system().build()
