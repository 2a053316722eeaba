"""The policy with a third tier, which the product has never heard of, in each place of the order."""

import pytest

from blockmgr import StorageError
from blockmgr.cache import breaker, manager
from blockmgr.cache.tiers.disk.tier import DiskTier
from blockmgr.cache.tiers.host import HostTier
from tests.blockmgr.cache.rig import breaker_of, get, make_cache, make_kv, prompt, put, tier_of, until
from tests.blockmgr.cache.tiers.zipped import ZippedTier


class Archive(ZippedTier):
    name = "archive"
    durable = True
    capacity = 32


ORDERS = [[HostTier, DiskTier, Archive], [HostTier, Archive, DiskTier], [ZippedTier, HostTier, DiskTier, Archive]]
orders = pytest.mark.parametrize("order", ORDERS, ids=lambda order: "-".join(kind.name for kind in order))


@pytest.fixture
def start(tmp_path, monkeypatch, engine):
    def start(order, host=8, disk=8):
        monkeypatch.setattr(manager, "TIERS", order)
        return make_cache(make_kv(), host=host, disk=disk, path=tmp_path, engine=engine)

    monkeypatch.setattr(breaker, "FIRST_PAUSE_SECONDS", 600)
    return start


def settle(cache):
    until(lambda: not cache._chain.work.tasks)
    cache.check_integrity()


def holders(cache, keys):
    settle(cache)
    return [tier.name for tier in cache._chain.tiers if tier.contains(0, keys).all()]


@orders
def test_a_store_is_written_through_to_every_tier_once_and_a_clear_empties_them_all(start, order):
    with start(order) as cache:
        keys = cache.keys(prompt(1, 4))
        assert put(cache, keys) == put(cache, keys) == 4
        assert holders(cache, keys) == [kind.name for kind in order]
        assert {cache.stats()[f"{kind.name}_stored_blocks"] for kind in order} == {4}
        cache.clear()
        assert (cache.match(keys), {cache.stats()[f"{kind.name}_used_bytes"] for kind in order}) == (0, {0})


@orders
def test_a_load_takes_each_block_from_the_first_tier_that_has_it_and_promotes_the_hit(start, order):
    with start(order) as cache:
        put(cache, keys := cache.keys(prompt(1, 2 * len(order)))), settle(cache)
        for place, tier in enumerate(cache._chain.tiers, 1):
            with cache._chain.lock:
                tier.discard(0, keys[2 * place :])
        assert cache.match(keys) == get(cache, keys) == len(keys)
        assert {cache.stats()[f"{kind.name}_hit_blocks"] for kind in order} == {2}
        assert holders(cache, keys)[0] == order[0].name
        assert get(cache, keys) == cache.stats()[f"{order[0].name}_hit_blocks"] - 2


@orders
def test_a_flush_brings_every_durable_tier_what_it_missed(start, order):
    with start(order) as cache:
        for name in ("disk", "archive"):
            breaker_of(cache, name).fail()
        put(cache, keys := cache.keys(prompt(1, 4)))
        assert holders(cache, keys) == [kind.name for kind in order if not kind.durable]
        cache.flush()
        assert all(tier.contains(0, keys).all() for tier in cache._chain.tiers)


def test_what_fits_no_faster_tier_goes_straight_to_the_last(start):
    with start(ORDERS[0], host=2, disk=4) as cache:
        keys = cache.keys(prompt(1, 12))
        assert put(cache, keys) == get(cache, keys) == 12
        assert [cache.stats()[f"{name}_hit_blocks"] for name in ("host", "disk", "archive")] == [2, 2, 8]


def test_a_failing_tier_is_skipped_and_a_flush_raises_its_error(start, monkeypatch):
    def fail(*_):
        raise StorageError("the archive is away")

    with start(ORDERS[1]) as cache:
        monkeypatch.setattr(tier_of(cache, "archive"), "store", fail)
        for seed in (1, 2):
            put(cache, keys := cache.keys(prompt(seed, 4)))
            assert holders(cache, keys) == ["host", "disk"]
        stats = cache.stats()
        assert (stats["archive_failures"], stats["archive_available"], stats["host_failures"]) == (1, 0, 0)
        with pytest.raises(StorageError, match="away"):
            cache.flush()
