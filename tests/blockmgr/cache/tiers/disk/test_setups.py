import contextlib
import logging
import os
import shutil
from pathlib import Path

import pytest
import torch

from blockmgr import ConfigError
from blockmgr.cache.description import DescribedVersion
from tests.blockmgr.cache.rig import disk_bytes, flip, get, make_cache, make_kv, prompt, put

FILES = ["group-0.index", "group-0.blocks"]
# What release 0.1 left after storing prompt 1, of 3 blocks, without a weight version.
UNNAMED = Path(__file__).parents[2] / "golden" / "directory-v1-unnamed"


@pytest.fixture
def start(tmp_path, engine):
    return lambda **options: make_cache(**{"kv": make_kv(), "disk": 16, "path": tmp_path, "engine": engine, **options})


def store(cache, seed=1, blocks=4):
    assert put(cache, cache.keys(prompt(seed, blocks))) == blocks
    cache.flush()


def found(cache, seed=1):
    return get(cache, cache.keys(prompt(seed, 4)))


def contents(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "org/other"}, "model 'org/model' and not 'org/other'"),
        ({"kv": make_kv(dtype=torch.float16)}, "dtype"),
        ({"kv": make_kv(num_layers=2)}, "num_layers 3 and not 2"),
        ({"kv": make_kv(page_size=2)}, "4 and not 2"),
        ({"rank": 0, "world_size": 2}, "world_size 1 and not 2"),
        ({"kv": [make_kv(), make_kv()]}, "groups 1 and not 2"),
    ],
)
def test_another_setup_starts_cold_and_a_rollback_finds_its_blocks(tmp_path, start, caplog, options, words):
    with start() as cache:
        store(cache)
    before = contents(tmp_path / "rank-0")
    for _ in range(2):
        with start(**options) as other:
            assert other.match(other.keys(prompt(1, 4))) == 0
    (line,) = warnings(caplog)
    assert words in line
    assert contents(tmp_path / "rank-0") == before
    with start() as cache:
        assert found(cache) == 4


@pytest.mark.parametrize("recorded", [True, False], ids=["this release", "release 0.1"])
def test_so_does_an_engine_whose_opaque_pages_keep_their_size(tmp_path, start, recorded):
    def version(dtype, weights="base"):
        return DescribedVersion(f"{dtype} {weights}", {"weights": weights, "dtype": dtype})

    with start(weight_version=version("bfloat16") if recorded else "bfloat16 base") as cache:
        store(cache)
    for weights in ("base", "tuned"):
        with start(weight_version=version("float16", weights)) as other:
            store(other, seed=2, blocks=16)
            other.set_weight_version(version("float16", "refitted"))
    assert sorted(os.listdir(tmp_path)) == ["rank-0", "rank-0.1"]
    with start(weight_version=version("bfloat16")) as cache:
        assert found(cache) == 4


@pytest.mark.parametrize("name", FILES)
def test_a_newer_format_is_left_as_it_is(tmp_path, start, caplog, name):
    start().close()
    flip(tmp_path / "rank-0" / name, 16, bit=int(name.endswith("blocks")))  # From version 1, or from 2.
    before = contents(tmp_path / "rank-0")
    for expected in (0, 4):
        with start(disk=8) as cache:
            assert found(cache) == expected
            store(cache)
    assert "format 3" in warnings(caplog)[0]
    assert contents(tmp_path / "rank-0") == before


def test_other_files_are_never_overwritten(tmp_path, start, caplog):
    (tmp_path / "rank-0").mkdir()
    (notes := tmp_path / "rank-0" / FILES[1]).write_text("somebody's notes")
    with start() as cache:
        store(cache)
    assert "not blockmgr's" in warnings(caplog)[0]
    assert notes.read_text() == "somebody's notes"


def test_a_rolling_deploy_takes_turns_in_two_directories(tmp_path, start, caplog):
    old = start()
    store(old, 1)
    before = contents(tmp_path / "rank-0")
    with start() as new:
        assert "in use by another BlockManager" in warnings(caplog)[0]
        store(new, 2), store(new, 3)
        assert (contents(tmp_path / "rank-0"), found(old, 1), found(new, 1)) == (before, 4, 0)
        old.close()
        with start() as newer:
            assert found(newer, 1) == 4
    with start() as alone:
        assert found(alone, 2) == 4, "the directory with the most blocks comes first"
    assert sorted(os.listdir(tmp_path)) == ["rank-0", "rank-0.1"]


def test_ranks_share_a_disk_dir_in_silence(start, caplog):
    with start(rank=0, world_size=2) as first, start(rank=1, world_size=2) as second:
        store(first)
        assert (found(first), found(second), warnings(caplog)) == (4, 0, [])


def test_earlier_setups_are_bounded_and_the_latest_and_the_running_stay(tmp_path, start):
    with start(model="running") as running:
        store(running)
        for number in range(12):
            with start(model=f"model-{number}") as cache:
                store(cache)
            assert sum(map(len, contents(tmp_path).values())) <= 6 * disk_bytes(16)
        assert found(running) == 4
        for number in range(7, 12):
            with start(model=f"model-{number}") as cache:
                assert found(cache) == 4


def test_many_replicas_of_one_setup_all_find_their_blocks_again(start):
    for expected in (0, 4):
        with contextlib.ExitStack() as stack:
            replicas = [stack.enter_context(start()) for _ in range(7)]
            assert [found(cache) for cache in replicas] == [expected] * 7
            [store(cache) for cache in replicas]


def test_unnamed_blocks_of_the_last_release_stay_whole_until_they_are_claimed(tmp_path, start, caplog):
    shutil.copytree(UNNAMED, tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path / "rank-0")
    for version in (None, "new"):
        with start(weight_version=version, disk=4) as cache:
            assert found(cache) == 0
            store(cache, 2)
            cache.set_weight_version("newer")
            cache.clear(local=True)
    assert "without a weight version" in warnings(caplog)[0]
    assert contents(tmp_path / "rank-0") == before
    with start(weight_version="blockmgr-0.1:unnamed") as cache:
        assert found(cache) == 3


@pytest.mark.parametrize(
    "spell", [Path.as_uri, lambda path: Path(path.as_uri()), lambda path: f"FILE://localhost{path}"]
)
def test_a_file_url_means_its_path(tmp_path, start, spell, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with start(path=spell(tmp_path / "kv é")) as cache:
        store(cache)
    with start(path=tmp_path / "kv é") as cache:
        assert found(cache) == 4
    assert os.listdir() == ["kv é"]


@pytest.mark.parametrize("url", ["s3://key:secret@bucket/kv", "file://kv"])
def test_other_urls_are_refused(start, url):
    with pytest.raises(ConfigError, match="file://") as caught:
        start(path=url)
    assert "secret" not in str(caught.value)
