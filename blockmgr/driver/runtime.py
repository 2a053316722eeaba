"""What torch knows of the GPUs, and the driver does not: its tensors, its allocator and its current stream."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from blockmgr.errors import CapacityError


class Stream(NamedTuple):
    """A CUDA stream's handle, with the index of its GPU."""

    device: int
    handle: Any


class TorchRuntime:
    """The answers of `torch.cuda`, for any thread. It keeps nothing. The stand-in overrides each."""

    def count(self) -> int:
        """How many GPUs can run."""
        return torch.cuda.device_count() if self.has_cuda() and torch.cuda.is_available() else 0

    def has_cuda(self) -> bool:
        """Whether this torch was built for it. Unlike `count`, this starts nothing."""
        return bool(torch.version.cuda)  # A ROCm build also answers as "cuda".

    def started(self) -> bool:
        return self.has_cuda() and torch.cuda.is_initialized()

    def current_device(self) -> int:
        return torch.cuda.current_device()

    def current_stream(self, device: int) -> Any:
        return torch.cuda.current_stream(device)

    def zeros(self, nbytes: int, device: int) -> torch.Tensor:
        """The zeroing is only queued, on the current stream."""
        try:
            return torch.zeros(nbytes, dtype=torch.uint8, device=f"cuda:{device}")
        except torch.cuda.OutOfMemoryError as error:
            raise CapacityError(f"cuda:{device} has no room for {nbytes:,} bytes; ask for fewer blocks") from error

    def device_of(self, tensor: torch.Tensor) -> int | None:
        return tensor.device.index if tensor.is_cuda else None
