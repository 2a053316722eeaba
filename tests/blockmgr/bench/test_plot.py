import pytest

from blockmgr.bench.plot import panels, save_plot
from blockmgr.bench.results import Comparison, Measurement, Report


def comparison(case, *rows, unit="GB/s"):
    measurements = tuple(Measurement(name, role, tuple(samples)) for name, role, *samples in rows)
    return Comparison("suite", case, unit, unit == "GB/s", measurements)


def drawn(*comparisons):
    return {p.title: [(bar.name, pytest.approx(bar.mean)) for bar in p.bars] for p in panels(comparisons)}


def test_a_route_shows_our_default_way_and_each_shapes_best_peer_and_limit():
    first = [("us", "ours", 2), ("us, tuned", "ours", 9), ("t, a", "peer", 1), ("t, b", "peer", 3), ("l", "limit", 4)]
    second = [("us", "ours", 8), ("t, a", "peer", 12), ("t, b", "peer"), ("l", "limit", 16), ("x", "other", 99)]
    assert drawn(
        comparison("copy, Llama-8B", *first),
        comparison("copy, Llama-8B, against t, a", first[0], first[2]),
        comparison("copy, SmolLM2-135M", *second),
    ) == {"suite: copy": [("us", 4), ("t", 6), ("l", 8)]}


def test_the_best_time_is_the_shortest():
    rows = [("us", "ours", 5), ("slow", "peer", 9), ("fast", "peer", 1, 2, 30)]
    assert drawn(comparison("refit", *rows, unit="ms")) == {"suite: refit": [("us", 5), ("fast", 2)]}


def test_a_run_with_nothing_to_compare_still_draws_and_says_so(tmp_path):
    lone = [comparison("a", ("us", "ours", 1), ("t", "peer")), comparison("b", ("t", "peer", 1), ("l", "limit", 2))]
    save_plot(Report({"cpu": "$cpu^$", "cores": 2, "gpus": []}, False, lone), tmp_path / "plot.svg")
    assert "Nothing that ran has a baseline or a limit" in (tmp_path / "plot.svg").read_text(encoding="utf-8")
