"""Facts about a machine, read from this one or written down by a test. No judgement is made here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from blockmgr.transfer.capabilities.record import DeviceClass, Limits

_USUAL_PACKAGES = frozenset({"nixl", "cuda.bindings"})


class PciPlace(NamedTuple):
    """`path` has the root complex, each bridge below it, and the device. It is empty if that is not known."""

    path: tuple[str, ...] = ()
    numa_node: int | None = None


class Port(NamedTuple):
    """Of an RDMA adapter, named as UCX names it. `problem` says why it cannot be used, and what to do."""

    name: str
    link: str = "InfiniBand"
    gbps: float = 400
    interfaces: tuple[str, ...] = ()
    place: PciPlace = PciPlace()
    problem: str | None = None


@dataclass(frozen=True)
class Accelerator:
    """A GPU or an NPU.

    `vendor` is "nvidia", "amd", "intel" or another lower-case name, and `kernel_driver` the module bound to the device.
    `sm` is an NVIDIA compute capability, as in 86 for sm_86. `cuda_index` is its number in this process; without one,
    `hidden_by` says what keeps it out of sight.
    """

    vendor: str
    model: str
    device_class: DeviceClass = DeviceClass.GPU_DISCRETE
    memory_bytes: int | None = None
    kernel_driver: str | None = None
    sm: int | None = None
    cuda_index: int | None = None
    hidden_by: str | None = None
    uuid: str | None = None
    bus_id: str | None = None
    place: PciPlace = field(default_factory=PciPlace)


@dataclass(frozen=True)
class Machine:
    """The defaults describe an x86 server with a CPU build of torch, blockmgr's dependencies and no GPU.

    `torch_build` is "cpu", "cuda", "rocm" or "xpu". `packages` holds the importable ones among nixl, cuda.bindings,
    openvino and onnxruntime. `trials` maps each row that was tried to None, or to what went wrong.
    """

    arch: str = "x86_64"
    cpu_model: str = "x86-64 CPU"
    memory_bytes: int | None = 64 << 30
    accelerators: tuple[Accelerator, ...] = ()
    torch_build: str = "cpu"
    packages: frozenset[str] = _USUAL_PACKAGES
    nvidia_fs: bool = False
    p2pdma: bool = False
    ports: tuple[Port, ...] = ()
    limits: Limits = field(default_factory=Limits)
    trials: Mapping[str, str | None] = field(default_factory=dict)

    @classmethod
    def with_cuda(cls, gpus: int = 1, *, sm: int = 90, memory_bytes: int = 80 << 30, gds: bool = False) -> Machine:
        """A server whose NVIDIA GPUs, cuda:0 and up, can all run."""
        cards = tuple(
            Accelerator("nvidia", "NVIDIA GPU", memory_bytes=memory_bytes, kernel_driver="nvidia", sm=sm, cuda_index=n)
            for n in range(gpus)
        )
        return cls(accelerators=cards, torch_build="cuda", nvidia_fs=gds)
