"""The harness, the verdicts and the command, on suites whose times are made up."""

import json
import sys
from xml.etree import ElementTree

import pytest

from blockmgr.bench import suites
from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Comparison, Measurement, Report, Target
from blockmgr.bench.shapes import SHAPES
from blockmgr.cli.main import main
from blockmgr.errors import IntegrityError, UnavailableError
from tests.api.output import assert_promised

SUITES = {
    "fine": """
import os
from blockmgr.bench.harness import Contender
from blockmgr.bench.results import Target
from blockmgr.errors import UnavailableError

def absent():
    raise UnavailableError("install it")

def run(bench):
    os.write(1, b"noise from a native library")
    (bench.directory / "data").write_text("x")
    ours = Contender("mine", "ours", lambda: 0.25, self_timed=True)
    peers = [Contender("theirs", "peer", lambda: 0.5, self_timed=True), Contender("ghost", "peer", absent)]
    bench.compare("easy", [ours, *peers], nbytes=10**9, target=Target(1.5))
    bench.compare("hard", [ours, *peers], nbytes=10**9, target=Target(2.5))
""",
    "absent": "from blockmgr.errors import *\ndef run(bench): raise UnavailableError('no such hardware')",
    "broken": "from blockmgr.errors import *\ndef run(bench): raise IntegrityError('wrong bytes')",
}


@pytest.fixture
def disk(tmp_path, monkeypatch):
    for name, source in SUITES.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.setattr(suites, "__path__", [str(tmp_path)])
    (tmp_path / "disk").mkdir()
    monkeypatch.chdir(tmp_path / "disk")
    yield tmp_path / "disk"
    for name in SUITES:
        sys.modules.pop(f"{suites.__name__}.{name}", None)


def test_the_shapes_are_the_documented_ones():
    assert [(s.layers, s.piece_bytes >> 10, s.block_bytes >> 10) for s in SHAPES] == [
        (32, 32, 2048),
        (80, 4, 640),
        (30, 6, 360),
    ]


def test_contenders_take_turns_and_the_warm_up_is_checked_but_not_counted(tmp_path):
    log, times = [], iter([9.0, 9.0, 1.0, 2.0, 4.0, 1.0, 1.0, 0.5])

    def contender(name, role):
        def run():
            log.append(name)
            return next(times)

        return Contender(name, role, run, lambda: log.append("-"), lambda: log.append("?"), self_timed=True)

    bench = Bench("suite", Report({}, quick=False), tmp_path, repeats=3)
    result = bench.compare("case", [contender("a", "ours"), contender("b", "peer")], nbytes=4 * 10**9)
    assert "".join(log) == "-a?-b?-b-a-a-b-b-a"
    assert [(m.samples, m.median) for m in result.measurements] == [((2, 1, 8), 2), ((4, 4, 4), 4)]


@pytest.mark.parametrize("error", [IntegrityError, UnavailableError])
def test_a_failed_check_records_nothing(tmp_path, error):
    def check():
        raise error("not done")

    bench = Bench("suite", Report({}, quick=False), tmp_path, repeats=1)
    with pytest.raises(error):
        bench.compare("case", [Contender("a", "ours", lambda: None, check=check)])
    assert bench.report.comparisons == []


@pytest.mark.parametrize(
    ("higher_is_better", "target", "met"),
    [
        (True, Target(0.75), True),
        (True, Target(0.76), False),
        (False, Target(3), True),
        (False, Target(2.9), False),
        (True, Target(0.5, "limit"), True),
        (True, Target(3, "slow"), True),
        (False, Target(5, None), False),
        (True, Target(1, "skipped"), None),
    ],
)
def test_a_target_is_judged_against_the_best_peer_in_the_right_direction(higher_is_better, target, met):
    ours, slow = Measurement("blockmgr", "ours", (6,)), Measurement("slow", "peer", (2,))
    rest = (
        Measurement("fast", "peer", (8,)),
        Measurement("skipped", "peer", skipped="absent"),
        Measurement("raw", "limit", (12,)),
        Measurement("context", "other", (100,)),
    )
    comparison = Comparison("suite", "case", "unit", higher_is_better, (ours, slow, *rest), target)
    assert comparison.meets_target(ours) is met
    assert comparison.meets_target(slow) is None


def test_the_table_shows_ratios_verdicts_and_what_was_skipped(disk, capfd):
    assert main(["bench", "fine", "absent"]) == 0
    output = capfd.readouterr().out
    for expected in (
        "4.00 GB/s",
        "2.00×",
        "≥ 1.5× best baseline: met",
        "≥ 2.5× best baseline: MISSED",
        "Skipped fine: ghost: install it",
        "Skipped absent: no such hardware",
        "1 of 2 targets met",
    ):
        assert expected in output
    assert list(disk.iterdir()) == []


def test_a_failed_suite_fails_the_command_but_keeps_the_json_and_the_plot(disk, capfd):
    assert main(["bench", "--json", "--repeats", "2", "--plot", "plot.svg"]) == 1
    report = json.loads(capfd.readouterr().out)
    assert_promised("bench", report)
    assert report["failed"] == {"broken": "IntegrityError: wrong bytes"}
    ours = report["comparisons"][0]["measurements"][0]
    assert (ours["samples"], ours["ratio_to_best_peer"], ours["meets_target"]) == ([4, 4], 2, True)
    assert ElementTree.parse(disk / "plot.svg").getroot().tag.endswith("svg")
    assert "fine: hard" in (disk / "plot.svg").read_text()


def test_a_quick_run_judges_nothing(disk, capfd):
    assert main(["bench", "fine", "--quick"]) == 0
    assert "MISSED" not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fine", "fnie"], "'fnie' is not a suite; choose from absent, broken, fine"),
        (["--repeats", "0"], "at least 1"),
        (["--plot", "plot.txt"], ".png"),
        (["--plot", "nowhere/plot.png"], "cannot write the plot"),
        (["--dir", "nowhere"], "cannot write in nowhere"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(disk, capfd, words, message):
    assert main(["bench", *words]) == 1
    output = capfd.readouterr()
    assert message in output.err
    assert "noise" not in output.err + output.out
