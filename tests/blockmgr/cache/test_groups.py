import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import BlockIdError, BlockManager, ConfigError, LayerGroup
from tests.blockmgr.cache.rig import PAGE, compute, flip_block, holds, make_kv, prompt, wipe

KEYS = 12


@st.composite
def kinds(draw):
    rule = draw(st.sampled_from(["full", "window", "state"]))
    window = draw(st.integers(1, 5 * PAGE)) if rule == "window" else None
    return {"window": window, "state": rule == "state", "block_tokens": PAGE * draw(st.integers(1, 3))}


def blocks_read(kind, tokens):
    """The blocks that computing the token after a prefix reads, found token by token."""
    reach = 1 if kind["state"] else tokens if kind["window"] is None else max(kind["window"] - 1, 1)
    return {token // kind["block_tokens"] for token in range(max(tokens - reach, 0), tokens)}


@given(st.lists(kinds(), min_size=1, max_size=3), st.randoms())
def test_a_hit_is_the_longest_prefix_from_which_every_group_can_go_on(models, random):
    layouts = [make_kv(KEYS, num_layers=1 + group) for group in range(len(models))]
    groups = [LayerGroup(kv, **kind) for kv, kind in zip(layouts, models, strict=True)]
    with BlockManager(groups, model="m", host_bytes="1MiB") as cache:
        keys = cache.keys(prompt(1, KEYS))
        chains = [keys[(step := kind["block_tokens"] // cache.block_tokens) - 1 :: step] for kind in models]
        offered = [[row if random.random() < 0.85 else None for row in range(len(chain))] for chain in chains]
        for kv, chain, ids in zip(layouts, chains, offered, strict=True):
            compute(kv, chain, ids)
        assert cache.store(keys, offered).wait() == len(keys)
        tokens = max(
            tokens
            for tokens in range(KEYS * PAGE + 1)
            if all(
                tokens % kind["block_tokens"] == 0 and blocks_read(kind, tokens) <= set(ids)
                for kind, ids in zip(models, offered, strict=True)
            )
        )
        [wipe(kv) for kv in layouts]
        assert cache.match(keys, pin="r") * cache.block_tokens == tokens
        assert cache.load(keys, [range(len(c)) for c in chains], pin="r").wait() * cache.block_tokens == tokens
        for kv, chain, kind in zip(layouts, chains, models, strict=True):
            read = sorted(blocks_read(kind, tokens))
            assert holds(kv, [chain[row] for row in read], read)
            assert [row for row in range(KEYS) if kv.view(0)[row].any()] == read
        cache.check_integrity()


def hybrid():
    """MLA in bfloat16, a sliding window, and a Mamba state in float32 that stands for two blocks."""
    mla = make_kv(outer_dim=1, num_heads=1, inner_dim=72, dtype=torch.int8)
    state = make_kv(num_layers=2, outer_dim=1, page_size=1, num_heads=1, inner_dim=333, dtype=torch.int32)
    return [mla, LayerGroup(make_kv(), window=2 * PAGE + 1), LayerGroup(state, state=True, block_tokens=2 * PAGE)]


def test_unlike_groups_survive_a_restart_and_one_bad_block_falls_back_to_a_whole_hit(tmp_path):
    options = {"model": "m", "weight_version": 1, "disk_dir": tmp_path, "disk_bytes": "1MiB"}
    with BlockManager(hybrid(), host_bytes="1MiB", **options) as cache:
        keys = cache.keys(prompt(1, 9))
        chains, ids = [keys, keys, keys[1::2]], [range(9), range(9), range(4)]
        for group, chain, blocks in zip(cache.groups, chains, ids, strict=True):
            compute(group.layout, chain, blocks)
        assert cache.store(keys, ids).wait() == 9
    assert sum(file.stat().st_size for file in tmp_path.rglob("group-*")) <= 1 << 20
    with BlockManager(hybrid(), **options) as cache:
        mla, window, state = (group.layout for group in cache.groups)
        assert cache.load(keys[:8], [range(8), [None] * 6 + [0, 1], [None] * 3 + [5]]).wait() == 8
        assert holds(mla, keys[:8], range(8)) and holds(window, keys[6:8], [0, 1]) and holds(state, [keys[7]], [5])
        flip_block(tmp_path / "rank-0" / "group-0.blocks", mla, keys[5])
        # Five MLA blocks arrive, but not the window and the state that would go with them.
        assert cache.load(keys, ids).wait() == 0
        assert cache.match(keys) == cache.load(keys, ids).wait() == 4
        assert holds(window, keys[2:4], [2, 3]) and holds(state, [keys[3]], [1])


def test_mistakes_with_groups_are_named():
    with BlockManager(hybrid(), model="m", host_bytes="1MiB") as cache:
        keys = cache.keys(prompt(1, 4))
        with pytest.raises(BlockIdError, match="each of 3 layer groups"):
            cache.store(keys, [0, 1, 2, 3])
        with pytest.raises(BlockIdError, match="2 block ids in layer group 2, not 4"):
            cache.store(keys, [range(4)] * 3)
    for options in ({"window": 0}, {"window": 8, "state": True}, {"block_tokens": 1.5}):
        with pytest.raises(ConfigError):
            LayerGroup(make_kv(), **options)
