import os
import random
import shutil
import stat
from pathlib import Path
from unittest import mock

import pytest

from blockmgr.cache.tiers.disk import index
from tests.blockmgr.cache.rig import BLOCK_BYTES, Clock, flip, get, make_cache, make_kv, prompt, put, unpack_golden

FILES = ["group-0.index", "group-0.blocks"]


@pytest.fixture
def reopen(tmp_path, engine):
    return lambda disk=16, **options: make_cache(make_kv(), disk=disk, path=tmp_path, engine=engine, **options)


@pytest.fixture
def prompts(reopen):
    with reopen() as cache:
        stored = [cache.keys(prompt(seed, 4)) for seed in range(4)]
        assert [put(cache, keys) for keys in stored] == [4] * 4
    return stored


def contents(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def test_there_are_few_files_and_only_their_owner_can_read_them(tmp_path):
    before = os.umask(0)
    try:
        with make_cache(make_kv(), disk=16, path=tmp_path / "new") as cache:
            put(cache, cache.keys(prompt(1, 9)))
    finally:
        os.umask(before)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"new": 0o700, "rank-0": 0o700, "lock": 0o600, **dict.fromkeys(FILES, 0o600)}


def test_the_golden_directory_still_opens(tmp_path):
    unpack_golden(tmp_path)
    with make_cache(make_kv(), disk=4, path=tmp_path, weight_version="golden") as cache:
        assert [get(cache, cache.keys(prompt(seed, 3))) for seed in (1, 2)] == [1, 3]


def test_an_index_of_version_1_whose_header_is_lost_keeps_its_blocks(tmp_path, reopen):
    unpack_golden(tmp_path), zero(tmp_path / "rank-0" / FILES[0], 4096)
    with reopen(4, weight_version="golden") as cache:
        assert [get(cache, cache.keys(prompt(seed, 3))) for seed in (1, 2)] == [1, 3]


def test_the_golden_directory_with_labels_keeps_their_meaning(tmp_path, reopen, monkeypatch):
    """At the clock's start, "a" stored 2 blocks and kept one, and "b" stored 2 for an hour."""
    shutil.copytree(Path(__file__).parents[2] / "golden" / "directory-v2-labels", tmp_path, dirs_exist_ok=True)
    clock = Clock(monkeypatch)
    with reopen(4) as cache:
        keys = [cache.keys(prompt(1, 2), salt=salt) for salt in "ab"]
        assert cache.stats()["disk_kept_bytes"] == BLOCK_BYTES
        clock.now += 3599
        assert [get(cache, own) for own in keys] == [2, 2]
        cache.forget(salt="a")
        assert list(map(cache.match, keys)) == [0, 2]
        clock.now += 1
        assert cache.match(keys[1]) == 0


def test_a_start_goes_through_the_index_once(reopen, prompts, monkeypatch):
    monkeypatch.setattr(index, "scan", scan := mock.Mock(wraps=index.scan))
    with reopen() as cache:
        assert (get(cache, prompts[0]), scan.call_count) == (4, 1)


def test_a_changed_budget_keeps_the_most_recently_used_beginnings(tmp_path, reopen, prompts):
    with reopen(40) as cache:
        assert [get(cache, prompts[seed]) for seed in (1, 2, 0, 3)] == [4] * 4
    with reopen(10) as cache:
        assert [get(cache, keys) for keys in prompts] == [4, 0, 2, 4]
    assert sum(map(len, contents(tmp_path).values())) <= 2 * 4096 + 64 * 32 + 10 * 4136
    with reopen(16) as cache:
        assert [cache.match(keys) for keys in prompts] == [4, 0, 2, 4]
        assert [put(cache, keys) for keys in prompts] == [get(cache, keys) for keys in prompts] == [4] * 4


def test_the_index_stays_right_over_many_laps_of_its_journal(reopen):
    for lap in range(6):
        with reopen(eviction="lru") as cache:
            prompts = [cache.keys(prompt(seed, 4)) for seed in range(lap * 7 + 7)]
            assert [cache.match(keys) for keys in prompts[:-7]] == ([0] * (lap * 7 - 4) + [4] * 4) * bool(lap)
            [put(cache, keys) for keys in prompts[-7:]]


def zero(path, count=None):
    data = path.read_bytes()
    path.write_bytes(bytes(count or len(data)) + data[count or len(data) :])


@pytest.mark.parametrize(
    ("name", "harm", "kept"),
    [
        (FILES[0], zero, 0),
        (FILES[0], Path.unlink, 0),
        (FILES[0], lambda path: path.write_bytes(b""), 0),
        (FILES[0], lambda path: path.write_bytes(random.Random(0).randbytes(9000)), 0),
        (FILES[0], lambda path: zero(path, 4096), 16),
        (FILES[0], lambda path: os.truncate(path, 1 << 30), 16),
        (FILES[1], zero, 0),
        (FILES[1], Path.unlink, 0),
        (FILES[1], lambda path: zero(path, 4096), 16),
        (FILES[1], lambda path: os.truncate(path, 4096 * 9 + 5), 8),
        (FILES[1], lambda path: os.truncate(path, 20), 0),
    ],
)
def test_a_damaged_directory_keeps_what_is_sound_and_works_again(tmp_path, reopen, prompts, name, harm, kept):
    harm(tmp_path / "rank-0" / name)
    with reopen() as cache:
        assert sum(get(cache, keys) for keys in prompts) == kept
        assert [put(cache, keys) for keys in prompts] == [4] * 4
    with reopen() as cache:
        assert [get(cache, keys) for keys in prompts] == [4] * 4


def test_a_flipped_bit_anywhere_costs_one_block_at_most(tmp_path, reopen, prompts):
    chance, whole, lost = random.Random(3), contents(tmp_path), 0
    for _ in range(60):
        for path, data in whole.items():
            path.write_bytes(data)
        path = tmp_path / "rank-0" / chance.choice(FILES)
        used = len(whole[path].rstrip(b"\0"))
        flip(
            path, chance.choice([chance.randrange(20, 4096), *chance.sample(range(4096, used), 3)]), chance.randrange(8)
        )
        with reopen() as cache:
            [get(cache, keys) for keys in prompts]
            missing = sum(cache.contains(keys).count(False) for keys in prompts)
        assert missing <= 1
        lost += missing
    assert lost > 20


def test_sound_blocks_under_each_others_keys_are_not_served(tmp_path, reopen, prompts):
    path = tmp_path / "rank-0" / FILES[1]
    data = path.read_bytes()
    path.write_bytes(data[:4096] + data[8192:] + data[4096:8192])
    with reopen() as cache:
        assert [get(cache, keys) for keys in prompts] == [0] * 4


def test_a_directory_can_be_copied_elsewhere(tmp_path, prompts):
    shutil.copytree(tmp_path / "rank-0", tmp_path / "é 'copy'\n" / "rank-0")
    with make_cache(make_kv(), disk=16, path=tmp_path / "é 'copy'\n") as cache:
        assert get(cache, prompts[0]) == 4
