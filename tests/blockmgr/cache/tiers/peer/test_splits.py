"""Loads from peers that cut the model in another way."""

import logging

import pytest
import torch

from blockmgr import BlockManager, LayerGroup, TransferEngine, TransferError
from blockmgr.cache.tiers.peer import members, membership
from tests.blockmgr.cache.rig import compute, holds, host_memory, make_cache, make_kv, prompt, put, until
from tests.blockmgr.cache.splits import LAYERS, Replica, values

HOST = {"host_bytes": "1MiB"}
TOKENS = prompt(1, 6)


@pytest.fixture(scope="module")
def engines():
    with TransferEngine() as first, TransferEngine() as second:
        yield first, second


@pytest.fixture
def fleet(tmp_path, engines, monkeypatch):
    """The options of either side. Nobody lists the registry again, so a newcomer must make itself known."""
    monkeypatch.setattr(members, "PATIENCE_SECONDS", 60)
    monkeypatch.setattr(membership, "_POLL_SECONDS", 600)
    return [{"registry": tmp_path / "registry", "engine": engine} for engine in engines]


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize(
    ("one", "other"),
    [((1, ()), (2, ())), ((1, ()), (1, (4,))), ((2, (3,)), (4, ())), ((2, ()), (8, ())), ((1, (2, 4)), (2, (3,)))],
    ids=str,
)
def test_two_splits_load_each_others_blocks(fleet, tmp_path, tier, one, other):
    tiers = HOST if tier == "host" else {"disk_dir": tmp_path / "kv", "disk_bytes": "1MiB"}
    with Replica(*one, **fleet[0], **tiers) as first, Replica(*other, **fleet[1], **tiers) as second:
        for seed, (holder, reader) in enumerate([(first, second), (second, first)]):
            holder.store(prompt(seed, 5))
            assert {cache.match(cache.keys(prompt(seed, 7))) for cache in reader.ranks} == {5}
            assert set(reader.load(prompt(seed, 7))) == {5}


def test_a_block_of_which_a_part_is_missing_or_corrupt_is_a_miss(fleet):
    with Replica(2, **fleet[0], **HOST) as holder, Replica(**fleet[1]) as reader:
        cache, keys = reader.ranks[0], reader.ranks[0].keys(TOKENS)
        holder.store(TOKENS, ranks=holder.ranks[:1]), holder.store(TOKENS[:20], ranks=holder.ranks[1:])
        assert (cache.match(keys), cache.contains(keys), reader.load(TOKENS)) == (5, [True] * 5 + [False], [5])
        host_memory(holder.ranks[1], 4).view(torch.int16)[3, 0, 0, 1, 0] ^= 1
        handle = cache.load(keys[:5], range(5), by_layer=True)
        with pytest.raises(TransferError):
            handle.wait_layer(LAYERS - 1)
        assert handle.wait() == 3
        until(lambda: [each.match(each.keys(TOKENS)) for each in holder.ranks] == [6, 3])


def test_a_hit_goes_on_through_several_splits(fleet):
    with (
        Replica(2, **fleet[0], **HOST) as halves,
        Replica(1, (3,), **fleet[0], **HOST) as stages,
        Replica(**fleet[0], **HOST) as whole,
        Replica(**fleet[1]) as reader,
    ):
        halves.store(TOKENS[:8]), whole.store(TOKENS[:16], first=2), stages.store(TOKENS, first=4)
        stages.store(TOKENS[:8], ranks=stages.ranks[:1])  # It overlaps the halves, and is of no use.
        assert reader.load(TOKENS) == [6]


def test_a_layer_is_ready_only_when_all_its_heads_are_and_a_prefetch_keeps_the_whole(fleet):
    with Replica(**fleet[1], **HOST) as reader:
        cache = reader.ranks[0]
        with Replica(2, (3,), **fleet[0], **HOST) as holder:
            holder.store(TOKENS)
            kv, handle = cache.groups[0].layout, cache.load(cache.keys(TOKENS), range(6), by_layer=True)
            for layer in range(LAYERS):
                handle.wait_layer(layer)
                assert torch.equal(kv.view(layer)[:6], values(TOKENS, layer, kv.config.heads))
            assert handle.wait() == cache.prefetch(cache.keys(TOKENS)).wait() == 6
        assert reader.load(TOKENS) == [6] and cache.stats()["host_hit_blocks"] == 6


def test_ranks_with_equal_values_load_from_each_other(fleet):
    with Replica(8, **fleet[0], **HOST) as replica:
        replica.store(TOKENS, ranks=replica.ranks[::2])
        assert replica.load(TOKENS) == [6] * 8


def test_splits_share_only_under_equal_weights_and_say_so(fleet, caplog):
    caplog.set_level(logging.WARNING)
    with Replica(2, **fleet[0], **HOST) as holder:
        holder.store(TOKENS)
        assert not caplog.text
        with Replica(**fleet[1], weight_version="w") as reader:
            assert reader.load(TOKENS) == [0] and "differs in weights: 'v' there, 'w' here\n" in caplog.text
            reader.ranks[0].set_weight_version("v")
            assert reader.load(TOKENS) == [6]
            for cache in (*holder.ranks, *reader.ranks):
                cache.set_weight_version("x")
            assert reader.load(TOKENS) == [0]
            holder.store(TOKENS)
            assert reader.load(TOKENS) == [6]


def test_ranks_that_do_not_say_their_place_share_only_with_the_same_rank(fleet):
    def rank(side, number, world_size):
        return make_cache(make_kv(), host=8, rank=number, world_size=world_size, **fleet[side])

    with rank(0, 0, 2) as holder, rank(1, 0, 2) as same, rank(1, 1, 2) as other, rank(1, 0, 1) as whole:
        put(holder, holder.keys(TOKENS))
        assert [cache.match(cache.keys(TOKENS)) for cache in (same, other, whole)] == [6, 0, 0]


def test_a_stage_that_lacks_a_layer_group_finds_its_own_by_name(fleet):
    def manager(side, names, **options):
        groups = [LayerGroup(make_kv(), name=name, replicas=1, window=5 if name == "w" else None) for name in names]
        return BlockManager(groups, model="m", weight_version=1, **fleet[side], **HOST, **options)

    def fill(cache, tokens):
        for group in cache.groups:
            compute(group.layout, contents(group, tokens), range(6))
        cache.store(cache.keys(tokens), [range(6)] * len(cache.groups)).wait()

    def contents(group, tokens):
        return [f"{group.name} {tokens[0]} {block}".encode() for block in range(6)]

    def check(cache, tokens):
        assert cache.load(cache.keys(tokens), [range(8, 14)] * len(cache.groups)).wait() == 6
        assert all(holds(group.layout, contents(group, tokens)[5:], [13]) for group in cache.groups)

    with (
        manager(0, "abw") as whole,
        manager(1, "wa", rank=0, world_size=2) as first,
        manager(1, "b", rank=1, world_size=2) as second,
    ):
        fill(whole, TOKENS), check(first, TOKENS), check(second, TOKENS)
        fill(first, later := prompt(2, 6))
        assert whole.match(whole.keys(later)) == 0
        fill(second, later), check(whole, later)


def test_a_split_that_has_left_is_forgotten(fleet, monkeypatch):
    monkeypatch.setattr(membership, "_POLL_SECONDS", 0.02)
    with Replica(**fleet[1]) as reader:
        with Replica(2, **fleet[0], **HOST):
            assert reader.ranks[0].stats()["peers_available"]
        until(lambda: len(reader.ranks[0]._chain.tiers[-1]._fleets.by_id) == 1)
        assert not reader.ranks[0].stats()["peers_available"]
