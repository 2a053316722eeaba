"""Corrupt, late and failing tiers, and what happens to work in flight."""

import os
import threading
import time

import pytest

from blockmgr import (
    BlockManager,
    StorageError,
    TransferCancelledError,
    TransferEngine,
    TransferError,
    TransferTimeoutError,
)
from blockmgr.cache import breaker, inflight, transfers
from blockmgr.cache.tiers.disk.index import IndexFile
from tests.blockmgr.cache.rig import (
    BLOCK_BYTES,
    LAYERS,
    breaker_of,
    compute,
    flip_block,
    get,
    holds,
    host_memory,
    index_is_written,
    make_cache,
    make_kv,
    prompt,
    put,
    tier_of,
    until,
    wipe,
)
from tests.stalls import intercept_disk


class Disk:
    """The real disk, behind a gate that can hold its I/O back or fail it."""

    def __init__(self, monkeypatch):
        self.open, self.reached = threading.Event(), threading.Event()
        self.error, self.only_writes, self.reads = None, False, 0
        self.open.set()

        def before(request):
            self.reads += not request.write
            if request.write or not self.only_writes:
                self.reached.set()
                assert self.open.wait(120)
            if self.error is not None:
                raise self.error

        intercept_disk(monkeypatch, before)

    def hang(self, only_writes=False):
        self.only_writes = only_writes
        self.open.clear(), self.reached.clear()


@pytest.fixture
def disk(monkeypatch):
    gate = Disk(monkeypatch)
    yield gate
    gate.open.set()


@pytest.fixture
def blocks_file(tmp_path):
    return tmp_path / "rank-0" / "group-0.blocks"


@pytest.mark.parametrize("bad", [0, 3, 5])
def test_a_corrupt_disk_block_ends_the_hit_and_is_dropped_for_good(tmp_path, blocks_file, bad):
    kv = make_kv()
    with make_cache(kv, disk=8, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 6))
        put(cache, keys)
        flip_block(blocks_file, kv, keys[bad])
        assert get(cache, keys) == cache.match(keys) == bad
        assert (cache.stats()["disk_corrupt_blocks"], cache.stats()["disk_available"]) == (1, 1)
    with make_cache(kv, disk=8, path=tmp_path) as cache:
        assert cache.contains(keys) == [row != bad for row in range(6)]
        assert put(cache, keys) == get(cache, keys) == 6


def test_a_corrupt_host_block_is_a_miss_and_its_disk_copy_serves_the_next_load(tmp_path):
    with make_cache(make_kv(), host=8, disk=8, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 6))
        put(cache, keys), cache.flush()
        host_memory(cache)[2, 0, 0, 0, 0] ^= 1
        assert (get(cache, keys), get(cache, keys), cache.stats()["host_corrupt_blocks"]) == (2, 6, 1)


def test_a_block_that_rots_in_host_memory_never_reaches_the_disk(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(breaker, "FIRST_PAUSE_SECONDS", 60)
    with make_cache(make_kv(), host=8, disk=8, path=tmp_path) as cache:
        keys, disk.error = cache.keys(prompt(1, 4)), StorageError("away")
        put(cache, keys)
        until(lambda: not cache.stats()["disk_available"])
        host_memory(cache)[1, 0, 0, 0, 0] ^= 1
        disk.error = None
    with make_cache(make_kv(), disk=8, path=tmp_path) as cache:
        assert cache.contains(keys) == [True, False, True, True]


def test_a_prefetch_stops_at_a_corrupt_block(tmp_path, blocks_file):
    kv = make_kv()
    with make_cache(kv, disk=8, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 6))
        put(cache, keys)
    flip_block(blocks_file, kv, keys[4])
    with make_cache(kv, host=8, disk=8, path=tmp_path) as cache:
        assert cache.prefetch(keys).wait() == get(cache, keys) == cache.stats()["host_hit_blocks"] == 4


def test_a_load_joins_the_prefetch_that_is_running(tmp_path, disk):
    kv = make_kv()
    with make_cache(kv, disk=8, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 6))
        put(cache, keys)
    with make_cache(kv, host=8, disk=8, path=tmp_path) as cache:
        disk.hang(), wipe(kv)
        fetching, loading = cache.prefetch(keys), cache.load(keys, range(6), by_layer=True)
        disk.open.set()
        loading.wait_layer(LAYERS - 1)
        assert holds(kv, keys, range(6))
        assert (fetching.wait(), loading.wait(), disk.reads) == (6, 6, 1)


@pytest.mark.parametrize("tiers", [{"host": 4}, {"disk": 4}], ids=str)
def test_layers_are_released_in_order_and_only_once_verified(tmp_path, blocks_file, tiers):
    kv = make_kv(8, inner_dim=16384)  # Thick enough that the disk reads a layer at a time.
    size = kv.config.block_bytes + 8192
    budget = {"host_bytes": 4 * size} if "host" in tiers else {"disk_dir": tmp_path, "disk_bytes": 5 * size}
    with BlockManager(kv, model="m", **budget) as cache:
        keys = cache.keys(prompt(1, 3))
        put(cache, keys)
        handle = cache.load(keys, [4, 5, 6], by_layer=True)
        for layer in range(LAYERS):
            handle.wait_layer(layer)
            assert kv.view(layer)[4:7].equal(kv.view(layer)[:3])
        if "host" in tiers:
            host_memory(cache, layer=2)[1, 0, 0, 0, 0] ^= 1
        else:
            flip_block(blocks_file, kv, keys[1], at=kv.config.block_bytes - 1)
        for _ in ("corrupt", "gone"):
            handle = cache.load(keys, [4, 5, 6], by_layer=True)
            assert handle.wait() == 1
            for wait in (handle.wait_layer, lambda layer, handle=handle: handle.stream_wait(None, layer)):
                with pytest.raises(TransferError):
                    wait(2)


def test_a_late_block_is_a_miss_and_cannot_land_afterwards(tmp_path, disk):
    kv = make_kv()
    with make_cache(kv, host=2, disk=8, path=tmp_path) as cache:
        keys, other = cache.keys(prompt(1, 6)), cache.keys(prompt(2, 6))
        put(cache, keys), wipe(kv), disk.hang()
        handle = cache.load(keys, range(6), timeout=0.5)
        assert handle.wait() == 2 and holds(kv, keys[:2], range(2))
        with pytest.raises(TransferTimeoutError):
            handle.wait_layer(0)
        assert not handle.released() and cache.stats()["disk_failures"] == 1
        compute(kv, other, range(6))
        disk.open.set(), handle.wait_released()
        assert holds(kv, other, range(6))
        until(lambda: cache.match(keys) == 6)
        assert get(cache, keys) == 6


def test_a_load_does_not_spend_all_its_time_on_a_prefetch_that_hangs(tmp_path, disk):
    with make_cache(make_kv(), disk=8, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 6))
        put(cache, keys)
    with make_cache(make_kv(), host=8, disk=8, path=tmp_path) as cache:
        cache.prefetch(keys[:2]).wait(), disk.hang(), cache.prefetch(keys)
        assert get(cache, keys, timeout=2) == 2
        disk.open.set()


def test_a_cancelled_store_keeps_its_slots_until_the_disk_lets_go(tmp_path, disk):
    kv = make_kv()
    with make_cache(kv, disk=4, path=tmp_path) as cache:
        first, second = cache.keys(prompt(1, 4)), cache.keys(prompt(2, 4))
        disk.hang()
        handle = cache.store(first, range(4))
        assert disk.reached.wait(60) and handle.cancel()
        with pytest.raises(TransferCancelledError):
            handle.wait()
        assert not handle.released() and put(cache, second) == 0
        disk.open.set(), handle.wait_released()
        assert (cache.match(first), put(cache, second), get(cache, second)) == (0, 4, 4)
        assert cache.stats()["disk_failures"] == 0


def test_blocks_being_read_are_not_overwritten_even_after_a_clear(tmp_path, disk):
    with make_cache(make_kv(), disk=4, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 4))
        put(cache, keys), disk.hang()
        handle = cache.load(keys, range(8, 12))
        cache.clear()
        assert put(cache, cache.keys(prompt(2, 4))) == 0
        disk.open.set()
        with pytest.raises(TransferError, match="cleared during the load"):
            handle.wait_layer(0)
        assert handle.wait() == 0
        cache.check_integrity()


def test_equal_stores_in_flight_are_merged(tmp_path, disk):
    kv = make_kv()
    with make_cache(kv, disk=8, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 6))
        compute(kv, keys, range(6)), disk.hang()
        handles = [cache.store(keys[:4], range(4)), cache.store(keys[:4], range(20, 24)), cache.store(keys, range(6))]
        assert cache.match(keys) == 0 and not any(handle.done() for handle in handles)
        disk.open.set()
        assert [handle.wait() for handle in handles] == [4, 4, 6]
        assert (get(cache, keys), cache.stats()["disk_stored_blocks"], cache.stats()["merged_blocks"]) == (6, 6, 8)


def test_a_full_queue_drops_stores_at_once_and_loads_go_on(tmp_path, disk):
    with make_cache(make_kv(), disk=32, path=tmp_path, queue_bytes=4 * BLOCK_BYTES) as cache:
        held = cache.keys(prompt(0, 2))
        put(cache, held), disk.hang(only_writes=True)
        handles = [cache.store(cache.keys(prompt(seed, 2)), [0, 1]) for seed in range(1, 6)]
        assert [handle.released() for handle in handles] == [False, False, True, True, True]
        assert cache.load(held, [8, 9]).wait() == cache.store(held, [0, 1]).wait() == 2
        disk.open.set()
        assert [handle.wait() for handle in handles] == [2, 2, 0, 0, 0]
        assert cache.stats()["dropped_blocks"] == 6


@pytest.mark.parametrize("host", [0, 8])
@pytest.mark.parametrize("update", [lambda cache: cache.set_weight_version(1), lambda cache: cache.clear()])
def test_stores_in_flight_are_void_after_an_update(tmp_path, disk, host, update):
    with make_cache(make_kv(), host=host, disk=8, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 4))
        disk.hang()
        handle = cache.store(keys, range(4))
        assert disk.reached.wait(60)
        update(cache)
        disk.open.set(), cache.flush()
        assert host or handle.wait() == 0
        assert cache.stats()["disk_used_bytes"] == 0
        cache.check_integrity()
    with make_cache(make_kv(), disk=8, path=tmp_path) as cache:
        assert cache.match(keys) == 0


def test_a_failing_disk_is_skipped_and_tried_again(tmp_path, disk, monkeypatch, caplog):
    monkeypatch.setattr(breaker, "FIRST_PAUSE_SECONDS", 60)
    with make_cache(make_kv(), host=2, disk=16, path=tmp_path) as cache:
        cold, hot = cache.keys(prompt(1, 4)), cache.keys(prompt(2, 2))
        put(cache, cold)
        disk.error = StorageError("input/output error")
        assert get(cache, cold) == 2
        assert "disk tier's circuit breaker is open for 60 s: NIXL failed on" in caplog.text
        reads = disk.reads
        assert (put(cache, hot), get(cache, hot), cache.match(cold), get(cache, cold)) == (2, 2, 0, 0)
        assert (disk.reads, cache.stats()["disk_available"]) == (reads, 0)
        with pytest.raises(StorageError, match="NIXL failed on"):
            cache.flush()
        disk.error, breaker_of(cache, "disk").retry_at = None, 0
        assert get(cache, cold) == 4


def test_a_flush_waits_for_the_blocks_that_another_flush_is_writing(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(breaker, "FIRST_PAUSE_SECONDS", 600)
    with make_cache(make_kv(), host=4, disk=8, path=tmp_path) as cache:
        breaker_of(cache, "disk").fail()
        put(cache, cache.keys(prompt(1, 4))), disk.hang()
        try:
            for _ in ("begins the writes", "finds them under way"):
                with pytest.raises(TransferTimeoutError):
                    cache.flush(timeout=0.25)
        finally:
            disk.open.set()


def test_the_pause_doubles_up_to_a_minute():
    failing, pauses = breaker.CircuitBreaker(), []
    for _ in range(8):
        pauses.append(failing.fail())
        assert not failing.usable and failing.fail() is None
        failing.retry_at = time.monotonic()
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60]


def test_blocks_that_can_never_be_read_are_forgotten(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(breaker, "FIRST_PAUSE_SECONDS", 0)
    with make_cache(make_kv(), disk=16, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 4))
        put(cache, keys)
        disk.error = StorageError("bad sector")
        assert [(get(cache, keys), cache.match(keys)) for _ in range(3)] == [(0, 4), (0, 4), (0, 0)]


def test_a_block_file_that_is_truncated_while_in_use_heals(tmp_path, blocks_file, monkeypatch):
    monkeypatch.setattr(breaker, "FIRST_PAUSE_SECONDS", 0)
    with make_cache(make_kv(), disk=16, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 4))
        put(cache, keys), cache.flush()
        os.truncate(blocks_file, 0)
        assert get(cache, keys) == 0
        cache.flush()
        assert (get(cache, keys), put(cache, keys), get(cache, keys)) == (0, 4, 4)


@pytest.mark.parametrize("name", ["group-0.index", "group-0.blocks"])
def test_flush_says_so_when_a_file_was_deleted(tmp_path, name):
    with make_cache(make_kv(), disk=16, path=tmp_path) as cache:
        (tmp_path / "rank-0" / name).unlink()
        with pytest.raises(StorageError, match=f"{name}.* was deleted"):
            cache.flush()


def test_nothing_waits_for_ever_on_a_disk_that_hangs(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(inflight, "RELEASE_SECONDS", 0)
    monkeypatch.setattr(transfers, "BASE_SECONDS", 0.3)
    with TransferEngine() as engine:
        with make_cache(make_kv(), disk=16, path=tmp_path, engine=engine) as cache:
            disk.hang()
            handle = cache.store(cache.keys(prompt(1, 4)), range(4))
            with pytest.raises(TransferTimeoutError):
                cache.flush(timeout=0)
            assert handle.wait() == 0
        disk.open.set()
        handle.wait_released()


def test_hits_queue_one_write_for_an_index_that_hangs(tmp_path, monkeypatch):
    thawed, append = threading.Event(), IndexFile.append
    with make_cache(make_kv(), host=4, disk=16, path=tmp_path) as cache:
        put(cache, keys := cache.keys(prompt(1, 4))), cache.flush()
        monkeypatch.setattr(IndexFile, "append", lambda *args: (thawed.wait(120), append(*args)))
        try:
            assert [get(cache, keys) for _ in range(10)] == [4] * 10
            assert tier_of(cache, "disk")._writer._worker._tasks.qsize() <= 1
        finally:
            thawed.set()
        until(lambda: index_is_written(cache))


def test_a_disk_that_hangs_in_its_index_is_skipped_and_the_host_tier_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(breaker, "FIRST_PAUSE_SECONDS", 600)
    thawed, append = threading.Event(), IndexFile.append
    with make_cache(make_kv(), host=4, disk=16, path=tmp_path) as cache:
        with monkeypatch.context() as hung:
            hung.setattr(transfers, "BASE_SECONDS", 0.3)
            hung.setattr(IndexFile, "append", lambda *args: (thawed.wait(120), append(*args)))
            try:
                assert put(cache, cache.keys(prompt(1, 4))) == 4
                until(lambda: not cache.stats()["disk_available"], 20)
                until(lambda: not cache._chain.work.tasks)
                assert [put(cache, cache.keys(prompt(seed, 4))) for seed in (2, 3, 4)] == [4] * 3
            finally:
                thawed.set()
        assert cache.stats()["disk_failures"] == 1
