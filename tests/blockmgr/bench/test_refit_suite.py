import pytest

from blockmgr.bench.runner import run_suites
from blockmgr.bench.suites.refit import deltas, fanout, warm


@pytest.mark.sweep
def test_the_refit_suite_measures_every_contender(tmp_path, monkeypatch):
    monkeypatch.setattr(fanout, "run", lambda *_: None)
    report = run_suites(["refit"], directory=tmp_path, repeats=1, quick=True)
    assert (report.failed, report.skipped) == ({}, {})
    medians = {each.case: [row.median for row in each.measurements] for each in report.comparisons}
    assert {"planning 200 shards", "warm refit", "transfer phase", "the trainer's pause"} <= medians.keys()
    assert all(median > 0 for row in medians.values() for median in row)
    delta, full = medians["after an AdamW step at 1e-06: size"]
    assert delta < full / 4


@pytest.mark.sweep
def test_the_trainer_sends_about_as_much_for_eight_processes_as_for_one(tmp_path, monkeypatch):
    for part in (warm, deltas):
        monkeypatch.setattr(part, "run", lambda *_: None)
    report = run_suites(["refit"], directory=tmp_path, repeats=1, quick=True)
    medians = {each.case: [row.median for row in each.measurements] for each in report.comparisons}
    for payload in ("full", "delta"):
        eight, one = medians[f"what the trainer sends of a {payload} version"]
        assert eight < 1.3 * one
