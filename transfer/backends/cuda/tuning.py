"""The numbers by which a copy chooses its way on one GPU."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from blockmgr import env
from blockmgr.driver import Gpu
from blockmgr.errors import ConfigError

NEVER = 1 << 62  # As a threshold.


class Tuning(NamedTuple):
    """`calibration` measures the first four at warm-up. `blockmgr bench gpu_tuning` sweeps them all."""

    bus_sms: int  # The fewest SMs that keep the bus full.
    piece_bytes: int  # A shorter piece does not pay for what the copy engines spend on each.
    layer_group_bytes: int  # Less crosses the bus before the host has queued the next launch.
    packed_bytes: int  # A kernel takes less over the bus before two steps, through scratch, would have paid.
    local_sms: int  # Within the GPU, more SMs cost the same in sum, and hold the model up for less long.
    segment_bytes: int = 16 << 20  # What the engines have copied is digested while they copy more.
    batch_bytes: int = 64 << 20  # The host checks one batch's digests while the GPU copies the next.


measured: weakref.WeakKeyDictionary[Gpu, Tuning] = weakref.WeakKeyDictionary()
forced: dict[str, int] = {}  # By a sweep or a test, for every GPU.


def guess(gpu: Gpu) -> Tuning:
    """For a GPU that was not warmed up. An H100 gets 12 SMs, which vLLM found that its own kernel needs."""
    piece_bytes = 256 << 10 if gpu.driver.batches_copies else 1 << 20
    return Tuning(max(gpu.sms // 11, 2), piece_bytes, 8 << 20, 4 << 20, max(gpu.sms // 2, 2))


def tuning_of(gpu: Gpu) -> Tuning:
    tuning = measured.get(gpu) or guess(gpu)
    if (text := env.COPY_SMS.text()) is not None:
        if not text.isdecimal() or not int(text):
            raise ConfigError(f"{env.COPY_SMS.name} is {text!r}; set it to a whole number, 1 or more")
        tuning = tuning._replace(bus_sms=min(int(text), gpu.sms), local_sms=min(int(text), gpu.sms))
    return tuning._replace(**forced)
