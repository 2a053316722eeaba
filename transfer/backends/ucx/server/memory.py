"""The memory behind a lease, and the owner's work on one piece of it. All that a peer asks for is checked."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from blockmgr.driver import NO_STREAM
from blockmgr.errors import BlockIdError, ConfigError, LayoutError
from blockmgr.layouts import device as gpu
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.layouts.storage import Kind
from blockmgr.transfer import pipeline
from blockmgr.transfer.backends.ucx import packing
from blockmgr.transfer.backends.ucx.packing import Claim
from blockmgr.transfer.backends.ucx.protocol import (
    MAX_BATCH_BYTES,
    MAX_PIECE_PARTS,
    BlockSelection,
    CopyEnded,
    FetchPiece,
    PlacePiece,
    Selection,
)
from blockmgr.transfer.backends.ucx.transport.registration import HeldMemory, merged
from blockmgr.transfer.backends.ucx.transport.window import StagingWindow
from blockmgr.transfer.digests import BlockDigests
from blockmgr.transfer.job import Job
from blockmgr.transfer.kernels.wire import WireCopy
from blockmgr.transfer.plan import BOX, Mode, Plan
from blockmgr.transfer.region import Region
from blockmgr.transfer.request import Request
from blockmgr.transfer.resources import Resources
from blockmgr.transfer.route import Route
from blockmgr.transfer.sides import Image, Side

_SERVING = Route((), "a peer asked")


@dataclass(frozen=True)
class Notice:
    """A peer's copy has ended, and touches these blocks of ours no more.

    `peer` is the `peers.name` of the engine that copied. `blocks` are our block ids, in the copy's order. `written` is
    true for a push and false for a read. `digests` has one digest a block, fit for `expect=`; it is empty after
    `verify=False`, after a failure, and where the digests would take over 32 MiB. `error` is None, or says what failed.
    """

    peer: str
    blocks: list[int]
    written: bool
    digests: BlockDigests
    error: str | None


@dataclass(frozen=True, eq=False)
class SharedBlocks:
    """Keeps a layout alive for peers. `allowed` is sorted, or None for all blocks. Pieces are worked on by workers."""

    resources: Resources
    layout: PhysicalLayout
    allowed: Ints | None
    writable: bool
    on_transfer: Callable[[Notice], object] | None

    @property
    def kind(self) -> Kind:
        return self.layout.kind

    def check_usable(self) -> None:
        self.layout._check_usable()

    def expose(self, wanted: Selection) -> HeldMemory | None:
        self.select(wanted)
        return None if self.kind is Kind.DISK else HeldMemory.of(self.layout)

    def pack(self, fetch: FetchPiece, window: StagingWindow) -> Claim:
        with self._piece(fetch.selection, fetch.slot.nbytes) as job:
            return packing.pack(
                self.resources, job, job.whole, window, fetch.slot.offset, fetch.digests, fetch.compress
            )

    def place(self, place: PlacePiece, window: StagingWindow, begun: dict[bytes, Side]) -> bytes:
        """`begun` has the blocks that reach a disk in several pieces, until the last."""
        if not self.writable:
            raise ConfigError("this export is read-only; its owner can share it with writable=True")
        with self._piece(place.selection, place.slot.nbytes) as job:
            chunk, claim = job.whole, Claim.decode(place.claim, place.slot.nbytes)
            side = pipeline.side_of(self.layout, job.request.dst_ids, job.request.tags)
            if place.whole is not None:
                job, side = Job(self.select(whole := place.whole[1]), _SERVING), begun.setdefault(whole.ids, side)
            return packing.unpack(self.resources, job, side, chunk, window, place.slot.offset, claim)[1].tobytes()

    def digest(self, selection: Selection) -> bytes:
        with self._piece(selection) as job:
            if self.kind is Kind.DISK:
                raise LayoutError("blocks on disk are digested as they are fetched")
            image, region = Image.of(self.layout, job.request.src_ids), job.whole.region
            return pipeline.run_kernel(self.resources, job, image, image, region, Mode.DIGEST, threads=1).tobytes()

    def notice(self, peer: str, ended: CopyEnded) -> Notice:
        request = self.select(ended.selection)
        layers, heads = request.region
        parts = np.frombuffer(ended.parts, np.uint64).reshape(-1, len(layers), len(heads), 2)
        return Notice(peer, request.src_ids.tolist(), ended.written, BlockDigests(parts, request.region), ended.error)

    def select(self, selection: Selection) -> Request:
        if not isinstance(selection, BlockSelection):
            raise ConfigError("this export holds blocks, not tensors")
        layout, ids = self.layout, np.frombuffer(selection.ids, np.int64)
        region = Region(range(*selection.layers), range(*selection.heads))
        if not Region.of(layout.config).covers(region) or not region.parts:
            raise LayoutError(f"the export holds {Region.of(layout.config)}, not {region}")
        outside = (ids < 0) | (ids >= layout.config.num_blocks)
        if (allowed := self.allowed) is not None:
            outside |= np.searchsorted(allowed, ids, "right") == np.searchsorted(allowed, ids, "left")
        if outside.any():
            raise BlockIdError(f"block {ids[outside][0]} is not among those that were exported or leased")
        tags = None if selection.tags is None else np.frombuffer(selection.tags, np.uint64).reshape(len(ids), 2)
        return Request(layout, ids, layout, ids, region, verify=False, stream=NO_STREAM, tags=tags)

    @contextlib.contextmanager
    def _piece(self, selection: Selection, nbytes: int | None = None) -> Iterator[Job]:
        request = self.select(selection)
        if nbytes not in (None, request.nbytes):
            raise LayoutError(
                f"these blocks have {request.nbytes:,} bytes, not {nbytes:,}; the blob is not this export's"
            )
        _check_size(request.nbytes, (len(request.src_ids) - 1) * request.region.parts)
        job = Job(request, _SERVING)
        job.hold()
        try:
            if self.layout.device is not None:
                self.resources.cuda.begin(job)
            yield job
        finally:
            if self.layout.device is not None:  # The CUDA backend frees a job's events when it ends.
                job.completion.cancel()
                job.let_go()


class SharedTensors:
    """Keeps tensors alive for peers to read slices of. Pieces are worked on by workers."""

    def __init__(self, resources: Resources, tensors: Iterable[Tensor]) -> None:
        self._resources = resources
        self._tensors = [tensor.detach() for tensor in tensors if tensor.numel()]
        if len(devices := {gpu.device_of(tensor) for tensor in self._tensors}) > 1:
            raise LayoutError("the tensors are on several devices; share those of each on their own")
        self._device = next(iter(devices), None)
        self.kind = Kind.SYSTEM if self._device is None else Kind.DEVICE
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        starts = np.array(self._addresses, np.int64)
        self.starts, self.ends = merged(starts, starts + np.array(list(map(_reach, self._tensors)), np.int64))

    @property
    def place(self) -> tuple[int | None, bytes, bytes]:
        return self._device, self.starts.tobytes(), self.ends.tobytes()

    @property
    def moved(self) -> bool:
        return list(map(Tensor.data_ptr, self._tensors)) != self._addresses

    def check_usable(self) -> None:
        if self.moved:
            raise LayoutError("a tensor's memory was moved or freed, as by share_memory_ or resize_; share it again")

    @property
    def holder(self) -> HeldMemory:
        return HeldMemory(self, lambda: (self.starts, self.ends), self._device)

    def expose(self, wanted: Selection) -> HeldMemory:
        if not isinstance(wanted, bytes):
            raise ConfigError("this export holds tensors, not blocks")
        self._check_inside(*np.frombuffer(wanted, np.int64).reshape(2, -1))
        return self.holder

    def pack(self, fetch: FetchPiece, window: StagingWindow) -> Claim:
        address, room, bad = window.address + fetch.slot.offset, fetch.slot.nbytes, np.zeros(0, np.bool_)
        plan = self._plan(fetch.selection, Mode.COPY_AND_DIGEST if fetch.digests else Mode.COPY, room)
        if fetch.compress and self._device is None:
            return Claim.compressing(WireCopy(self._resources.host, plan), address, room, bad)
        parts = packing.run_slices(self._resources, plan, self._device, window, dst=address)
        if not fetch.compress:
            return Claim(parts, bad)
        claim = Claim.compressing(packing.slices_in_slot(self._resources, plan.boxes, address), address, room, bad)
        return claim._replace(parts=parts)

    def digest(self, selection: Selection) -> bytes:
        return packing.run_slices(self._resources, self._plan(selection, Mode.DIGEST), self._device).tobytes()

    def _check_inside(self, starts: Ints, ends: Ints) -> None:
        span = np.searchsorted(self.starts, starts, "right") - 1
        if (span < 0).any() or (ends > self.ends[span]).any():
            raise ConfigError("a slice lies outside the shared tensors; plan it from this export's addresses")

    def _plan(self, selection: Selection, mode: Mode, room: int | None = None) -> Plan:
        if not isinstance(selection, bytes):
            raise ConfigError("this export holds tensors, not blocks")
        slices = np.frombuffer(selection, BOX).copy()
        slices["part"], slices["axes"]["part"] = np.arange(len(slices)), 0
        if not len(slices) or min(slices["axes"]["count"].min(), slices["run"].min()) < 1:
            raise ConfigError("a slice is empty")
        _check_size(slices["axes"]["count"].prod(axis=1, dtype=np.float64) @ slices["run"], len(slices))
        self._check_inside(*packing.extents(slices, "src"))
        if room is None:
            slices["dst"], slices["axes"]["dst"] = slices["src"], slices["axes"]["src"]
        else:
            slices["dst"], slices["axes"]["dst"], nbytes = packing.slot_places(slices)
            if nbytes != room:
                raise ConfigError(f"these slices take {nbytes:,} bytes, and their slot has {room:,}")
        return Plan(slices, len(slices), mode)


SharedMemory = SharedBlocks | SharedTensors


def _check_size(nbytes: float, parts: int) -> None:
    if nbytes > MAX_BATCH_BYTES or parts > MAX_PIECE_PARTS:
        raise ConfigError(f"a piece is over the limit of {MAX_BATCH_BYTES:,} bytes or {MAX_PIECE_PARTS:,} digests")


def _reach(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
