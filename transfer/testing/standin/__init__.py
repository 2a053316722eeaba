"""GPUs for a machine that has none. Streams are threads, so a missing wait is a real race here too."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from unittest import mock

import torch

from blockmgr import driver
from blockmgr.driver.runtime import TorchRuntime
from blockmgr.transfer import capabilities
from blockmgr.transfer.backends.cuda import calibration
from blockmgr.transfer.capabilities.machine import Machine
from blockmgr.transfer.testing.standin import kernels
from blockmgr.transfer.testing.standin.bindings import Bindings
from blockmgr.transfer.testing.standin.nixl import NixlOnHost
from blockmgr.transfer.testing.standin.streams import ThreadStream

__all__ = ["StandIn"]

_UCX = "blockmgr.transfer.backends.ucx"


class StandIn(TorchRuntime):
    """Inside the `with`, blockmgr finds this many GPUs, whose tensors are CPU tensors at addresses that it knows.

    Torch works on those at once and in no stream's order; `enqueue` puts such work on a stream.
    """

    def __init__(self, gpus: int = 2, *, gds: bool = False) -> None:
        kernels.library()
        self.bindings = Bindings(gpus)
        self.nixl = NixlOnHost(self.bindings.memory)
        self._machine = Machine.with_cuda(gpus, gds=gds)
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> StandIn:
        self._exits.enter_context(driver.use(driver.Driver(self, self.bindings)))
        self._exits.enter_context(mock.patch.object(capabilities, "read_machine", lambda **_: self._machine))
        # The kernels are compiled for the host already.
        self._exits.enter_context(mock.patch("blockmgr.driver.gpu.compile_for", lambda *_: b"\0"))
        self._exits.enter_context(mock.patch(f"{_UCX}.transport.registration.bindings", lambda: self.nixl))
        # It has no speed worth measuring.
        self._exits.enter_context(mock.patch.object(calibration, "calibrate", lambda _: None))
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            for stream in (*self.bindings.default_streams, *self.bindings.streams.values()):
                stream.close()

    def tensor(self, values: torch.Tensor, device: int = 0) -> torch.Tensor:
        """A contiguous copy on the GPU."""
        return (
            self.zeros(values.numel() * values.element_size(), device)
            .view(values.dtype)
            .view(values.shape)
            .copy_(values)
        )

    def neighbours(self, values: torch.Tensor, device: int = 0) -> list[torch.Tensor]:
        """A copy of each row in an allocation of its own, which begins where the one before it ends."""
        rows = list(self.tensor(values, device))
        self.bindings.memory.cut(rows[0].data_ptr(), rows[0].nbytes)
        return rows

    def stream(self, device: int = 0) -> ThreadStream:
        return self.bindings.new_stream(device)

    def enqueue(self, stream: ThreadStream | None, work: Callable[[], object]) -> None:
        (stream or self.current_stream(0)).put(work)

    # The rest is what the driver asks of torch.

    def count(self) -> int:
        return len(self.bindings.default_streams)

    def has_cuda(self) -> bool:
        return True

    def started(self) -> bool:
        return True

    def current_device(self) -> int:
        return 0

    def current_stream(self, device: int) -> ThreadStream:
        return self.bindings.default_streams[device]

    def zeros(self, nbytes: int, device: int) -> torch.Tensor:
        self.bindings.active.add(device)
        return torch.from_numpy(self.bindings.memory.allocate(max(nbytes, 16), device))[:nbytes]

    def device_of(self, tensor: torch.Tensor) -> int | None:
        found = self.bindings.memory.find(tensor.untyped_storage().data_ptr())
        return None if found is None else found.device
