import asyncio
import os
import pickle
import threading
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from blockmgr import (
    BlockIdError,
    BlockManager,
    CacheClient,
    ClosedError,
    ConfigError,
    DiskFullError,
    LayoutError,
    TransferHandle,
)
from blockmgr.cache import events
from tests.blockmgr.cache.rig import (
    BLOCK_BYTES,
    HOST_SLOT,
    PAGE,
    compute,
    get,
    holds,
    index_is_written,
    make_cache,
    make_kv,
    prompt,
    put,
    until,
    wipe,
)

TIERS = [{"host": 32}, {"disk": 32}, {"host": 32, "disk": 32}, {"host": 3, "disk": 32}, {"host": 32, "disk": 3}]


@pytest.mark.parametrize("tiers", TIERS, ids=str)
def test_what_is_stored_matches_and_loads(tmp_path, tiers):
    with make_cache(make_kv(), path=tmp_path, **tiers) as cache:
        keys = cache.keys([*prompt(1, 10), 5])
        assert (len(keys), cache.match(keys), get(cache, keys)) == (10, 0, 0)
        assert put(cache, keys[:7]) == 7
        assert (cache.match(keys), get(cache, keys), get(cache, keys[2:5])) == (7, 7, 3)
        assert cache.contains([keys[8], keys[3], keys[9], keys[0]]) == [False, True, False, True]
        assert (cache.match([]), put(cache, []), get(cache, [])) == (0, 0, 0)
        cache.flush()
        cache.check_integrity()


def test_a_manager_with_no_tier_accepts_nothing():
    with make_cache(make_kv()) as cache:
        keys = cache.keys(prompt(1, 3))
        assert (put(cache, keys), cache.match(keys), get(cache, keys), cache.prefetch(keys).wait()) == (0, 0, 0, 0)
        cache.flush()
        assert cache.stats()["dropped_blocks"] == 3


def test_a_load_writes_no_block_past_its_hit():
    kv = make_kv()
    with make_cache(kv, host=8) as cache:
        keys, other = cache.keys(prompt(1, 4)), cache.keys(prompt(2, 64))
        put(cache, keys[:2])
        compute(kv, other, range(64))
        assert cache.load(keys, [5, 6, 7, 8]).wait() == 2
        assert holds(kv, [*other[:5], *keys[:2], *other[7:]], range(64))


def test_budgets_are_hard(tmp_path):
    budget = 100_000
    options = {"host_bytes": 5 * HOST_SLOT - 1, "disk_dir": tmp_path, "disk_bytes": "100 kB"}
    with BlockManager(make_kv(), model="m", **options) as cache:
        for seed in range(30):
            put(cache, cache.keys(prompt(seed, 6)))
            cache.flush()
            assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) <= budget
        stats = cache.stats()
    assert stats["host_used_bytes"] == stats["host_capacity_bytes"] == 4 * BLOCK_BYTES
    assert stats["disk_used_bytes"] == 21 * BLOCK_BYTES
    assert stats["disk_evicted_blocks"] == 30 * 6 - 21


def test_a_prompt_longer_than_every_tier_keeps_its_beginning(tmp_path):
    with make_cache(make_kv(), host=4, disk=9, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 20))
        assert put(cache, keys) == get(cache, keys) == 9
        assert cache.stats()["dropped_blocks"] == 11
    with make_cache(make_kv(), disk=9, path=tmp_path) as cache:
        assert get(cache, keys) == 9


def test_a_chain_is_stored_in_pieces_with_none_for_earlier_blocks():
    kv = make_kv()
    with make_cache(kv, host=8) as cache:
        keys = cache.keys(prompt(1, 6))
        put(cache, keys[:4])
        wipe(kv)
        compute(kv, keys[4:], [9, 8])
        assert cache.store(keys, [None] * 4 + [9, 8]).wait() == get(cache, keys) == 6


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, lambda ids: [ids], iter])
def test_block_ids_come_in_any_form(form):
    kv = make_kv()
    with make_cache(kv, host=8) as cache:
        keys = cache.keys(prompt(1, 2))
        compute(kv, keys, [3, 1])
        assert cache.store(keys, form([3, 1])).wait() == cache.load(keys, form([8, 9])).wait() == 2
        assert holds(kv, keys, [8, 9])


def test_a_disk_hit_moves_up_to_the_host_tier(tmp_path):
    with make_cache(make_kv(), disk=16, path=tmp_path) as cache:
        keys, others = cache.keys(prompt(1, 5)), cache.keys(prompt(2, 5))
        put(cache, keys), put(cache, others)
    with make_cache(make_kv(), host=16, disk=16, path=tmp_path) as cache:
        assert get(cache, keys) == 5
        until(lambda: cache.stats()["host_stored_blocks"] == 5)
        assert cache.prefetch(others).wait() == 5
        assert get(cache, keys) == get(cache, others) == 5
        assert (cache.stats()["disk_hit_blocks"], cache.stats()["host_hit_blocks"]) == (5, 10)


def test_flush_writes_what_only_the_host_tier_still_holds(tmp_path):
    with make_cache(make_kv(), host=4, disk=6, path=tmp_path, eviction="lru") as cache:
        kept = cache.keys(prompt(0, 2))
        put(cache, kept)
        assert cache.match(kept, pin="in the host tier") == 2
        for seed in range(1, 6):
            put(cache, cache.keys(prompt(seed, 2)))
            until(lambda seed=seed: cache.stats()["disk_stored_blocks"] == 2 + 2 * seed)
    with make_cache(make_kv(), disk=6, path=tmp_path) as cache:
        assert get(cache, kept) == 2


@pytest.mark.parametrize("host", [0, 4])
def test_storing_held_blocks_again_reaches_the_index_file_and_does_not_pile_up(tmp_path, host):
    with make_cache(make_kv(), host=host, disk=6, path=tmp_path) as cache:
        put(cache, keys := cache.keys(prompt(0, 2))), cache.flush()
        assert [put(cache, keys) for _ in range(10)] == [2] * 10
        until(lambda: index_is_written(cache))


def test_pinned_hits_outlast_any_pressure_until_loaded_or_aborted():
    with make_cache(make_kv(), host=6) as cache:
        loaded, aborted = cache.keys(prompt(1, 3)), cache.keys(prompt(2, 3))
        put(cache, loaded), put(cache, aborted)
        assert cache.match(loaded, pin="a") == cache.match(loaded, pin="a") == cache.match(aborted, pin="b") == 3
        assert put(cache, cache.keys(prompt(3, 6))) == 0
        assert get(cache, loaded, pin="a") == 3
        assert put(cache, cache.keys(prompt(4, 6))) == 3
        cache.unpin("b"), cache.unpin("b"), cache.unpin("never pinned")
        assert put(cache, cache.keys(prompt(5, 6))) == 6


def test_everything_that_shapes_a_block_is_in_its_key():
    tokens = prompt(1, 2)
    variants = [
        make_cache(make_kv()),
        make_cache(make_kv(), model="org/other"),
        make_cache(make_kv(), weight_version="abc"),
        make_cache(make_kv(), rank=0, world_size=2),
        make_cache(make_kv(), rank=1, world_size=2),
        make_cache(make_kv(dtype=torch.float16)),
        make_cache(make_kv(num_heads=4)),
        make_cache(make_kv(total_heads=4)),
        make_cache(make_kv(total_heads=4, first_head=2)),
    ]
    keys = [key for cache in variants for key in cache.keys(tokens)]
    keys += [key for extra in ("salt", "lora", "media") for key in variants[0].keys(tokens, **{extra: "x"})]
    assert len({key[:13] for key in keys}) == len(keys)
    with make_cache(make_kv(7), host=3) as bigger:
        assert bigger.keys(tokens) == bigger.keys(tokens, known=bigger.keys(tokens[:PAGE])) == keys[:2]
    for cache in variants:
        cache.close()


@pytest.mark.parametrize("hashes", [["a", "b"], [1, 1 << 70], [b"x" * 32, b"y" * 32], [b"x" * 16, b"y" * 16]])
def test_an_engine_can_pass_its_own_keys(hashes):
    kv = make_kv()
    with make_cache(kv, host=8) as cache:
        bound = cache.bind(hashes)
        compute(kv, bound, [0, 1])
        assert cache.store(hashes, [0, 1]).wait() == cache.match(hashes) == get(cache, bound) == 2
        assert (cache.match(hashes[1:]), cache.match(cache.bind(hashes, salt="tenant"))) == (1, 0)
        cache.set_weight_version(1)
        assert cache.match(hashes) == cache.store(bound, [0, 1]).wait() == 0


@pytest.mark.parametrize("carry", [lambda keys: keys, list, lambda keys: pickle.loads(pickle.dumps(keys))])
def test_nothing_from_other_weights_matches_or_is_stored(tmp_path, carry):
    with make_cache(make_kv(), host=8, disk=8, path=tmp_path) as cache:
        tokens = prompt(1, 4)
        old = carry(cache.keys(tokens))
        put(cache, old[:2])
        cache.set_weight_version(7)
        assert not cache.is_current(old)
        assert cache.match(old) == get(cache, old) == put(cache, old) == cache.match(cache.keys(tokens)) == 0
        assert cache.stats()["host_used_bytes"] == cache.stats()["disk_used_bytes"] == 0
        new = cache.keys(tokens)
        put(cache, new)
        cache.set_weight_version(7)
        assert get(cache, new) == 4


def test_an_engines_hash_that_ends_like_a_key_of_old_weights_is_still_bound():
    with make_cache(make_kv(), host=8) as cache:
        hashes = [bytes(13) + cache.keys(prompt(1, 1))[0][13:], b"sixteen bytes..."]
        cache.set_weight_version(1)
        assert put(cache, keys := cache.bind(hashes, salt="tenant")) == get(cache, keys) == 2


def test_a_request_that_spans_updates_is_never_stored_even_if_the_weights_return():
    with make_cache(make_kv(), host=8, weight_version="a") as cache:
        tokens = prompt(1, 4)
        begun = cache.keys(tokens[: 2 * PAGE])
        for version in "ba":
            cache.set_weight_version(version)
            grown = cache.keys(tokens, known=begun)
            assert put(cache, grown) == put(cache, cache.bind(grown)) == cache.match(cache.keys(tokens)) == 0


def test_after_a_restart_blocks_match_under_their_own_weights_only(tmp_path):
    tokens = prompt(1, 4)
    with make_cache(make_kv(), disk=8, path=tmp_path) as cache:
        cache.set_weight_version("digest-7")
        put(cache, cache.keys(tokens))
    with make_cache(make_kv(), disk=8, path=tmp_path) as cache:
        assert cache.match(cache.keys(tokens)) == 0
        cache.set_weight_version("digest-7")
        assert get(cache, cache.keys(tokens)) == 4
    with make_cache(make_kv(), disk=8, path=tmp_path, weight_version="digest-7") as cache:
        assert get(cache, cache.keys(tokens)) == 4


def test_clear_outlasts_a_restart_and_keeps_keys_valid(tmp_path):
    with make_cache(make_kv(), host=8, disk=8, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 4))
        put(cache, keys)
        cache.clear()
        assert (cache.match(keys), put(cache, keys[:1])) == (0, 1)
    with make_cache(make_kv(), disk=8, path=tmp_path) as cache:
        assert cache.match(keys) == 1


def test_events_let_a_router_mirror_each_tier(tmp_path):
    with make_cache(make_kv(), host=5, disk=9, path=tmp_path, events=True) as cache:
        mirror, parents, every = {"host": set(), "disk": set()}, {}, []
        for seed in (1, 2, 1, 3, 4, 0, 5, 2):
            keys = cache.keys(prompt(seed, 4))
            parents |= dict(zip(keys, [None, *keys], strict=False))
            every += keys
            put(cache, keys[:2]), put(cache, keys)
            cache.flush() if seed else cache.clear()
            for event in cache.events():
                held = mirror[event.tier]
                if event.kind == "stored":
                    assert [parents[key] for key in event.keys] == [event.parent, *event.keys[:-1]]
                    assert held.isdisjoint(event.keys)
                    held.update(event.keys)
                else:
                    assert held.issuperset(event.keys)
                    held.difference_update(event.keys if event.kind == "removed" else list(held))
            assert cache.contains(every) == [key in mirror["host"] | mirror["disk"] for key in every]
            assert len(mirror["disk"]) * BLOCK_BYTES == cache.stats()["disk_used_bytes"]


def test_events_that_nobody_takes_give_way_to_a_reset(monkeypatch):
    monkeypatch.setattr(events, "MAX_QUEUED_KEYS", 10)
    with make_cache(make_kv(), host=64, events=True) as cache:
        for seed in range(16):
            put(cache, cache.keys(prompt(seed, 4)))
        taken = cache.events()
    assert taken[0] == events.CacheEvent("cleared", "host") and len(taken) <= 4


def test_prometheus_gets_every_tier_of_every_manager(tmp_path):
    registry, name = CollectorRegistry(auto_describe=True), 'a"b\n{c}'
    with make_cache(make_kv(), host=8, disk=8, path=tmp_path, model=name) as cache, make_cache(make_kv()) as other:
        registry.register(cache.collector()), registry.register(other.collector())
        keys = cache.keys(prompt(1, 5))
        put(cache, keys[:3]), cache.match(keys), get(cache, keys), cache.flush()
        families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [sample for family in families for sample in family.samples if sample.labels["model"] == name]
    found = {(sample.name, sample.labels.get("tier"), sample.labels.get("le")): sample.value for sample in samples}
    assert found["blockmgr_queried_blocks_total", None, None] == 5
    assert found["blockmgr_matched_blocks_total", None, None] == 3
    assert found["blockmgr_tier_hit_blocks_total", "host", None] == 3
    assert found["blockmgr_tier_stored_bytes_total", "disk", None] == 3 * BLOCK_BYTES
    assert found["blockmgr_tier_load_seconds_bucket", "host", "+Inf"] == 1
    assert found["blockmgr_tier_available", "disk", None] == 1


def test_handles_can_be_awaited(tmp_path):
    async def round_trip(cache, keys):
        return await cache.store(keys, [0, 1]), await cache.load(keys, [2, 3])

    with make_cache(make_kv(), disk=8, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 2))
        assert asyncio.run(round_trip(cache, keys)) == (2, 2)
        assert isinstance(cache.load(keys, [2, 3]), TransferHandle)


def test_many_threads_never_see_a_wrong_block(tmp_path):
    kv, failures = make_kv(4 * 12), []

    def serve(worker):
        ids = list(range(worker * 12, worker * 12 + 12))
        for seed, length in np.random.default_rng(worker).integers(1, 7, (60, 2)).tolist():
            keys = cache.keys(prompt(seed, length))
            count = cache.load(keys, ids[6 : 6 + length]).wait()
            if not holds(kv, keys[:count], ids[6 : 6 + count]):
                failures.append((seed, length))
            compute(kv, keys, ids[:length])
            cache.store(keys, ids[:length]).wait()
        failures.append(None)

    with make_cache(kv, host=7, disk=15, path=tmp_path) as cache:
        threads = [threading.Thread(target=serve, args=(worker,)) for worker in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        cache.flush()
        cache.check_integrity()
        stats = cache.stats()
    assert failures == [None] * 4
    assert stats["host_hit_blocks"] and stats["disk_hit_blocks"] and stats["disk_evicted_blocks"]
    assert stats["host_corrupt_blocks"] == stats["disk_corrupt_blocks"] == stats["queued_bytes"] == 0


def test_closing_leaves_no_thread_or_file_and_refuses_more(tmp_path):
    threads = set(threading.enumerate())
    cache = make_cache(make_kv(), host=4, disk=8, path=tmp_path)
    cache.serve("tcp://127.0.0.1:0")
    keys = cache.keys(prompt(1, 6))
    put(cache, keys)
    running = cache.load(keys, range(6))
    cache.close(), cache.close()
    assert running.done() and running.released()
    assert not set(threading.enumerate()) - threads
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]
    for call in (lambda: cache.match(keys), lambda: put(cache, keys), cache.flush, cache.clear):
        with pytest.raises(ClosedError):
            call()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_gets_an_error_and_leaves_the_parent_alone(tmp_path):
    with (
        make_cache(make_kv(), disk=8, path=tmp_path, events=True) as cache,
        CacheClient(cache.serve("tcp://127.0.0.1:0")) as client,
    ):
        keys = cache.keys(prompt(1, 2))
        if not (child := os.fork()):
            try:
                cache.close(), client.close()
                calls = [partial(call, "r") for call in (cache.unpin, client.unpin)] + [cache.stats, cache.events]
                for call in (*calls, partial(cache.match, keys), partial(client.match, keys), client.clear):
                    with pytest.raises(ClosedError):
                        call()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert put(cache, keys) == 2


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"host_bytes": 10}, ConfigError, "one block with its digests needs"),
        ({"host_bytes": "lots"}, ConfigError, "host_bytes"),
        ({"disk_bytes": "1GiB"}, ConfigError, "give both"),
        ({"disk_dir": "here"}, ConfigError, "give both"),
        ({"disk_dir": "here", "disk_bytes": 5000}, ConfigError, "disk_bytes is 5,000"),
        ({"disk_dir": "here", "disk_bytes": "900 PB"}, DiskFullError, "ask for less"),
        ({"disk_dir": 3, "disk_bytes": "1MiB"}, ConfigError, "disk_dir is 3"),
        ({"disk_dir": "here", "disk_bytes": "1MiB", "eviction": "fifo"}, ConfigError, "adaptive or lru"),
        ({"rank": 1}, ConfigError, "world_size"),
        ({"model": ""}, ConfigError, "model"),
        ({"weight_version": 1.5}, ConfigError, "weight version"),
        ({"queue_bytes": 0}, ConfigError, "queue_bytes"),
        ({"kv": torch.zeros(3)}, LayoutError, "built layout"),
        ({"kv": []}, LayoutError, "0 layer groups"),
    ],
)
def test_a_bad_option_is_named_before_any_file_is_made(tmp_path, monkeypatch, options, error, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=words):
        BlockManager(**{"kv": make_kv(), "model": "m", **options})
    assert not list(tmp_path.iterdir())


def test_a_bad_request_changes_nothing():
    with make_cache(make_kv(), host=4) as cache:
        keys = cache.keys(prompt(1, 2))
        put(cache, keys)
        for ids in ([0], [0, 1, 2], [0, 64], [0, -1], [0, 1.5], "ab", None, 3):
            for call in (cache.store, cache.load):
                with pytest.raises(BlockIdError):
                    call(keys, ids)
        with pytest.raises(BlockIdError, match="twice"):
            cache.load(keys, [3, 3])
        for bad in (keys[0], None, [1.5], set(keys)):
            with pytest.raises(ConfigError):
                cache.match(bad)
        for call in (lambda: cache.match(keys, pin=3), lambda: cache.load(keys, [0, 1], timeout=-1), cache.events):
            with pytest.raises(ConfigError):
                call()
        cache.check_integrity()
        assert get(cache, keys) == 2


def test_a_plain_copy_of_keys_stays_stale_when_their_weights_return_and_new_keys_are_stored_as_ever(tmp_path):
    tokens = prompt(1, 4)
    with (
        make_cache(make_kv(), disk=8, path=tmp_path, weight_version="a", events=True) as cache,
        CacheClient(cache.serve("tcp://127.0.0.1:0"), timeout=60) as client,
    ):
        begun = []
        for version in "baba":
            begun += [list(cache.keys(tokens)), list(client.keys(tokens)), list(cache.bind(["a hash"]))]
            cache.set_weight_version(version)
            assert not any(cache.is_current(keys) or put(cache, keys) for keys in begun)
        cache.events()
        keys = cache.keys(tokens, known=cache.keys(tokens[: 2 * PAGE]))
        assert put(cache, list(keys)[:1]) + put(cache, list(keys)) == 5
        assert [(event.parent, *event.keys) for event in cache.events()] == [(None, keys[0]), tuple(keys)]
        assert client.match(client.keys(tokens)) == cache.match(list(client.keys(tokens))) == get(cache, keys) == 4
    with make_cache(make_kv(), disk=8, path=tmp_path, weight_version="a") as cache:
        assert cache.match(cache.keys(tokens)) == 4


def test_after_an_update_an_engines_hashes_that_were_never_matched_are_stored_only_once_bound(caplog):
    hashes = ["first", "second"]
    with make_cache(make_kv(), host=8, weight_version=None) as cache:
        cache.set_weight_version("the first name, before any request")
        assert cache.store(hashes, [0, 1]).wait() == 2
        cache.set_weight_version("the next")
        assert (
            cache.store(hashes, [0, 1]).wait() == cache.store(iter(hashes), [0, 1]).wait() == cache.match(hashes) == 0
        )
        assert caplog.text.count("pass what bind(hashes) returned") == 1
        assert cache.store(cache.bind(hashes), [0, 1]).wait() == cache.match(hashes) == 2
