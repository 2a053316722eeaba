"""Ctrl-C, fork and exit, with work in flight."""

import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest

from blockmgr import BlockPool, CacheClient, ClosedError, Registry, TransferEngine
from blockmgr.cache.eviction import BlockIndex
from blockmgr.cache.tiers.peer.tier import PeerTier
from blockmgr.cache.transfers import TierTransfer
from tests.blockmgr.cache.rig import compute, get, holds, lose_blocks, make_cache, make_kv, prompt, put, until
from tests.interrupting import at_every_step
from tests.processes import Child
from tests.stalls import intercept_disk


def assert_nothing_is_held(cache):
    while tasks := cache._chain.work.tasks.copy():
        tasks.pop().handle.wait_released(60)
    assert not any(pool.pins for tier in cache._chain.tiers for pool in tier.pools)
    cache.check_integrity()
    assert not cache._chain.pins and not cache.stats()["queued_bytes"]


def test_ctrl_c_at_any_step_of_a_request_leaves_nothing_held(tmp_path):
    kv = make_kv(8)
    with make_cache(kv, host=4, disk=4, path=tmp_path, events=True) as cache:
        seeds = iter(range(1, 10_000))

        def request():
            cache.store(keys, range(3)).wait()
            cache.match(keys, pin="r"), cache.match(keys, pin="r")
            cache.load(keys, [4, 5, 6], pin="r", by_layer=True).wait_layer(0)
            cache.prefetch(keys).cancel()
            cache.match(keys, pin="r"), cache.unpin("r"), cache.stats(), cache.events()

        compute(kv, keys := cache.keys(prompt(0, 3)), range(3))
        for _ in at_every_step(request, least=200):
            cache.unpin("r")
            assert_nothing_is_held(cache)
            assert get(cache, keys) in (0, 3)
            compute(kv, keys := cache.keys(prompt(next(seeds), 3)), range(3))


def test_ctrl_c_at_any_step_of_an_update_keeps_old_blocks_from_matching():
    with make_cache(make_kv(8), host=4) as cache:
        versions = iter(range(10_000))
        put(cache, keys := cache.keys(prompt(1, 2)))
        for _ in at_every_step(lambda: (cache.flush(), cache.set_weight_version(next(versions)), cache.clear())):
            assert_nothing_is_held(cache)
            assert cache.is_current(keys) or not cache.stats()["host_used_bytes"]
            assert put(cache, keys := cache.keys(prompt(1, 2))) == get(cache, keys) == 2


def test_a_signal_handler_can_close_the_cache_since_it_never_runs_under_a_lock(tmp_path):
    def handler(number, frame):
        held.append(cache._chain.lock._is_owned() or pool._lock._is_owned())
        raise KeyboardInterrupt

    def calls():
        cache.match(keys), cache.match(keys, pin="r"), cache.unpin("r"), cache.contains(keys)
        cache.stats(), cache.events(), cache.flush(), pool.clear()

    with make_cache(make_kv(8), host=4, events=True, registry=tmp_path) as cache:
        pool, keys, held = BlockPool(cache), cache.keys(prompt(1, 2)), []
        before = signal.signal(signal.SIGINT, handler)
        try:
            list(at_every_step(calls))
        finally:
            signal.signal(signal.SIGINT, before)
        assert held and not any(held)


def test_a_store_that_raises_ctrl_c_no_longer_reads_its_blocks(tmp_path, monkeypatch):
    with make_cache(make_kv(), disk=4, path=tmp_path) as cache:
        start, keys = TierTransfer.start, cache.keys(prompt(1, 3))
        monkeypatch.setattr(TierTransfer, "start", lambda *args: (start(*args), signal.raise_signal(signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt):
            cache.store(keys, range(3))
        assert not cache._chain.work.tasks


@pytest.mark.parametrize("slow", ["index", "greeting"])
def test_ctrl_c_in_a_slow_start_leaves_the_directory_and_the_registry_free(tmp_path, monkeypatch, engine, slow):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as kept:  # As a notebook keeps it.
        if slow == "index":
            patch.setattr(BlockIndex, "load", interrupt)
        else:
            patch.setattr(PeerTier, "_on_loop", interrupt)
        make_cache(make_kv(), disk=4, path=tmp_path, registry=tmp_path / "registry", engine=engine)
    with make_cache(make_kv(), disk=4, path=tmp_path), Registry(tmp_path / "registry") as registry:
        assert kept.traceback and registry.names() == []


def test_ctrl_c_at_any_step_of_close_lets_the_next_close_free_the_directory(tmp_path, engine):
    def reopen():
        cache = make_cache(kv, disk=4, path=tmp_path, engine=engine)
        assert put(cache, keys := cache.keys(prompt(1, 2))) == get(cache, keys) == 2
        return cache

    kv = make_kv(4)
    cache = reopen()
    for _ in at_every_step(lambda: cache.close()):  # noqa: B023
        cache.close()
        cache = reopen()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("blockmgr-cache")]


@pytest.mark.parametrize("call", ["allocate", "share", "onboard", "commit"])
def test_ctrl_c_at_any_step_of_a_pool_call_loses_no_block(call):
    kv = make_kv(4)
    with make_cache(kv, host=16) as cache:
        pool, ids = BlockPool(cache), []
        keys = cache.keys(prompt(1, 3))

        def prepare():
            pool.release(ids), ids.clear(), pool.clear(), put(cache, keys)
            pool.release(pool.onboard(keys[:2]))
            if call == "commit":
                ids.extend(pool.onboard(keys))
            elif call == "allocate":
                lose_blocks(cache)  # So that what is evicted is stored first.

        work = {"allocate": partial(pool.allocate, 4), "commit": partial(pool.commit, keys, ids)}
        prepare()
        for _ in at_every_step(work.get(call) or partial(getattr(pool, call), keys)):
            assert_nothing_is_held(cache), pool.check_integrity()
            assert pool.available == pool._index.available == 4 - len(ids)
            shared = pool.share(keys)
            assert holds(kv, keys[: len(shared)], shared)
            pool.release(shared)
            prepare()


def test_ctrl_c_at_any_step_of_a_client_call_mixes_up_no_replies():
    with make_cache(make_kv(), host=8) as cache, CacheClient(cache.serve("tcp://127.0.0.1:0"), timeout=60) as client:
        put(cache, keys := client.keys(prompt(1, 3)))
        for _ in at_every_step(lambda: (client.match(keys, pin="r"), client.unpin("r"))):
            client.unpin("r")
            hits = []  # They are misses until an overdue reply has come.
            until(lambda hits=hits: hits.append(client.match(keys[:2])) or hits[-1])
            assert hits[-1] == 2
            until(lambda: not cache._chain.pins)


class Forker:
    def with_a_store_in_flight(self, path):
        """The child is born with the locks held by a thread that it does not have."""
        thawed, kv = threading.Event(), make_kv()
        intercept_disk(pytest.MonkeyPatch(), lambda _: thawed.wait(120))
        with make_cache(kv, disk=8, path=path) as cache:
            pool, keys, locked, forked = BlockPool(cache), cache.keys(prompt(1, 2)), *(threading.Event() for _ in "ab")
            compute(kv, keys, ids := pool.allocate(2))
            handle = pool.commit(keys, ids)

            def hold():
                with cache._chain.lock, pool._lock:
                    locked.set(), forked.wait(120)

            threading.Thread(target=hold).start(), locked.wait(120)
            if not (child := os.fork()):
                try:
                    signal.alarm(60)
                    calls = [handle.wait, handle.cancel, cache.flush, cache.clear, cache.check_integrity, pool.clear]
                    calls += [partial(call, keys, ids) for call in (cache.store, cache.load, pool.commit)]
                    calls += [partial(pool.allocate, 1), partial(pool.release, ids), partial(pool.onboard, keys)]
                    for call in calls:
                        with pytest.raises(ClosedError):
                            call()
                    cache.close()
                    os._exit(0)
                finally:
                    os._exit(1)
            forked.set(), thawed.set()
            assert os.waitpid(child, 0)[1] == 0 and handle.wait() == 2
            make_cache(kv, disk=8, path=path).close()
            assert (path / "rank-0.1").exists(), "the child gave up its parent's lock"
        with make_cache(kv, disk=8, path=path) as cache:
            return get(cache, keys)

    def serve_and_fork(self, path, address, others):
        self.cache, self.client = make_cache(make_kv(), disk=8, path=path), CacheClient(others, timeout=60)
        self.cache.serve(address)
        assert self.client.match(self.client.keys(prompt(1, 2)), pin="r") == 2
        born, tell = os.pipe()
        if not (child := os.fork()):
            os.write(tell, b"!"), signal.alarm(120), signal.pause()
        os.read(born, 1)
        return child


def test_a_forked_child_neither_hangs_nor_harms_a_store_in_flight(tmp_path):
    with Child(Forker) as parent:
        assert parent.with_a_store_in_flight(tmp_path) == 2


def test_a_child_that_outlives_its_parent_keeps_no_lock_address_or_pin(tmp_path_factory):
    path = tmp_path_factory.mktemp("s")  # A socket's path is short.
    with make_cache(make_kv(), host=8) as other, Child(Forker) as parent:
        put(other, other.keys(prompt(1, 2)))
        orphan = parent.serve_and_fork(path, path / "s", other.serve("tcp://127.0.0.1:0"))
        try:
            parent.kill()
            until(lambda: not other._chain.pins)
            with make_cache(make_kv(), disk=8, path=path) as successor:
                assert successor.serve(path / "s")
        finally:
            os.kill(orphan, signal.SIGKILL)


def test_a_manager_whose_engine_is_closed_says_so():
    """As at exit, where a thread that got only misses would never stop."""
    with TransferEngine() as engine, make_cache(make_kv(), host=8, engine=engine) as cache:
        put(cache, keys := cache.keys(prompt(1, 2)))
        engine.close()
        for call in (cache.match, lambda keys: cache.store(keys, [0, 1]), lambda keys: cache.load(keys, [0, 1])):
            with pytest.raises(ClosedError, match="engine is closed"):
                call(keys)


EXIT = """
import pytest, sys, time
from tests.stalls import intercept_disk
from tests.blockmgr.cache.rig import *

kv = make_kv()
cache = make_cache(kv, host=8, disk=512, path=sys.argv[1])
cache.serve("tcp://127.0.0.1:0")
put(cache, cache.keys(prompt(0, 4))), cache.flush()
intercept_disk(pytest.MonkeyPatch(), lambda _: time.sleep(0.05))
for seed in range(1, 16):
    compute(kv, keys := cache.keys(prompt(seed, 4)), ids := range(4 * seed, 4 * seed + 4))
    cache.store(keys, ids)
cache.load(cache.keys(prompt(0, 4)), range(4))
"""


def test_an_exit_with_stores_in_flight_is_quiet_and_leaves_only_right_blocks(tmp_path):
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", EXIT, tmp_path], cwd=root, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    with make_cache(make_kv(), disk=512, path=tmp_path) as cache:
        found = [get(cache, cache.keys(prompt(seed, 4))) for seed in range(16)]
        assert found[0] == 4 and not cache.stats()["disk_corrupt_blocks"]
