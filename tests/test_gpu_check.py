"""The script's own logic, around a Python that only pretends to have a GPU."""

import os
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "scripts/gpu-check"


def check(tmp_path, cases):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\ncase "$*" in\n{cases}\nesac\n')
    python.chmod(0o755)
    done = subprocess.run([SCRIPT, tmp_path], env={**os.environ, "PYTHON": str(python)}, capture_output=True, text=True)
    report = (tmp_path / "report.md").read_text()
    assert report in done.stdout
    return done.returncode, report


def test_it_goes_on_past_failures_and_reports_them_all(tmp_path):
    status, report = check(
        tmp_path,
        """*two_processes*) echo "FAILED a refit"; echo "1 failed, 4 passed in 9.1s"; exit 1 ;;
           *"bench gpu "*) echo "offload MISSED" ;;
           *pytest*) echo "a detail"; echo "80 passed, 2 skipped in 3.0s" ;;""",
    )
    assert status == 1
    for row in (
        "| tests | passed: 80 passed, 2 skipped |",
        "| two-processes | FAILED: 1 failed, 4 passed |",
        "| benchmarks | FAILED: a target was missed",
        "| expandable-segments | passed",
    ):
        assert row in report
    assert "FAILED a refit" in report and "a detail" not in report


def test_without_a_gpu_it_says_why_and_runs_nothing_on_the_stand_in(tmp_path):
    status, report = check(tmp_path, '*allocate*) echo "cuda:0 cannot be used"; exit 1 ;;')
    assert status == 1
    assert "cuda:0 cannot be used" in report and "| tests |" not in report


def test_without_nixl_the_two_processes_are_skipped_and_do_not_fail(tmp_path):
    status, report = check(tmp_path, '*find_spec*) exit 1 ;; *two_processes*) echo "1 skipped in 0.1s"; exit 5 ;;')
    assert status == 0
    assert "| two-processes | skipped: nixl is not installed |" in report
