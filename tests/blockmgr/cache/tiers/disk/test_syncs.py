"""Power cuts on a disk that keeps nothing but what it was told to sync."""

import os
from pathlib import Path

import pytest

from tests.blockmgr.cache.rig import get, make_cache, make_kv, prompt, put


class Platter:
    """`moments` has, for each sync so far, the files that a power cut just after it would leave."""

    def __init__(self, monkeypatch, path):
        self.moments, self._path = [{}], path
        for name in ("fsync", "fdatasync"):
            monkeypatch.setattr(os, name, self._sync)

    def _sync(self, fd):
        file = Path(os.readlink(f"/proc/self/fd/{fd}"))
        if file.parent == self._path / "rank-0":
            self.moments.append({**self.moments[-1], file.name: file.read_bytes()})

    def cut(self, moment):
        path = self._path.with_name(f"cut{moment}")
        (path / "rank-0").mkdir(parents=True)
        for name, data in self.moments[moment].items():
            (path / "rank-0" / name).write_bytes(data)
        return path


@pytest.fixture
def live(tmp_path):
    return tmp_path.resolve() / "live"


@pytest.fixture
def platter(monkeypatch, live):
    return Platter(monkeypatch, live)


@pytest.mark.parametrize("host", [0, 8])
def test_what_was_flushed_is_on_the_disk(engine, live, platter, host):
    with make_cache(make_kv(), host=host, disk=8, path=live, engine=engine) as cache:
        keys = cache.keys(prompt(1, 4))
        put(cache, keys), cache.flush()
        cut = platter.cut(-1)
    with make_cache(make_kv(), disk=8, path=cut, engine=engine) as cache:
        assert get(cache, keys) == 4


def test_what_was_cleared_does_not_come_back(engine, live, platter):
    with make_cache(make_kv(), disk=8, path=live, engine=engine) as cache:
        keys = cache.keys(prompt(1, 4))
        put(cache, keys), cache.flush(), cache.clear()
        cut = platter.cut(-1)
    with make_cache(make_kv(), disk=8, path=cut, engine=engine) as cache:
        assert not any(cache.contains(keys))


def test_a_cut_while_the_budget_shrinks_loses_no_block_that_fits(engine, live, platter):
    with make_cache(make_kv(), disk=8, path=live, engine=engine) as cache:
        for seed in (1, 2):
            put(cache, keys := cache.keys(prompt(seed, 4)))
    first = len(platter.moments)
    make_cache(make_kv(), disk=4, path=live, engine=engine).close()
    assert len(platter.moments) > first
    for moment in range(first, len(platter.moments)):
        with make_cache(make_kv(), disk=4, path=platter.cut(moment), engine=engine) as cache:
            assert get(cache, keys) == 4
