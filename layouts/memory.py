"""Host memory of an exact size, on huge pages where the system gives them."""

from __future__ import annotations

import contextlib
import mmap
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from blockmgr.errors import CapacityError
from blockmgr.layouts import device

HUGE_PAGE = 2 << 20


class HostMemory(NamedTuple):
    """Zeroed bytes that live as long as any view of `array`. `unlocked` says why they are not page-locked."""

    array: NDArray[np.uint8]
    unlocked: str | None

    @property
    def address(self) -> int:
        return int(self.array.ctypes.data)

    @property
    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.array)


def allocate_host(nbytes: int, *, pinned: bool = False, near: int | None = None) -> HostMemory:
    """Pinned memory is placed on the NUMA node of GPU `near`, by default the current one."""
    try:
        # The slack that aligns the start is never touched, so it takes addresses but no memory.
        mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise CapacityError(f"cannot allocate {nbytes:,} bytes of host memory ({error}); ask for less") from error
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError):  # A kernel without huge pages refuses the advice.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % HUGE_PAGE)
    array = whole[start : start + nbytes]
    return HostMemory(array, device.page_lock_array(array, near) if pinned else "it is system memory")
