"""What an operator controls: times to live, tenants' shares, kept prefixes, and deleting a tenant."""

import json
import threading
from unittest import mock

import pytest

from blockmgr import BlockPool, CacheClient, ConfigError
from blockmgr.cache import events
from blockmgr.cache.tiers.disk import files, idle
from blockmgr.cli.main import main
from tests.blockmgr.cache.rig import (
    BLOCK_BYTES,
    Clock,
    compute,
    get,
    in_files,
    make_cache,
    make_kv,
    prompt,
    put,
    unpack_golden,
    until,
)
from tests.blockmgr.cache.test_failures import disk  # noqa: F401

KV = make_kv()
each_tier = pytest.mark.parametrize("tier", ["host", "disk"])
each_policy = pytest.mark.parametrize("eviction", ["adaptive", "lru"])


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def start(tmp_path, engine):
    return lambda **options: make_cache(KV, path=tmp_path, engine=engine, **options)


def own(cache, salt, seed=1, blocks=4):
    return cache.keys(prompt(seed, blocks), salt=salt)


def test_a_time_to_live_of_zero_stores_nothing(start, tmp_path):
    with start(host=8, disk=8) as cache:
        assert put(cache, keys := own(cache, None), ttl=0) == cache.match(keys) == 0
    assert not in_files(tmp_path, KV, keys)


def test_blocks_expire_by_their_store_or_the_default_across_restarts_and_promotions(start, clock):
    with start(host=16, disk=16, ttl=200) as cache:
        brief, usual, extended = prompts = [own(cache, None, seed) for seed in range(3)]
        put(cache, brief, ttl=100), put(cache, usual), put(cache, extended, ttl=100)
        put(cache, extended[:2], ttl=300), put(cache, usual, ttl=1)
    clock.now += 99
    with start(host=16, disk=16, ttl=5000) as cache:
        assert [get(cache, keys) for keys in prompts] == [4, 4, 4]
        clock.now += 1
        assert [get(cache, keys) for keys in prompts] == [0, 4, 2]
        assert cache.stats()["host_expired_blocks"] == cache.stats()["disk_expired_blocks"] == 6
    clock.now += 100
    with start(disk=16) as cache:
        assert [get(cache, keys) for keys in prompts] == [0, 0, 2]


def test_blocks_from_before_a_default_time_to_live_get_it_once(start, clock):
    with start(disk=8) as cache:
        put(cache, keys := own(cache, None))
    for hit in (4, 4, 0):
        with start(disk=8, ttl=100) as cache:
            assert cache.match(keys) == hit
        clock.now += 50


def test_blocks_that_a_flush_brings_to_the_disk_keep_their_labels(start, clock):
    with start(host=8, disk=8) as cache:
        put(cache, brief := own(cache, "a"), ttl=100), put(cache, other := own(cache, "b")), cache.flush()
        with cache._chain.lock:
            cache._chain.tiers[1].discard(0, brief + other)
    with start(disk=8) as cache:
        cache.forget(salt="c")
        assert (cache.match(brief), cache.match(other)) == (4, 4)
        clock.now += 100
        assert (cache.match(brief), cache.match(other)) == (0, 4)


@pytest.mark.parametrize("quick", [True, False], ids=["fallocate", "writes"])
def test_a_forgotten_tenant_leaves_no_byte_however_its_blocks_left_the_index(
    start, tmp_path, clock, monkeypatch, quick
):
    if not quick:
        monkeypatch.setattr(files, "_libc", mock.Mock(**{"fallocate.return_value": -1}))
    with start(host=8, disk=32) as cache:
        put(cache, old := own(cache, "gone", 1, 12)), cache.flush(), cache.set_weight_version(2)
        put(cache, expired := own(cache, "gone", 2), ttl=10), put(cache, held := own(cache, "gone", 3), keep=True)
        put(cache, other := own(cache, "other")), put(cache, plain := own(cache, None))
    clock.now += 10
    with start(host=8, disk=32, weight_version=2) as cache:
        assert get(cache, held) == 4 and in_files(tmp_path, KV, old + expired + held) > 8
        cache.forget(salt="gone")
        assert not in_files(tmp_path, KV, old + expired + held)
        assert [get(cache, keys) for keys in (held, other, plain)] == [0, 4, 4]
        assert (cache.stats()["disk_forgotten_blocks"], cache.stats()["disk_kept_bytes"]) == (4, 0)
        assert put(cache, held) == get(cache, held) == 4
        cache.flush(), cache.clear()
        assert not in_files(tmp_path, KV, held + other + plain) and put(cache, held) == 4
    assert main(["verify", str(tmp_path)]) == 0


@pytest.mark.parametrize("writer", ["gone", "other"])
def test_forgetting_waits_for_a_write_that_may_leave_the_tenants_bytes(start, tmp_path, disk, writer):  # noqa: F811
    with start(disk=4) as cache:
        put(cache, first := own(cache, "gone"))
        compute(KV, second := own(cache, writer, 2), range(4)), disk.hang()
        store = cache.store(second, range(4))
        assert disk.reached.wait(60)
        (forgetting := threading.Thread(target=cache.forget, kwargs={"salt": "gone"})).start()
        until(lambda: cache._context.undeleted.over)
        disk.open.set(), forgetting.join(), store.wait_released()
        expected = 4 * (writer == "other")
        assert [in_files(tmp_path, KV, first), in_files(tmp_path, KV, second), get(cache, second)] == [
            0,
            *[expected] * 2,
        ]


def test_blocks_of_an_unknown_tenant_go_with_any_tenant_until_they_are_stored_again(start, tmp_path):
    unpack_golden(tmp_path)
    with start(disk=4, weight_version="golden") as cache:
        put(cache, again := own(cache, None, 2, 3))
        cache.forget(salt="anyone")
        assert (get(cache, own(cache, None, 1, 3)), get(cache, again)) == (0, 3)


@pytest.mark.parametrize(
    ("delete", "left"),
    [
        (lambda cache: cache.forget(salt="gone"), [0, 4, 0, 4]),
        (lambda cache: cache.clear(), [0, 0, 4, 4]),
        (lambda cache: cache.clear(local=True), [4, 4, 4, 4]),
    ],
    ids=["forget", "clear", "local"],
)
def test_deleting_reaches_the_directories_that_are_kept_for_a_rollback(start, tmp_path, delete, left):
    setups, stored = [{"rank": 1, "world_size": 2}, {"model": "another"}], []
    for setup in setups:
        with start(disk=8, **setup) as cache:
            stored += own(cache, "gone"), own(cache, "other")
            put(cache, stored[-2]), put(cache, stored[-1])
    with start(disk=8) as cache:
        put(cache, keys := own(cache, "gone")), delete(cache)
        assert [in_files(tmp_path, KV, each) for each in (keys, *stored)] == [0, *left]
    for setup, pair, hits in zip(setups, (stored[:2], stored[2:]), (left[:2], left[2:]), strict=True):
        with start(disk=8, **setup) as cache:
            assert [get(cache, keys) for keys in pair] == hits


@pytest.mark.parametrize(("salt", "typed"), [(42, "42"), ("42", 42), ("Zoë".encode(), "Zoë"), (b"\xff", "\udcff")])
def test_a_tenant_is_forgotten_by_its_name_as_a_command_line_gives_it(start, salt, typed):
    with start(host=32) as cache:
        put(cache, gone := own(cache, salt)), put(cache, other := own(cache, 43))
        cache.forget(salt=typed)
        assert (cache.match(gone), cache.match(other)) == (0, 4)


def test_a_tenant_is_known_however_its_keys_arrive(start):
    with start(host=32) as cache, CacheClient(cache.serve("tcp://127.0.0.1:0"), timeout=60) as client:
        spelt = {"a": list(own(cache, "a")), "b": list(client.keys(prompt(1, 4), salt="b"))}
        spelt |= {"c": cache.bind([1, 2, 3, 4], salt="c"), "d": cache.bind([5, 6, 7, 8])}
        for salt, keys in spelt.items():
            cache.store(keys, range(4), tenant=salt if salt == "d" else None).wait()
        for number, salt in enumerate(spelt, 1):
            client.forget(salt=salt)
            assert list(map(cache.match, spelt.values())) == [0] * number + [4] * (4 - number)


def test_a_pool_does_not_share_or_store_again_what_was_forgotten(start):
    with start(host=8) as cache:
        pool, keys = BlockPool(cache), own(cache, "gone")
        pool.commit(keys, ids := pool.allocate(4)), pool.release(ids)
        cache.forget(salt="gone")
        assert pool.onboard(keys) == [] and len(pool.allocate(64)) == 64 and cache.match(keys) == 0


def use_often(cache, salt):
    for seed in range(5):
        keys = cache.keys(prompt(1, 8) + prompt(10 + seed, 2), salt=salt)
        get(cache, keys[: cache.match(keys)]), put(cache, keys)
    return keys[:8]


def flood(cache, salt, requests=20, blocks=30):
    for seed in range(requests):
        last = own(cache, salt, 100 + seed, blocks)
        assert put(cache, last)
    cache.check_integrity()
    return last


@each_tier
@each_policy
@pytest.mark.parametrize(("quiet", "loud"), [("a", "b"), (None, "b"), ("a", None)])
def test_by_default_a_flood_spares_anothers_system_prompt_and_has_the_rest(start, tier, eviction, quiet, loud):
    with start(**{tier: 64}, eviction=eviction) as cache:
        system = use_often(cache, quiet)
        assert get(cache, flood(cache, loud)) == 30 and get(cache, system) == 8
        assert cache.stats()[f"{tier}_used_bytes"] == 64 * BLOCK_BYTES


def test_a_request_that_nobody_came_back_to_is_not_spared_for_its_decode_steps(start):
    with start(host=64, eviction="lru") as cache:
        keys = own(cache, "a", 1, 8)
        for end in range(4, 9):
            put(cache, keys[:end])
        flood(cache, "b")
        assert cache.match(keys) == 0


def test_a_prompt_that_is_no_longer_used_gives_way_in_the_end(start):
    with start(host=32, eviction="lru") as cache:
        system = use_often(cache, "a")
        flood(cache, "b", 50, 24)
        assert cache.match(system) == 0


@each_tier
@each_policy
def test_a_tenant_at_its_cap_evicts_only_its_own_blocks_and_their_ends_first(start, tier, eviction):
    with start(**{tier: 32}, tenant_share=0.25, eviction=eviction) as cache:
        put(cache, once := own(cache, "a")), put(cache, plain := own(cache, None, 1, 20))
        last = flood(cache, "b", blocks=6)
        assert [get(cache, keys) for keys in (once, plain, last, own(cache, "b", 118))] == [4, 20, 6, 2]
        assert put(cache, long := own(cache, "b", 1, 12)) == get(cache, long) == 8


@each_policy
def test_a_kept_prefix_outlasts_floods_restarts_and_a_smaller_budget_within_its_share(start, eviction):
    with start(host=16, disk=64, eviction=eviction) as cache:
        put(cache, system := own(cache, None, 1, 10), keep=6), flood(cache, None, blocks=10)
        stats = cache.stats()
        assert (stats["host_kept_bytes"], stats["disk_kept_bytes"]) == (4 * BLOCK_BYTES, 6 * BLOCK_BYTES)
    with start(disk=24, eviction="lru") as cache:
        put(cache, late := own(cache, None, 2), keep=True), flood(cache, None, blocks=10)
        assert (cache.match(system), cache.match(late)) == (6, 0)
        cache.unkeep()
    with start(disk=24, eviction="lru") as cache:
        flood(cache, None, blocks=10)
        assert cache.match(system) == 0


def test_unkeep_covers_blocks_that_are_on_their_way(start, disk):  # noqa: F811
    with start(disk=16) as cache:
        disk.hang()
        stores = [cache.store(own(cache, None), range(4), keep=keep) for keep in (2, 4)]
        cache.unkeep(), disk.open.set(), cache.flush()
        assert ([store.wait() for store in stores], cache.stats()["disk_kept_bytes"]) == ([4, 4], 0)


@pytest.mark.parametrize("value", [-1, float("nan"), "1", 1e18])
def test_bad_values_are_refused(start, value):
    for name in ("ttl", "tenant_share", "keep_share"):
        with pytest.raises(ConfigError, match=name):
            start(**{name: value})
    with start(host=4) as cache:
        for name in ("ttl", "keep"):
            with pytest.raises(ConfigError, match=name):
                put(cache, own(cache, None), **{name: value})
        for salt in (None, ""):
            with pytest.raises(ConfigError, match="names no tenant"):
                cache.forget(salt=salt)


def test_events_begin_with_the_live_blocks_of_these_weights_however_many(start, clock, monkeypatch):
    def told(cache):
        held = set()
        for event in cache.events():
            assert event.tier == "disk" and event.parent is None
            held = held | {*event.keys} if event.kind == "stored" else held - {*event.keys} if event.keys else set()
        return held

    monkeypatch.setattr(events, "MAX_QUEUED_KEYS", 8)
    stored = {}
    for version in "ab":
        with start(disk=32, weight_version=version) as cache:
            stored[version] = own(cache, None, 1, 12)
            put(cache, stored[version]), put(cache, own(cache, None, 2, 2), ttl=5)
    clock.now += 5
    with start(disk=32, weight_version="a", events=True) as cache:
        assert told(cache) == set(stored["a"])
        cache.set_weight_version("b")
        assert told(cache) == set(stored["b"])


def test_a_pinned_hit_says_which_tiers_it_lies_in(start):
    with start(disk=8) as cache:
        put(cache, keys := own(cache, None, 1, 6))
    with start(host=8, disk=8) as cache, CacheClient(cache.serve("tcp://127.0.0.1:0"), timeout=60) as client:
        cache.prefetch(keys[:2]).wait(), client.match(client.keys(prompt(1, 6)), pin="r")
        assert cache.hit_tiers("r") == client.hit_tiers("r") == [("host", 2), ("disk", 4)]
        assert get(cache, keys, pin="r") == 6
        (stats,) = client.stats()
        assert (stats["host_hit_blocks"], stats["disk_hit_blocks"], stats["matched_blocks"]) == (2, 4, 6)


def test_a_recorded_trace_gives_the_hits_that_the_cache_had_and_nothing_of_the_prompts(start, tmp_path, capsys):
    with start(host=32, trace=(path := tmp_path / "trace.jsonl")) as cache:
        requests = [cache.keys(prompt(1, 3) + prompt(seed, 2)) for seed in (2, 3, 2, 4)]
        for number, keys in enumerate(requests):
            cache.match(keys, pin=str(number)), cache.match(keys, pin=str(number)), put(cache, keys)
    assert not any(key.hex()[:16] in path.read_text() for keys in requests for key in keys)
    assert [sorted(json.loads(line)) for line in path.read_text().splitlines()] == [["hash_ids", "timestamp"]] * 4
    assert main(["simulate", str(path), "--capacity", "32", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["hit_rates"][0]["lru"] == pytest.approx(11 / 20)


def test_a_trace_that_cannot_be_written_stops_nothing(start, tmp_path, caplog):
    with start(host=8, trace=tmp_path / "missing" / "trace") as cache:
        until(lambda: "requests are not recorded" in caplog.text)
        assert put(cache, keys := own(cache, None)) == cache.match(keys) == 4


@pytest.mark.parametrize("salt", [None, "another"])
def test_a_block_that_moves_up_keeps_the_tenant_that_its_store_named(start, tmp_path, salt):
    with start(disk=8) as cache:
        put(cache, cache.bind([b"1", b"2"], salt=salt), tenant="gone")
    with start(host=8, disk=8) as cache:
        assert cache.prefetch(keys := cache.bind([b"1", b"2"], salt=salt)).wait() == 2
        cache.forget(salt="gone"), cache.flush(), cache.check_integrity()
        assert (cache.match(keys), in_files(tmp_path, KV, keys)) == (0, 0)


@pytest.mark.parametrize("move", [get, lambda cache, keys: cache.prefetch(keys).wait()], ids=["load", "prefetch"])
def test_a_block_of_an_unknown_tenant_gets_none_by_moving_up(start, tmp_path, move):
    unpack_golden(tmp_path)
    with start(host=8, disk=4, weight_version="golden") as cache:
        keys = own(cache, None, 2, 3)
        assert move(cache, keys) == 3
        put(cache, keys, tenant="gone"), cache.forget(salt="gone")
        assert cache.match(keys) == 0


def test_a_prefetch_in_flight_brings_no_forgotten_block_back(start, disk):  # noqa: F811
    with start(disk=8) as cache:
        put(cache, cache.bind([b"1", b"2"]), tenant="gone")
    with start(host=8, disk=8) as cache:
        disk.hang()
        prefetch = cache.prefetch(keys := cache.bind([b"1", b"2"]))
        assert disk.reached.wait(60)
        (forgetting := threading.Thread(target=cache.forget, kwargs={"salt": "gone"})).start()
        until(lambda: cache._context.undeleted.over)
        disk.open.set(), forgetting.join(), prefetch.wait_released()
        assert cache.match(keys) == 0


def test_a_deletion_waits_for_another_that_has_an_idle_directory(start, tmp_path, monkeypatch):
    with start(disk=8, model="idle") as cache:
        put(cache, first := own(cache, "a")), put(cache, second := own(cache, "b"))
    inside, waits, holding_of = threading.Event(), threading.Event(), idle.holding_of

    def slowly(*group):
        inside.set(), waits.wait(60)
        return holding_of(*group)

    with start(disk=8) as one, start(disk=8) as other:
        monkeypatch.setattr(idle, "holding_of", slowly)
        monkeypatch.setattr(idle, "time", mock.Mock(monotonic=lambda: 0, sleep=lambda _: waits.set()))
        (forgetting := threading.Thread(target=one.forget, kwargs={"salt": "a"})).start()
        assert inside.wait(60)
        other.forget(salt="b"), waits.set(), forgetting.join()
        assert in_files(tmp_path, KV, first + second) == 0
