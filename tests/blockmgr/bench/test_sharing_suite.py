import pytest

from blockmgr.bench.runner import run_suites


@pytest.mark.sweep
def test_the_sharing_suite_runs_and_checks_its_own_results(tmp_path):
    report = run_suites(["sharing"], directory=tmp_path, repeats=1, quick=True)
    assert (report.failed, report.skipped, len(report.comparisons)) == ({}, {}, 3)
