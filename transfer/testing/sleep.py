"""Hold a stream or a thread back for a known time, so that a race that is rare becomes certain."""

from __future__ import annotations

import math
import statistics
import threading
import time
import weakref
from typing import Any

from blockmgr import driver
from blockmgr.driver import Gpu, Program
from blockmgr.errors import ConfigError
from blockmgr.layouts.device import usable
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.handle import seconds as checked_seconds
from blockmgr.transfer.backends.cuda.launch import KERNELS

SLEEP_PROGRAM = Program(KERNELS / "sleep.cu")

_MAX_SECONDS = 600  # A kernel cannot be interrupted.
_SAMPLES = 15
_DRIFT = 1e-3  # The GPU has its own crystal, and NTP may slow the host's clock by half of this.
_HOST_SPIN_NANOSECONDS = 200_000

_ticks: weakref.WeakKeyDictionary[Gpu, int] = weakref.WeakKeyDictionary()
_calibrating = threading.Lock()


class CudaSleep:
    """A spinning kernel on GPU `device`, by default the current one. It is compiled and calibrated once for each GPU.

    It counts the GPU's wall clock and not its cycles, so it never sleeps less than asked, whatever the SM clock does.
    """

    @entry_point
    def __init__(self, device: int | None = None) -> None:
        self._gpu = gpu = driver.active().gpu(usable(device))
        self._spin = gpu.function(SLEEP_PROGRAM, "spin")
        with _calibrating:
            if gpu not in _ticks:
                _ticks[gpu] = measure_tick(gpu)
        self._tick = _ticks[gpu]

    @entry_point
    def launch(self, seconds: float, stream: Any = None) -> None:
        """Keep `stream`, by default the current one, busy for at least this long: 600 s at most. It returns at once."""
        gpu = self._gpu
        # The first reading may be a tick old, and ticks are not all alike.
        nanoseconds = math.ceil(_nanoseconds(seconds) * (1 + _DRIFT)) + 2 * self._tick
        found = gpu.driver.stream(stream, gpu.index)
        if found.device != gpu.index:
            raise ConfigError(f"the stream is on cuda:{found.device}; use CudaSleep({found.device})")
        gpu.launch(self._spin, 1, 1, found, [nanoseconds, self._tick])


class HostSleep:
    """`CudaSleep`'s twin for the calling thread, which is the host's stream."""

    def launch(self, seconds: float) -> None:
        """Keep the calling thread back for at least this long."""
        end = time.perf_counter_ns() + _nanoseconds(seconds)
        while (left := end - time.perf_counter_ns()) > 0:
            # The system wakes a thread late, so the last stretch is spun.
            if left > _HOST_SPIN_NANOSECONDS:
                time.sleep((left - _HOST_SPIN_NANOSECONDS) / 1e9)


def measure_tick(gpu: Gpu) -> int:
    """The nanoseconds in which the GPU's wall clock advances."""
    stream, buffer = gpu.stream("calibration"), gpu.pinned.take(8 * _SAMPLES)
    gpu.launch(gpu.function(SLEEP_PROGRAM, "measure_ticks"), 1, 1, stream, [buffer.address, _SAMPLES])
    gpu.record(stream).wait()
    tick = statistics.median_high(buffer.words()[:_SAMPLES].tolist())
    gpu.pinned.give_back(buffer)
    return max(int(tick), 1)


def _nanoseconds(seconds: float) -> int:
    if checked_seconds(seconds, "seconds") > _MAX_SECONDS:
        raise ConfigError(f"seconds is {seconds!r}; a sleep lasts at most {_MAX_SECONDS}")
    return math.ceil(seconds * 1e9)
