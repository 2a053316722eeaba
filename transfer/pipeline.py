"""Run a job as chunks, where it is not a native copy. Each is read, copied with its digest, checked and written."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from blockmgr.errors import CapacityError, TransferCancelledError
from blockmgr.layouts.file import BlockFile
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.layouts.storage import Kind
from blockmgr.transfer.backends.base import Backend
from blockmgr.transfer.backends.registry import BACKENDS
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.packing import least_read_width
from blockmgr.transfer.plan import Mode, Parts, plan_blocks
from blockmgr.transfer.region import Region
from blockmgr.transfer.request import Request
from blockmgr.transfer.resources import Resources
from blockmgr.transfer.route import Route
from blockmgr.transfer.sides import Image, Side
from blockmgr.transfer.staging import Buffer

CHUNK_BYTES = 8 << 20
DISK_WORKERS = 4
# Large chunks spread the cost of Python and NIXL. Those of all readers and writers still leave staging to spare.
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 2 << 20, 24 << 20
# One small chunk is all the background work that a load may find ahead of it at the disk.
BACKGROUND_WORKERS = 1
_BACKGROUND_CHUNK_BYTES = 4 << 20
_LAYER_GROUP_BYTES = 256 << 10  # Smaller reads would waste the disk, so thin layers go a few at a time.


class StagedBackend(Backend):
    """For storage that no kernel can address. A subclass gives its `side`; the chunks run on the engine's workers."""

    def route(self, src: PhysicalLayout, dst: PhysicalLayout) -> Route | None:
        return None if Kind.REMOTE in (src.kind, dst.kind) else super().route(src, dst)

    def submit(self, job: Job) -> None:
        submit_staged(self.resources, job)


def side_of(layout: PhysicalLayout, ids: Ints, tags: Parts | None = None) -> Side:
    backend: type[Backend] = BACKENDS[layout._storage.backend].backend
    return backend.side(layout, ids, tags)


def copy_in_memory(resources: Resources, job: Job, chunk: Chunk) -> None:
    """On a worker: copy and deliver a chunk that needs no staging."""
    request = job.request
    src, dst = Image.of(request.src, request.src_ids[chunk.rows]), Image.of(request.dst, request.dst_ids[chunk.rows])
    job.deliver(chunk, run_kernel(resources, job, src, dst, chunk.region, job.mode))


def submit_staged(resources: Resources, job: Job, sides: tuple[Side, Side] | None = None) -> None:
    """Any other pair with a disk. Reads and writes have their own threads, so a load never queues behind stores."""
    request = job.request
    src, dst = sides or (
        side_of(request.src, request.src_ids, request.tags),
        side_of(request.dst, request.dst_ids, request.tags),
    )
    name = "staged-write" if request.dst.kind is Kind.DISK else "staged-read"
    if request.background:
        pool = resources.pool(f"{name}-background", BACKGROUND_WORKERS)
    else:
        pool = resources.pool(name, DISK_WORKERS)
        resources.native.urge(1)
        job.completion.when(lambda: job.completion.ended, lambda: resources.native.urge(-1))
    if request.dst.kind is not Kind.DISK:
        resources.release_if_stuck(job, job.is_only_reading)

    def room(region: Region) -> int:
        return src.room(region) + dst.room(region)

    # Sides that the caller brings may keep a GPU buffer of the chunk's size for each worker.
    share = min(max(request.nbytes // (2 * DISK_WORKERS), _MIN_CHUNK_BYTES), CHUNK_BYTES if sides else _MAX_CHUNK_BYTES)
    target = _BACKGROUND_CHUNK_BYTES if request.background else share
    pending = list(chunks(job, room, resources.staging.nbytes, target))[::-1]

    def work() -> None:
        if request.background:
            resources.native.give_way()
        chunk = pending.pop()
        with resources.staging.lend(chunk.blocks * room(chunk.region), job.stop) as buffer:
            move_chunk(resources, job, chunk, src, dst, buffer)

    # A job has only a few turns in the queue at a time, so that a small one need not wait for all of a large one.
    turns = iter(range(len(pending)))

    def take_turn() -> None:
        if next(turns, None) is not None:
            job.run(work)
            if pending and not job.stopped:
                pool.submit(take_turn)

    for _ in range(min(pool.width, len(pending))):
        pool.submit(take_turn)


def chunks(
    job: Job, room: Callable[[Region], int], budget: int, target: int, at_once: int = DISK_WORKERS
) -> Iterator[Chunk]:
    """Cut a job into chunks of about `target` bytes of staging, earlier layers first.

    `room` is for one block. Where blocks allow it, `at_once` chunks fit in the `budget`.
    """
    request = job.request
    width, need = group_width(request, lambda width: max(map(room, layer_groups(request.region, width))), budget)
    step = max(min(target, budget // at_once) // need, 1)
    for region in layer_groups(request.region, width):
        for start in range(0, job.whole.blocks, step):
            yield Chunk(slice(start, min(start + step, job.whole.blocks)), region)


def group_width(request: Request, room: Callable[[int], int], budget: int) -> tuple[int, int]:
    """How many layers go together, and the `room` for one block in groups of so many."""
    width = len(request.region.layers)
    if request.by_layer:
        width = min(width, -(-_LAYER_GROUP_BYTES // (len(request.region.heads) * request.src.config.part_bytes)))
        if isinstance(file := request.src._storage, BlockFile):
            width = max(width, least_read_width(file.shape, len(request.region.layers)))
    while (need := room(width)) > budget:
        if width == 1:
            raise CapacityError(f"one layer of a block needs {need:,} bytes of staging; raise staging_bytes")
        width = -(-width // 2)
    return width, need


def layer_groups(region: Region, width: int) -> list[Region]:
    return [Region(region.layers[start : start + width], region.heads) for start in range(0, len(region.layers), width)]


def move_chunk(resources: Resources, job: Job, chunk: Chunk, src: Side, dst: Side, buffer: Buffer) -> None:
    """`buffer` has the source's room for the chunk, and then the destination's."""
    src_buffer, dst_buffer = buffer.split(chunk.blocks * src.room(chunk.region))
    with job.reading():
        source = src.read(chunk, src_buffer)
    with dst.open(chunk, dst_buffer) as destination:
        mode = Mode.COPY_AND_DIGEST if dst.needs_digests else job.mode
        parts = run_kernel(resources, job, source, destination, chunk.region, mode, threads=1)
        # Damage must not be sealed again as if it were right, even where the caller asked for no checks.
        found = src.check(chunk, src_buffer, parts) if mode is not Mode.COPY else None
        if job.stopped:
            raise TransferCancelledError("the transfer was stopped")
        bad = job.mismatches(chunk, parts) | (False if found is None else found)
        dst.write(job, chunk, dst_buffer, parts, bad)
    job.deliver(chunk, parts, found)


def run_kernel(
    resources: Resources, job: Job, src: Image, dst: Image, region: Region, mode: Mode, threads: int | None = None
) -> Parts:
    """Copy between two images, on a GPU if either is on one, and wait."""
    plan = plan_blocks(src.geometry, dst.geometry, region, mode)
    if src.device is not None or dst.device is not None:
        return resources.cuda.run(job, plan, src, dst)
    return resources.host.run(
        plan,
        src.ids,
        dst.ids,
        src_base=src.base,
        dst_base=dst.base,
        threads=threads,
        background=job.request.background,
        stop=job.stop,
    )
