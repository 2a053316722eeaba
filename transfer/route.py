"""Which way the bytes go: a pure function of the two ends and the machine's capabilities."""

from __future__ import annotations

from dataclasses import dataclass

from blockmgr.errors import UnavailableError
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.layouts.storage import MemoryStorage
from blockmgr.transfer.backends.registry import BACKENDS, Hop
from blockmgr.transfer.capabilities import Capabilities


@dataclass(frozen=True)
class Route:
    """The way that a copy took, and the reason in words."""

    hops: tuple[Hop, ...]
    why: str

    def __str__(self) -> str:
        return f"{' → '.join(self.hops)} ({self.why})"


def route(src: PhysicalLayout, dst: PhysicalLayout, capabilities: Capabilities) -> Route:
    """Every route has one copy between memories, which converts the axis order and digests. I/O goes around it."""
    gpus = [f"cuda:{layout.device}" for layout in (src, dst) if layout.device is not None]
    first, last = (None if isinstance(end._storage, MemoryStorage) else end._storage for end in (src, dst))
    stores = [storage for storage in (first, None if src is dst else last) if storage is not None]
    for name in (*(gpus or ["cpu"]), *(storage.backend for storage in stores)):
        if why := capabilities.why_not(name):
            raise UnavailableError(f"a copy from {src.kind} to {dst.kind} needs {name}, which cannot run: {why}")
    hops = [Hop.CUDA_COPY if gpus else Hop.HOST_COPY]
    if first is not None:
        hops.insert(0, BACKENDS[first.backend].hops[0])
    if last is not None:
        hops.append(BACKENDS[last.backend].hops[1])
    why = "; ".join(f"{storage.backend} reaches {storage.note}" for storage in stores)
    return Route(tuple(hops), why or ("a GPU holds one end" if gpus else "both ends are in host memory"))
