"""The host, disk and latency suites run for real, at tiny sizes. Their speed is not asserted."""

import shutil

import pytest

from blockmgr.bench.runner import run_suites
from blockmgr.bench.shapes import SHAPES, SMOLLM2
from blockmgr.bench.suites import host
from blockmgr.bench.workload import Workload
from blockmgr.errors import IntegrityError


def quick(suite, directory, shapes=(SMOLLM2,)):
    return run_suites([suite], directory=directory, repeats=1, quick=True, shapes=shapes)


def measured(report):
    assert report.failed == {}
    return {c.case: [m.name for m in c.measurements if m.samples] for c in report.comparisons}


def test_host_times_every_shape_both_ways(tmp_path):
    cases = measured(quick("host", tmp_path, SHAPES))
    assert list(cases) == [f"{way}, {shape.name}" for shape in SHAPES for way in ("gather", "scatter")]
    assert all({"blockmgr, verified", "torch, copy_ per block"} < set(names) for names in cases.values())


def test_a_contender_that_moves_nothing_fails_the_suite(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_torch_scatters", lambda job: {"a cheat": lambda: None})
    assert "other bytes" in quick("host", tmp_path).failed["host"]


def test_one_wrong_bit_fails_the_check():
    job = Workload(SMOLLM2, 3)
    job.scattered[-1, -1, job.kv_ids[-1], -1] ^= 1
    with pytest.raises(IntegrityError):
        job.check_kv()


@pytest.mark.skipif(shutil.which("fio") is None, reason="fio is not installed")
def test_disk_times_fio_and_the_rest_in_a_directory_with_an_awkward_name(tmp_path):
    directory = tmp_path / "a:b c"
    directory.mkdir()
    cases = measured(quick("disk", directory))
    shared = {"blockmgr, verified", "fio, libaio", "raw NIXL, huge pages", "safetensors"}
    assert set(cases["write, SmolLM2-135M"]) >= shared | {"torch.save"}
    assert set(cases["cold read, SmolLM2-135M"]) >= shared | {"torch.load"}
    assert "blocks a budget, SmolLM2-135M" in cases
    assert list(directory.iterdir()) == []


def test_without_fio_the_disk_suite_names_it_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    report = quick("disk", tmp_path)
    assert all("blockmgr, verified" in names for names in measured(report).values())
    assert "fio is not installed" in report.comparisons[1].measurements[1].skipped


def test_latency_reports_time_memory_and_idle_cpu(tmp_path):
    report = quick("latency", tmp_path)
    assert all(measured(report).values())
    assert [c.unit for c in report.comparisons] == ["µs", "µs", "MiB", "GB/s", "GB/s", "% of a core"]


def test_background_measures_loads_and_a_busy_thread_beside_stores_that_really_ran(tmp_path):
    report = quick("background", tmp_path)
    assert measured(report)["p99 of one block loaded from disk"] == ["behind stores", "idle"]
    assert [c.measurements[0].median > 0 for c in report.comparisons if c.unit == "GB/s"] == [True] * 12
    assert measured(report)["BlockManager loads from disk, one at a time"] == ["beside Python", "beside C"]
