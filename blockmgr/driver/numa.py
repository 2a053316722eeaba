"""Place host memory on the NUMA node that a GPU hangs on."""

from __future__ import annotations

import ctypes
import platform
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")

_MBIND = {"x86_64": 237, "aarch64": 235}  # libc has no wrapper for it.
_PREFERRED = 1  # A full node spills over to the others, where a strict policy would have the process killed.


def node_of(bus_id: str) -> int | None:
    try:
        node = int((PCI_DEVICES / bus_id / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def prefer(address: int, nbytes: int, node: int) -> bool:
    """For pages that nobody has touched yet. Containers often forbid it, which costs only speed."""
    if (number := _MBIND.get(platform.machine())) is None:
        return False
    mask = (ctypes.c_uint64 * (node // 64 + 1))()
    mask[node // 64] = 1 << node % 64
    # The kernel reads one bit fewer than it is told.
    arguments = (number, address, nbytes, _PREFERRED, ctypes.addressof(mask), 64 * len(mask) + 1, 0)
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)) == 0)
