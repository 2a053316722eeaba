from blockmgr.bench.runner import run_suites


def test_the_suite_refits_a_server_both_ways_and_plans_each_ranks_share(tmp_path):
    report = run_suites(["vllm_refit"], directory=tmp_path, repeats=1, quick=True)
    assert (report.failed, report.skipped) == ({}, {})
    sizes = [each for each in report.comparisons if each.case.endswith("a rank's bytes")]
    assert len(sizes) == 3
    for each in sizes:
        assert all(0.99 < each.ratio(row, "limit") < 1.1 for row in each.measurements if row.role == "ours")
