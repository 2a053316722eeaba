"""The backend of block files, on NIXL's POSIX backend."""

from __future__ import annotations

from collections.abc import Sequence

from blockmgr.layouts.file import BlockFile
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.layout import NeedsMemory, PhysicalLayout
from blockmgr.layouts.storage import MemoryStorage
from blockmgr.transfer.backends import posix
from blockmgr.transfer.backends.disk import DiskSide
from blockmgr.transfer.backends.packed import PackedSide
from blockmgr.transfer.backends.slots import read_width, slot_copy, windows
from blockmgr.transfer.job import Job
from blockmgr.transfer.native import QUEUES
from blockmgr.transfer.pipeline import DISK_WORKERS, StagedBackend, group_width
from blockmgr.transfer.plan import Parts
from blockmgr.transfer.region import Region
from blockmgr.transfer.sides import Image, Side


class PosixBackend(StagedBackend):
    """Copies to and from block files. Each thread keeps a NIXL agent of its own. Any thread may call it."""

    def probe(self, shaped: NeedsMemory, device: int) -> tuple[PhysicalLayout, PhysicalLayout]:
        return shaped.allocate_system().build(), shaped.allocate_disk("POSIX.blocks").build()

    @staticmethod
    def side(layout: PhysicalLayout, ids: Ints, tags: Parts | None) -> Side:
        assert isinstance(layout._storage, BlockFile)
        return (PackedSide if layout._storage.shape.packed_bytes else DiskSide)(layout._storage, ids, tags)

    def submit(self, job: Job) -> None:
        """With host memory at the other end it is a native copy, unless it writes parts of slots, which takes locks."""
        request, resources = job.request, self.resources
        write, region, budget = isinstance(request.dst._storage, BlockFile), request.region, resources.staging.nbytes
        ends = (request.src, request.src_ids), (request.dst, request.dst_ids)
        (memory, ids), (disk, slots) = ends if write else ends[::-1]
        file = disk._storage
        if (
            not isinstance(file, BlockFile)
            or not isinstance(memory._storage, MemoryStorage)
            or memory.device is not None
        ):
            return super().submit(job)
        width, _ = group_width(request, lambda width: windows(file.shape, region, width)[1], budget)
        if write and (region != Region.of(file.config) or width < len(region.layers)):
            return super().submit(job)
        copy = slot_copy(
            *(resources.host, file, slots, request.tags, Image.of(memory, ids), region),
            write=write,
            budget=budget // (8 if resources.native.has_files() else 4),  # So that stores leave room for a load.
            stop=job.stop,
            group_layers=width if write else read_width(file.shape, region, width),
            verify=request.verify,
            background=request.background,
            expect=request.expect,
        )
        is_idle = resources.native.submit(job, copy, "disk-write" if write else "disk-read")
        if not write:
            resources.release_if_stuck(job, is_idle)

    def warmup(self, layouts: Sequence[PhysicalLayout]) -> None:
        """Import NIXL here, and have the readers start their agents."""
        posix.thread_agent()
        self.resources.native.start("disk-read", QUEUES["disk-read"])
        for _ in range(DISK_WORKERS * any(layout.device is not None for layout in layouts)):
            self.resources.pool("staged-read", DISK_WORKERS).call(lambda: bool(posix.thread_agent()))
