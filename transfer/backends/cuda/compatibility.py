"""Whether cuFile really bypassed host memory. In its compatibility mode it goes through it, and says nothing."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from blockmgr.errors import UnavailableError

_PER_GPU = 3  # The level of statistics that tells the paths apart.
_CONTROL_FLAGS, _ALLOWS_COMPATIBILITY = 7, 1 << 1  # A 32-bit word of CUfileDrvProps_t, and a bit of that.


def library() -> Any:
    return importlib.import_module("cuda.bindings.cufile")


@contextlib.contextmanager
def ruled_out() -> Iterator[None]:
    """Around one request, with the driver open. Raises unless the request is known to have gone directly."""
    cufile = library()
    try:
        level, stats = cufile.get_stats_level(), np.zeros(1, cufile.stats_level3_dtype)
    except (AttributeError, RuntimeError):  # It counts from CUDA 13 on. Before that, only its settings can tell.
        yield
        direct = False
    else:
        cufile.set_stats_level(_PER_GPU)
        try:
            cufile.stats_start()
            before = _requests(cufile, stats)
            yield
            total, through_host = _requests(cufile, stats) - before
        finally:
            cufile.set_stats_level(level)
        if through_host:
            raise UnavailableError("cuFile went through host memory, in its compatibility mode")
        direct = total > 0
    if not direct:
        properties = np.zeros(64, np.uint32)
        cufile.driver_get_properties(properties.ctypes.data)
        if properties[_CONTROL_FLAGS] & _ALLOWS_COMPATIBILITY:
            raise UnavailableError(
                'this cuFile does not say which way it went; set "allow_compat_mode" to false in cufile.json'
            )


def _requests(cufile: Any, stats: Any) -> Any:
    """All so far, and those that went through host memory."""
    cufile.get_stats_l3(stats.ctypes.data)
    gpus = stats["per_gpu_stats"]
    return np.array([(gpus[f"n_{path}_reads"] + gpus[f"n_{path}_writes"]).sum() for path in ("total", "posix")], int)
