"""More managers than keep the directory: every block is found, and few peers are asked."""

from collections import Counter
from contextlib import ExitStack

import pytest
import redis

from blockmgr import BlockManager, LayerGroup, TransferEngine
from blockmgr.cache.tiers.peer import announcer, directory, members, membership
from tests.blockmgr.cache.rig import PAGE, compute, get, make_cache, make_kv, prompt, put, until
from tests.processes import Child
from tests.redis_server import redis_server  # noqa: F401


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(members, "PATIENCE_SECONDS", 60)


@pytest.fixture(scope="module")
def engine():
    with TransferEngine() as shared:
        yield shared


@pytest.fixture
def join(tmp_path, engine, monkeypatch):
    monkeypatch.setattr(directory, "DIRECTORY_NODES", 4)
    with ExitStack() as stack:
        defaults = {"host": 16, "registry": tmp_path / "registry", "engine": engine}
        yield lambda **options: stack.enter_context(make_cache(make_kv(16), **defaults | options))


@pytest.fixture
def asked(monkeypatch):
    """Gives the peers that a call sends lookups to."""
    names, call = [], members.Member.call

    def counting(member, message, *more):
        if type(message).__name__ != "Announce":
            names.append(member.name)
        return call(member, message, *more)

    def during(work):
        names.clear()
        work()
        return list(names)

    monkeypatch.setattr(members.Member, "call", counting)
    return during


def test_any_part_of_any_store_is_found_at_once_from_every_side_while_the_fleet_grows(join):
    fleet = []
    for seed in range(9):
        fleet.append(newest := join())
        put(newest, keys := newest.keys(prompt(seed, 6)))
        for age, other in enumerate(fleet):
            assert other.match(keys[age % 6 :]) == 6 - age % 6
            assert get(newest, newest.keys(prompt(age, 6))) == 6
    assert fleet[-1].contains([*keys[:1], *newest.keys(prompt(99, 1)), *newest.keys(prompt(2, 6))[3:4]]) == [1, 0, 1]


def test_a_miss_and_a_popular_prefix_ask_few_peers(join, asked):
    fleet, reader = [join() for _ in range(12)], join()
    for seed, cache in enumerate(fleet):
        put(cache, cache.keys(prompt(0, 2) + prompt(seed + 1, 2)))
    until(lambda: len(asked(lambda: reader.match(reader.keys(prompt(99, 8))))) == 2)
    keys = reader.keys(prompt(0, 2) + prompt(7, 2))
    until(lambda: len(asked(lambda: reader.match(keys))) <= 2 + 2 + 2 + 1)
    assert get(reader, keys) == 4


def test_blocks_are_found_while_the_managers_that_keep_the_directory_leave(join, asked, monkeypatch):
    monkeypatch.setattr(membership, "_POLL_SECONDS", 0.05)
    fleet, owner, reader = [join() for _ in range(6)], join(), join()
    for seed, oldest in enumerate(fleet[:3]):
        oldest.close()
        put(owner, owner.keys(prompt(seed, 5)))
        assert [reader.match(reader.keys(prompt(each, 5))) for each in range(seed + 1)] == [5] * (seed + 1)
    until(lambda: len(asked(lambda: reader.match(reader.keys(prompt(99, 1))))) == 2)


def test_a_node_that_has_lost_a_managers_keys_gets_them_again(join, asked):
    nodes, owner, reader = [join() for _ in range(4)], join(), join()
    put(owner, keys := owner.keys(prompt(1, 5)))
    for node in nodes:
        tier = node._chain.tiers[-1]
        tier._service.loop.soon(tier._fleet.directory.forget, owner._chain.tiers[-1]._fleet.own.name)
    assert reader.match(keys) == 5
    until(lambda: len(asked(lambda: reader.match(reader.keys(prompt(99, 1))))) == 2)
    assert [reader.match(keys[at:]) for at in range(5)] == [5, 4, 3, 2, 1]


def test_blocks_are_found_while_a_node_is_frozen_after_it_thaws_and_after_it_dies(join, tmp_path, monkeypatch):
    def found():
        return [reader.match(reader.keys(prompt(seed, 16))[at:]) for at in range(16)] == list(range(16, 0, -1))

    with Child(Host, tmp_path / "registry", 4) as oldest:
        oldest.add(0)
        *_, owner, reader = (join() for _ in range(6))
        for seed, event in enumerate((oldest.freeze, oldest.thaw, oldest.kill), 1):
            event()
            with monkeypatch.context() as patch:
                patch.setattr(members, "PATIENCE_SECONDS", 0.2)
                assert put(owner, owner.keys(prompt(seed, 16))) == 16
                until(found)


def test_blocks_recovered_from_disk_are_found_as_soon_as_their_manager_has_started(join, tmp_path):
    with make_cache(make_kv(), disk=8, path=tmp_path) as before:
        put(before, keys := before.keys(prompt(1, 5)))
    fleet = [join() for _ in range(6)]
    join(disk=8, path=tmp_path)
    assert [get(reader, keys) for reader in fleet] == [5] * 6


def test_the_directory_forgets_what_was_evicted(join, monkeypatch):
    monkeypatch.setattr(announcer, "_FEWEST_TO_REPLACE", 8)
    owner, reader = join(), join()
    for seed in range(50):
        put(owner, keys := owner.keys(prompt(seed, 16)))
        assert reader.match(keys[seed % 16 :]) == 16 - seed % 16
    kept = reader._chain.tiers[-1]._fleet.directory
    until(lambda: sum(len(each.sorted) + len(each.recent) for each in list(kept._holders.values())) <= 48)


def test_a_window_is_found_at_another_peer_than_the_blocks_before_it(tmp_path, engine):
    def hybrid():
        groups = [make_kv(), LayerGroup(make_kv(num_layers=1), window=PAGE + 1)]
        options = {"weight_version": 1, "host_bytes": "1MiB", "registry": tmp_path, "engine": engine}
        return BlockManager(groups, model="m", **options)

    with hybrid() as first, hybrid() as second, hybrid() as reader:
        keys, none = reader.keys(prompt(1, 5)), [None] * 5
        for cache, ids in ((first, [range(5), none]), (second, [none, [None, None, 2, None, None]])):
            for group, blocks in zip(cache.groups, ids, strict=True):
                compute(group.layout, keys, blocks)
            cache.store(keys, ids).wait()
        assert reader.match(keys) == reader.load(keys, [range(5)] * 2).wait() == 3


def test_an_idle_manager_does_not_scan_redis(join, redis_server, monkeypatch):  # noqa: F811
    monkeypatch.setattr(membership, "_POLL_SECONDS", 0.01)
    join(registry=redis_server.url), join(registry=redis_server.url)
    with redis.Redis("127.0.0.1", redis_server.port) as raw:
        raw.config_resetstat()
        until(lambda: raw.info("commandstats").get("cmdstat_zrangebylex", {}).get("calls", 0) >= 3)
        assert "cmdstat_scan" not in raw.info("commandstats")


class Host:
    """Many managers in one process, on one transfer engine."""

    def __init__(self, url, nodes=16):
        members.PATIENCE_SECONDS, directory.DIRECTORY_NODES = 60, nodes
        self.options, self.caches = {"registry": url, "engine": TransferEngine()}, []

    def add(self, seed):
        self.caches.append(cache := make_cache(make_kv(8), host=8, **self.options))
        return put(cache, cache.keys(prompt(seed, 4)))

    def get(self, seed):
        return get(self.caches[-1], self.caches[-1].keys(prompt(seed, 4)))

    def close(self):
        for cache in self.caches:
            cache.close()
        self.options["engine"].close()


@pytest.mark.sweep
def test_every_block_of_200_peers_is_found_and_a_miss_asks_two(redis_server, asked):  # noqa: F811
    with ExitStack() as stack:
        hosts = [stack.enter_context(Child(Host, redis_server.url)) for _ in range(5)]
        reader = stack.enter_context(make_cache(make_kv(), registry=redis_server.url))
        for seed in range(200):
            assert hosts[seed % 5].add(seed) == get(reader, reader.keys(prompt(seed, 4))) == 4
        late = stack.enter_context(make_cache(make_kv(), registry=redis_server.url))
        assert Counter(late.match(late.keys(prompt(seed, 4))) for seed in range(200)) == {4: 200}
        assert [host.get(seed) for seed, host in enumerate(hosts)] == [4] * 5
        until(lambda: len(asked(lambda: [late.match(late.keys(prompt(seed, 4))) for seed in range(300, 400)])) == 200)
