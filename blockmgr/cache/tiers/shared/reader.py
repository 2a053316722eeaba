"""Loads from the store: objects are read into staging, and unpacked, digested and checked on their way out of it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from blockmgr.cache.tasks import TaskOptions
from blockmgr.cache.tiers.base import Blocks
from blockmgr.cache.tiers.shared.client import StoreClient, path_of
from blockmgr.cache.tiers.shared.names import ObjectName
from blockmgr.cache.tiers.shared.objects import SlotFormat, SlotSource, slot_format
from blockmgr.errors import FormatError, TransferError
from blockmgr.layouts.file import ALIGNMENT, round_up
from blockmgr.layouts.framing import HEADER_BYTES
from blockmgr.runtime.handle import TransferHandle
from blockmgr.runtime.threads import WorkerPool
from blockmgr.transfer.backends.registry import Hop
from blockmgr.transfer.job import Chunk, Job, TransferResult
from blockmgr.transfer.pipeline import run_kernel
from blockmgr.transfer.plan import Mode, Parts
from blockmgr.transfer.region import Region
from blockmgr.transfer.request import Request
from blockmgr.transfer.resources import Resources
from blockmgr.transfer.route import Route
from blockmgr.transfer.sides import Image

_STAGING_SHARE = 4  # Reads take a quarter at most, so a store that hangs leaves the other tiers theirs.
_MIN_PIECE_BYTES, _MAX_PIECE_BYTES = 1 << 20, 16 << 20


class Wanted(NamedTuple):
    """The blocks at some `places` of a run, with their `keys` and objects. The first goes to the `row` of a copy."""

    row: int
    run: str
    places: range
    keys: list[bytes]
    objects: tuple[ObjectName, ...]

    def target(self, job: Job) -> Image:
        return Image.of(job.request.dst, job.request.dst_ids[self.row : self.row + len(self.keys)])

    def cut(self, blocks: int) -> list[Wanted]:
        return [
            Wanted(self.row + at, self.run, self.places[at : at + blocks], self.keys[at : at + blocks], self.objects)
            for at in range(0, len(self.places), blocks)
        ]


class _Load(Job):
    """A job whose readers may hang in a file system, between two of their writes to its destination."""

    def __init__(self, request: Request, route: Route) -> None:
        super().__init__(request, route)
        self.touching = ctypes.c_int64()

    def is_idle(self) -> bool:
        return self.is_only_reading() and not self.touching.value


class ObjectReader:
    """Owns the threads that read a store. Any thread may `start` a copy.

    A read can only write staging. So one that hangs keeps no engine's block, once its copy has been stopped.
    `damaged` is told of each object that must go, with the number of blocks that did not verify.
    """

    def __init__(self, client: StoreClient, resources: Resources, damaged: Callable[[str, int], object]) -> None:
        self.workers = WorkerPool("shared-read", client.readers)
        self._client, self._resources, self._damaged = client, resources, damaged
        self._staging_bytes = resources.staging.nbytes // (_STAGING_SHARE * client.readers)  # For each worker.

    def start(self, wanted: list[Wanted], into: Blocks, options: TaskOptions) -> TransferHandle[TransferResult]:
        """A copy like the transfer engine's. Blocks that are gone or corrupt end it with IntegrityError."""
        layout, ids, resources = into.layout, np.array(into.ids, np.int64), self._resources
        layout._check_usable()
        region, on_gpu = Region.of(layout.config), layout.device is not None
        request = Request(layout, ids, layout, ids, region, stream=options.stream, background=options.background)
        job = _Load(request, Route((Hop.CUDA_COPY if on_gpu else Hop.HOST_COPY,), f"from {self._client.url}"))
        handle = TransferHandle(job.completion)
        resources.admit(job, max(options.remaining, 0) + 1)  # The chain's deadline comes first.
        if on_gpu:
            job.run(resources.cuda.begin, job)
        if into.on_copy is not None:
            into.on_copy((into.ids, region, handle))
        job.run(resources.release_if_stuck, job, job.is_idle)
        share = max(request.nbytes // self.workers.width, _MIN_PIECE_BYTES)
        pieces = [piece for each in wanted for piece in each.cut(self._piece_blocks(job, each.objects, share))][::-1]
        # A copy has only a few turns in the queue at a time, so that a small one need not wait for all of a large one.
        for _ in range(min(self.workers.width, len(pieces))):
            job.run(self.workers.submit, partial(self._take_turn, job, pieces))
        return handle

    def _piece_blocks(self, job: Job, objects: tuple[ObjectName, ...], share: int) -> int:
        """A piece is one turn of a worker. Unless it is streamed to host memory, all of it must fit into staging."""
        on_gpu, size = job.request.dst.device is not None, min(share, _MAX_PIECE_BYTES)
        if on_gpu or not all(self._streams(job, name) for name in objects):
            size = min(size, self._staging_bytes // (1 + on_gpu))
        return max(size // max(self._format(job, name).size for name in objects), 1)

    def _streams(self, job: Job, name: ObjectName) -> bool:
        """Whether C reads the object itself, a few slots at a time, and unpacks them while they are in the cache."""
        return bool(self._client.step_bytes) and job.request.region.meet(name.region) == name.region

    def _take_turn(self, job: _Load, pieces: list[Wanted]) -> None:
        try:
            piece = pieces.pop()
        except IndexError:
            return
        try:
            if not job.stopped:
                self._read(job, piece)
                self.workers.submit(partial(self._take_turn, job, pieces))
        except Exception as error:
            job.fail(error)

    def _read(self, job: _Load, piece: Wanted) -> None:
        region, count = job.request.region, len(piece.places)
        parts, bad = np.zeros((count, len(region.layers), len(region.heads), 2), np.uint64), np.zeros(count, np.bool_)
        for name in piece.objects:
            path, shared = path_of(piece.run, str(name)), region.meet(name.region)
            try:
                found = self._read_object(job, piece, name, path, shared)
            except FormatError:
                found = None
                self._damaged(path, count)
            if found is None:
                bad[:] = True
                break
            parts[(slice(None), *shared.within(region))], wrong = found
            if 1 in wrong:
                bad |= np.frombuffer(wrong, np.bool_)
                self._damaged(path, wrong.count(1))
        job.run(job.deliver, Chunk(slice(piece.row, piece.row + count), region), parts.ravel(), bad)

    def _read_object(
        self, job: _Load, piece: Wanted, name: ObjectName, path: str, region: Region
    ) -> tuple[Parts, bytearray] | None:
        """None if it is gone."""
        slots, first, count = self._format(job, name), piece.places.start - name.first, len(piece.places)
        ranges, offset = slots.ranges(range(first, first + count), region), HEADER_BYTES + first * slots.size
        size = nbytes = ranges[-1][1] - ranges[0][0]
        if streams := self._streams(job, name):
            step = max(min(self._client.step_bytes, self._staging_bytes) // slots.size, 1) * slots.size
            size = min(round_up(step, ALIGNMENT) + ALIGNMENT, nbytes)
        layout = job.request.dst
        plain = None if layout.device is None else slot_format(layout.config, region, False)
        with self._resources.staging.lend(size + (count * plain.size if plain else 0), job.stop) as buffer:
            # Only the host can unpack, so blocks for a GPU pass through plain slots.
            spare = Image(plain.geometry, np.arange(count), buffer.address + size) if plain else None
            copy = partial(self._unpack, job, piece, slots, region, spare)
            source = SlotSource(buffer.address, -1, offset, size, ctypes.addressof(job.touching))
            if streams:
                found = self._client.opened(path, nbytes, lambda fd: copy(source._replace(fd=fd)))
            else:
                there = self._client.read(path, ranges, buffer.array)
                found = copy(source._replace(address=buffer.address + offset - ranges[0][0])) if there else None
            if found is not None and spare is not None:
                job.run(self._send_to_gpu, job, piece, region, spare, found[0])
            return found

    def _unpack(
        self, job: _Load, piece: Wanted, slots: SlotFormat, region: Region, spare: Image | None, source: SlotSource
    ) -> tuple[Parts, bytearray] | None:
        if not job.hold():
            return None
        try:
            kernel, into = self._resources.host, spare or piece.target(job)
            with job.reading():
                return slots.copy_out(kernel, source, piece.keys, into, region, job.stop, job.request.nbytes)
        finally:
            job.let_go()

    def _send_to_gpu(self, job: _Load, piece: Wanted, region: Region, spare: Image, parts: Parts) -> None:
        """It waits for the caller's stream, so it must not run within a call of the store, which has a deadline."""
        landed = run_kernel(self._resources, job, spare, piece.target(job), region, Mode.COPY_AND_DIGEST)
        if not np.array_equal(landed.ravel(), parts.ravel()):
            raise TransferError("blocks changed on their way from staging to the GPU")

    @staticmethod
    def _format(job: Job, name: ObjectName) -> SlotFormat:
        return slot_format(job.request.dst.config, name.region, name.packed)
