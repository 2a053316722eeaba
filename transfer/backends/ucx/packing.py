"""Pieces into a window and out of it. The one kernel converts the axis order and digests on the way."""

from __future__ import annotations

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import TransferCancelledError
from blockmgr.layouts.config import LayoutConfig
from blockmgr.layouts.geometry import Geometry, Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.layouts.storage import Kind
from blockmgr.transfer import pipeline
from blockmgr.transfer.backends.ucx.protocol import PackedClaim
from blockmgr.transfer.backends.ucx.transport.window import StagingWindow
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.plan import Mode, Parts, Plan
from blockmgr.transfer.region import Region, within
from blockmgr.transfer.resources import Resources
from blockmgr.transfer.sides import Image, Side
from blockmgr.transfer.staging import Buffer

_Index = tuple[slice, slice]  # Some blocks and layers of a chunk.

_ALL = slice(None), slice(None)
_NO_BUFFER = Buffer(np.zeros(0, np.uint8), 0)


class Claim(NamedTuple):
    """What one side says of some blocks: their digest parts, which may be empty, and which it knows to be wrong."""

    parts: Parts
    bad: NDArray[np.bool_]

    def encode(self) -> PackedClaim:
        return self.parts.tobytes(), self.bad.tobytes()

    @classmethod
    def decode(cls, encoded: PackedClaim) -> Claim:
        return cls(np.frombuffer(encoded[0], np.uint64), np.frombuffer(encoded[1], np.bool_))

    def refutes(self, parts: Parts, index: _Index = _ALL) -> NDArray[np.bool_]:
        """Which of these blocks are wrong, given the digests of what landed: [block, layer, head, 2]."""
        bad = self.bad[index[0]]
        if not len(self.parts):
            return bad
        claimed = self.parts.reshape(len(self.bad), -1, *parts.shape[2:])[index]
        return np.asarray(bad | (claimed != parts).any(axis=(1, 2, 3)))


@lru_cache(maxsize=1024)
def on_wire(config: LayoutConfig, region: Region) -> Geometry:
    """Between peers a block is only its region, in the logical order."""
    layers, heads = region
    return Geometry.packed(
        dataclasses.replace(
            config,
            num_blocks=1,
            num_layers=len(layers),
            first_layer=layers.start,
            total_layers=config.model_layers,
            num_heads=len(heads),
            first_head=heads.start,
            total_heads=config.model_heads,
            inner_dim=len(heads) * config.head_dim,
        )
    )


def pack(resources: Resources, job: Job, chunk: Chunk, window: StagingWindow, offset: int, digests: bool) -> Claim:
    request, threads = job.request, _prepare(window, job.request.src)
    side = pipeline.side_of(request.src, request.src_ids, request.tags)
    mode = Mode.COPY_AND_DIGEST if digests else Mode.COPY
    parts, bad = [], np.zeros(chunk.blocks, np.bool_)
    for step, (rows, _), wire in _steps(resources, job, side, chunk, window.address + offset):
        with _staging(resources, job, side, step) as buffer:
            found = pipeline.run_kernel(resources, job, side.read(step, buffer), wire, step.region, mode, threads)
            if digests and (unsealed := side.check(step, buffer, found)) is not None:
                bad[rows] |= unsealed
        parts.append(found.ravel())
    return Claim(np.concatenate(parts), bad)


def unpack(
    resources: Resources, job: Job, side: Side, chunk: Chunk, window: StagingWindow, offset: int, claim: Claim
) -> Claim:
    """Returns what landed. A disk does not seal the blocks that are wrong."""
    threads = _prepare(window, job.request.dst)
    mode = Mode.COPY_AND_DIGEST if len(claim.parts) or side.needs_digests else job.mode
    parts, bad = [], np.zeros(chunk.blocks, np.bool_)
    for step, index, wire in _steps(resources, job, side, chunk, window.address + offset):
        with _staging(resources, job, side, step) as buffer, side.open(step, buffer) as destination:
            found = pipeline.run_kernel(resources, job, wire, destination, step.region, mode, threads)
            if job.stopped:
                raise TransferCancelledError("the transfer was stopped")
            wrong = claim.refutes(step.shaped(found), index) | job.mismatches(step, found)
            bad[index[0]] |= wrong
            side.write(job, step, buffer, found, wrong)
        parts.append(found.ravel())
    return Claim(np.concatenate(parts), bad)


def extents(slices: NDArray[np.void], side: str) -> tuple[Ints, Ints]:
    """The first byte of each row of a plan on the "src" or "dst" side, and one past its last."""
    reach = (slices["axes"]["count"] - 1) * slices["axes"][side]
    first = slices[side]
    return first + np.minimum(reach, 0).sum(axis=1), first + np.maximum(reach, 0).sum(axis=1) + slices["run"]


def run_slices(
    resources: Resources, plan: Plan, device: int | None, src: int = 0, dst: int = 0, stream: Any = None
) -> Parts:
    """Pack, unpack or digest slices of tensors. `src` or `dst` is the address of a window's slot."""
    if device is None:
        return resources.host.run(plan, src_base=src, dst_base=dst, threads=1)
    from blockmgr.transfer.backends.cuda import run_now

    return run_now(plan, device, src_base=src, dst_base=dst, stream=stream)


def _prepare(window: StagingWindow, layout: PhysicalLayout) -> int | None:
    """Returns how many threads copy a piece: all of them, where there is no wire or disk to leave the cores to."""
    window.show_to(layout.device)
    return None if window.shared and layout.kind is not Kind.DISK else 1


def _steps(resources: Resources, job: Job, side: Side, chunk: Chunk, address: int) -> list[tuple[Chunk, _Index, Image]]:
    """The chunk in steps that fit a disk's staging: each with its place in the chunk, and its image in the window.

    A block that does not fit goes alone, a few layers at a time, so the steps' digests join in the chunk's order.
    """
    geometry, staging, groups = on_wire(job.request.src.config, chunk.region), resources.staging.nbytes, [chunk.region]
    while (room := max(map(side.room, groups))) > staging and (depth := len(groups[0].layers)) > 1:
        groups = pipeline.layer_groups(chunk.region, -(-depth // 2))
    budget = min(pipeline.CHUNK_BYTES, staging // pipeline.DISK_WORKERS) if len(groups) == 1 else 0
    width, first = max(budget // room, 1) if room else chunk.blocks, chunk.rows.start
    steps = []
    for start in range(0, chunk.blocks, width):
        stop = min(start + width, chunk.blocks)
        wire = Image(geometry, np.arange(start, stop), address)
        for region in groups:
            index = slice(start, stop), within(region.layers, chunk.region.layers)
            steps.append((Chunk(slice(first + start, first + stop), region), index, wire))
    return steps


def _staging(resources: Resources, job: Job, side: Side, step: Chunk) -> AbstractContextManager[Buffer]:
    """A disk takes the engine's staging only while it is busy itself, never while a peer is waited for."""
    room = step.blocks * side.room(step.region)
    return resources.staging.lend(room, job.stop) if room else nullcontext(_NO_BUFFER)
