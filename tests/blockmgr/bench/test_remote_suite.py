from blockmgr.bench.runner import run_suites


def test_every_contender_moves_the_right_bytes_on_one_machine_and_over_tcp(tmp_path):
    report = run_suites(["remote"], directory=tmp_path, repeats=1, quick=True)
    assert report.failed == {}
    full = [comparison for comparison in report.comparisons if "against" not in comparison.case]
    assert [comparison.case.split()[0] for comparison in full] == ["one"] * 3 + ["TCP"] * 4
    assert all(row.median for comparison in full for row in comparison.measurements)
