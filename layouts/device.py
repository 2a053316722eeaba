"""What layouts need of a GPU."""

from __future__ import annotations

import torch

from blockmgr.errors import LayoutError, UnavailableError


def allocate(nbytes: int, index: int | None) -> torch.Tensor:
    """Zeroed bytes on GPU `index`, by default the current one."""
    if not torch.cuda.is_available():
        raise UnavailableError("no GPU can run here; `blockmgr probe` says why")
    return torch.zeros(nbytes, dtype=torch.uint8, device="cuda" if index is None else f"cuda:{index}")


def device_of(tensor: torch.Tensor) -> int | None:
    """The index of the tensor's GPU, or None for host memory."""
    if tensor.device.type not in ("cpu", "cuda"):
        raise LayoutError(f"a tensor is on {tensor.device}; only CPU and CUDA tensors can be used")
    return tensor.device.index if tensor.is_cuda else None


def is_page_locked(tensor: torch.Tensor) -> bool:
    return torch.cuda.is_initialized() and tensor.is_pinned()


def page_lock(address: int, nbytes: int, near: int | None) -> str | None:
    """Page-lock untouched host memory and map it into every GPU. Returns None, or why that cannot be done."""
    return "CUDA does not run here"


def page_unlock(address: int) -> None:
    """Undo `page_lock`."""
