"""The probe's answer: plain, frozen data that routing reads and the command prints."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any

_JSON_VERSION = 1


class _Word(str, Enum):
    __str__ = str.__str__


class DeviceClass(_Word):
    """The words of a mask. Each member equals its text."""

    CPU = "cpu"
    GPU_DISCRETE = "gpu_discrete"
    GPU_INTEGRATED = "gpu_integrated"
    NPU = "npu"


class Status(_Word):
    """Whether a device or backend can run, or which kind of thing stops it. Each member equals its text."""

    RUNNABLE = "runnable"
    MASKED = "masked"
    """The mask, CUDA_VISIBLE_DEVICES or the container hides it."""
    MISSING_RUNTIME = "missing_runtime"
    """Software is absent. Nothing is known against the hardware."""
    UNSUPPORTED = "unsupported"
    """No installation would help."""
    FAILED = "failed"
    """Its trial gave an error, wrong bytes, a crash or a hang."""


@dataclass(frozen=True, kw_only=True)
class Row:
    """The verdict on a backend or a device. `driver`, `route`, `why` and `fix` are prose, and may be reworded."""

    name: str
    """POSIX, UCX or GDS; or cpu, cuda:N, nvidia:N (with no CUDA number here), gpu:N (another vendor's) or npu:N."""
    status: Status
    tried: bool = False
    """Whether the verdict comes from moving bytes through it. Otherwise it was only read."""
    driver: str | None = None
    """What drives it, if it is runnable."""
    route: str | None = None
    """What it connects, if it is runnable."""
    why: str | None = None
    """Why it is not runnable."""
    fix: str | None = None
    """What to install or change, if it is not runnable."""

    @property
    def runnable(self) -> bool:
        """Whether the status is `runnable`."""
        return self.status is Status.RUNNABLE


@dataclass(frozen=True, kw_only=True)
class Device(Row):
    """A row for a CPU, GPU or NPU that is present."""

    device_class: DeviceClass
    model: str
    """The product's name, as far as it can be read."""
    pool: str
    """The memory that it uses: its own name for a discrete GPU, and `host` for every other device."""
    memory_bytes: int | None
    """Its own memory: 0 for integrated GPUs and NPUs, and None where it cannot be read."""
    formats: tuple[str, ...]
    """The weight formats that it can run: dense, and any of int8, fp8, nvfp4 and gptq."""
    exported_graphs_only: bool = False
    """Whether it runs only compiled models, and no eager torch code."""
    adapter: str | None = None
    """The RDMA port that `net_device="auto"` gives an NVIDIA GPU, unless UCX_NET_DEVICES names another."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What this process is allowed. None stands for no limit."""

    cores: int | None = None
    """By its affinity and its cgroup's quota."""
    memory_bytes: int | None = None
    """The machine's, or its cgroup's limit."""
    locked_bytes: int | None = None
    """What an RDMA adapter may pin, as `ulimit -l` sets it."""
    open_files: int | None = None
    """As `ulimit -n` sets it. Each peer takes two."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What `probe` found."""

    devices: tuple[Device, ...]
    """The CPU, and then each GPU and NPU that is present."""
    backends: tuple[Row, ...]
    """NIXL's POSIX, UCX and GDS."""
    mask: frozenset[DeviceClass]
    """The device classes that are left unused."""
    rdma: tuple[Row, ...] = ()
    """Each port of an RDMA adapter, such as mlx5_0:1, and then GPUDirect:N for each cuda:N that has one."""
    limits: Limits = field(default_factory=Limits)
    """What the system allows this process."""

    @property
    def pools(self) -> dict[str, int | None]:
        """The bytes in each memory pool. Memory that devices share is counted once."""
        own = (DeviceClass.CPU, DeviceClass.GPU_DISCRETE)
        return {device.pool: device.memory_bytes for device in self.devices if device.device_class in own}

    def why_not(self, name: str) -> str | None:
        """None when `name` ("cpu", "cuda:0", "POSIX", "UCX", "GDS") can run; else the reason and the way out."""
        rows = (*self.devices, *self.backends, *self.rdma)
        for row in rows:
            if row.name == name:
                return None if row.runnable else f"{row.why}; {row.fix}"
        if name.startswith("cuda"):
            if present := [device.name for device in self.devices if device.name.startswith("cuda:")]:
                return f"there is no {name}; choose from {', '.join(present)}"
            for device in self.devices:
                if device.name.startswith("nvidia:"):
                    return self.why_not(device.name)
            return "this machine has no NVIDIA GPU; use host memory, or a machine with one"
        return f"there is no {name!r} here; choose from {', '.join(row.name for row in rows)}"

    def to_dict(self) -> dict[str, Any]:
        """What `blockmgr probe --json` prints."""
        rows = {name: list(map(asdict, getattr(self, name))) for name in ("devices", "backends", "rdma")}
        record = {"version": _JSON_VERSION, "mask": sorted(self.mask), "pools": self.pools, **rows}
        return dict(json.loads(json.dumps(record | {"limits": asdict(self.limits)})))
