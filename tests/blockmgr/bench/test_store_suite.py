import pytest

from blockmgr.bench.runner import run_suites
from blockmgr.bench.shapes import SMOLLM2


@pytest.mark.sweep
def test_the_store_suite_runs_and_checks_its_own_results(tmp_path):
    report = run_suites(["store"], directory=tmp_path, repeats=1, quick=True, shapes=(SMOLLM2,))
    assert (report.failed, report.skipped, len(report.comparisons)) == ({}, {}, 8)
