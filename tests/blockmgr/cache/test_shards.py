"""Which ranks' blocks have one name."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import ConfigError, LayerGroup, LayoutConfig, PhysicalLayout
from blockmgr.cache.groups import Groups
from blockmgr.cache.keys import KeySpace
from blockmgr.cache.naming import Naming
from blockmgr.cache.shards import shards_of, tiling
from blockmgr.transfer.region import Region


def group(layers=range(4), heads=range(4), *, stated=True, **fields):
    place = {"first_layer": layers.start, "total_layers": 4, "first_head": heads.start, "total_heads": 4}
    config = LayoutConfig(1, len(layers), 2, 4, 8 * len(heads), torch.float16, len(heads), **(place if stated else {}))
    return LayerGroup(PhysicalLayout.builder(config).layer_separate().allocate_system().build(), **fields)


def shard(member, rank=0, world_size=1):
    return shards_of(Groups(member), rank, world_size)[0]


@pytest.mark.parametrize(
    ("member", "rank", "world_size"),
    [
        (group(heads=range(2, 4)), 1, 2),
        (group(range(1)), 0, 4),
        (group(range(3)), 0, 2),
        (group(range(2, 4), range(2)), 1, 4),
        (group(replicas=8), 5, 8),
        (group(heads=range(1), replicas=2), 1, 8),
    ],
)
def test_a_rank_whose_place_is_known_has_the_whole_models_name(member, rank, world_size):
    assert shard(member, rank, world_size).name == shard(group()).name


@pytest.mark.parametrize(
    ("member", "world_size"),
    [(group(stated=False), 2), (group(), 2), (group(heads=range(2)), 4), (group(range(2)), 4)],
)
def test_ranks_that_may_differ_in_more_than_their_layouts_say_have_names_of_their_own(member, world_size):
    names = {shard(member, rank, world_size).name for rank in range(world_size)}
    assert len(names | {shard(group()).name}) == world_size + 1


def test_a_state_is_not_taken_apart_unasked():
    assert not shard(group(heads=range(2), state=True), 0, 2).portable


def test_groups_are_told_apart_by_rule_name_and_order():
    members = [group(), group(), group(window=8), group(block_tokens=8), group(name="a"), group(name="b")]
    names = [each.name for each in shards_of(Groups(members), 0, 1)]
    assert len(set(names)) == len(members)
    assert shard(group(name="b")).name == names[-1]


def test_one_of_the_ranks_with_equal_values_writes():
    assert [rank for rank in range(8) if shard(group(heads=range(2), replicas=4), rank, 8).writes] == [0, 4]


@pytest.mark.parametrize("replicas", [1, 3, 4, 16])
def test_replicas_that_do_not_add_up_are_refused(replicas):
    with pytest.raises(ConfigError, match="does not add up to 8 ranks"):
        shard(group(replicas=replicas), 0, 8)


def test_shared_keys_depend_on_the_weights_and_the_shards_name_alone():
    def shared(rank, *versions, name=b"name"):
        naming = Naming(KeySpace(model="m", dtype="float16", page_size=4, geometry=rank, shard=(rank, 2)))
        for version in versions:
            naming = naming.with_weights(version)
        stored, _ = naming.resolve(naming.keys(range(8), None, None, None, ()))
        assert naming.shared(naming.shared(stored, name), name) == stored
        return tuple(naming.shared(stored, name))

    assert shared(0, "a") == shared(1, "a") == shared(1, "a", "b", "a")
    assert len({shared(0, "a"), shared(0, "b"), shared(0, "a", name=b"other"), shared(0, None), shared(0, None)}) == 5


spans = st.tuples(st.integers(0, 3), st.integers(1, 4)).map(lambda pair: range(pair[0], min(sum(pair), 4)))
regions = st.builds(Region, spans, spans)


@given(regions, st.lists(regions, max_size=6))
def test_a_tiling_is_found_if_there_is_one(region, offered):
    cells = sorted(itertools.product(*region))

    def tiles(chosen):
        return sorted(cell for at in chosen for cell in itertools.product(*offered[at]) if cell in cells) == cells

    found = tiling(region, offered)
    subsets = (each for size in range(7) for each in itertools.combinations(range(len(offered)), size))
    assert not any(map(tiles, subsets)) if found is None else tiles(found)
