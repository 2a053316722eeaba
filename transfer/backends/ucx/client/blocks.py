"""A copy of blocks with a remote end, piece by piece: a read, a push, or a relay between two peers."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import BlockIdError, CapacityError, ConfigError
from blockmgr.layouts.geometry import Geometry, Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.layouts.storage import Kind
from blockmgr.runtime.forks import cached_property
from blockmgr.runtime.rpc import MAX_MESSAGE_BYTES
from blockmgr.transfer import pipeline
from blockmgr.transfer.backends.registry import Hop
from blockmgr.transfer.backends.ucx import packing, protocol
from blockmgr.transfer.backends.ucx.blob import Offer
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.client.peer import Peer
from blockmgr.transfer.backends.ucx.client.reader import PIECES_IN_FLIGHT, Piece, RemoteReader
from blockmgr.transfer.backends.ucx.client.scope import CancelScope, failing
from blockmgr.transfer.backends.ucx.client.windows import LentSlot
from blockmgr.transfer.backends.ucx.packing import Claim, on_host
from blockmgr.transfer.backends.ucx.protocol import MAX_BLOCKS, MAX_PIECE_PARTS, PART_BYTES, BlockSelection
from blockmgr.transfer.backends.ucx.transport.context import PeerContext
from blockmgr.transfer.backends.ucx.transport.registration import BlockRuns, HeldMemory
from blockmgr.transfer.backends.ucx.transport.window import MAX_NETWORK_WINDOW_BYTES
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.kernels.host import ONE_PAIR
from blockmgr.transfer.plan import Mode, Parts, plan_blocks
from blockmgr.transfer.region import Region
from blockmgr.transfer.route import Route
from blockmgr.transfer.sides import Image

_SHORTEST_RUN = 256  # Shorter ones are not worth spelling out to see whether they merge.
_MIN_PIECE_BYTES = 4 << 20  # Each piece costs both sides about as long as copying this much.


@dataclass(frozen=True, eq=False)
class RemoteStorage:
    """A layout that a peer offered. `copies` has the tasks that run on it, and belongs to the loop's thread."""

    peer: Peer
    offer: Offer
    copies: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    kind: Kind = Kind.REMOTE
    backend: str = "UCX"

    @property
    def note(self) -> str:
        return f"the {self.offer.kind} layout of the peer at {self.peer.endpoint}"


class _BlockPiece(Piece):
    """A chunk of a job, selected at its source. Any thread may use it."""

    def __init__(self, job: Job, chunk: Chunk) -> None:
        self.chunk, self._request = chunk, (request := job.request)
        self.selection = _selection(job, request.src_ids, chunk)
        self.nbytes = packing.piece_bytes(job, chunk)
        self._planned = request.src._geometry, request.dst._geometry, chunk.region

    @cached_property
    def run_bytes(self) -> float:
        return _run_bytes(*self._planned)

    @cached_property
    def runs(self) -> BlockRuns:
        request, rows, runs = self._request, self.chunk.rows, _block_runs(*self._planned)
        assert runs is not None
        return runs._replace(src_ids=request.src_ids[rows], dst_ids=request.dst_ids[rows])


class RemoteCopy:
    """Owns one job with a remote end. It is made on the caller's thread, and then runs on the loop's."""

    def __init__(self, context: PeerContext, job: Job, memories: Mapping[PhysicalLayout, int]) -> None:
        self._context, self._job, self._request = context, job, (request := job.request)
        self._src, self._dst = (
            layout._storage if isinstance(layout._storage, RemoteStorage) else None
            for layout in (request.src, request.dst)
        )
        self._ends = list(filter(None, (self._src, self._dst)))
        self._connections: list[ClientConnection] = []
        self._to_disk = (request.dst.kind if self._dst is None else self._dst.offer.kind) is Kind.DISK
        request.by_layer = request.by_layer and not self._to_disk  # A file's layers are sealed together.
        # Damage must not be sealed on a disk as if it were right, even where the caller asked for no checks.
        self._digests = request.verify or self._to_disk
        self._ticket: int | None = None
        self._sent: dict[int, dict[int, Parts]] = {}
        self._refuse_misuse(memories.get(request.dst if self._dst is None else request.src))

    def _refuse_misuse(self, local_memory: int | None) -> None:
        src, dst, request = self._src, self._dst, self._request
        if any(end.peer.context is not self._context for end in self._ends):
            raise ConfigError("a remote layout belongs to the engine that attached it; attach the blob here too")
        if dst is not None and not dst.offer.writable:
            raise ConfigError("the destination is read-only; its owner can share it with writable=True")
        if len(request.src_ids) > MAX_BLOCKS:
            raise BlockIdError(f"a copy with a peer moves up to {MAX_BLOCKS:,} blocks; split it")
        ours = self._context.transport.name, local_memory  # An engine can attach its own export.
        one, other = (ours if end is None else (end.peer.name, end.offer.memory) for end in (src, dst))
        if one == other and len(both := np.intersect1d(request.src_ids, request.dst_ids)):
            raise BlockIdError(f"block {both[0]} is both a source and a destination; copy through other blocks")

    async def run(self) -> None:
        for end in self._ends:
            end.copies.add(task := asyncio.current_task())
            if end.offer.notices:
                end.peer.owed.add(task)
        self._scope = scope = CancelScope(self._context.loop, self._job)
        with failing(self._job):
            async with contextlib.AsyncExitStack() as transfers:
                self._connections = [end.peer.connection() for end in self._ends]
                for connection in self._connections:
                    await transfers.enter_async_context(connection.transfer(scope))
                await self._move()
        if self._ticket is not None:
            self._connections[-1].send(protocol.DropTicket(self._ticket))
        if any(end.offer.notices for end in self._ends):
            await self._send_notices()

    async def _move(self) -> None:
        job, source, windows = self._job, self._connections[0], [each.windows for each in self._connections]
        if self._dst is None:
            return await BlockReader(source, self._scope, job, self._ends[0].offer, self._digests).run()
        in_memory = windows[0].shared and self._src is None and on_host(job.request.src.kind, self._dst.offer.kind)
        pieces, width = _pieces(job, min(window.nbytes for window in windows), in_memory=in_memory)
        await self._scope.each(pieces, width, self._push if self._src is None else self._relay)

    async def _push(self, piece: _BlockPiece) -> None:
        @self._scope.touching()
        def fill(slot: LentSlot) -> Claim:
            window, offset, how = slot.pair.window, slot.place.offset, (self._digests, self._connections[0].compresses)
            return packing.pack(self._context.resources, self._job, piece.chunk, window, offset, *how)

        await self._send(piece, self._request.src.kind, fill)

    async def _relay(self, piece: _BlockPiece) -> None:
        # A copy of our own in between, so that neither peer can tie up the other's window.
        async with (source := self._connections[0]).windows.slot(self._scope, piece.nbytes) as slot:
            claim = await piece.fetch(source, slot, self._ends[0].offer.export, self._digests)
            arrived = slot.buffer.array[claim.saved : piece.nbytes]
            parked = await self._context.loop.on(self._context.workers(), arrived.copy)

        def fill(slot: LentSlot) -> Claim:
            start = claim.saved if slot.pair.window.shared else 0  # No WRITE takes it to the end of a shared slot.
            slot.buffer.array[start : start + len(parked)] = parked
            return claim

        await self._send(piece, Kind.SYSTEM, fill)

    async def _send(self, piece: _BlockPiece, kind: Kind, fill: Callable[[LentSlot], Claim]) -> None:
        """The owner digests what it places, and compares that with the source's digests."""
        job, request, connection, chunk = self._job, self._request, self._connections[-1], piece.chunk
        async with connection.windows.slot(self._scope, piece.nbytes) as slot:
            _say(job, f"{' and '.join(each.packing for each in self._connections)}, packed")
            with connection.in_ucx(self._scope):
                workers = self._context.workers(kind)
                claim = await slot.pair.write(slot.place.offset, piece.nbytes, workers, partial(fill, slot))
            bad, whole = claim.bad | job.mismatches(chunk, claim.parts), None
            if self._to_disk and chunk.region != request.region:
                self._ticket = self._ticket or next(connection.tickets)
                whole = self._ticket, _selection(job, request.dst_ids, Chunk(chunk.rows, request.region))
                bad |= self._wrong_once_whole(chunk, claim.parts)
            lease, selection = self._ends[-1].offer.export, _selection(job, request.dst_ids, chunk)
            with self._scope.touching():
                place = protocol.PlacePiece(lease, selection, slot.place, claim._replace(bad=bad).encode(), whole)
                job.deliver(chunk, claim.parts, np.frombuffer(await connection.call(place), np.bool_))

    def _wrong_once_whole(self, chunk: Chunk, parts: Parts) -> NDArray[np.bool_]:
        """A plain `expect` can be compared only with a block's last piece, which then keeps it from being sealed."""
        region, pieces = self._request.region, self._sent.setdefault(chunk.rows.start, {})
        pieces[chunk.region.layers.start] = chunk.shaped(parts)
        joined = np.concatenate([pieces[first] for first in sorted(pieces)], axis=1)
        if joined.shape[1] < len(region.layers):
            return np.zeros(chunk.blocks, np.bool_)
        return self._job.mismatches(Chunk(chunk.rows, region), joined)

    async def _send_notices(self) -> None:
        job, completion, released = self._job, self._job.completion, asyncio.Event()
        completion.when(lambda: completion.released, lambda: self._context.loop.soon(released.set))
        await released.wait()
        parts = b"" if completion.result is None else completion.result.digests._parts.tobytes()
        parts = parts if len(parts) < MAX_MESSAGE_BYTES // 2 else b""
        error = None if completion.error is None else f"{type(completion.error).__name__}: {completion.error}"
        for index, (end, connection) in enumerate(zip(self._ends, self._connections, strict=False)):
            if end.offer.notices:
                written = index == 1 or self._src is None
                selection = _selection(job, job.request.dst_ids if written else job.request.src_ids, job.whole)
                connection.send(protocol.CopyEnded(end.offer.export, selection, written, parts, error))


class BlockReader(RemoteReader[_BlockPiece]):
    """Reads a job's blocks, and delivers them to it."""

    def __init__(self, connection: ClientConnection, scope: CancelScope, job: Job, offer: Offer, digests: bool) -> None:
        self._job, self._request = job, (request := job.request)
        super().__init__(connection, scope, offer.export, offer.kind, request.dst.kind)
        self.verifies, self.asks_owner = request.verify, request.verify and request.expect is None
        self.owner_digests, self.in_order, self.destination = digests, request.by_layer, HeldMemory.of(request.dst)
        self._side = pipeline.side_of(request.dst, request.dst_ids, request.tags)

    @property
    def run_bytes(self) -> list[float]:
        request = self._request
        return [_run_bytes(request.src._geometry, request.dst._geometry, request.region)]

    @property
    def wanted(self) -> BlockSelection:
        return _selection(self._job, self._request.src_ids, self._job.whole)

    def pieces(self) -> tuple[list[_BlockPiece], int]:
        windows = self.connection.windows
        return _pieces(self._job, windows.nbytes, in_memory=windows.shared and on_host(*self.kinds))

    def batches(self) -> tuple[list[_BlockPiece], int]:
        request = self._request
        target, width = self.batching(0 if request.background else request.nbytes)
        block = request.nbytes // len(request.src_ids)
        if len(request.region.heads) * request.src.config.part_bytes <= protocol.MAX_BATCH_BYTES:
            batches = _cut(self._job, protocol.MAX_BATCH_BYTES, target + block - 1)
            # Some layers alone can have shorter runs than all of them, and would then have to fit the window.
            if all(batch.run_bytes >= self.shortest_run for batch in batches):
                return batches, 2 if request.background else width
        return self.pieces()

    def await_stream(self) -> None:
        self.context.resources.cuda.wait_for_producer(self._job)

    def unpack(self, piece: _BlockPiece, slot: LentSlot, claim: Claim) -> None:
        job, chunk, window, offset = self._job, piece.chunk, slot.pair.window, slot.place.offset
        _say(job, f"{self.connection.packing}, packed")
        job.deliver(chunk, *packing.unpack(self.context.resources, job, self._side, chunk, window, offset, claim))

    def digest(self, piece: _BlockPiece) -> Parts:
        image, region = Image.of(self._request.dst, self._request.dst_ids[piece.chunk.rows]), piece.chunk.region
        return pipeline.run_kernel(self.context.resources, self._job, image, image, region, Mode.DIGEST, 1)

    def confirm(self, piece: _BlockPiece, parts: Parts, claimed: Parts) -> None:
        job, chunk = self._job, piece.chunk
        _say(job, f"{self.way}, read in place in runs of {piece.run_bytes:,.0f} bytes", (Hop.UCX_FETCH,))
        job.deliver(chunk, parts, Claim(claimed, np.zeros(chunk.blocks, np.bool_)).refutes(chunk.shaped(parts)))


def _say(job: Job, how: str, hops: tuple[Hop, ...] | None = None) -> None:
    job.route = Route(hops or job.route.hops, f"{job.route.why.partition(', over ')[0]}, over {how}")


def _selection(job: Job, ids: Ints, chunk: Chunk) -> BlockSelection:
    (layers, heads), tags = chunk.region, job.request.tags
    bounds = (layers.start, layers.stop), (heads.start, heads.stop)
    return BlockSelection(ids[chunk.rows].tobytes(), *bounds, None if tags is None else tags[chunk.rows].tobytes())


def _pieces(job: Job, window: int, *, in_memory: bool) -> tuple[list[_BlockPiece], int]:
    """Pieces overlap packing with a wire, a disk or a GPU. With none of those, the fewest pieces are fastest."""
    request = job.request
    if (layer := len(request.region.heads) * request.src.config.part_bytes) > window:
        raise CapacityError(
            f"one layer of a block has {layer:,} bytes, and a connection stages {window:,}; "
            "raise staging_bytes up to 64 MiB, or use smaller blocks"
        )
    if in_memory and not request.background:
        width, target = 2, window // 2
    else:
        width, largest = 2 if request.background else PIECES_IN_FLIGHT, min(window, MAX_NETWORK_WINDOW_BYTES)
        target = min(max(request.nbytes, PIECES_IN_FLIGHT * _MIN_PIECE_BYTES), largest) // PIECES_IN_FLIGHT
    return _cut(job, window, target), width


def _cut(job: Job, limit: int, target: int) -> list[_BlockPiece]:
    part = max(job.request.src.config.part_bytes, PART_BYTES)
    chunks = pipeline.chunks(job, lambda region: region.parts * part, limit, min(target, MAX_PIECE_PARTS * part), 1)
    return [_BlockPiece(job, chunk) for chunk in chunks]


@lru_cache(maxsize=1024)
def _run_bytes(src: Geometry, dst: Geometry, region: Region) -> float:
    return 0 if (runs := _block_runs(src, dst, region)) is None else runs.nbytes / len(runs.first.nbytes)


@lru_cache(maxsize=1024)
def _block_runs(src: Geometry, dst: Geometry, region: Region) -> BlockRuns | None:
    """None if they are too short to list, or if layers touch in one block by chance and not in the next."""
    plan = plan_blocks(src, dst, region, Mode.COPY)
    if plan.nbytes < _SHORTEST_RUN * plan.num_runs:
        return None
    first, second = (plan.runs(ids, ids) for ids in (ONE_PAIR, ONE_PAIR + 1))
    if not np.array_equal(first.nbytes, second.nbytes):
        return None
    return BlockRuns(first, second.src - first.src, second.dst - first.dst)
