"""Work that must not grow with the wrong thing. It is counted, never timed."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from blockmgr.cache.tiers.disk.directory import CacheDirectory
from blockmgr.cache.tiers.disk.index import IndexFile
from tests.blockmgr.cache.rig import BLOCK_BYTES, compute, get, holds, make_cache, make_kv, prompt, put, tier_of
from tests.blockmgr.cache.test_failures import disk  # noqa: F401
from tests.blockmgr.cache.tiers.shared.rig import Replica, set_patience, tokens


@contextmanager
def counting_lines():
    """How many lines of Python this thread runs. Each turn of a loop is one at least."""

    def trace(frame, event, argument):
        lines[0] += 1
        return trace

    lines, before = [0], sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


def store_from(cache, keys, first):
    compute(cache.groups[0].layout, keys[first:], ids := range(len(keys) - first))
    return cache.store(keys, [None] * first + list(ids))


def test_a_decoded_block_costs_the_same_work_after_any_prompt(engine):
    def cost(length):
        with make_cache(make_kv(), host=2 * length, engine=engine) as cache:
            keys = cache.keys(prompt(1, length + 1))
            cache.store(keys[:length], [0] * length).wait()
            with counting_lines() as lines:
                assert cache.store(keys, [None] * length + [0]).wait() == length + 1
            assert cache.match(keys) == length + 1
        return lines[0]

    assert cost(8192) < 1.1 * cost(512)


@pytest.mark.parametrize("host", [0, 600])
@pytest.mark.parametrize("earlier", [None, 0], ids=["new ids", "all ids"])
def test_decoding_writes_index_records_in_proportion_to_the_new_blocks(tmp_path, monkeypatch, host, earlier):
    with make_cache(make_kv(), host=host, disk=1024, path=tmp_path) as cache:
        keys, records, costs, append = cache.keys(prompt(1, 560)), [], [], IndexFile.append
        cache.store(keys[:512], [0] * 512).wait(), cache.flush()
        spy = lambda file, changes: (records.extend(len(each[0]) for each in changes), append(file, changes))  # noqa: E731
        monkeypatch.setattr(IndexFile, "append", spy)
        for held in range(512, 560):
            assert cache.store(keys[: held + 1], [earlier] * held + [0]).wait() == held + 1
            cache.flush(), costs.append(sum(records)), records.clear()
        # Once in a sixteenth of its length, the whole request is recorded as used.
        assert sorted(costs)[:-1] == [2] * 47 and 512 < max(costs) <= 560
        cache.check_integrity()
    with make_cache(make_kv(), disk=1024, path=tmp_path) as cache:
        assert cache.match(keys) == 560


def test_pins_on_a_request_do_not_make_its_decoded_blocks_cost_more(tmp_path):
    with make_cache(make_kv(), disk=600, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 513))
        cache.store(keys[:512], [0] * 512).wait(), cache.match(keys, pin="r")
        tier, seen = tier_of(cache, "disk"), []
        tier.store = lambda *args, store=tier.store: (seen.append(len(args[2])), store(*args))[1]
        assert (store_from(cache, keys, 512).wait(), seen) == (513, [2])


def test_a_long_request_that_outgrows_its_tier_by_decoding_keeps_its_beginning():
    with make_cache(make_kv(300), host=304) as cache:
        keys = cache.keys(prompt(1, 310))
        put(cache, keys[:300])
        for held in range(300, 310):
            store_from(cache, keys[: held + 1], held).wait()
        assert cache.match(keys) == 304


def test_a_block_that_a_long_request_lost_is_stored_when_it_is_offered_again():
    with make_cache(make_kv(301), host=1024) as cache:
        keys = cache.keys(prompt(1, 301))
        put(cache, keys[:300])
        with cache._chain.lock:
            tier_of(cache, "host").discard(0, [keys[7]])
        assert put(cache, keys) == get(cache, keys) == 301


@pytest.mark.parametrize("update", [lambda cache: cache.set_weight_version(1), lambda cache: cache.clear()])
def test_dropping_every_block_costs_the_same_work_however_many_there_are(tmp_path, engine, update):
    def cost(blocks):
        with make_cache(make_kv(), host=blocks, disk=blocks, path=tmp_path / str(blocks), engine=engine) as cache:
            cache.store(cache.keys(prompt(1, blocks)), [0] * blocks).wait(), cache.flush()
            with counting_lines() as lines:
                update(cache)
            assert cache.stats()["host_used_bytes"] == cache.stats()["disk_used_bytes"] == 0
            cache.check_integrity()
        return lines[0]

    assert cost(16) + 1000 > cost(4096)  # The first call also compiles patterns.


@pytest.mark.parametrize("host", [0, 3, 8])
def test_no_call_waits_while_a_clear_erases_the_disk(tmp_path, monkeypatch, host):
    erasing, go_on, erase = threading.Event(), threading.Event(), CacheDirectory.erase
    monkeypatch.setattr(CacheDirectory, "erase", lambda self: (erasing.set(), go_on.wait(60), erase(self)))
    with make_cache(make_kv(), host=host, disk=16, path=tmp_path) as cache, ThreadPoolExecutor() as pool:
        old, during, after = (cache.keys(prompt(seed, 4)) for seed in range(3))
        put(cache, old), cache.flush()
        clear, kept = pool.submit(cache.clear), min(host, 4)
        try:
            assert erasing.wait(20) and store_from(cache, during, 0).wait(20) == kept
            assert (cache.match(old), get(cache, during), cache.stats()["dropped_blocks"]) == (0, kept, 4 - kept)
        finally:
            go_on.set()
        assert clear.result() is None and put(cache, after) == 4
    with make_cache(make_kv(), disk=16, path=tmp_path) as cache:
        assert [get(cache, keys) for keys in (old, during, after)] == [0, kept, 4]


def test_a_store_goes_on_to_the_shared_store_while_a_clear_erases_the_disk(tmp_path, monkeypatch):
    erasing, go_on, erase = threading.Event(), threading.Event(), CacheDirectory.erase
    monkeypatch.setattr(CacheDirectory, "erase", lambda self: (erasing.set(), go_on.wait(60), erase(self)))
    set_patience(60, monkeypatch.setattr)
    tiers = {"disk_dir": tmp_path / "disk", "disk_bytes": "8MiB"}
    with Replica(tmp_path / "store", **tiers) as replica, ThreadPoolExecutor() as pool:
        clear = pool.submit(replica.cache.clear, local=True)
        try:
            assert erasing.wait(20) and replica.cache.store(replica.compute(tokens(1, 2)), [0, 1]).wait(20) == 2
        finally:
            go_on.set()
        assert clear.result() is None and replica.cache.stats()["dropped_blocks"] == 0


def test_naming_the_weights_of_recovered_blocks_keeps_them_and_drops_the_others(tmp_path):
    for version in "ab":
        with make_cache(make_kv(), disk=16, path=tmp_path, weight_version=version) as cache:
            put(cache, cache.keys(prompt(1, 4)))
    with make_cache(make_kv(), disk=16, path=tmp_path, weight_version="c") as cache:
        put(cache, cache.keys(prompt(1, 4))), cache.set_weight_version("a")
        assert get(cache, cache.keys(prompt(1, 4))) == cache.stats()["disk_used_bytes"] // BLOCK_BYTES == 4
        cache.check_integrity()


@pytest.mark.parametrize("by_layer", [False, True])
def test_a_disk_hit_is_read_once_and_then_served_from_host_memory(tmp_path, disk, by_layer):  # noqa: F811
    with make_cache(make_kv(), disk=8, path=tmp_path) as cache:
        put(cache, keys := cache.keys(prompt(1, 6)))
    with make_cache(make_kv(), host=8, disk=8, path=tmp_path) as cache:
        assert get(cache, keys, by_layer=by_layer) == get(cache, keys) == cache.stats()["host_hit_blocks"] == 6
        assert (cache.stats()["disk_loaded_bytes"], disk.reads) == (6 * BLOCK_BYTES, 1)


def test_a_block_that_the_engine_overwrites_too_early_is_not_promoted(tmp_path, monkeypatch):
    with make_cache(kv := make_kv(), disk=8, path=tmp_path) as cache:
        put(cache, keys := cache.keys(prompt(1, 4)))
    with make_cache(kv, host=8, disk=8, path=tmp_path) as cache:
        store = (host := tier_of(cache, "host")).store
        monkeypatch.setattr(host, "store", lambda *args: (kv.view(0)[9].zero_(), store(*args))[1])
        assert cache.load(keys, range(8, 12)).wait() == 4 and not holds(kv, keys, range(8, 12))
        assert get(cache, keys) == 4


def test_in_a_flood_no_block_is_stored_behind_a_hole(tmp_path, disk):  # noqa: F811
    with make_cache(make_kv(), disk=128, path=tmp_path, queue_bytes=4 * BLOCK_BYTES) as cache:
        prompts = [cache.keys(prompt(seed, 8)) for seed in range(8)]
        for held in range(0, 8, 2):
            prompts = prompts[3:] + prompts[:3]
            disk.hang()
            handles = [cache.store(keys[: held + 2], [None] * held + [0, 1]) for keys in prompts]
            disk.open.set()
            assert sum(handle.wait() == held + 2 for handle in handles) == 2
        assert sum(map(cache.match, prompts)) == cache.stats()["disk_stored_blocks"] == 16
        assert [put(cache, keys) for keys in prompts] == [8] * 8


def test_a_piece_is_dropped_if_the_one_before_was_evicted_but_not_if_that_was_never_offered():
    with make_cache(make_kv(), host=4, eviction="lru") as cache:
        evicted, elsewhere = cache.keys(prompt(1, 4)), cache.keys(prompt(2, 4))
        put(cache, evicted[:2]), put(cache, cache.keys(prompt(3, 4)))
        assert (store_from(cache, evicted, 2).wait(), cache.match(evicted[2:])) == (2, 0)
        assert (store_from(cache, elsewhere, 2).wait(), get(cache, elsewhere[2:])) == (4, 2)


def test_keys_that_were_edited_are_looked_at_again():
    with make_cache(make_kv(), host=8) as cache:
        stale = cache.keys(prompt(1, 4))
        cache.set_weight_version(1)
        keys = cache.keys(prompt(1, 4))
        keys[1] = stale[1]
        assert not cache.is_current(keys) and not cache.is_current(keys[1:3]) and cache.is_current(keys[2:])
