"""What every tier promises, asked of the tier itself. A new one needs an entry in `KINDS`, and a way to be damaged."""

import contextlib
import math
import zlib

import numpy as np
import pytest

from blockmgr import TransferCancelledError, TransferEngine
from blockmgr.cache import manager
from blockmgr.cache.labels import NO_TENANT, Terms
from blockmgr.cache.tasks import TaskOptions
from blockmgr.cache.tiers.base import Blocks, Selector
from tests.blockmgr.cache.rig import (
    LAYERS,
    compute,
    flip,
    flip_block,
    get,
    holds,
    host_memory,
    make_cache,
    make_kv,
    prompt,
    put,
    until,
    wipe,
)
from tests.blockmgr.cache.tiers.zipped import ZippedTier

ROOM = ZippedTier.capacity
LOCAL = {"host": {"host": ROOM}, "disk": {"disk": ROOM}, "zipped": {}}
KINDS = [*LOCAL, "peers", "shared"]

every_tier = pytest.mark.parametrize("bench", KINDS, indirect=True)
local_tiers = pytest.mark.parametrize("bench", LOCAL, indirect=True)


class Bench:
    """A manager with one tier, and the `writer` whose stores that tier finds."""

    def __init__(self, cache, writer, path):
        self.cache, self.writer, self.path = cache, writer, path
        (self.tier,), self.kv, self.lock = cache._chain.tiers, cache.groups[0].layout, cache._chain.lock

    def keys(self, seed, blocks):
        return list(self.cache.keys(prompt(seed, blocks)))

    def lookup(self, keys):
        with self.lock:
            answer = self.tier.lookup([keys], [np.ones(len(keys), np.bool_)], prefix=False)
        assert answer.done() or self.tier.remote
        return answer.wait(60)[0].tolist()

    def run(self, steps):
        handle = self.cache._chain.work.run(steps, TaskOptions(60)).handle
        handle.wait_released(60)
        return list(handle.wait())

    def load(self, keys, ids):
        wipe(self.kv), self.lookup(keys)
        return self.run(lambda task: self.tier.load(task, 0, keys, Blocks(self.kv, ids)))

    def store(self, keys, rows, arriving=lambda rows: rows):
        def steps(task):
            def source(rows, into):
                return arriving((yield from self.tier.context.copy(task, Blocks(self.kv, list(rows)), into)))

            assert self.tier.room(0, keys, len(rows), NO_TENANT) == len(rows)
            return self.tier.store(task, 0, keys, rows, source, Terms(NO_TENANT, math.inf).labels(len(keys)))

        compute(self.kv, keys, range(len(keys)))
        return self.run(steps)

    def damage(self, keys, row):
        """`keys` are the only ones that were stored."""
        if self.tier.name == "disk":
            flip_block(self.path / "rank-0" / "group-0.blocks", self.kv, keys[row])
        elif self.tier.name == "shared":
            flip(next(self.path.rglob(f"{row:02}-*.kv")), 4096)
        elif self.tier.name == "zipped":
            data, *rest = self.tier.blocks[0, keys[row]]
            self.tier.blocks[0, keys[row]] = zlib.compress(zlib.decompress(data)[::-1]), *rest
        else:
            host_memory(self.writer)[row, 0, 0, 0, 0] ^= 1


@pytest.fixture(scope="module")
def engines():
    with TransferEngine() as first, TransferEngine() as second:
        yield first, second


@pytest.fixture
def bench(request, tmp_path, monkeypatch, engines):
    monkeypatch.setattr("blockmgr.cache.tiers.peer.members.PATIENCE_SECONDS", 60)
    if request.param == "zipped":
        monkeypatch.setattr(manager, "TIERS", [ZippedTier])
    with contextlib.ExitStack() as caches:
        options = LOCAL.get(request.param, {"host": ROOM, "registry": tmp_path})
        if request.param == "shared":
            options = {"shared": tmp_path, "shared_bytes": "8MiB"}
            monkeypatch.setattr("blockmgr.cache.tiers.shared.writer._OBJECT_BYTES", 1)  # Damage costs a whole object.
        cache = writer = caches.enter_context(make_cache(make_kv(), path=tmp_path, engine=engines[0], **options))
        if request.param == "peers":
            cache = caches.enter_context(make_cache(make_kv(), registry=tmp_path, engine=engines[1]))
        bench = Bench(cache, writer, tmp_path)
        # Whatever happened, no room is lost.
        yield bench
        until(lambda: put(writer, writer.keys(prompt(99, ROOM))) == ROOM)
        cache.check_integrity()


def put_and_find(bench, keys):
    assert put(bench.writer, keys) == len(keys)
    until(lambda: all(bench.lookup(keys)))


def test_every_registered_tier_is_tested_here():
    assert {kind.name for kind in manager.TIERS} <= set(KINDS)


@every_tier
def test_it_finds_and_loads_exactly_what_was_stored_in_any_order(bench):
    keys = bench.keys(1, 6)
    put_and_find(bench, keys[:4])
    assert bench.lookup([keys[5], keys[2], keys[4], keys[0]]) == [False, True, False, True]
    assert bench.load([keys[3], keys[1], keys[0]], [9, 30, 7]) == [0, 1, 2]
    assert holds(bench.kv, [keys[3], keys[1], keys[0]], [9, 30, 7])
    untouched = [block for block in range(64) if block not in (9, 30, 7)]
    assert not any(bench.kv.view(layer)[untouched].any() for layer in range(LAYERS))


@every_tier
def test_a_key_that_is_not_held_does_not_arrive(bench):
    keys = bench.keys(1, 3)
    put_and_find(bench, keys[:2])
    assert bench.load(keys, [4, 5, 6]) == [0, 1] and holds(bench.kv, keys[:2], [4, 5])
    assert bench.load(keys[2:], [4]) == []


@every_tier
def test_a_corrupt_block_does_not_arrive_and_is_dropped(bench):
    put_and_find(bench, keys := bench.keys(1, 4))
    bench.damage(keys, 1)
    assert bench.load(keys, [4, 5, 6, 7]) == [0, 2, 3] and holds(bench.kv, keys[2:], [6, 7])
    assert bench.tier.stats.counts["corrupt_blocks"] == 1
    until(lambda: bench.lookup(keys) == [True, False, True, True])


@every_tier
def test_layers_can_be_waited_for(bench):
    put_and_find(bench, keys := bench.keys(1, 4))
    wipe(bench.kv)
    bench.cache.load(keys, range(4), by_layer=True).wait_layer(LAYERS - 1, 60)
    assert holds(bench.kv, keys, range(4))


@every_tier
def test_a_stopped_load_lets_go_and_harms_nothing(bench):
    def stopped(task):
        task.stop()
        with contextlib.suppress(TransferCancelledError):
            return (yield from bench.tier.load(task, 0, keys, Blocks(bench.kv, [0, 1])))
        return []

    put_and_find(bench, keys := bench.keys(1, 2))
    assert bench.run(stopped) == []
    assert get(bench.cache, keys) == 2


@local_tiers
def test_it_keeps_only_the_blocks_that_its_source_delivers(bench):
    keys = bench.keys(1, 6)
    assert bench.store(keys, [1, 2, 4, 5], arriving=lambda _: [0, 2]) == [1, 4]
    assert bench.lookup(keys) == [False, True, False, False, True, False]
    assert sorted(bench.tier.held(0)) == sorted([keys[1], keys[4]])
    assert bench.load([keys[1], keys[4]], [8, 9]) == [0, 1] and holds(bench.kv, [keys[1], keys[4]], [8, 9])


@local_tiers
def test_a_store_whose_source_fails_keeps_nothing(bench):
    with pytest.raises(ZeroDivisionError):
        bench.store(keys := bench.keys(1, 3), range(3), arriving=lambda _: 1 / 0)
    assert not any(bench.lookup(keys))


@local_tiers
def test_it_evicts_neither_pinned_blocks_nor_the_beginning_of_the_request(bench):
    pinned, keys = bench.keys(1, 4), bench.keys(2, ROOM)
    put(bench.cache, pinned[:3]), put(bench.cache, keys[:2]), put(bench.cache, bench.keys(3, 3))
    with bench.lock:
        pin = bench.tier.pin(0, pinned)
        assert (list(pin.rows), bench.tier.room(0, keys, ROOM - 2, NO_TENANT)) == ([0, 1, 2], 3)
    assert bench.store(keys, [2, 3, 4]) == [2, 3, 4]
    assert all(bench.lookup(pinned[:3] + keys[:5])) and bench.tier.stats.counts["evicted_blocks"] == 3
    with bench.lock:
        pin.release()


@local_tiers
def test_it_forgets_what_is_discarded_or_selected_and_nothing_else(bench):
    put(bench.cache, keys := bench.keys(1, 3))
    for forget, left in (
        (lambda: bench.tier.drop(Selector(keep_tag=keys[0][-3:])), [True, True, True]),
        (lambda: bench.tier.discard(0, [keys[1], bytes(16)]), [True, False, True]),
        (lambda: bench.tier.drop(Selector(keep_tag=b"new")), [False, False, False]),
    ):
        with bench.lock:
            forget()
        assert bench.lookup(keys) == left
    with bench.lock:
        assert bench.tier.gauges()[:2] == (True, 0)
        flush = bench.tier.flush()
    flush.wait(60)
