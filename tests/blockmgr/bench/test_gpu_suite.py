import pytest
import torch

from blockmgr.bench.runner import run_suites
from blockmgr.bench.shapes import SMOLLM2
from blockmgr.transfer.backends.cuda import calibration, tuning
from tests.gpus import gpu, standin  # noqa: F401


def test_every_contender_moves_the_right_bytes(gpu, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("blockmgr.bench.harness.QUICK_BYTES", 1 << 20)
    report = run_suites(["gpu"], directory=tmp_path, repeats=1, quick=True)
    assert (report.failed, report.skipped) == ({}, {})
    assert len(report.comparisons) == 3 * 7 + 2
    assert all(row.samples for comparison in report.comparisons for row in comparison.measurements)


def test_the_sweep_tries_every_number_that_a_copy_goes_by(gpu, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("blockmgr.bench.harness.QUICK_BYTES", 1 << 19)
    monkeypatch.setattr(calibration, "PAYLOAD_BYTES", 64 << 10)
    monkeypatch.setattr(calibration, "PIECES", (4, 2))
    report = run_suites(["gpu_tuning"], directory=tmp_path, repeats=1, quick=True, shapes=(SMOLLM2,))
    assert (report.failed, report.skipped, tuning.forced) == ({}, {}, {})
    assert {comparison.case.partition(",")[0] for comparison in report.comparisons} >= set(tuning.Tuning._fields)
    assert all(row.samples for comparison in report.comparisons for row in comparison.measurements)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_suite_is_skipped_with_the_reason(tmp_path):
    report = run_suites(["gpu"], directory=tmp_path, repeats=1, quick=True)
    assert "cuda:0 cannot be used" in report.skipped["gpu"]
