"""The probe's answer: plain, frozen data that routing reads and the command prints."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from enum import Enum
from typing import Any, TypeVar

HOST_POOL = "host"
JSON_VERSION = 1


class _Word(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class DeviceClass(_Word):
    CPU = "cpu"
    GPU_DISCRETE = "gpu_discrete"
    GPU_INTEGRATED = "gpu_integrated"
    NPU = "npu"


class Status(_Word):
    RUNNABLE = "runnable"
    MASKED = "masked"
    MISSING_RUNTIME = "missing_runtime"  # Software is absent. Nothing is known against the hardware.
    UNSUPPORTED = "unsupported"  # No installation would help.
    FAILED = "failed"  # It was tried, and did not work.


class Evidence(_Word):
    TRIED = "tried"
    READ = "read"


@dataclass(frozen=True, kw_only=True)
class Row:
    """A backend or a device. A runnable one has a `driver` and a `route`; any other has a `why` and a `fix`."""

    name: str
    status: Status
    evidence: Evidence = Evidence.READ
    driver: str | None = None
    route: str | None = None
    why: str | None = None
    fix: str | None = None

    @property
    def runnable(self) -> bool:
        return self.status is Status.RUNNABLE


@dataclass(frozen=True, kw_only=True)
class Device(Row):
    """`memory_bytes` is the device's own memory: 0 where it shares the host's pool, None where it cannot be read."""

    device_class: DeviceClass
    model: str
    pool: str
    memory_bytes: int | None
    formats: tuple[str, ...]
    exported_graphs_only: bool = False


R = TypeVar("R", bound=Row)


def after_trial(row: R, failure: str | None) -> R:
    """The row once it has been tried."""
    if failure is None:
        return replace(row, evidence=Evidence.TRIED)
    fix = _AFTER_FAILURE.get(row.name.partition(":")[0], "check its driver")
    return replace(row, status=Status.FAILED, evidence=Evidence.TRIED, driver=None, route=None, why=failure, fix=fix)


_AFTER_FAILURE = {
    "cpu": "reinstall blockmgr, so that its C kernel is built for this machine",
    "cuda": "check that `nvidia-smi` works and that the driver is new enough for torch's CUDA version",
    "POSIX": "install the `nixl` wheel from PyPI, and allow Linux AIO or io_uring in the container",
    "UCX": "install the `nixl` wheel from PyPI, and check BLOCKMGR_NET_DEVICE and the UCX_* variables",
    "GDS": "install GPUDirect Storage (nvidia-gds) and run `gdscheck -p`",
}


@dataclass(frozen=True)
class Capabilities:
    devices: tuple[Device, ...]
    backends: tuple[Row, ...]
    mask: frozenset[DeviceClass] = frozenset()

    @property
    def rows(self) -> tuple[Row, ...]:
        return (*self.devices, *self.backends)

    @property
    def pools(self) -> dict[str, int | None]:
        """The bytes in each memory pool. Memory that devices share is counted once."""
        own = (DeviceClass.CPU, DeviceClass.GPU_DISCRETE)
        return {device.pool: device.memory_bytes for device in self.devices if device.device_class in own}

    def why_not(self, name: str) -> str | None:
        """None when `name` ("cpu", "cuda:0", "POSIX", "UCX", "GDS") can run; else the reason and the way out."""
        for row in self.rows:
            if row.name == name:
                return None if row.runnable else f"{row.why}; {row.fix}"
        if name.startswith("cuda"):
            if present := [device.name for device in self.devices if device.name.startswith("cuda:")]:
                return f"there is no {name}; choose from {', '.join(present)}"
            for device in self.devices:
                if device.name.startswith("nvidia:"):
                    return self.why_not(device.name)
            return "this machine has no NVIDIA GPU; use host memory, or a machine with one"
        return f"there is no {name!r} here; choose from {', '.join(row.name for row in self.rows)}"

    def without(self, name: str, why: str) -> Capabilities:
        """A copy in which `name` has been tried and has failed."""
        return replace(
            self,
            devices=tuple(after_trial(row, why) if row.name == name else row for row in self.devices),
            backends=tuple(after_trial(row, why) if row.name == name else row for row in self.backends),
        )

    def to_dict(self) -> dict[str, Any]:
        """What `blockmgr probe --json` prints."""
        return {
            "version": JSON_VERSION,
            "mask": sorted(map(str, self.mask)),
            "pools": self.pools,
            "devices": [_plain(row) for row in self.devices],
            "backends": [_plain(row) for row in self.backends],
        }


def _plain(row: Row) -> dict[str, Any]:
    fields = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(row).items()}
    return {key: str(value) if isinstance(value, Enum) else value for key, value in fields.items()} | {
        "runnable": row.runnable
    }
