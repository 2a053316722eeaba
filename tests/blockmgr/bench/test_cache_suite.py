from blockmgr.bench.runner import run_suites


def test_the_cache_suite_runs_and_checks_its_own_results(tmp_path):
    report = run_suites(["cache"], directory=tmp_path, repeats=1, quick=True)
    assert (report.failed, report.skipped) == ({}, {})
    assert len(report.comparisons) == 3 * 6 + 10
