"""Which layers and heads of a model's blocks a rank holds, and which other ranks hold parts of the same blocks."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from blockmgr.cache.groups import Groups, LayerGroup
from blockmgr.cache.keys import KEY_BYTES
from blockmgr.errors import ConfigError
from blockmgr.layouts.config import model_fields
from blockmgr.transfer.region import Region


class KvShard(NamedTuple):
    """A rank's `region` of one layer group. Ranks of any split whose `name` is equal hold parts of the same blocks.

    A group that has no known place in the model is not `portable`: only the same rank of the same split has its name.
    Of the ranks of one engine that hold equal values, one `writes` them to storage that they share.
    """

    name: bytes
    region: Region
    portable: bool
    writes: bool


def shards_of(groups: Groups, rank: int, world_size: int) -> list[KvShard]:
    """One for each layer group."""
    shards, own = [], groups.describe()
    shapes: list[object] = []
    for index, (group, rule) in enumerate(zip(groups.members, groups.rules, strict=True)):
        config = group.layout.config
        shape = [model_fields(config), group.window, group.state, rule.stride * groups.block_tokens, group.name]
        portable = _is_placed(group, rank, world_size)
        fields = [shape, shapes.count(shape)] if portable else [own, index, rank, world_size]
        shapes.append(shape)
        name = hashlib.blake2b(json.dumps(fields, sort_keys=True).encode(), digest_size=KEY_BYTES).digest()
        shards.append(KvShard(name, Region.of(config), portable, not rank % (group.replicas or 1)))
    return shards


def _is_placed(group: LayerGroup, rank: int, world_size: int) -> bool:
    """Whether the layout tells all that sets this rank's blocks apart. The ranks could also divide the tokens, say."""
    config = group.layout.config
    head_shards = -(-config.model_heads // config.num_heads)
    least_stages = 1 + (config.first_layer > 0) + (config.layers.stop < config.model_layers)
    if (replicas := group.replicas) is not None:
        if world_size % replicas or (least_stages == 1 and group.name is None and head_shards * replicas < world_size):
            raise ConfigError(
                f"replicas is {replicas} for {Region.of(config)}, which does not add up to {world_size} ranks; count "
                "the ranks that hold just these, and set the layout's first_head, total_heads, first_layer and "
                "total_layers"
            )
        return True
    if group.state:
        return world_size == 1
    stage, place = divmod(rank, head_shards)
    in_rank_order = (stage * config.num_layers, place * config.num_heads) == (config.first_layer, config.first_head)
    equal_parts = world_size * config.num_layers * config.num_heads == config.model_layers * config.model_heads
    # Any further way of cutting would take twice as many ranks.
    return world_size < 2 * head_shards * least_stages or (in_rank_order and equal_parts)


def tiling(region: Region, offered: Sequence[Region]) -> list[int] | None:
    """The positions of some `offered` regions that cover `region` and do not overlap in it. Earlier ones go first."""
    inside = [region.meet(each) for each in offered]
    places = {each: position for position, each in reversed(list(enumerate(inside))) if each.parts}
    order = sorted(places, key=places.__getitem__)

    def complete(chosen: list[Region]) -> list[Region] | None:
        free = np.ones((len(region.layers), len(region.heads)), np.bool_)
        for each in chosen:
            free[each.within(region)] = False
        if not free.any():
            return chosen
        layer, head = divmod(int(free.argmax()), len(region.heads))
        for each in order:
            starts_there = (each.layers.start, each.heads.start) == (region.layers[layer], region.heads[head])
            if starts_there and free[each.within(region)].all() and (found := complete([*chosen, each])):
                return found
        return None

    found = complete([])
    return None if found is None else [places[each] for each in found]
