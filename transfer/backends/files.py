"""The backend of block files, on NIXL's POSIX backend."""

from __future__ import annotations

from collections.abc import Sequence

from blockmgr.layouts.file import BlockFile
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.layout import NeedsMemory, PhysicalLayout
from blockmgr.transfer.backends import posix
from blockmgr.transfer.backends.disk import DiskSide
from blockmgr.transfer.backends.packed import PackedSide
from blockmgr.transfer.pipeline import DISK_WORKERS, StagedBackend
from blockmgr.transfer.plan import Parts
from blockmgr.transfer.sides import Side


class PosixBackend(StagedBackend):
    """Copies to and from block files. Each worker keeps a NIXL agent of its own. Any thread may call it."""

    def probe(self, shaped: NeedsMemory, device: int) -> tuple[PhysicalLayout, PhysicalLayout]:
        return shaped.allocate_system().build(), shaped.allocate_disk("POSIX.blocks").build()

    @staticmethod
    def side(layout: PhysicalLayout, ids: Ints, tags: Parts | None) -> Side:
        assert isinstance(layout._storage, BlockFile)
        return (PackedSide if layout._storage.shape.packed_bytes else DiskSide)(layout._storage, ids, tags)

    def warmup(self, layouts: Sequence[PhysicalLayout]) -> None:
        """Import NIXL here, and have the readers start their agents."""
        posix.thread_agent()
        for _ in range(DISK_WORKERS):
            self.resources.pool("disk-read", DISK_WORKERS).call(lambda: bool(posix.thread_agent()))
