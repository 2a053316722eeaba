"""Copies with host memory at both ends."""

from __future__ import annotations

from functools import partial

from blockmgr.layouts.layout import NeedsMemory, PhysicalLayout
from blockmgr.transfer.backends.base import Backend
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.pipeline import copy_in_memory, layer_groups


class HostBackend(Backend):
    """Runs the host kernel on the engine's workers, once for a copy or once for each layer. Any thread may call it."""

    def probe(self, shaped: NeedsMemory, device: int) -> tuple[PhysicalLayout, PhysicalLayout]:
        return shaped.allocate_system().build(), shaped.allocate_system().build()

    def submit(self, job: Job) -> None:
        request, resources = job.request, self.resources

        def work() -> None:
            for region in layer_groups(request.region, 1 if request.by_layer else len(request.region.layers)):
                copy_in_memory(resources, job, Chunk(job.whole.rows, region))

        pool = resources.pool("host-background", 1) if request.background else resources.pool("host", 2)
        pool.submit(partial(job.run, work))
