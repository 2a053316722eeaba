"""Copies with host memory at both ends."""

from __future__ import annotations

from blockmgr.layouts.layout import NeedsMemory, PhysicalLayout
from blockmgr.transfer.backends.base import Backend
from blockmgr.transfer.job import Job
from blockmgr.transfer.kernels.host import flags_for
from blockmgr.transfer.native import CopyOptions, NativeCopy
from blockmgr.transfer.plan import plan_blocks


class HostBackend(Backend):
    """Runs the host kernel as a native copy, once for all layers or once for each. Any thread may call it."""

    def probe(self, shaped: NeedsMemory, device: int) -> tuple[PhysicalLayout, PhysicalLayout]:
        return shaped.allocate_system().build(), shaped.allocate_system().build()

    def submit(self, job: Job) -> None:
        request, kernel = job.request, self.resources.host
        plan = plan_blocks(request.src._geometry, request.dst._geometry, request.region, job.mode)
        width = 1 if request.by_layer else len(request.region.layers)
        nbytes = request.nbytes // len(request.region.layers) * width
        flags = flags_for(job.mode, nbytes, request.background)
        options = CopyOptions(plan.num_parts, 0, 0, flags, kernel.threads_for(nbytes), kernel.number, width)
        copy = NativeCopy(plan, request.src_ids, request.dst_ids, options, job.stop, request.expect)
        self.resources.native.submit(job, copy, "host")
