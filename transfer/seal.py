"""Seals: digests bound to what they describe. Zeros digest to zero, but a zeroed seal matches nothing."""

from __future__ import annotations

import hashlib
from functools import lru_cache

import numpy as np

from blockmgr.layouts.config import LayoutConfig, model_fields
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.plan import Parts
from blockmgr.transfer.region import Region


def splitmix64(values: Parts) -> Parts:
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def slot_tags(slots: Ints) -> Parts:
    """The tags [block, 2] of blocks that have no key: where they are."""
    return np.stack([slots, np.zeros_like(slots)], axis=1).astype(np.uint64)


def seal(parts: Parts, tags: Parts, config: LayoutConfig, region: Region) -> Parts:
    """Seal digest parts [block, layer, head, 2] under each block's tag, the model's shape and each part's place."""
    mixed = splitmix64(tags)
    mixed = splitmix64(mixed[:, ::-1]) + tags
    return splitmix64(parts ^ salts(config, region) ^ mixed[:, None, None])


@lru_cache(maxsize=1024)
def salts(config: LayoutConfig, region: Region) -> Parts:
    shape = " ".join(map(str, model_fields(config).values()))
    seeds = np.frombuffer(hashlib.sha256(shape.encode()).digest()[:16], np.uint64)
    places = np.array(region.layers, np.uint64)[:, None] * np.uint64(config.model_heads)
    return splitmix64(seeds + (places + np.array(region.heads, np.uint64))[:, :, None])
