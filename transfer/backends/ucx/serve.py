"""The owner's work on one piece of a peer's transfer. It runs on a lane, and checks all that the peer asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from blockmgr.errors import BlockIdError, ConfigError, LayoutError
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.storage import Kind
from blockmgr.transfer import pipeline
from blockmgr.transfer.backends.ucx import shuttle
from blockmgr.transfer.backends.ucx.boxes import extents, run_boxes
from blockmgr.transfer.backends.ucx.exports import SharedBlocks, SharedTensors
from blockmgr.transfer.backends.ucx.node import Node
from blockmgr.transfer.backends.ucx.shuttle import Claim
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.plan import BOX, Mode, Plan
from blockmgr.transfer.region import Region
from blockmgr.transfer.request import Request
from blockmgr.transfer.route import Route
from blockmgr.transfer.sides import MemorySide, Side

T = TypeVar("T")

_SERVING = Route((), "a peer asked")


def kind_of(shared: SharedBlocks | SharedTensors) -> Kind:
    if isinstance(shared, SharedBlocks):
        return shared.layout.kind
    return Kind.SYSTEM if shared.device is None else Kind.DEVICE


def device_of(shared: SharedBlocks | SharedTensors) -> int | None:
    return shared.layout.device if isinstance(shared, SharedBlocks) else shared.device


def pack(node: Node, shared: SharedBlocks | SharedTensors, what: list[Any], address: int, threads: int | None) -> Any:
    selection, nbytes, digests = what
    if isinstance(shared, SharedTensors):
        plan = _plan(shared, selection, Mode.COPY_AND_DIGEST if digests else Mode.COPY, nbytes)
        return run_boxes(node, plan, shared.device, dst=address).tobytes()

    def work(job: Job, side: Side, chunk: Chunk) -> Claim:
        return shuttle.pack(node.resources, job, side, chunk, address, digests, threads)

    return _on_blocks(node, shared, selection, nbytes, work).encode()


def place(
    node: Node,
    shared: SharedBlocks | SharedTensors,
    what: list[Any],
    address: int,
    threads: int | None,
    begun: dict[bytes, Side],
) -> bytes:
    """Where a block reaches a disk in several pieces, `whole` selects all of them, and `begun` has it meanwhile."""
    selection, nbytes, claim, whole = what
    if not isinstance(shared, SharedBlocks) or not shared.writable:
        raise ConfigError("this export is read-only; its owner can share it with writable=True")

    def work(job: Job, side: Side, chunk: Chunk) -> Claim:
        if whole is not None:
            job, side = Job(select(shared, whole), _SERVING), begun.setdefault(whole[0], side)
        return shuttle.unpack(node.resources, job, side, chunk, address, Claim.decode(claim), threads)

    return _on_blocks(node, shared, selection, nbytes, work).bad.tobytes()


def digest(node: Node, shared: SharedBlocks | SharedTensors, selection: Any) -> bytes:
    if isinstance(shared, SharedTensors):
        return run_boxes(node, _plan(shared, selection, Mode.DIGEST), shared.device).tobytes()

    def work(job: Job, side: Side, chunk: Chunk) -> bytes:
        if not isinstance(side, MemorySide):
            raise LayoutError("blocks on disk are digested as they are fetched")
        image = side.image(chunk)
        return pipeline.run_kernel(node.resources, job, image, image, chunk.region, Mode.DIGEST, threads=1).tobytes()

    return _on_blocks(node, shared, selection, None, work)


def select(shared: SharedBlocks | SharedTensors, selection: list[Any]) -> Request:
    if not isinstance(shared, SharedBlocks):
        raise ConfigError("this export holds tensors, not blocks")
    packed_ids, bounds, tags = selection
    layout, ids = shared.layout, np.frombuffer(packed_ids, np.int64)
    region = Region(range(*bounds[:2]), range(*bounds[2:]))
    if not region.parts or not Region.of(layout.config).covers(region):
        raise LayoutError(f"the export holds {Region.of(layout.config)}, not {region}")
    outside = (ids < 0) | (ids >= layout.config.num_blocks)
    if (allowed := shared.allowed) is not None:
        outside |= np.searchsorted(allowed, ids, "right") == np.searchsorted(allowed, ids, "left")
    if outside.any():
        raise BlockIdError(f"block {ids[outside][0]} is not among those that were exported or leased")
    keys = None if tags is None else np.frombuffer(tags, np.uint64).reshape(len(ids), 2)
    return Request(layout, ids, layout, ids, region, verify=False, tags=keys)


def _on_blocks(
    node: Node, shared: SharedBlocks, selection: list[Any], nbytes: int | None, work: Callable[[Job, Side, Chunk], T]
) -> T:
    request = select(shared, selection)
    if nbytes not in (None, request.nbytes):
        raise LayoutError(f"these blocks have {request.nbytes:,} bytes, not {nbytes:,}; the blob is not this export's")
    job = Job(request, _SERVING)
    job.hold()
    try:
        if request.src.device is not None:
            node.resources.cuda.begin(job)
        return work(job, pipeline.side_of(request.src, request.src_ids, request.tags), job.whole)
    finally:
        if request.src.device is not None:  # The CUDA backend frees a job's events when it ends.
            job.completion.cancel()
            job.let_go()


def check_inside(shared: SharedTensors, starts: Ints, ends: Ints) -> None:
    span = np.searchsorted(shared.starts, starts, "right") - 1
    if (span < 0).any() or (ends > shared.ends[span]).any():
        raise ConfigError("a box lies outside the shared tensors; plan it from this export's addresses")


def _plan(shared: SharedTensors, packed: bytes, mode: Mode, room: int | None = None) -> Plan:
    if not isinstance(packed, bytes):
        raise ConfigError("this export holds tensors, not blocks")
    boxes = np.frombuffer(packed, BOX).copy()
    boxes["part"], boxes["axes"]["part"] = np.arange(len(boxes)), 0
    if min(boxes["axes"]["count"].min(), boxes["run"].min()) < 1:
        raise ConfigError("a box is empty")
    check_inside(shared, *extents(boxes, "src"))
    if room is None:
        boxes["dst"], boxes["axes"]["dst"] = boxes["src"], boxes["axes"]["src"]
    elif (reach := extents(boxes, "dst"))[0].min() < 0 or reach[1].max() > room:
        raise ConfigError("a box lies outside its slot")
    return Plan(boxes, len(boxes), mode)
