from blockmgr.bench.runner import run_suites


def test_the_suite_is_skipped_by_name_where_it_cannot_run(tmp_path):
    report = run_suites(["engines"], directory=tmp_path, repeats=1, quick=True)
    assert (report.failed, report.comparisons) == ({}, [])
    assert "vLLM" in report.skipped["engines"]
