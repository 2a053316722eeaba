"""The list of backends. It is plain data, so that the probe can read it without importing torch or NIXL."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from blockmgr.runtime.forks import cached_property


class Hop(str, Enum):
    """One step of a route. A later release may add kinds, or choose others for the same copy."""

    HOST_COPY = "host copy"
    CUDA_COPY = "CUDA copy"
    POSIX_READ = "POSIX read"
    POSIX_WRITE = "POSIX write"
    GDS_READ = "GDS read"
    GDS_WRITE = "GDS write"
    UCX_FETCH = "UCX fetch"
    UCX_SEND = "UCX send"

    __str__ = str.__str__


@dataclass(frozen=True)
class Registration:
    """What is known of a backend before its module is imported."""

    target: str
    """Its `Backend` class, as module:name."""
    hops: tuple[Hop, Hop]
    """Its step out of its storage, and its step into it."""
    fix: str
    """What to do if its trial fails."""
    connects: str | None = None
    """Its row in the probe. The backends of plain memory have none: their rows are the devices."""
    needs: tuple[Literal["gpu", "nixl", "nvidia-fs"], ...] = ()
    """What the probe must find before it tries the backend."""
    speeds_up: str | None = None
    """The backend whose storage it reaches by another way, if it has no storage of its own."""

    @cached_property
    def backend(self) -> Any:
        return pkgutil.resolve_name(self.target)


# A storage names its backend. Of those that a copy's two ends name, the last here is asked for a route first.
BACKENDS = {
    "cpu": Registration(
        "blockmgr.transfer.backends.host:HostBackend",
        (Hop.HOST_COPY, Hop.HOST_COPY),
        fix="reinstall blockmgr, so that its C kernel is built for this machine",
    ),
    "cuda": Registration(
        "blockmgr.transfer.backends.cuda.backend:CudaBackend",
        (Hop.CUDA_COPY, Hop.CUDA_COPY),
        fix="check that `nvidia-smi` works and that the driver is new enough for torch's CUDA version",
    ),
    "POSIX": Registration(
        "blockmgr.transfer.backends.files:PosixBackend",
        (Hop.POSIX_READ, Hop.POSIX_WRITE),
        fix="install the `nixl` wheel from PyPI, and allow Linux AIO or io_uring in the container",
        connects="host memory ↔ disk",
        needs=("nixl",),
    ),
    "UCX": Registration(
        "blockmgr.transfer.backends.ucx.service:PeerService",
        (Hop.UCX_FETCH, Hop.UCX_SEND),
        fix="install the `nixl` wheel from PyPI, and check BLOCKMGR_NET_DEVICE and the UCX_* variables",
        connects="memory ↔ another process or machine",
        needs=("nixl",),
    ),
    "GDS": Registration(
        "blockmgr.transfer.backends.cuda.gds:GdsBackend",
        (Hop.GDS_READ, Hop.GDS_WRITE),
        fix="install GPUDirect Storage (nvidia-gds) and run `gdscheck -p`",
        connects="GPU memory ↔ disk",
        needs=("gpu", "nixl", "nvidia-fs"),
        speeds_up="POSIX",
    ),
}


def serving(*storages: str) -> list[Registration]:
    """The backends that can reach any of these storages, in the order in which they are asked."""
    return [each for name, each in reversed(BACKENDS.items()) if (each.speeds_up or name) in storages]
