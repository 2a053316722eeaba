import json
import os

import pytest

from blockmgr import StorageError
from blockmgr.cli.main import main
from tests.api.output import assert_promised
from tests.blockmgr.cache.rig import BLOCK_BYTES, flip, flip_block, get, make_cache, make_kv, prompt, put, unpack_golden
from tests.stalls import intercept_disk

MODEL = "org/[bold]model\x1b[2J"


@pytest.fixture
def keys(tmp_path):
    for rank in (1, 0):
        with make_cache(make_kv(), disk=8, path=tmp_path, model=MODEL, rank=rank, world_size=2) as cache:
            stored = cache.keys(prompt(1, 5 - rank))
            put(cache, stored)
    return stored


def run(capsys, *words):
    status = main([*map(str, words), "--json"])
    rows = json.loads(capsys.readouterr().out)
    assert_promised(words[0], rows)
    return status, rows


def test_inspect_shows_each_rank_also_beside_a_running_engine(tmp_path, capsys, keys):
    with make_cache(make_kv(), disk=8, path=tmp_path, model=MODEL, rank=0, world_size=2):
        status, rows = run(capsys, "inspect", tmp_path)
        assert main(["verify", str(tmp_path)]) == 1 and "in use" in capsys.readouterr().err
    shown = [[row[name] for name in ("model", "rank", "blocks", "capacity", "block_bytes", "problems")] for row in rows]
    assert (status, shown) == (0, [[MODEL, 0, 5, 8, BLOCK_BYTES, []], [MODEL, 1, 4, 8, BLOCK_BYTES, []]])
    assert main(["inspect", str(tmp_path / "rank-1")]) == 0
    text = capsys.readouterr().out
    assert "4 of 8" in text and "org/[bold]model" in text and "\x1b" not in text


def test_verify_finds_a_flipped_bit_and_repair_drops_only_that_block(tmp_path, capsys, keys):
    assert main(["verify", str(tmp_path)]) == 0 and "All 9 blocks are sound" in capsys.readouterr().out
    flip_block(tmp_path / "rank-0" / "group-0.blocks", make_kv(), keys[3])
    for options, expected in ([], 1), (["--repair"], 1), ([], 0):
        status, rows = run(capsys, "verify", tmp_path, *options)
        assert (status, [row["corrupt"] for row in rows]) == (expected, [expected, 0])
    with make_cache(make_kv(), disk=8, path=tmp_path, model=MODEL, rank=0, world_size=2) as cache:
        assert (cache.contains(keys), get(cache, keys)) == ([True, True, True, False, True], 3)


def test_a_block_that_cannot_be_read_counts_as_corrupt_and_the_scrub_goes_on(tmp_path, capsys, keys, monkeypatch):
    def before(request):
        if any(3 * 4096 in span for span in request.spans):
            raise StorageError("input/output error")

    intercept_disk(monkeypatch, before)
    for options, expected in (["--repair"], [(5, 1), (4, 1)]), ([], [(4, 0), (3, 0)]):
        assert [(row["blocks"], row["corrupt"]) for row in run(capsys, "verify", tmp_path, *options)[1]] == expected


@pytest.mark.parametrize(
    ("name", "harm", "words", "repairable"),
    [
        ("index", lambda path: flip(path, 100), "header is damaged", False),
        ("index", lambda path: flip(path, 4096 + 5), "1 index records are damaged", True),
        ("index", os.unlink, "index is missing", False),
        ("blocks", os.unlink, "block file is missing", False),
        ("blocks", lambda path: os.truncate(path, 3 * 4096), "truncated", True),
    ],
)
def test_damaged_files_are_named(tmp_path, capsys, name, harm, words, repairable):
    unpack_golden(tmp_path)
    harm(tmp_path / "rank-0" / f"group-0.{name}")
    for command, status in (["inspect"], 0), (["verify"], 1), (["verify", "--repair"], 1):
        assert main([*command, str(tmp_path)]) == status and words in capsys.readouterr().out
    assert main(["verify", str(tmp_path)]) == (not repairable)


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_path_with_no_cache_is_an_error_and_stays_as_it_is(tmp_path, capsys, command):
    for path, words in (tmp_path, "holds no cache"), (tmp_path / "missing", "No such file"):
        assert main([command, str(path)]) == 1 and words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_directory_that_is_both_a_disk_tier_and_a_store_is_checked_as_both(tmp_path, capsys):
    with make_cache(make_kv(), host=8, disk=8, path=tmp_path, shared=tmp_path, shared_bytes="8MiB") as cache:
        put(cache, keys := cache.keys(prompt(1, 4)))
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    assert [("store" in row, row["blocks"]) for row in json.loads(capsys.readouterr().out)] == [(True, 4), (False, 4)]
    assert main(["verify", str(tmp_path)]) == 0
    flip_block(tmp_path / "rank-0" / "group-0.blocks", make_kv(), keys[1])
    assert main(["verify", str(tmp_path)]) == 1 and "Damage was found" in capsys.readouterr().out
