"""GPU ↔ disk through NIXL's GDS backend: slots are staged on the GPU, and only their seals visit the host."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from blockmgr import driver
from blockmgr.driver import Gpu
from blockmgr.errors import StorageError, TransferTimeoutError
from blockmgr.layouts.file import ALIGNMENT, BlockFile, storage_error
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.layout import NeedsMemory, PhysicalLayout
from blockmgr.runtime.handle import Completion, TransferHandle
from blockmgr.runtime.signals import locked
from blockmgr.runtime.threads import start_thread
from blockmgr.transfer.backends.base import Backend
from blockmgr.transfer.backends.cuda import compatibility, cufile
from blockmgr.transfer.backends.cuda.blocking import run_between
from blockmgr.transfer.backends.cuda.cufile import GdsChannel, thread_channel
from blockmgr.transfer.backends.cuda.launch import End
from blockmgr.transfer.backends.cuda.tasks import plan_run
from blockmgr.transfer.backends.disk import DiskSide, window
from blockmgr.transfer.backends.registry import BACKENDS, Hop
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.kernels.host import ONE_PAIR
from blockmgr.transfer.pipeline import CHUNK_BYTES, side_of, submit_staged
from blockmgr.transfer.plan import Plan
from blockmgr.transfer.request import Request
from blockmgr.transfer.route import Route, route
from blockmgr.transfer.sides import Image
from blockmgr.transfer.staging import Buffer

TRIAL_SECONDS = 15.0
_TRIAL_BYTES = CHUNK_BYTES - ALIGNMENT  # A request as long as a copy's.

_verdicts: weakref.WeakKeyDictionary[Gpu, dict[tuple[int, bool], str | None]] = weakref.WeakKeyDictionary()
_trying = threading.Lock()


class GdsBackend(Backend):
    """Takes the copies between a GPU and a block file, and stages those that GDS cannot do. Any thread may call it."""

    def probe(self, shaped: NeedsMemory, device: int) -> tuple[PhysicalLayout, PhysicalLayout]:
        return shaped.allocate_device(device).build(), shaped.allocate_disk("GDS.blocks").build()

    def route(self, src: PhysicalLayout, dst: PhysicalLayout) -> Route | None:
        disk, memory = (src, dst) if src.device is None else (dst, src)
        if memory.device is None or not isinstance(disk._storage, BlockFile):
            return None
        staged, why = route(src, dst, self.resources.capabilities), self.resources.capabilities.why_not("GDS")
        if why is None and disk._storage.shape.packed_bytes:
            why = "the file is packed, and only the host unpacks"
        if why is None and (failure := trial(driver.active().gpu(memory.device), disk._storage, write=disk is dst)):
            why = f"{failure}; {BACKENDS['GDS'].fix}"
        if why is not None:
            return Route(staged.hops, f"GDS is not runnable: {why}; {staged.why}")
        hops = (Hop.GDS_READ, Hop.CUDA_COPY) if disk is src else (Hop.CUDA_COPY, Hop.GDS_WRITE)
        return Route(hops, "GDS passed its trial, so the bytes skip host memory")

    def submit(self, job: Job) -> None:
        request = job.request
        if _is_gds(job.route):  # A request may have failed since the engine asked.
            job.route = self.route(request.src, request.dst) or job.route
        if not _is_gds(job.route):
            return submit_staged(self.resources, job)
        gpu = driver.active().gpu(next(end.device for end in (request.src, request.dst) if end.device is not None))
        src, dst = (
            GdsSide(gpu, end._storage, request, ids) if isinstance(end._storage, BlockFile) else side_of(end, ids)
            for end, ids in ((request.src, request.src_ids), (request.dst, request.dst_ids))
        )
        submit_staged(self.resources, job, (src, dst))

    def warmup(self, layouts: Sequence[PhysicalLayout]) -> None:
        if not layouts:
            cufile.new_agent()
        if self.resources.capabilities.why_not("GDS") is None:
            for file in (layout._storage for layout in layouts if isinstance(layout._storage, BlockFile)):
                for index in {layout.device for layout in layouts if layout.device is not None}:
                    for write in {False, not file.read_only}:
                        trial(driver.active().gpu(index), file, write=write)


def _is_gds(way: Route) -> bool:
    return Hop.GDS_READ in way.hops or Hop.GDS_WRITE in way.hops


def _copy(gpu: Gpu, plan: Plan, ids: Ints, host: int, device: int, *, to_host: bool) -> None:
    """Between two buffers that are laid out alike."""
    ends = End(ids, host, None, gpu.reaches([host])), End(ids, device, gpu.index)
    run_between(gpu.driver, plan, ends[to_host], ends[not to_host])


class GdsSide(DiskSide):
    """The GPU's buffer is laid out as the host's, of which only each slot's tail is used: its seals and padding."""

    def __init__(self, gpu: Gpu, file: BlockFile, request: Request, slots: Ints) -> None:
        super().__init__(file, slots, request.tags)
        self._gpu = gpu
        self._written = request.dst._storage is file

    def _buffer_for(self, chunk: Chunk) -> GdsChannel:
        try:
            return thread_channel(self._gpu, max(chunk.blocks * self.room(chunk.region), CHUNK_BYTES))
        except Exception as error:  # As when a serving engine has since filled the GPU.
            self._give_up(f"it got no buffer on the GPU: {error}")
            raise StorageError(f"GDS got no buffer on the GPU: {error}; try again, which will not use it") from error

    def _give_up(self, why: str) -> None:
        """For the copy's direction, not the request's: writing some of a slot's layers reads it first."""
        _verdicts[self._gpu][self.file.identity[0], self._written] = why

    def image(self, chunk: Chunk, buffer: Buffer) -> Image:
        return super().image(chunk, buffer)._replace(base=self._buffer_for(chunk).address, device=self._gpu.index)

    def move(self, chunk: Chunk, buffer: Buffer, *, write: bool) -> None:
        channel, staged = self._buffer_for(chunk), window(self.file.config, chunk.region.layers)
        tail, room = staged.data_end, staged.room
        tails = plan_run(room - tail, src=tail, dst=tail, src_step=room, dst_step=room), np.arange(chunk.blocks)
        if write:
            _copy(self._gpu, *tails, buffer.address, channel.address, to_host=False)
        try:
            with self.file.descriptor() as fd:
                self.file.check_size(fd)
                channel.transfer(fd, *self.requests(chunk), write=write)
        except OSError as error:
            if channel.broken:  # Or each retry would cost another buffer. Staging also tells the cause.
                self._give_up(f"an earlier request failed: {error}")
            raise storage_error(error, f"{'write' if write else 'read'} {self.file.path!r}") from error.__cause__
        if not write:
            _copy(self._gpu, *tails, buffer.address, channel.address, to_host=True)


def trial(gpu: Gpu, file: BlockFile, *, write: bool) -> str | None:
    """Why GDS does not work between this GPU and this file's file system, if it does not. Each is tried once."""
    if not file.direct:
        return "its file system refuses O_DIRECT"
    key = file.identity[0], write
    if key in (known := _verdicts.get(gpu, {})):
        return known[key]
    with locked(_trying):
        verdicts = _verdicts.setdefault(gpu, {})
        if key not in verdicts:
            outcome: Completion[str | None] = Completion()
            # A trial that hangs keeps its thread and its buffer, and nothing else.
            start_thread("gds-trial", lambda: outcome.end(_attempt(gpu, file, write)))
            try:
                verdicts[key] = TransferHandle(outcome).wait(TRIAL_SECONDS)
            except TransferTimeoutError:
                verdicts[key] = f"its trial did not end within {TRIAL_SECONDS:g} s"
        return verdicts[key]


def _attempt(gpu: Gpu, file: BlockFile, write: bool) -> str | None:
    """Read the file's start into the GPU, or write from the GPU to a nameless file beside it."""
    try:
        with contextlib.ExitStack() as stack:
            if write:
                fd = stack.enter_context(tempfile.TemporaryFile(dir=os.path.dirname(file.path))).fileno()
                os.posix_fallocate(fd, 0, _TRIAL_BYTES)
                fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_DIRECT)
            else:
                fd = stack.enter_context(file.descriptor())
            size = min(os.fstat(fd).st_size // ALIGNMENT * ALIGNMENT, _TRIAL_BYTES)
            channel, sent = thread_channel(gpu, CHUNK_BYTES), np.frombuffer(os.urandom(size), np.uint8).copy()
            # Not at the buffer's start: cuFile takes any other address for unregistered memory, and goes another way.
            whole = plan_run(size), ONE_PAIR, sent.ctypes.data, channel.address + ALIGNMENT
            _copy(gpu, *whole, to_host=False)
            with compatibility.ruled_out():
                channel.transfer(fd, np.array([ALIGNMENT]), ONE_PAIR, np.array([size]), write=write)
            _copy(gpu, *whole, to_host=True)
            # Of a file in use, only the header stays as it is.
            on_disk = stack.enter_context(mmap.mmap(-1, size if write else ALIGNMENT))
            os.preadv(fd, [on_disk], 0)
            return None if on_disk[:] == sent[: len(on_disk)].tobytes() else "its trial moved other bytes than asked"
    except Exception as error:  # Whatever went wrong is the finding.
        return f"its trial failed: {error}"
