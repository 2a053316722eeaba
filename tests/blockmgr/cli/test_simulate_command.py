import gzip
import json
from functools import cache
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmgr.cache.simulation import trace
from blockmgr.cache.simulation.replay import Replay
from blockmgr.cache.simulation.trace import read_trace
from blockmgr.cli.main import main
from blockmgr.errors import FormatError
from tests.api.output import assert_promised
from tests.blockmgr.cache.workloads import generate

TEXT = "".join(json.dumps({"timestamp": 0, "hash_ids": ids}) + "\n" for ids in ([7, 8], [7, 9], [], [7, 8, 5]))


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "trace"
    path.write_text(TEXT)
    return path


@pytest.mark.parametrize(
    "data",
    [
        TEXT.rstrip().encode(),
        TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("timestamp", "durée").encode(),
        TEXT.replace("7", '"7"', 1).replace("8", '"a8f"').encode(),
        ("# note\n" + TEXT.replace("7", "7.0", 1).replace("}", "},")).encode(),
        gzip.compress(TEXT[:9].encode("utf-8-sig"), mtime=0) + gzip.compress(TEXT[9:].encode(), mtime=0),
        ("[" + ",".join(TEXT.splitlines()) + "]").encode(),
        ("\n" + json.dumps(list(map(json.loads, TEXT.splitlines())), indent=2)).encode("utf-8-sig"),
    ],
    ids=["unended", "windows", "cr", "accents", "strings", "edited", "gzip", "array", "indented"],
)
def test_a_trace_is_read_as_people_save_it(file, data):
    file.write_bytes(data)
    assert read_trace(file) == ([[0, 1], [0, 2], [], [0, 1, 3]], [0] * 4)


def test_timestamps_are_numbers_or_dates_and_a_missing_one_repeats_the_last(file):
    stamps = [None, 1.5, "20", None, "1970-01-01T00:01:00Z"]
    file.write_text(json.dumps([{"timestamp": stamp, "hash_ids": [1]} for stamp in stamps]))
    assert read_trace(file)[1] == [1.5, 1.5, 20, 20, 60]
    file.write_text(json.dumps([{"timestamp": stamp, "hash_ids": [1]} for stamp in reversed(stamps)]))
    with pytest.raises(FormatError, match="run backwards"):
        read_trace(file)


def test_a_long_wait_after_the_first_request_does_not_stop_the_policys_clock():
    requests, times = generate("paces", 1500), list(range(1500))
    steady, lru = (Replay(requests, times).hits(250, policy) for policy in ("adaptive", "lru"))
    assert Replay(requests, [-1e9, *times[1:]]).hits(250, "adaptive") > 0.9 * steady > 1.2 * lru


def test_the_command_replays_by_the_traces_clock(file, capsys):
    requests, times = generate("paces", 300), [n // 20 for n in range(300)]
    file.write_text(json.dumps([{"timestamp": t, "hash_ids": ids} for t, ids in zip(times, requests, strict=True)]))
    assert main(["simulate", str(file), "--json", "--capacity", "300"]) == 0
    report = json.loads(capsys.readouterr().out)
    hits = round(report["hit_rates"][0]["adaptive"] * report["blocks"])
    assert hits == Replay(requests, times).hits(300, "adaptive") != Replay(requests).hits(300, "adaptive")


def test_the_same_id_after_another_prefix_is_another_block(file):
    file.write_text('{"hash_ids": [1, 2, 2]}\n{"hash_ids": [3, 2]}')
    assert read_trace(file)[0] == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize(
    "line",
    [
        '{"hash_ids": [1, 2',
        '{"ids": [1]}',
        "[1, 2]",
        '{"hash_ids": "1"}',
        '{"hash_ids": [1.5]}',
        '{"hash_ids": [true]}',
        '{"hash_ids": [1], "timestamp": "noon"}',
        '{"hash_ids": [1], "timestamp": NaN}',
    ],
)
def test_the_line_that_cannot_be_read_is_named(file, line, capsys):
    file.write_text(f"{TEXT}\n{line}\n{TEXT}")
    assert main(["simulate", str(file)]) == 1
    assert "line 6" in capsys.readouterr().err


def test_damaged_empty_and_oversized_traces_are_refused(file, monkeypatch):
    monkeypatch.setattr(trace, "MAX_BLOCKS", 8)
    monkeypatch.setattr(trace, "MAX_LINES", 100)
    monkeypatch.setattr(trace, "MAX_ARRAY_CHARS", 100)
    for data, message in [
        (gzip.compress(TEXT.encode())[:-6], "cut short"),
        (b"\n", "no blocks"),
        (TEXT.encode("utf-16"), "is not UTF-8 .*0xff"),
        (TEXT.encode("utf-16-le"), "line 1: .* in UTF-8"),
        (TEXT.replace("timestamp", "durée").encode("latin-1"), "is not UTF-8 .*0xe9"),
        (TEXT.encode("utf-8-sig") * 2, "line 5: .*BOM"),
        (b'{"a":' * 100_000, "line 1"),
        (gzip.compress(b" " * (17 << 20), 1), "line 1: it has over"),
        (TEXT.encode() * 2, "line 5: the trace has over 8 blocks"),
        (b'\n[{"hash_ids": [1]},\n{"hash_ids": [1', "line 3: this is not JSON"),
        (b'[{"hash_ids": [1]}, 5]', "request 2: 5 has no list"),
        (b"[" + b" " * 100 + b"]", "array of over 100 characters"),
        (b"\n" * 101, "over 100 lines"),
    ]:
        file.write_bytes(data)
        with pytest.raises(FormatError, match=message):
            read_trace(file)


@given(st.lists(st.text("ab", min_size=1, max_size=3), max_size=7), st.integers(1, 3))
def test_no_choice_of_blocks_to_keep_beats_the_optimum(words, capacity):
    numbers = {}
    requests = [[numbers.setdefault(word[: n + 1], len(numbers)) for n in range(len(word))] for word in words]

    @cache
    def best(at, held):
        if at == len(requests):
            return 0
        seen = sorted({*held, *requests[at]})
        hits = [*(block in held for block in requests[at]), False].index(False)
        return hits + max(best(at + 1, kept) for kept in combinations(seen, min(capacity, len(seen))))

    assert Replay(requests).optimal_hits(capacity) == best(0, ())


def test_the_command_reports_hit_rates_and_draws_them(file, tmp_path, capsys):
    sizes = ["--block-bytes", "1 MiB", "--capacity", "2,3MiB", "1k"]
    assert main(["simulate", str(file), "--json", *sizes, "--plot", str(tmp_path / "plot.svg")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert_promised("simulate", report)
    assert report["hit_rates"] == [
        {"capacity": 2, "lru": 2 / 7, "adaptive": 2 / 7, "optimum": 3 / 7},
        {"capacity": 3, "lru": 3 / 7, "adaptive": 3 / 7, "optimum": 3 / 7},
        {"capacity": 1000, "lru": 3 / 7, "adaptive": 3 / 7, "optimum": 3 / 7},
    ]
    assert "offline optimum" in (tmp_path / "plot.svg").read_text()
    assert main(["simulate", str(file)]) == 0
    assert "4 42.86% 42.86% 42.86%" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--capacity", "8GiB"], "add --block-bytes"),
        (["--capacity", "1,500"], "leave out the commas"),
        (["--capacity", "0"], "less than one block"),
        (["--plot", "plot.txt"], ".png"),
        ([], "cannot be read: No such file"),
    ],
)
def test_bad_options_are_named_before_any_work(tmp_path, options, message, capsys):
    assert main(["simulate", str(tmp_path / "missing"), *options]) == 1
    assert message in capsys.readouterr().err
