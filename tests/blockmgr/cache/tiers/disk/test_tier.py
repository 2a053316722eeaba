"""The disk tier: a start that never stops the engine, a clear that lasts, and a successor's files left alone."""

import logging
import shutil

import pytest

from blockmgr import StorageError
from blockmgr.cache import breaker
from tests.blockmgr.cache.rig import compute, get, make_cache, make_kv, prompt, put
from tests.blockmgr.cache.test_failures import disk  # noqa: F401


def files_of(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_the_start_logs_the_tiers_and_the_blocks_recovered_for_these_weights(tmp_path, caplog):
    with make_cache(make_kv(), disk=8, path=tmp_path, weight_version="a") as cache:
        put(cache, cache.keys(prompt(1, 5)))
    for version, recovered in (("b", 0), ("a", 5)):
        caplog.clear()
        with caplog.at_level(logging.INFO, "blockmgr.cache"):
            make_cache(make_kv(), host=4096, disk=8, path=tmp_path, weight_version=version).close()
        (line,) = caplog.messages
        assert "host of 3.0 MiB; disk of" in line
        assert f"{str(tmp_path / 'rank-0')!r}, with {recovered} blocks" in line


def test_a_directory_in_use_counts_as_a_cold_start(tmp_path):
    with make_cache(make_kv(), disk=8, path=tmp_path) as first, make_cache(make_kv(), disk=8, path=tmp_path) as second:
        assert (first.stats()["cold_starts"], second.stats()["cold_starts"]) == (0, 1)


@pytest.mark.parametrize("host", [0, 8])
def test_a_disk_that_cannot_be_opened_is_left_out_and_flush_says_so(tmp_path, caplog, host):
    (tmp_path / "file").write_text("not a directory")
    with make_cache(make_kv(), host=host, disk=8, path=tmp_path / "file" / "cache") as cache:
        assert len(caplog.messages) == 1 and "without the disk tier" in caplog.text
        keys = cache.keys(prompt(1, 4))
        assert put(cache, keys) == get(cache, keys) == cache.prefetch(keys).wait() == min(host, 4)
        assert (cache.stats()["disk_available"], cache.stats()["cold_starts"]) == (0, 1)
        with pytest.raises(StorageError, match="Not a directory"):
            cache.flush()


@pytest.mark.parametrize("in_flight", [False, True])
def test_cleared_bytes_never_verify_again_even_if_a_later_write_is_lost(tmp_path, disk, in_flight):  # noqa: F811
    kv, blocks = make_kv(), tmp_path / "rank-0" / "group-0.blocks"
    with make_cache(kv, disk=1, path=tmp_path) as cache:
        keys = cache.keys(prompt(1, 1))
        compute(kv, cache.keys(prompt(2, 1)), [0])  # The wrong bytes, which the clear is to get rid of.
        if in_flight:
            disk.hang()
        store = cache.store(keys, [0])
        assert disk.reached.wait(60) if in_flight else store.wait()
        cache.clear()
        disk.open.set(), store.wait_released(), cache.flush()
        durable = blocks.read_bytes()
        assert put(cache, keys) == 1
    blocks.write_bytes(durable)
    with make_cache(kv, disk=1, path=tmp_path) as cache:
        assert (cache.match(keys), get(cache, keys)) == (1, 0)


def test_a_read_that_a_clear_cuts_off_is_no_fault_of_the_disk(tmp_path, disk):  # noqa: F811
    with make_cache(make_kv(), disk=4, path=tmp_path) as cache:
        put(cache, keys := cache.keys(prompt(1, 4))), disk.hang()
        load = cache.load(keys, range(4))
        cache.clear(), disk.open.set()
        assert (load.wait(), cache.stats()["disk_corrupt_blocks"], cache.stats()["disk_failures"]) == (0, 0, 0)


@pytest.mark.parametrize(
    "take_away",
    [shutil.rmtree, lambda path: path.rename(path.with_name("moved")), lambda path: (path / "lock").unlink()],
    ids=["deleted", "renamed", "unlocked"],
)
def test_a_manager_never_writes_to_the_files_of_its_successor(tmp_path, monkeypatch, take_away):
    monkeypatch.setattr(breaker, "FIRST_PAUSE_SECONDS", 0)
    with make_cache(make_kv(), host=4, disk=4, path=tmp_path) as old:
        put(old, old.keys(prompt(1, 4))), old.flush()
        take_away(tmp_path / "rank-0")
        with make_cache(make_kv(), disk=16, path=tmp_path) as new:
            put(new, keys := new.keys(prompt(2, 12))), new.flush()
            before = files_of(tmp_path / "rank-0")
            for seed in (3, 4):
                assert put(old, own := old.keys(prompt(seed, 4))) == get(old, own) == 4
                with pytest.raises(StorageError, match="deleted or replaced"):
                    old.flush()
            with pytest.raises(StorageError, match="deleted or replaced"):
                old.clear()
            old.close()
            assert files_of(tmp_path / "rank-0") == before and get(new, keys) == 12
