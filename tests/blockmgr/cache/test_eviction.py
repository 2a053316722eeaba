import itertools
import tracemalloc
from collections import Counter, OrderedDict
from functools import partial
from hashlib import blake2b

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from blockmgr.cache.eviction import POLICIES, BlockIndex, ghosts, reuse
from blockmgr.cache.eviction.clock import TickClock
from blockmgr.cache.simulation.replay import Replay
from blockmgr.errors import BlockIdError, ConfigError
from tests.blockmgr.cache.rig import PAGE, make_cache, make_kv, prompt, put, tier_of
from tests.blockmgr.cache.workloads import WORKLOADS, generate


def chain(text):
    return [text[: end + 1].encode() for end in range(len(text))]


def store(index, keys):
    pinned = [index.slots[key] for key in keys if key in index]
    index.pin(pinned)
    missing = [key for key in keys if key not in index]
    slots, evicted = index.reserve(len(missing))
    offers = dict(zip(missing, slots, strict=False))
    index.insert(keys, [offers.get(key) for key in keys])
    index.unpin(pinned + slots)
    return [key for key, _ in evicted]


def many_keys(count, start=0):
    return [blake2b(b"%d" % number, digest_size=16).digest() for number in range(start, start + count)]


chains = st.text("ab", min_size=1, max_size=5).map(chain)
any_keys = chains | st.lists(st.sampled_from(chain("aaa") + chain("ba")), max_size=5)


class IndexAgainstADictionary(RuleBasedStateMachine):
    @initialize(capacity=st.integers(0, 8), policy=st.sampled_from(POLICIES), loaded=chains)
    def start(self, capacity, policy, loaded):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(reuse, "_SHORTEST_TICK", 1)  # so that it learns within a short run
            self.index = BlockIndex(capacity, policy, itertools.count().__next__)
        self.held = dict(zip(loaded, range(0, capacity, 2), strict=False))
        self.index.load(list(self.held), list(self.held.values()))
        self.pins, self.writes = Counter(), []

    @rule(keys=any_keys, finish=st.booleans())
    def begin_store(self, keys, finish):
        slots, evicted = self.index.reserve(len(keys))
        assert len(set(slots)) == min(len(keys), self.index.capacity - len(+self.pins))
        assert not evicted or len({*self.held.values(), *+self.pins, *slots}) == self.index.capacity
        for key, slot in evicted:
            assert self.held.pop(key) == slot and slot in slots
        assert not set(slots) & {*self.held.values(), *+self.pins}
        self.pins.update(slots)
        self.writes.append((keys, slots))
        if finish:
            self.end_write(-1, True)

    @rule(which=st.integers(0, 9), landed=st.booleans())
    def end_write(self, which, landed):
        if self.writes:
            keys, slots = self.writes.pop(which % len(self.writes))
            if landed and keys:
                self.index.insert(keys, slots + [None] * (len(keys) - len(slots)))
                self.held = dict(reversed(list(zip(keys, slots, strict=False)))) | self.held
            self.index.unpin(slots)
            self.pins.subtract(slots)

    @rule(keys=any_keys)
    def begin_read(self, keys):
        slots = [self.held[key] for key in keys if key in self.held]
        self.index.pin(slots)
        self.pins.update(slots)
        self.writes.append(([], slots))

    @rule(keys=any_keys)
    def touch(self, keys):
        self.index.touch(keys)
        assert self.index.match(keys) == [*(key in self.held for key in keys), False].index(False)

    @rule(keys=any_keys, skip=st.integers(0, 2))
    def remove(self, keys, skip):
        expected = {key: self.held.pop(key) for key in keys[skip::2] if key in self.held}
        assert self.index.remove(keys[skip::2]) == list(expected.items())

    @invariant()
    def agrees(self):
        self.index.check_integrity()
        assert self.index.slots == self.held
        assert [self.index.pins(slot) for slot in range(self.index.capacity)] == [
            self.pins[slot] for slot in range(self.index.capacity)
        ]


TestIndex = IndexAgainstADictionary.TestCase
TestIndex.settings = settings(max_examples=60, stateful_step_count=40)


def textbook_lru(requests, capacity):
    cache, hits = OrderedDict(), 0
    for request in requests:
        hits += [*(block in cache for block in request), False].index(False)
        for block in reversed(request):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits


@pytest.mark.parametrize("capacity", [1, 7, 300])
def test_lru_is_the_textbooks(capacity):
    requests = generate("agents", 400)
    assert Replay(requests).hits(capacity, "lru") == textbook_lru(requests, capacity)


@pytest.mark.parametrize(
    ("workload", "capacity", "gain"),
    [("chat", 600, 1.0), ("agents", 1000, 0.99), ("documents", 600, 1.1), ("scans", 2000, 1.0), ("drift", 1000, 1.0)],
)
def test_learning_holds_its_own_against_lru(workload, capacity, gain):
    requests = generate(workload, 2000)
    assert Replay(requests).hits(capacity, "adaptive") >= gain * textbook_lru(requests, capacity)


@pytest.mark.sweep
@pytest.mark.parametrize("capacity", [250, 1000, 4000])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_no_workload_falls_behind_lru(workload, capacity):
    replay = Replay(requests := generate(workload, 8000))
    assert replay.hits(capacity, "adaptive") >= textbook_lru(requests, capacity) - 0.002 * replay.accesses


def test_what_was_learnt_is_dropped_when_the_traffic_changes():
    replay = Replay(requests := generate("phases", 3000))
    assert replay.hits(4000, "adaptive") >= textbook_lru(requests, 4000) - 0.002 * replay.accesses


def test_paces_are_learnt_in_any_unit_of_time():
    requests = generate("paces", 1200)
    hits = {Replay(requests, [5e9 + unit * n for n in range(1200)]).hits(500, "adaptive") for unit in (2**-10, 2**10)}
    assert len(hits) == 1 and hits.pop() > 1.5 * textbook_lru(requests, 500)


def test_the_clock_follows_time_through_a_burst_but_not_through_a_night():
    times = iter([*range(100), *[100] * 10, 100_000, 50, 51])
    ticks = list(map(TickClock(times.__next__).read, [1] * 113))
    assert ticks[99] == pytest.approx(99, abs=1) and ticks[100] == ticks[109]
    assert ticks[109] < ticks[110] <= ticks[109] + 64
    assert ticks[110] == ticks[111] <= ticks[112]


def serve(requests, times, capacity, decoded):
    """The hits of a real manager. Up to `decoded` of a request's new blocks are stored one by one, as time passes."""
    now, hits, seen = 0, 0, set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("blockmgr.cache.tiers.slots.BlockIndex", partial(BlockIndex, clock=lambda: now))
        cache = make_cache(make_kv(max(map(len, requests))), host=capacity)
    with cache:
        for request, start, end in zip(requests, times, [*times[1:], times[-1]], strict=True):
            now, ids = start, list(range(len(request)))
            keys = cache.keys(np.repeat(request, PAGE).tolist())
            if found := cache.match(keys):
                hits += cache.load(keys[:found], ids[:found]).wait()
            prompt = max(len(keys) - decoded, len(seen.intersection(request)), 1)
            seen.update(request)
            cache.store(keys[:prompt], ids[:prompt]).wait()
            for block in ids[prompt:]:
                now += (end - now) / 2
                cache.store(keys[: block + 1], [None] * block + [block]).wait()
        cache.check_integrity()
    return hits


def test_a_manager_that_stores_as_it_decodes_gains_what_the_replay_does():
    requests = generate("paces", 700)
    lru = textbook_lru(requests, 500)
    gain = Replay(requests).hits(500, "adaptive") - lru
    assert serve(requests, range(700), 500, decoded=2) - lru > 0.85 * gain > 0.3 * lru


@pytest.mark.parametrize("capacity", [290, 1500])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_manager_has_exactly_the_replays_hits_on_long_conversations(monkeypatch, capacity, policy):
    """Each turn adds little to its conversation, as a decode step does, and some outgrow the smaller tier."""
    random, requests, fresh = np.random.default_rng(0), [], itertools.count()
    talks = [list(itertools.islice(fresh, 256)) for _ in range(8)]
    for talk in random.choice(8, 200, p=np.arange(1, 9) / 36):
        talks[talk] = talks[talk][: -random.integers(2) or None] + list(itertools.islice(fresh, random.integers(1, 5)))
        requests.append(talks[talk])
    now, hits, replay = 0, 0, Replay(requests)
    monkeypatch.setattr("blockmgr.cache.tiers.slots.BlockIndex", partial(BlockIndex, clock=lambda: now))
    with make_cache(make_kv(512), host=capacity, eviction=policy) as cache:
        replay._keys = cache.bind(range(replay.blocks))  # Which ghosts overwrite each other depends on the keys.
        for now, request in enumerate(requests):  # noqa: B007
            found = cache.match(keys := [replay._keys[block] for block in request])
            hits += cache.load(keys[:found], range(found)).wait()
            cache.store(keys, range(len(keys))).wait()
    assert 0 < hits == replay.hits(capacity, policy) < replay.optimal_hits(capacity)


def test_a_short_turn_that_loads_nothing_still_renews_its_long_prefix(monkeypatch):
    monkeypatch.setattr("blockmgr.cache.tiers.slots.BlockIndex", partial(BlockIndex, clock=itertools.count().__next__))
    with make_cache(make_kv(304), host=1024) as cache:
        keys, order = cache.keys(prompt(1, 304)), tier_of(cache, "host").pools[0].index._order
        cache.store(keys[:300], range(300)).wait()
        cache.store(cache.keys(prompt(2, 300)), range(300)).wait()
        cache.store(keys, [None] * 300 + [0, 1, 2, 3]).wait()
        slots = tier_of(cache, "host").pools[0].find(keys)[1]
        assert len({(order._stamps[slot], order._histories[slot]) for slot in slots}) == 1


def test_a_last_block_that_is_stored_again_does_not_evict_its_own_prefix():
    with make_cache(make_kv(301), host=302, eviction="lru") as cache:
        keys = cache.keys(prompt(1, 301))
        put(cache, keys[:300]), put(cache, cache.keys(prompt(2, 3)))
        assert cache.match(keys) == 299
        assert put(cache, keys) == cache.match(keys) == 301


def test_a_loop_that_does_not_fit_still_hits():
    replay = Replay(requests := generate("epochs", 2400))
    assert textbook_lru(requests, 2000) == 0
    assert replay.hits(2000, "adaptive") > 0.5 * replay.optimal_hits(2000)


def test_ghosts_give_the_same_evictions_key_by_key_and_many_at_once(monkeypatch):
    monkeypatch.setattr(ghosts, "_FEWEST", 1)  # so that they overwrite each other
    keys, requests, outcomes = many_keys(20_000), generate("documents", 800), []
    for many in (1, 1 << 30):
        monkeypatch.setattr(ghosts, "_MANY", many)
        index = BlockIndex(100, clock=itertools.count().__next__)
        outcomes.append([store(index, [keys[block] for block in request]) for request in requests])
        outcomes[-1].append(index._order._model._past.tolist())
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("policy", POLICIES)
def test_the_quick_way_for_a_decoded_block_evicts_as_the_general_one(monkeypatch, policy):
    keys, requests, outcomes = many_keys(20_000), generate("agents", 300), []
    for quick in (BlockIndex._extend, lambda *_: False):
        monkeypatch.setattr(BlockIndex, "_extend", quick)
        index, seen = BlockIndex(150, policy, itertools.count().__next__), []
        for request in requests:
            request = [keys[block] for block in request]
            for piece in (request[:-2], request[-3:-1], request[-2:]):
                seen += store(index, piece), index._order._kinds.tobytes(), index._order._stamps.tobytes()
        index.check_integrity()
        outcomes.append([*seen, index._order._model._past.tolist()])
    assert outcomes[0] == outcomes[1]


def test_a_parent_never_leaves_before_its_children():
    index, keys, parents = BlockIndex(300, clock=itertools.count().__next__), many_keys(20_000), {}
    for request in generate("documents", 800):
        request = [keys[block] for block in request]
        parents |= zip(request[1:], request, strict=False)
        store(index, request)
        assert all(parents.get(key, key) in index for key in index)
    index.check_integrity()


@pytest.mark.parametrize("policy", POLICIES)
def test_loaded_blocks_leave_in_the_order_given_unless_used(policy):
    index, keys = BlockIndex(4, policy), many_keys(4)
    index.load(keys, np.array([2, 0, 3, 1]))
    index.touch(keys[:1])
    assert index.reserve(4)[1] == [(keys[1], 0), (keys[2], 3), (keys[3], 1), (keys[0], 2)]


def test_a_block_costs_under_300_bytes_after_churn():
    count = 22_000  # just past a doubling of the dictionary, where it is at its emptiest
    tracemalloc.start()
    try:
        index = BlockIndex(count)
        index.load(many_keys(count), np.arange(count))
        for start in range(count, 2 * count, 1000):
            store(index, many_keys(1000, start))
        assert tracemalloc.get_traced_memory()[0] / count < 300
    finally:
        tracemalloc.stop()


def test_misuse_is_refused_and_changes_nothing():
    with pytest.raises(ConfigError, match="adaptive or lru"):
        BlockIndex(4, "LFU")
    index = BlockIndex(4)
    for call in (
        lambda: index.load([b"a", b"a"], [0, 1]),
        lambda: index.load([b"a", b"b"], [1, 1]),
        lambda: index.load([b"a"], [-1]),
        lambda: index.load([b"a"], [4]),
        lambda: index.load([b"a"], [0, 1]),
        lambda: index.insert([b"a"], [0]),
        lambda: index.insert([b"a"], []),
        lambda: index.pin([0]),
        lambda: index.unpin([0]),
    ):
        with pytest.raises(BlockIdError):
            call()
        index.check_integrity()
        assert len(index) == 0
