from blockmgr.bench.runner import run_suites


def test_the_refit_suite_measures_every_contender(tmp_path):
    report = run_suites(["refit"], directory=tmp_path, repeats=1, quick=True)
    assert (report.failed, report.skipped) == ({}, {})
    medians = {each.case: [row.median for row in each.measurements] for each in report.comparisons}
    assert {"planning 200 shards", "warm refit", "transfer phase", "the trainer's pause"} <= medians.keys()
    assert all(median > 0 for row in medians.values() for median in row)
    delta, full = medians["after an AdamW step at 1e-06: size"]
    assert delta < full / 4
    for payload in ("full", "delta"):
        eight, one = medians[f"what the trainer sends of a {payload} version"]
        assert eight < 1.3 * one
