"""A rank that had to start without a tier, and an operator who deletes blocks."""

import pytest

from blockmgr import StorageError
from blockmgr.cli.main import main
from blockmgr.integrations.control import start_manager
from tests.blockmgr.cache.rig import make_kv


@pytest.mark.parametrize(
    "broken",
    [
        {"disk_dir": "kv", "disk_bytes": 10},
        {"disk_dir": "file/kv", "disk_bytes": "8MiB"},
        {"shared": "./store", "shared_bytes": 10},
    ],
    ids=str,
)
def test_a_deletion_that_cannot_reach_a_tier_does_the_rest_and_fails(broken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    options = {"model": "m", "weight_version": 1, "host_bytes": "1MiB", "control": str(tmp_path)}
    with start_manager(make_kv(), **options, **broken)[0] as cache:
        keys = cache.keys(list(range(cache.block_tokens)), salt="gone")
        for order in (["--forget", "gone"], ["--clear"]):
            assert cache.store(keys, [0]).wait() == 1
            assert main(["control", str(tmp_path), *order]) == 1
            assert cache.match(keys) == 0
        with pytest.raises(StorageError, match="started without its"):
            cache.forget(salt="gone")


def test_a_tier_that_a_deletion_is_not_meant_for_is_not_missed(tmp_path):
    cache, reduced = start_manager(make_kv(), model="m", host_bytes="1MiB", shared=tmp_path, shared_bytes=10)
    with cache:
        keys = cache.keys(list(range(cache.block_tokens)))
        assert reduced and cache.store(keys, [0]).wait() == 1
        cache.clear(local=True)
        assert cache.match(keys) == 0
