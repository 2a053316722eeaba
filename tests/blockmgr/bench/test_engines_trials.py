import itertools
import math
import random

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Report
from blockmgr.bench.suites.engines import trials
from blockmgr.bench.suites.engines.trials import Trial, median_interval


def server(name, role, *seconds):
    times = itertools.cycle(seconds)
    return Contender(name, role, lambda: next(times), self_timed=True)


def run(tmp_path, ours, control, *baselines):
    report = Report({}, quick=False)
    trial = Trial(Bench("engines", report, tmp_path, 7), "case", 1.1)
    trial.settle(server("ours", "ours", *ours), server("control", "other", *control), server("limit", "limit", 1.0))
    for number, seconds in enumerate(baselines):
        trial.add_baseline(server(f"baseline {number}", "peer", *seconds))
    trial.record()
    return report


def test_the_interval_holds_the_true_median_99_times_in_100():
    assert median_interval([1.0] * 7) == (-math.inf, math.inf)
    draw = random.Random(0).expovariate
    intervals = [median_interval([draw(1) for _ in range(30)]) for _ in range(2000)]
    assert 0 < sum(not low <= math.log(2) <= high for low, high in intervals) <= 20


def test_timing_stops_once_the_result_is_clear(tmp_path):
    report = run(tmp_path, [1.04, 1.06], [0.99, 1.01], [3.0], [1.05])
    assert [len(each.samples) for each in report.comparisons[0].measurements] == [8, 8, 8, 3, 7]
    assert not report.skipped


def test_a_control_that_differs_or_a_ratio_at_the_bound_is_reported_as_unsettled(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "_SECONDS_PER_REPEAT", 0.01)
    assert run(tmp_path, [1.0], [1.2]).skipped
    assert run(tmp_path, [1.05, 1.15], [1.0]).skipped
