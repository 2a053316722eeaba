"""Each thread start, descriptor and allocation of a manager's life fails in turn."""

import contextlib
import errno
import itertools
import os
import threading

import numpy as np
import pytest

from blockmgr import BlockmgrError
from blockmgr.cache import breaker, transfers
from tests.blockmgr.cache.rig import compute, get, holds, make_cache, make_kv, prompt, put, until, wipe
from tests.blockmgr.cache.test_failures import disk  # noqa: F401

SHORTAGES = {
    "thread": ([(threading.Thread, "start")], lambda: RuntimeError("can't start new thread")),
    "descriptor": ([(os, "open"), (os, "dup"), (os, "pipe")], lambda: OSError(errno.EMFILE, "Too many open files")),
    "array": ([(np, name) for name in ("zeros", "empty", "ones", "full", "concatenate")], MemoryError),
}


@contextlib.contextmanager
def failing(kind, turn):
    """The list that it gives is not empty once the call has failed."""
    (places, error), calls, failed = SHORTAGES[kind], itertools.count(), []

    def stand_in(real):
        def call(*args, **options):
            if next(calls) == turn:
                failed.append(turn)
                raise error()
            return real(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in places:
            patch.setattr(owner, name, stand_in(getattr(owner, name)))
        yield failed


def ends_well(start):
    """A result, or 0 for a typed error. Either way the blocks are free again."""
    try:
        handle = start()
    except BlockmgrError:
        return 0
    handle.wait_released(60)
    with contextlib.suppress(BlockmgrError):
        return handle.wait()
    return 0


@pytest.mark.parametrize("kind", ["thread", "array"])  # Only the start opens files.
def test_a_shortage_gives_a_miss_or_a_typed_error_and_deadlines_still_work(tmp_path, monkeypatch, disk, kind):  # noqa: F811
    monkeypatch.setattr(breaker, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(transfers, "_GRACE_SECONDS", 0)
    kv, threads = make_kv(8), set(threading.enumerate())
    for turn in itertools.count():
        cache = make_cache(kv, host=2, disk=16, path=tmp_path / str(turn))
        compute(kv, keys := cache.keys(prompt(1, 4)), range(4))
        with failing(kind, turn) as failed:
            ends_well(lambda: cache.store(keys, range(4)))  # noqa: B023
            wipe(kv)  # A copy that still ran would store these zeros.
            count = ends_well(lambda: cache.load(keys, range(4, 8)))  # noqa: B023
            assert holds(kv, keys[:count], range(4, 4 + count))
            ends_well(lambda: cache.prefetch(keys[2:]))  # noqa: B023
            until(lambda: not cache._chain.work.tasks)  # noqa: B023
            if not failed:
                with contextlib.suppress(BlockmgrError):
                    cache.close()
                assert cache._closed
        if not cache._closed:
            cache.check_integrity()
            assert not any(pool.pins for tier in cache._chain.tiers for pool in tier.pools)
            assert put(cache, keys) == get(cache, keys) == 4
            disk.hang()
            assert cache.load(keys, range(4), timeout=0).wait(60) < 4
            disk.open.set()
        cache.close()
        assert not set(threading.enumerate()) - threads
        if not failed:
            break
    assert turn


@pytest.mark.parametrize("kind", SHORTAGES)
def test_a_shortage_at_the_start_leaves_no_thread_or_lock_behind(tmp_path, engine, kind):
    kv = make_kv(8)
    for turn in itertools.count():
        with failing(kind, turn) as failed, contextlib.suppress(BlockmgrError):
            make_cache(kv, host=2, disk=4, path=tmp_path, engine=engine).close()
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("blockmgr-cache")]
        assert {path.name for path in tmp_path.iterdir()} <= {"rank-0"}
        if not failed:
            break
    assert turn
