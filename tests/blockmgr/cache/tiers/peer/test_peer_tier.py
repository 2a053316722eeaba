"""Managers that load from each other, over real NIXL."""

import logging
import os
import signal
import threading
from functools import partial

import pytest
import torch

from blockmgr import (
    BlockManager,
    CacheClient,
    ConfigError,
    FormatError,
    LayerGroup,
    PeerError,
    Registry,
    TransferEngine,
)
from blockmgr.cache import breaker
from blockmgr.cache.description import DescribedVersion
from blockmgr.cache.tiers.peer import members, messages
from blockmgr.cache.tiers.peer import tier as peers
from blockmgr.transfer.backends.ucx import service_of
from tests.blockmgr.cache.rig import (
    PAGE,
    Clock,
    compute,
    flip_block,
    get,
    holds,
    host_memory,
    in_files,
    index_is_written,
    make_cache,
    make_kv,
    prompt,
    put,
    until,
)
from tests.processes import Child
from tests.redis_server import redis_server  # noqa: F401


@pytest.fixture(scope="module")
def engines():
    with TransferEngine() as first, TransferEngine() as second:
        yield first, second


def be_patient(monkeypatch, seconds=60):
    monkeypatch.setattr(members, "PATIENCE_SECONDS", seconds)


@pytest.fixture
def join(tmp_path, engines, monkeypatch):
    be_patient(monkeypatch)
    return lambda side, **options: make_cache(
        make_kv(), registry=tmp_path / "registry", engine=engines[side], **options
    )


@pytest.mark.parametrize("tiers", [{"host": 8}, {"disk": 8}, {"host": 2, "disk": 8}], ids=str)
def test_a_peer_sees_a_store_at_once_and_adds_it_to_its_own_prefix(tmp_path, join, tiers):
    with join(0, path=tmp_path, **tiers) as owner, join(1, host=2) as reader:
        keys = owner.keys(prompt(1, 7))
        put(reader, keys[:1]), put(owner, keys[:6])
        assert reader.match(keys) == get(reader, keys) == 6
        assert (reader.stats()["host_hit_blocks"], reader.stats()["peers_hit_blocks"]) == (1, 5)
        handle = reader.load(keys[:6], range(6), by_layer=True)
        handle.wait_layer(2)
        assert holds(reader.groups[0].layout, keys[:6], range(6))
        until(lambda: put(owner, owner.keys(prompt(2, 8))) == 8)  # The leases have ended.
        owner.check_integrity(), reader.check_integrity()


def test_a_copy_of_a_peers_block_expires_with_the_original_and_is_not_kept(join, monkeypatch):
    clock = Clock(monkeypatch)
    with join(0, host=8) as owner, join(1, host=8, ttl=1000) as reader:
        put(owner, keys := owner.keys(prompt(1, 4)), ttl=100, keep=True)
        assert (reader.prefetch(keys).wait(), reader.stats()["host_kept_bytes"]) == (4, 0)
        clock.now += 100
        assert reader.match(keys) == 0


def test_forgetting_a_tenant_reaches_the_peers_and_says_if_one_failed(tmp_path, join, monkeypatch):
    with join(0, host=8, disk=8, path=tmp_path / "a") as owner, join(1, host=8, disk=8, path=tmp_path / "b") as other:
        gone, staying = (owner.keys(prompt(1, 4), salt=salt) for salt in "gs")
        put(owner, gone), put(owner, staying), other.prefetch(gone).wait(), other.flush(), owner.flush()
        assert [in_files(tmp_path / name, make_kv(), gone) for name in "ab"] == [4, 4]
        other.forget(salt="g")
        assert (owner.match(gone), in_files(tmp_path, make_kv(), gone), get(other, staying)) == (0, 0, 4)
        (tmp_path / "a" / "rank-0" / "lock").unlink()
        with pytest.raises(PeerError, match="1 of 1 peers may still hold"):
            other.forget(salt="s")


@pytest.mark.parametrize("setup", [{"rank": 1, "world_size": 2}, {"model": "another"}], ids=str)
def test_forgetting_reaches_managers_that_share_no_blocks(join, setup):
    """Such as the ranks on an engine's other machines."""
    with join(0, host=8, **setup) as other, join(1, host=8, rank=0, world_size=2) as told:
        put(other, keys := other.keys(prompt(1, 4), salt="gone"))
        told.forget(salt="gone")
        assert other.match(keys) == 0


def test_those_who_ask_a_busy_peer_to_forget_a_tenant_share_one_deletion(join):
    with join(0, host=8) as peer, join(1, host=8) as caller:
        tier, begun, go_on = caller._chain.tiers[-1], threading.Event(), threading.Event()
        peer._chain.tiers[0].purge = lambda _: (begun.set(), go_on.wait(60))
        [(name, contact)] = tier._membership.contacts().items()
        ask = partial(tier._service.connect(contact).call, service=name, timeout=60)
        calls = [ask(messages.Forget(7))]
        assert begun.wait(60)
        calls += [ask(messages.Forget(tenant)) for tenant in (7, 7, 7, 8)]
        ask(messages.Find(keys=b"", counts=[0])).wait(), go_on.set()
        assert all(call.wait() for call in calls)
        assert [each.tenant for each in peer._deletions.entries] == [7, 7, 8]


def test_a_prefetch_keeps_a_peers_blocks_after_it_has_left(tmp_path, join):
    with join(1, host=8, disk=8, path=tmp_path) as reader:
        keys = reader.keys(prompt(1, 5))
        with join(0, host=8) as owner:
            put(owner, keys)
            assert reader.match(keys) == 5
            assert reader.prefetch(keys).wait() == 5
        assert get(reader, keys) == 5
    with make_cache(make_kv(), disk=8, path=tmp_path) as later:
        assert get(later, keys) == 5
    with Registry(tmp_path / "registry") as registry:
        assert registry.names() == []


def test_lending_reaches_the_index_file_and_does_not_pile_up(tmp_path, join):
    with join(0, disk=8, path=tmp_path) as owner, join(1) as reader:
        put(owner, keys := owner.keys(prompt(1, 3))), owner.flush()
        assert get(reader, keys) == 3
        until(lambda: index_is_written(owner))


def test_one_hit_can_come_from_several_peers(join):
    with join(0, host=8) as first, join(0, host=8) as second, join(1) as reader:
        keys = reader.keys(prompt(1, 6))
        put(first, keys[:4]), put(second, keys[2:])
        assert get(reader, keys) == 6


def test_only_peers_with_the_same_model_shard_and_weights_are_used(join):
    tokens = prompt(1, 3)
    with (
        join(0, host=8, model="other") as other,
        join(0, host=8, rank=0, world_size=2) as shard,
        join(0, host=8) as owner,
    ):
        for cache in (other, shard):
            put(cache, cache.keys(tokens))
        with join(1) as reader:
            old = reader.keys(tokens)
            assert reader.match(old) == 0
            put(owner, old)
            reader.set_weight_version(7)
            assert reader.match(old) == get(reader, old) == reader.match(reader.keys(tokens)) == 0
            owner.set_weight_version(7)
            put(owner, owner.keys(tokens))
            assert get(reader, reader.keys(tokens)) == 3


@pytest.mark.parametrize("home", ["host", "disk"])
def test_a_peers_corrupt_block_is_a_miss_and_its_owner_drops_it(tmp_path, join, home):
    with join(0, path=tmp_path, **{home: 8}) as owner, join(1) as reader:
        keys = owner.keys(prompt(1, 5))
        put(owner, keys)
        if home == "host":
            host_memory(owner)[3, 0, 0, 0, 0] ^= 1
        else:
            flip_block(tmp_path / "rank-0" / "group-0.blocks", make_kv(), keys[3])
        assert (get(reader, keys), reader.stats()["peers_corrupt_blocks"]) == (3, 1)
        until(lambda: owner.match(keys) == reader.match(keys) == 3)


def test_layer_groups_come_from_a_peer(tmp_path, engines, monkeypatch):
    be_patient(monkeypatch)

    def hybrid(side, **options):
        groups = [make_kv(), LayerGroup(make_kv(num_layers=1), window=PAGE + 1)]
        return BlockManager(groups, model="m", weight_version=1, registry=tmp_path, engine=engines[side], **options)

    with hybrid(0, host_bytes="1MiB") as owner, hybrid(1) as reader:
        keys, ids = owner.keys(prompt(1, 5)), [range(5), [None, None, None, 3, None]]
        for group, blocks in zip(owner.groups, ids, strict=True):
            compute(group.layout, keys, blocks)
        owner.store(keys, ids).wait()
        assert reader.match(keys) == reader.load(keys, [range(5)] * 2).wait() == 4
        assert holds(reader.groups[0].layout, keys[:4], range(4)) and holds(reader.groups[1].layout, [keys[3]], [3])


class Owner:
    def __init__(self, url):
        members.PATIENCE_SECONDS = 60
        self.cache = make_cache(make_kv(), host=8, registry=url)

    def put(self, seed):
        return put(self.cache, self.cache.keys(prompt(seed, 5)))

    def freeze_at_the_next_read(self):
        def lease(*args, **kwargs):
            service.loop.soon(os.kill, os.getpid(), signal.SIGSTOP)  # Once the reply has been sent.
            return type(service).lease(service, *args, **kwargs)

        service = self.cache._chain.tiers[-1]._service
        service.lease = lease

    def close(self):
        self.cache.close()


def test_a_frozen_or_dead_peer_is_a_miss_and_a_new_one_is_found(redis_server, engines, monkeypatch):  # noqa: F811
    monkeypatch.setattr(breaker, "FIRST_PAUSE_SECONDS", 0)
    be_patient(monkeypatch)
    with make_cache(make_kv(), host=2, registry=redis_server.url, engine=engines[1]) as reader:
        keys = reader.keys(prompt(1, 5))
        put(reader, keys[:1])
        with Child(Owner, redis_server.url) as owner:
            owner.put(1)
            until(lambda: get(reader, keys) == 5)
            owner.freeze()
            failures = reader.stats()["peers_failures"]
            # Only the frozen one may be late, whatever else the machine is doing.
            call, own = members.Member.call, reader._chain.tiers[-1]._fleet.own
            monkeypatch.setattr(members.Member, "call", lambda to, what, _=0: call(to, what, 0 if to is own else -59.9))
            assert reader.match(keys) == get(reader, keys) == 1
            assert (reader.stats()["peers_failures"] - failures, reader.stats()["peers_available"]) == (1, 0)
            monkeypatch.setattr(members.Member, "call", call)
            owner.thaw()
            redis_server.restart()
            until(lambda: get(reader, keys) == 5)
            owner.kill()
        assert reader.match(keys) == get(reader, keys) == 1
        with Child(Owner, redis_server.url) as owner:
            owner.put(1)
            until(lambda: get(reader, keys) == 5)


@pytest.mark.parametrize("kind", ["redis", "directory"])
def test_a_manager_starts_while_the_registry_is_away_and_joins_later(kind, redis_server, tmp_path, engines, caplog):  # noqa: F811
    (blocker := tmp_path / "mount").touch()
    redis_server.stop()
    url, come_back = (redis_server.url, redis_server.start) if kind == "redis" else (blocker / "r", blocker.unlink)
    with make_cache(make_kv(), host=8, registry=url, engine=engines[0]) as owner:
        keys = owner.keys(prompt(1, 5))
        assert put(owner, keys) == get(owner, keys) == 5
        assert owner.stats()["registry_away"] == owner.stats()["cold_starts"] == 1
        come_back()
        with make_cache(make_kv(), registry=url, engine=engines[1]) as reader:
            until(lambda: get(reader, keys) == 5 and owner.stats()["registry_away"] == 0)
    assert caplog.text.count("the registry is away") == 1
    with pytest.raises(ConfigError, match="malformed"):
        make_cache(make_kv(), registry="redis://127.0.0.1:port", engine=engines[0])


@pytest.mark.parametrize(
    ("shape", "options", "said"),
    [
        ({}, {"model": "other"}, "model: other there, org/model here"),
        ({"dtype": torch.float16}, {}, "dtype: torch.float16 there, torch.int16 here"),
        ({"page_size": 8}, {}, "geometry (page_size): 8 there, 4 here"),
        ({}, {"rank": 1, "world_size": 2}, "rank: 1 there, 0 here"),
        ({}, {"weight_version": "b"}, "weights: 'b' there, 'a' here"),
        ({}, {"weight_version": None}, "weights: no weight_version there, 'a' here"),
        ({}, {"weight_version": DescribedVersion("b", {"engine": 2})}, "engine: 2 there, 1 here"),
    ],
)
def test_the_field_in_which_a_live_peer_differs_is_said_once(tmp_path, engines, caplog, shape, options, said):
    caplog.set_level(logging.INFO)
    shared = {"registry": tmp_path, "engine": engines[0], "weight_version": DescribedVersion("a", {"engine": 1})}
    with (
        make_cache(make_kv(**shape), **shared | options),
        make_cache(make_kv(**shape), **shared | options),
        make_cache(make_kv(), **shared),
    ):
        assert caplog.text.count(said) == 1 and "found 0 peers to share blocks with, of 2" in caplog.text
        with make_cache(make_kv(), **shared):
            assert "found 1 peers to share blocks with, of 3" in caplog.text


def test_a_peer_on_another_machines_loopback_is_named_with_the_way_out(tmp_path, engines, caplog, monkeypatch):
    with TransferEngine() as elsewhere:
        monkeypatch.setattr(service_of(elsewhere.peers)._context.locality, "_loopback", "another")
        here, there = (make_cache(make_kv(), registry=tmp_path, engine=each) for each in (engines[0], elsewhere))
        with here, there:
            until(lambda: "only on its own loopback" in caplog.text and "BLOCKMGR_NET_DEVICE=auto" in caplog.text)


def test_a_frozen_peer_delays_no_miss_and_a_schedulers_lookup_says_not_yet(tmp_path, join):
    with Child(Owner, tmp_path / "registry") as owner:
        owner.put(1)
        with join(1, host=8) as reader, CacheClient(reader.serve(tmp_path / "s"), timeout=60) as client:
            until(
                lambda: all(each.complete for each in list(reader._chain.tiers[-1]._fleet.directory._holders.values()))
            )
            put(reader, reader.keys(prompt(3, 2)))
            held, absent, own = (client.keys(prompt(seed, 5)) for seed in (1, 2, 3))
            owner.freeze()
            assert client.lookup(held, pin="a") is None
            # Patience is a minute here, and a wait for the frozen peer would count as a failure.
            assert (client.match(absent), client.match(own), client.lookup(held, pin="a")) == (0, 2, None)
            assert reader.stats()["peers_failures"] == 0
            owner.thaw()
            until(lambda: client.lookup(held, pin="a") == 5)


def test_a_match_waits_for_a_slow_holder(tmp_path, join):
    with Child(Owner, tmp_path / "registry") as owner, join(1) as reader:
        owner.put(1), owner.freeze()
        (thaw := threading.Timer(0.15, owner.thaw)).start()
        assert reader.match(reader.keys(prompt(1, 5))) == 5
        thaw.join()


def test_a_peer_that_freezes_in_mid_load_is_a_miss(tmp_path, join):
    with Child(Owner, tmp_path / "registry") as owner:
        owner.put(1), owner.freeze_at_the_next_read()
        with join(1, host=8) as reader:
            put(reader, (keys := reader.keys(prompt(1, 5)))[:1])
            assert reader.load(keys, range(5), timeout=1000).wait(60) == 1
            until(lambda: reader.stats()["peers_failures"] == 1)
            owner.thaw()


def test_a_load_with_more_keys_than_one_lease_holds_arrives_whole(join, monkeypatch):
    monkeypatch.setattr(peers, "MAX_LEASED_KEYS", 3)
    with join(0, host=8) as owner, join(1) as reader:
        put(owner, keys := owner.keys(prompt(1, 8)))
        assert get(reader, keys) == 8
        assert reader.match(keys + keys[-1:] * messages.MAX_KEYS) >= messages.MAX_KEYS


def test_a_message_with_too_many_keys_is_refused(join, engines):
    with join(0, host=8) as owner:
        peer = service_of(engines[1].peers).connect(service_of(engines[0].peers).metadata)
        keys = bytes(16 * messages.MAX_KEYS + 16)
        for call in (messages.Find(keys, [1]), messages.LeaseBlocks(0, keys, 1), messages.Locate(b"", keys)):
            with pytest.raises(FormatError, match="over the limit"):
                peer.call(call, service=owner._chain.tiers[-1]._fleet.own.name, timeout=60).wait()
