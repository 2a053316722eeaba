"""What warm-up measures, and what it makes of it."""

import pytest
import torch

from blockmgr import LayoutConfig, driver
from blockmgr.transfer.backends.cuda import calibration, tuning
from blockmgr.transfer.backends.cuda.calibration import Timing, calibrate
from blockmgr.transfer.backends.cuda.launch import Direction
from blockmgr.transfer.testing.strategies import LayoutSpec


def bus(gb_s, gb_s_an_sm, seconds_a_piece, seconds_a_launch):
    """A machine by its figures. Its SMs read over the bus half as fast as they write."""

    def timed(gpu, queue, way, plan, src, dst):
        nbytes = plan.nbytes * len(src.ids)
        if plan.nbytes >= way.piece_bytes:
            return Timing(nbytes / gb_s / 1e9 + len(src.ids) * seconds_a_piece, seconds_a_launch)
        speed = way.bus_sms * gb_s_an_sm * (1 if queue.direction is Direction.ONBOARD else 2)
        return Timing(nbytes / min(speed, gb_s) / 1e9, seconds_a_launch)

    return timed


@pytest.mark.parametrize(
    ("machine", "sms", "piece_bytes", "group_mb"),
    [(bus(50, 4.5, 3e-7, 1.5e-4), 12, 256 << 10, 7.5), (bus(12, 4.5, 3e-6, 2e-4), 4, 512 << 10, 2.4)],
    ids=["a fast bus", "a slow one"],
)
def test_the_least_that_keeps_the_bus_full_is_chosen(standin, monkeypatch, machine, sms, piece_bytes, group_mb):
    monkeypatch.setattr(calibration, "_time", machine)
    gpu = driver.active().gpu(0)
    gpu.sms = 132
    calibrate(gpu)
    chosen = tuning.tuning_of(gpu)
    assert (chosen.bus_sms, chosen.piece_bytes) == (sms, piece_bytes)
    assert chosen.layer_group_bytes == pytest.approx(group_mb * 1e6, rel=0.02)


def test_warmup_times_real_launches_of_both_kinds_once(standin, engine, monkeypatch):
    monkeypatch.setattr(calibration, "calibrate", calibrate)
    monkeypatch.setattr(calibration, "PAYLOAD_BYTES", 64 << 10)
    monkeypatch.setattr(calibration, "PIECES", (8, 2))
    kv, calls = (
        LayoutSpec(LayoutConfig(2, 1, 2, 4, 8, torch.bfloat16), "block outer page head dim", "device").build(),
        standin.bindings.calls,
    )
    engine.warmup(kv)
    assert driver.active().gpu(0) in tuning.measured
    assert (calls["cuLaunchKernel"], calls["cuMemcpyBatchAsync"]) == (3 * 2 * 12, 2 * 2 * 12)
    calls.clear()
    engine.warmup(kv)
    assert not calls["cuLaunchKernel"]


def test_a_gpu_that_cannot_be_measured_keeps_the_guesses(standin, caplog):
    standin.bindings.refusals["cuMemHostAlloc"] = "OUT_OF_MEMORY"
    calibrate(gpu := driver.active().gpu(0))
    assert tuning.tuning_of(gpu) == tuning.guess(gpu)
    assert "could not be measured" in caplog.text
