"""A sleep is never short. How much longer it is, is measured by `blockmgr bench gpu`."""

# ruff: noqa: F811
import ctypes
import math
import threading
import time

import pytest

from blockmgr import ConfigError
from blockmgr.transfer.testing.sleep import CudaSleep, HostSleep
from blockmgr.transfer.testing.standin.kernels import library
from tests.gpus import gpu, standin  # noqa: F401


@pytest.mark.parametrize("seconds", [0, 1e-6, 1e-3, 0.05])
def test_neither_sleep_is_short(gpu, seconds):
    sleep, stream = CudaSleep(), gpu.stream()
    start = time.perf_counter()
    sleep.launch(seconds, stream)
    stream.synchronize()
    middle = time.perf_counter()
    HostSleep().launch(seconds)
    assert min(middle - start, time.perf_counter() - middle) >= seconds


@pytest.mark.parametrize(
    ("clock", "value"), [("wall_offset", 10**12), ("wall_offset", -(10**12)), ("sm_megahertz", 3000)]
)
def test_a_sleep_is_not_short_when_a_clock_changes(standin, clock, value):
    sleep, stream, knob = CudaSleep(), standin.stream(), ctypes.c_int64.in_dll(library(), clock)
    before, start = knob.value, time.perf_counter()
    sleep.launch(0.2, stream)
    time.sleep(0.02)
    knob.value = value
    stream.synchronize()
    knob.value = before
    assert time.perf_counter() - start >= 0.2


def test_a_long_sleep_allows_for_a_gpu_clock_that_runs_fast(standin, monkeypatch):
    sleep, counted = CudaSleep(), []
    monkeypatch.setattr("blockmgr.driver.Gpu.launch", lambda *args: counted.append(args[-1][0] / 1e9))
    sleep.launch(600)
    assert 600 * 1.0006 < counted[0] < 600 * 1.02


def test_a_launch_returns_at_once_and_each_gpu_is_calibrated_once(standin):
    for device in (0, 1, 0, 1):
        CudaSleep(device)
    assert standin.bindings.calls["cuModuleLoadData"] == standin.bindings.calls["cuLaunchKernel"] == 2
    go = threading.Event()
    standin.enqueue(None, go.wait)
    CudaSleep().launch(0.001)
    go.set()
    with pytest.raises(ConfigError, match=r"use CudaSleep\(1\)"):
        CudaSleep(0).launch(0.001, standin.stream(1))


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf, "1", None, 601])
def test_a_duration_is_a_sane_number(gpu, seconds):
    for sleep in (CudaSleep(), HostSleep()):
        with pytest.raises(ConfigError, match="seconds is"):
            sleep.launch(seconds)
