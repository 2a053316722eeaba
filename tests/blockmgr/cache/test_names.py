"""KV is shared only where it is known to come from the same weights and the same shard."""

import logging

import pytest
import torch.distributed as dist

from blockmgr import CacheClient, ConfigError
from tests.blockmgr.cache.rig import get, make_cache, make_kv, prompt, put

TOKENS = prompt(1, 3)


def keys_after(start, *updates, **options):
    with make_cache(make_kv(), weight_version=start, **options) as cache:
        for version, partial in updates:
            cache.set_weight_version(version, partial=partial)
        return tuple(cache.keys(TOKENS))


def test_unnamed_blocks_serve_their_manager_and_no_later_one(tmp_path, caplog):
    for _ in range(2):
        caplog.clear()
        with make_cache(make_kv(), disk=8, path=tmp_path, weight_version=None) as cache:
            keys, own = cache.keys(TOKENS), cache.bind([b"hash"])
            assert (get(cache, keys), get(cache, own)) == (0, 0)
            assert (put(cache, keys), put(cache, own), get(cache, keys), get(cache, own)) == (3, 1, 3, 1)
        (line,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
        assert "weight_version=" in line


def test_a_manager_that_starts_unnamed_finds_blocks_once_it_is_named(tmp_path):
    with make_cache(make_kv(), disk=8, path=tmp_path, weight_version="a") as cache:
        put(cache, cache.keys(TOKENS))
    with make_cache(make_kv(), disk=8, path=tmp_path, weight_version=None) as cache:
        cache.set_weight_version("a")
        assert get(cache, cache.keys(TOKENS)) == 3


def test_a_scheduler_works_with_unnamed_ranks():
    first, second = (make_cache(make_kv(), host=8, weight_version=None, rank=rank, world_size=2) for rank in (0, 1))
    with first, second, CacheClient([rank.serve("tcp://127.0.0.1:0") for rank in (first, second)]) as scheduler:
        keys = scheduler.keys(TOKENS)
        assert (put(first, keys), put(second, keys), scheduler.match(keys)) == (3, 3, 3)


def test_a_partial_update_builds_on_the_name_before_it():
    histories = [
        ("a",),
        ("adapter",),
        ("a", ("adapter", True)),
        ("b", ("adapter", True)),
        ("a", ("adapter", True), ("other", True)),
        ("a", ("other", True), ("adapter", True)),
    ]
    assert len({keys_after(*history) for history in histories}) == len(histories)
    assert keys_after("a", ("adapter", True)) == keys_after(None, ("a", False), ("adapter", True))
    assert keys_after(None, ("adapter", True)) != keys_after(None, ("adapter", True))


@pytest.fixture
def join_group(monkeypatch):
    def join(rank, size):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)

    yield join
    if dist.is_initialized():
        dist.destroy_process_group()


def test_a_rank_of_a_process_group_does_not_pass_for_a_lone_process(join_group):
    alone, second = keys_after("a"), keys_after("a", rank=1, world_size=2)
    join_group(1, 2)
    assert keys_after("a") == keys_after("a", world_size=2) == keys_after("a", rank=1) == second != alone
    assert keys_after("a", rank=0, world_size=1) == alone


@pytest.mark.parametrize("in_group", [False, True])
def test_a_shard_that_shares_must_say_which_it_is(tmp_path, join_group, in_group):
    if in_group:
        join_group(1, 2)
    for options in ({"registry": tmp_path}, {"disk": 4, "path": tmp_path}):
        with pytest.raises(ConfigError, match="pass rank="):
            keys_after("a", world_size=4, **options)


def test_nor_does_one_whose_group_comes_later(tmp_path, join_group, monkeypatch):
    second = keys_after("a", rank=1, world_size=2)
    with make_cache(make_kv(), disk=8, path=tmp_path) as early:
        monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
        assert keys_after("a") == second
        join_group(1, 2)
        with pytest.raises(ConfigError, match="joined a process group"):
            early.match(early.keys(TOKENS))
