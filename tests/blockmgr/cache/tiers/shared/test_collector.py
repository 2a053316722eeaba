"""What stays in a store that is full."""

import math
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockmgr.cache.tiers.shared.client import BUCKETS, StoreClient, StoredFile
from blockmgr.cache.tiers.shared.collector import SAMPLE_FILES, Collector, StoreLimits, choose
from blockmgr.cache.tiers.shared.names import NO_PARENT, ObjectName, Parent
from blockmgr.transfer.region import Region
from tests.blockmgr.cache.rig import until
from tests.blockmgr.cache.tiers.shared.rig import Objects, bytes_in, objects, prompt

BUDGET = 2 << 20  # About 145 blocks.


@pytest.fixture
def member(replica):
    return lambda url, **options: replica(url, shared_bytes=BUDGET, **options)


def pause():
    """Until a file's time moves on."""
    time.sleep(0.012)


def test_the_budget_holds_for_all_members_together(url, member):
    members, stored = [member(url) for _ in range(3)], Objects(url)
    for seed in range(12):
        members[seed % 3].put(prompt(seed, 24))
        assert stored.nbytes() <= BUDGET
    assert stored.nbytes() > 0.9 * BUDGET and members[0].get(prompt(11, 24)) == 24
    assert sum(each.stat("evicted_blocks") for each in members) >= 130


@pytest.mark.parametrize("tiers", [{}, {"host_bytes": "1MiB"}], ids=str)
def test_a_prefix_that_anyone_uses_stays_and_tails_go_before_heads(tmp_path, member, tiers):
    writer, user = member(tmp_path), member(tmp_path, **tiers)
    writer.put(prompt(1, 8) + prompt(2, 12)), pause(), writer.put(prompt(3, 100))
    lengths = []
    for seed in range(4, 12):
        pause()
        assert user.get(prompt(1, 8)) == 8  # With a host tier, only the first of these reads the store.
        user.cache.flush(), pause()
        writer.put(prompt(seed, 16))
        held = writer.cache.contains(writer.cache.keys(prompt(3, 100)))
        assert held == sorted(held, reverse=True)
        lengths.append(sum(held))
    assert lengths[0] == 100 and len(set(lengths)) > 5 and writer.match(prompt(1, 8) + prompt(2, 12)) == 8


def test_a_request_that_outgrows_the_store_keeps_its_beginning(tmp_path, member):
    cache = member(tmp_path, blocks=300)
    cache.put(prompt(1, 300))
    assert 130 < cache.get(prompt(1, 300)) < 170 and bytes_in(tmp_path) <= BUDGET


def flood(cache, salt=None, seeds=range(100, 104)):
    for seed in seeds:
        pause(), cache.put(prompt(seed, 50), salt)


def test_a_tenant_keeps_to_its_share(tmp_path, member):
    one, other = (member(tmp_path, tenant_share=0.4) for _ in range(2))
    one.put(prompt(1, 70), "quiet")
    before = bytes_in(tmp_path)
    flood(one, "loud", (2, 3)), flood(other, "loud", (4, 5))
    assert max(before, bytes_in(tmp_path) - before) <= 0.4 * BUDGET
    assert one.get(prompt(1, 70), "quiet") > 50 and one.get(prompt(5, 50), "loud") == 50


def test_by_default_a_flood_evicts_only_what_others_have_not_reused(tmp_path, member):
    cache = member(tmp_path)
    cache.put(prompt(1, 16), "quiet"), cache.put(prompt(2, 16), "quiet"), cache.get(prompt(1, 16), "quiet")
    flood(cache, "loud")
    assert [cache.match(prompt(seed, 16), "quiet") for seed in (1, 2)] == [16, 0] and bytes_in(tmp_path) > 0.9 * BUDGET


def test_a_kept_prefix_stays_within_its_share_until_unkeep(tmp_path, member):
    with member(tmp_path) as gone:
        gone.put(prompt(1, 40), keep=12), pause(), gone.put(prompt(2, 12), keep=True)
    flood(cache := member(tmp_path))
    assert (cache.match(prompt(1, 40)), cache.match(prompt(2, 12))) == (12, 12)
    cache.put(prompt(3, 100), keep=True), flood(cache, seeds=range(200, 204))
    assert 24 < sum(cache.match(prompt(seed, 100)) for seed in (1, 2, 3)) <= 0.25 * 160
    cache.cache.unkeep(), cache.cache.flush(), flood(cache, seeds=range(300, 304))
    assert sum(cache.match(prompt(seed, 100)) for seed in (1, 2, 3)) == 0


def test_the_metrics_count_what_is_kept_forgotten_and_expired(tmp_path, member):
    cache = member(tmp_path)
    cache.put(prompt(1, 12), keep=True)
    kept = bytes_in(tmp_path)
    cache.put(prompt(2, 5), "gone"), cache.put(prompt(3, 7), ttl=1)
    cache.cache.forget(salt="gone")
    until(lambda: [cache.stat(name) for name in ("kept_bytes", "forgotten_blocks", "expired_blocks")] == [kept, 5, 7])
    cache.cache.unkeep()
    until(lambda: cache.stat("kept_bytes") == 0)


def test_what_a_dead_writer_left_goes_and_other_files_stay(tmp_path, member):
    member(tmp_path).put(prompt(1, 2))
    [whole] = objects(tmp_path)
    old, new, foreign = (
        whole.with_name(name) for name in (f"{whole.name}.{'0' * 16}", f"{whole.name}.{'1' * 16}", "x")
    )
    for path, age in [(old, 3600), (new, 0), (foreign, 3600)]:
        path.write_bytes(b"x")
        os.utime(path, (time.time() - age,) * 2)
    member(tmp_path).cache.flush()
    assert [path.exists() for path in (whole, old, new, foreign)] == [True, False, True, True]


def run_of(rng, parent, written):
    name = ObjectName(0, 64, "0" * 16, Region(range(1), range(1)), True, "0" * 16, "0" * 16, 0, math.inf, parent)
    return StoredFile(rng.randbytes(16).hex(), str(name), 1, written)


class Listing(StoreClient):
    """Only the names of a store, so that it can be large."""

    names = read = put = mark = None

    def __init__(self):
        super().__init__()
        self.buckets, self.most_listed = [{} for _ in range(BUCKETS)], 0

    def scan(self, first=0):
        listed = 0
        for bucket in self.buckets[first:] + self.buckets[:first]:
            self.most_listed = max(self.most_listed, listed := listed + len(bucket))
            yield list(bucket.values())

    def delete(self, paths):
        for path in paths:
            del self.buckets[int(path[:2], 16)][path]


def test_writers_go_on_during_a_collection_until_a_step_is_uncollected_and_then_share_one(monkeypatch):
    monkeypatch.setattr(random.SystemRandom, "random", lambda _: 0)
    began, go, collections = threading.Event(), threading.Event(), []
    limits = StoreLimits(6400, 1, 0)  # A step is 100 bytes.
    collector = Collector(Listing(), limits, lambda: (began.set(), go.wait()), lambda *each: collections.append(each))
    with ThreadPoolExecutor(8) as pool:
        try:
            pool.submit(collector.wrote, 80)
            assert began.wait(30)
            pool.submit(collector.wrote, 10).result(30)
            late = [pool.submit(collector.wrote, 100) for _ in range(6)]
            while collector._progress < 6.5:
                pause()
            assert not any(each.done() for each in late)
        finally:
            go.set()
    assert len(collections) == 2


@pytest.mark.sweep
def test_many_writers_keep_a_store_that_none_can_list_within_its_margin(monkeypatch):
    monkeypatch.setattr("blockmgr.cache.tiers.shared.collector.SAMPLE_FILES", sample := SAMPLE_FILES // 32)
    rng, store, budget, sizes = random.Random(0), Listing(), 4000, []
    monkeypatch.setattr(random, "SystemRandom", lambda: rng)
    writers = [Collector(store, StoreLimits(budget, 1, 0), lambda: None, lambda *_: None) for _ in range(32)]
    for step in range(3 * budget):
        file = run_of(rng, NO_PARENT, step)
        store.buckets[int(file.run[:2], 16)][file.path] = file
        rng.choice(writers).wrote(1)
        sizes.append(sum(map(len, store.buckets)))
    assert 0.9 * budget < min(sizes[2 * budget :]) and max(sizes) < 1.1 * budget and store.most_listed < 1.5 * sample


def test_tails_go_before_heads_though_a_sample_has_only_one_of_them():
    rng, requests = random.Random(0), []
    for second in range(2000):
        head = run_of(rng, NO_PARENT, second)
        requests.append((head, run_of(rng, Parent(head.run[:16], 64, 64), second + 0.5)))
    gone = set()
    for half in ("01234567", "89abcdef"):
        files = [file for request in requests for file in request if file.run[0] in half]
        gone.update(choose(files, StoreLimits(2000, 1, 0), 0.5, 2000).paths)
    fates = Counter((head.path in gone, tail.path in gone) for head, tail in requests)
    assert fates[True, False] == 0 and fates[False, True] > 50 and fates[True, True] > 900
