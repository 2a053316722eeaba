"""NIXL's lists for the stand-in's GPU memory, which the real UCX then moves as the host's."""

from __future__ import annotations

from typing import Any

from blockmgr.transfer.backends.nixl import bindings
from blockmgr.transfer.testing.standin.memory import AddressSpace


class NixlOnHost:
    """It refuses a region that UCX would export wrongly. NIXL itself refuses a descriptor that leaves its region.

    Without `reaches_gpus`, as where CUDA IPC and GPUDirect are missing, a request with a GPU's memory fails.
    """

    def __init__(self, memory: AddressSpace) -> None:
        self._memory, self.reaches_gpus = memory, True

    def __getattr__(self, name: str) -> Any:
        return getattr(bindings(), name)

    def nixlRegDList(self, segment: Any, regions: list[tuple[int, int, int, str]]) -> Any:
        for start, nbytes, _, _ in regions:
            found = self._memory.find(start)
            if (found is not None and found.device is not None) != (segment == bindings().VRAM_SEG):
                raise RuntimeError(f"the memory at {start:#x} is not {segment}")
            if found is not None and found.device is not None and start + nbytes > found.end:
                raise RuntimeError(f"UCX exports only the first allocation of the region at {start:#x}")
        return bindings().nixlRegDList(bindings().DRAM_SEG, regions)

    def nixlXferDList(self, segment: Any, rows: Any) -> Any:
        if segment == bindings().VRAM_SEG and not self.reaches_gpus:
            raise RuntimeError("NIXL_ERR_REMOTE_DISCONNECT")
        return bindings().nixlXferDList(bindings().DRAM_SEG, rows)
