"""Pieces into a window and out of it. The one kernel converts the axis order and digests on the way.

A compressed piece is a stream (kernels/wire.py). It leaves from the start of the sender's slot and lands at the end of
the receiver's. So an end that the host kernel cannot address, a GPU or a disk, encodes or decodes it within the slot.
"""

from __future__ import annotations

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmgr import driver
from blockmgr.errors import FormatError, TransferCancelledError
from blockmgr.layouts.config import LayoutConfig
from blockmgr.layouts.geometry import Geometry, Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.layouts.storage import Kind
from blockmgr.transfer import pipeline
from blockmgr.transfer.backends.ucx.protocol import PackedClaim
from blockmgr.transfer.backends.ucx.transport.window import StagingWindow
from blockmgr.transfer.digests import same_parts
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.kernels.host import ONE_PAIR
from blockmgr.transfer.kernels.wire import WireCopy
from blockmgr.transfer.plan import BOX, Mode, Parts, Plan, plan_blocks
from blockmgr.transfer.region import Region, within
from blockmgr.transfer.resources import Resources
from blockmgr.transfer.sides import Image, Side
from blockmgr.transfer.staging import Buffer

_Index = tuple[slice, slice]  # Some blocks and layers of a chunk.

_LINE = 64
_ALL = slice(None), slice(None)
_NO_BUFFER = Buffer(np.zeros(0, np.uint8), 0)


class Claim(NamedTuple):
    """What one side says of some blocks: their digest parts, which may be empty, and which it knows to be wrong.

    A compressed piece has the sizes of its `notes`, and is shorter than its slot by the bytes that were `saved`.
    """

    parts: Parts
    bad: NDArray[np.bool_]
    notes: bytes = b""
    saved: int = 0

    def encode(self) -> PackedClaim:
        return self.parts.tobytes(), self.bad.tobytes(), self.notes, self.saved

    @classmethod
    def decode(cls, encoded: PackedClaim, room: int) -> Claim:
        if not 0 <= encoded[3] < room:
            raise FormatError(f"a peer says that it saved {encoded[3]:,} of a piece's {room:,} bytes")
        return cls(np.frombuffer(encoded[0], np.uint64), np.frombuffer(encoded[1], np.bool_), *encoded[2:])

    @classmethod
    def compressing(cls, copy: WireCopy, address: int, room: int, bad: NDArray[np.bool_]) -> Claim:
        """Run the copy into a stream in the slot at this address."""
        parts, nbytes, notes = copy.encode(address, room)
        return cls(parts, bad, notes, room - nbytes)

    def expand(self, copy: WireCopy, address: int, room: int) -> Parts:
        """Run the copy out of the stream in the slot at this address."""
        return copy.decode(address + self.saved, room - self.saved, self.notes)

    def refutes(self, parts: Parts, index: _Index = _ALL) -> NDArray[np.bool_]:
        """Which of these blocks are wrong, given the digests of what landed: [block, layer, head, 2]."""
        bad = self.bad[index[0]]
        if not len(self.parts):
            return bad
        claimed = self.parts.reshape(len(self.bad), -1, *parts.shape[2:])[index]
        if same_parts(claimed, parts):
            return bad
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


def pack(
    resources: Resources, job: Job, chunk: Chunk, window: StagingWindow, offset: int, digests: bool, compress: bool
) -> Claim:
    request, threads, address = job.request, _prepare(window, job.request.src), window.address + offset
    mode = Mode.COPY_AND_DIGEST if digests else Mode.COPY
    parts, bad, nbytes = [], np.zeros(chunk.blocks, np.bool_), piece_bytes(job, chunk)
    if compress and on_host(request.src.kind):
        plan = plan_blocks(request.src._geometry, on_wire(request.src.config, chunk.region), chunk.region, mode)
        copy = WireCopy(resources.host, plan, request.src_ids[chunk.rows], stop=job.stop)
        return Claim.compressing(copy, address, nbytes, bad)
    side = pipeline.side_of(request.src, request.src_ids, request.tags)
    for step, (rows, _), wire in _steps(resources, job, side, chunk, address):
        with _staging(resources, job, side, step) as buffer:
            found = pipeline.run_kernel(resources, job, side.read(step, buffer), wire, step.region, mode, threads)
            if digests and (unsealed := side.check(step, buffer, found)) is not None:
                bad[rows] |= unsealed
        parts.append(found.ravel())
    if not compress:
        return Claim(_joined(parts), bad)
    claim = Claim.compressing(_blocks_in_slot(resources, job, chunk, address), address, nbytes, bad)
    return claim._replace(parts=_joined(parts))


def unpack(
    resources: Resources, job: Job, side: Side, chunk: Chunk, window: StagingWindow, offset: int, claim: Claim
) -> tuple[Parts, NDArray[np.bool_]]:
    """Returns the digests of what landed, and which blocks are wrong. A disk does not seal those."""
    request, threads, address = job.request, _prepare(window, job.request.dst), window.address + offset
    mode = Mode.COPY_AND_DIGEST if len(claim.parts) or side.needs_digests else job.mode
    if claim.notes and on_host(request.dst.kind):
        plan = plan_blocks(on_wire(request.src.config, chunk.region), request.dst._geometry, chunk.region, mode)
        copy = WireCopy(resources.host, plan, request.dst_ids[chunk.rows], stop=job.stop)
        found = claim.expand(copy, address, piece_bytes(job, chunk))
        return found, claim.refutes(chunk.shaped(found)) | job.mismatches(chunk, found)
    if claim.notes:
        claim.expand(_blocks_in_slot(resources, job, chunk, address), address, piece_bytes(job, chunk))
    parts, bad = [], np.zeros(chunk.blocks, np.bool_)
    for step, index, wire in _steps(resources, job, side, chunk, address):
        with _staging(resources, job, side, step) as buffer, side.open(step, buffer) as destination:
            found = pipeline.run_kernel(resources, job, wire, destination, step.region, mode, threads)
            if job.stopped:
                raise TransferCancelledError("the transfer was stopped")
            wrong = claim.refutes(step.shaped(found), index) | job.mismatches(step, found)
            bad[index[0]] |= wrong
            side.write(job, step, buffer, found, wrong)
        parts.append(found.ravel())
    return _joined(parts), bad


def piece_bytes(job: Job, chunk: Chunk) -> int:
    return chunk.blocks * chunk.region.parts * job.request.src.config.part_bytes


def on_host(*kinds: Kind) -> bool:
    return Kind.DISK not in kinds and Kind.DEVICE not in kinds


def slot_places(slices: NDArray[np.void]) -> tuple[Ints, Ints, int]:
    """Where rows of a plan lie in a slot, each on a line and without gaps: their starts and strides, and its size."""
    counts = slices["axes"]["count"]
    reach = np.cumprod(counts[:, ::-1], axis=1)[:, ::-1] * slices["run"][:, None]
    sizes = -(-reach[:, 0] // _LINE) * _LINE
    return np.cumsum(sizes) - sizes, np.where(counts > 1, reach // counts, 0), int(sizes.sum())


def slices_in_slot(resources: Resources, slices: NDArray[np.void], address: int) -> WireCopy:
    """To encode or decode slices within the slot at this address."""
    runs = np.zeros(len(slices), BOX)
    runs["src"] = runs["dst"] = slot_places(slices)[0]
    runs["run"], runs["axes"]["count"] = slices["run"] * slices["axes"]["count"].prod(axis=1), 1
    return WireCopy(resources.host, Plan(runs, 0, Mode.COPY), base=address)


def extents(slices: NDArray[np.void], side: str) -> tuple[Ints, Ints]:
    """The first byte of each row of a plan on the "src" or "dst" side, and one past its last."""
    reach = (slices["axes"]["count"] - 1) * slices["axes"][side]
    first = slices[side]
    return first + np.minimum(reach, 0).sum(axis=1), first + np.maximum(reach, 0).sum(axis=1) + slices["run"]


def run_slices(
    resources: Resources,
    plan: Plan,
    device: int | None,
    window: StagingWindow | None = None,
    src: int = 0,
    dst: int = 0,
) -> Parts:
    """Pack, unpack or digest slices of tensors, after no stream. `src` or `dst` is the address of a window's slot."""
    if device is None:
        return resources.host.run(plan, src_base=src, dst_base=dst, threads=1)
    from blockmgr.transfer.backends.cuda.blocking import run_between
    from blockmgr.transfer.backends.cuda.launch import End

    reachable = window is not None and window.show_to(device)
    ends = [End(ONE_PAIR, slot, None, reachable) if slot else End(ONE_PAIR, 0, device) for slot in (src, dst)]
    return run_between(driver.active(), plan, ends[0], ends[1])


def _blocks_in_slot(resources: Resources, job: Job, chunk: Chunk, address: int) -> WireCopy:
    geometry = on_wire(job.request.src.config, chunk.region)
    plan = plan_blocks(geometry, geometry, chunk.region, Mode.COPY)
    return WireCopy(resources.host, plan, np.arange(chunk.blocks), address, job.stop)


def _joined(parts: list[Parts]) -> Parts:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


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
