"""Kills, power cuts and a full disk."""

import json
import os
import random
import resource
import shutil
import signal
import time

import pytest

from blockmgr import DiskFullError
from blockmgr.cache import breaker
from blockmgr.transfer.backends import nixl
from tests.blockmgr.cache.rig import get, make_cache, make_kv, prompt, put
from tests.processes import Child

SECTOR = 512


def length(seed):
    return 1 + seed % 5


class Parent:
    """Has imported everything and started no thread, so that its forks cost milliseconds."""

    def __init__(self):
        nixl.bindings()
        self.kv = make_kv(8)

    def run_and_kill(self, options, first_seed, phase, delay):
        """Kill a child `delay` seconds into a phase. Returns the seeds that it had flushed, and those it began."""
        source, sink = os.pipe()
        if not (child := os.fork()):
            try:
                self._work(sink, options, first_seed)
            finally:
                os._exit(1)
        os.close(sink)
        with open(source) as lines:
            said = [json.loads(lines.readline()) for _ in range(phase + 1)]
            time.sleep(delay)
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            said += map(json.loads, lines)
        return max((seed for verb, seed in said if verb == "flushed"), default=first_seed - 1), said[-1][1]

    def _work(self, sink, options, seed):
        def say(verb):
            os.write(sink, json.dumps([verb, seed]).encode() + b"\n")

        say("opening")
        cache = make_cache(self.kv, **options)
        while True:
            say("storing")
            assert put(cache, cache.keys(prompt(seed, length(seed)))) or options["disk"] < 100
            if seed % 3 == 0:
                cache.flush()
                say("flushed")
            seed += 1


@pytest.fixture(scope="module")
def parent():
    with Child(Parent) as process:
        yield process


def test_after_a_kill_at_any_moment_every_block_that_is_found_is_right(tmp_path, parent, engine):
    """The disk is always evicting, and changes its size, so kills also land in overwrites and in moves."""
    chance, kv, seed, found = random.Random(1), make_kv(8), 0, 0
    for _ in range(160):
        options = {"host": chance.choice([0, 4]), "disk": chance.choice([7, 12, 40]), "path": tmp_path}
        phase = chance.choice([0, 2, 2, 5])
        seed = 1 + parent.run_and_kill(options, seed, phase, chance.uniform(0, 0.012))[1]
        with make_cache(kv, disk=chance.choice([options["disk"], 40]), path=tmp_path, engine=engine) as cache:
            for old in range(max(seed - 80, 0), seed):
                keys = cache.keys(prompt(old, length(old)))
                if hit := cache.match(keys):
                    assert get(cache, keys) == hit
                    found += hit
            assert cache.stats()["disk_corrupt_blocks"] == 0
    assert found > 400


def test_what_was_flushed_survives_every_kill(tmp_path, parent, engine):
    chance, kv, seed, flushed = random.Random(2), make_kv(8), 0, []
    for _ in range(40):
        options = {"host": chance.choice([0, 2, 64]), "disk": 4000, "path": tmp_path}
        last, begun = parent.run_and_kill(options, seed, chance.choice([2, 5]), chance.uniform(0, 0.01))
        flushed += range(seed, last + 1)
        seed = begun + 1
    with make_cache(kv, disk=4000, path=tmp_path, engine=engine) as cache:
        assert [get(cache, cache.keys(prompt(old, length(old)))) for old in flushed] == [*map(length, flushed)]
    assert len(flushed) > 40


@pytest.mark.parametrize("piece", [16, SECTOR, 4096])
def test_a_power_cut_that_tears_and_reorders_writes_loses_nothing_flushed_and_serves_nothing_wrong(
    tmp_path, engine, piece
):
    """Each piece of each file is left as it was at a random moment since the last flush."""
    kv, chance, live, cut = make_kv(8), random.Random(piece), tmp_path / "live", tmp_path / "cut"
    with make_cache(kv, disk=24, path=live, engine=engine, eviction="lru") as cache:
        prompts, moments = [cache.keys(prompt(seed, 3)) for seed in range(14)], []
        for seed, keys in enumerate(prompts):
            put(cache, keys)
            if seed >= 7:
                cache.flush()
                moments.append({file.name: file.read_bytes() for file in (live / "rank-0").iterdir()})
    served = corrupt = 0
    for _ in range(12):
        shutil.rmtree(cut, ignore_errors=True)
        (cut / "rank-0").mkdir(parents=True)
        for name, first in moments[0].items():
            pieces = [chance.choice(moments)[name][at : at + piece] for at in range(0, len(first), piece)]
            (cut / "rank-0" / name).write_bytes(b"".join(pieces))
        with make_cache(kv, disk=24, path=cut, engine=engine) as cache:
            counts = [get(cache, keys) for keys in prompts]
            assert counts[6:8] == [3, 3]  # Flushed before, and not evicted since.
            served, corrupt = served + sum(counts), corrupt + cache.stats()["disk_corrupt_blocks"]
            cache.check_integrity()
    assert served and corrupt


class Cramped:
    """A file size limit makes the kernel refuse writes past it, as a full disk does."""

    def __init__(self, path):
        breaker.FIRST_PAUSE_SECONDS = 0
        self.path = path

    def limit(self, nbytes):
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, resource.RLIM_INFINITY))

    def open(self, **tiers):
        self.cache = make_cache(make_kv(), path=self.path, **tiers)

    def call(self, name):
        return getattr(self.cache, name)()

    def put(self, seed):
        return put(self.cache, self.cache.keys(prompt(seed, 4)))

    def get(self, seed):
        return get(self.cache, self.cache.keys(prompt(seed, 4)))


def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path):
    with Child(Cramped, tmp_path) as process:
        process.limit(30_000)
        process.open(disk=16)
        with pytest.raises(DiskFullError, match="free some space"):
            process.call("flush")
        process.call("close")
        process.limit(resource.RLIM_INFINITY)
        process.open(host=8, disk=16), process.put(1), process.call("flush")

        process.limit(100)
        assert process.put(2) == process.get(2) == 4
        with pytest.raises(DiskFullError):
            process.call("flush")
        process.limit(resource.RLIM_INFINITY)
        process.call("close")

        process.limit(100_000)
        process.open(disk=64)
        with pytest.raises(DiskFullError):
            process.call("flush")
        process.call("close")
        process.open(disk=16)
        assert process.get(1) == process.get(2) == 4
        process.call("close")
