"""A copy with a remote end, piece by piece: fetch, read in place, push, or relay between two peers."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import BlockIdError, CapacityError, ConfigError, TransferCancelledError
from blockmgr.layouts.geometry import Geometry, Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.layouts.storage import Kind
from blockmgr.transfer import pipeline
from blockmgr.transfer.backends.registry import Hop
from blockmgr.transfer.backends.ucx import shuttle
from blockmgr.transfer.backends.ucx.blob import Offer
from blockmgr.transfer.backends.ucx.channel import MAX_MESSAGE_BYTES
from blockmgr.transfer.backends.ucx.fabric import Memory
from blockmgr.transfer.backends.ucx.link import PIECES_IN_FLIGHT, Link
from blockmgr.transfer.backends.ucx.loop import Crew, typed
from blockmgr.transfer.backends.ucx.node import Node, merged
from blockmgr.transfer.backends.ucx.peer import Peer
from blockmgr.transfer.backends.ucx.shuttle import Claim
from blockmgr.transfer.backends.ucx.window import MAX_NETWORK_WINDOW_BYTES
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.kernels.host import ONE_PAIR
from blockmgr.transfer.plan import Mode, Parts, plan_blocks
from blockmgr.transfer.region import Region
from blockmgr.transfer.route import Route
from blockmgr.transfer.sides import MemorySide

_SHORTEST_RUN = 256  # Shorter ones are not worth spelling out to see whether they merge.
_PART_BYTES = 16
_MIN_PIECE_BYTES = 4 << 20  # Each piece costs both sides about as long as copying this much.


@dataclass(frozen=True, eq=False)
class RemoteStorage:
    peer: Peer
    offer: Offer
    transfers: set[asyncio.Task[Any] | None] = field(default_factory=set)
    kind: Kind = Kind.REMOTE
    backend: str = "UCX"

    @property
    def note(self) -> str:
        return f"the {self.offer.kind} layout of the peer at {self.peer.endpoint}"


class RemoteCopy:
    """The job is held only while blocks are touched, so waiting for a peer never delays their release."""

    def __init__(self, node: Node, job: Job, memories: Mapping[PhysicalLayout, int]) -> None:
        self._node, self._job, self._request = node, job, job.request
        self._crew = Crew(node.loop, job.abort)
        self._links: list[tuple[RemoteStorage, Link]] = []
        request = job.request
        self._src, self._dst = (
            layout._storage if isinstance(layout._storage, RemoteStorage) else None
            for layout in (request.src, request.dst)
        )
        local, ids = (request.dst, request.dst_ids) if self._dst is None else (request.src, request.src_ids)
        self._local, self._side = local, pipeline.side_of(local, ids, request.tags)
        self._lane = node.lane(local.kind)
        self._to_disk = (request.dst.kind if self._dst is None else self._dst.offer.kind) is Kind.DISK
        request.by_layer = request.by_layer and not self._to_disk  # A file's layers are sealed together.
        # Damage must not be sealed on a disk as if it were right, even where the caller asked for no checks.
        self._digests = request.verify or self._to_disk
        self._ticket: int | None = None
        self._sent: dict[int, dict[int, Parts]] = {}
        self._asks_owner = request.verify and request.expect is None
        self._refuse_misuse(memories.get(local))

    def _refuse_misuse(self, local_memory: int | None) -> None:
        src, dst, request = self._src, self._dst, self._request
        for storage in filter(None, (src, dst)):
            if storage.peer.node is not self._node:
                raise ConfigError("a remote layout belongs to the engine that attached it; attach the blob here too")
        if dst is not None and not dst.offer.writable:
            raise ConfigError("the destination is read-only; its owner can share it with writable=True")
        ours = self._node.fabric.name, local_memory  # An engine can attach its own export.
        one, other = (ours if end is None else (end.peer.name, end.offer.memory) for end in (src, dst))
        if one == other and len(both := np.intersect1d(request.src_ids, request.dst_ids)):
            raise BlockIdError(f"block {both[0]} is both a source and a destination; copy through other blocks")

    async def run(self) -> None:
        job, loop, task = self._job, self._node.loop, asyncio.current_task()
        completion, ends = job.completion, list(filter(None, (self._src, self._dst)))
        completion.when(lambda: completion.ended, lambda: loop.soon(self._crew.stop))
        for storage in ends:
            storage.transfers.add(task)
            if storage.offer.notices:
                storage.peer.owe_news()
        try:
            try:
                for storage in ends:
                    self._links.append((storage, await storage.peer.connected(self._crew)))
                await self._move()
            except (Exception, asyncio.CancelledError) as error:
                job.fail(typed(error))
            if self._ticket is not None:
                self._links[-1][1].channel.tell("cover", self._ticket)
            if any(storage.offer.notices for storage in ends):
                await loop.when(completion, lambda: completion.released)
                self._send_notices()
        finally:
            for storage in ends:
                storage.transfers.discard(task)

    async def _move(self) -> None:
        link, request = self._links[0][1], self._request
        self._say(f"{' and '.join(link.packing for _, link in self._links)}, packed")
        kinds = {request.src.kind, request.dst.kind, self._links[0][0].offer.kind}
        in_memory = link.window.shared and kinds.isdisjoint((Kind.DISK, Kind.DEVICE))
        if self._src is None:
            return await self._each(partial(self._push, link), in_memory=in_memory)
        if self._dst is not None:
            return await self._each(partial(self._relay, link, self._links[1][1]))
        if Kind.DISK not in kinds and link.can_read(on_gpu=Kind.DEVICE in kinds, owner_digests=self._asks_owner):
            geometry = request.dst._geometry
            run_bytes = _run_bytes(request.src._geometry, geometry, self._chunks(_MIN_PIECE_BYTES)[0].region)
            if await link.worth_reading(self._crew, run_bytes):
                async with link.exposed(self._crew, self._src.offer.export) as theirs:
                    spans = partial(merged, geometry.starts, geometry.ends)
                    ours = self._node.registered(request.dst, spans, request.dst.device)
                    if theirs is not None and ours is not None:
                        self._say(f"{link.reach}, read in place in runs of {run_bytes:,.0f} bytes", (Hop.UCX_FETCH,))
                        return await self._each(partial(self._read, link, theirs, ours))
        await self._each(partial(self._fetch, link), in_memory=in_memory)

    def _say(self, how: str, hops: tuple[Hop, ...] | None = None) -> None:
        route = self._job.route
        self._job.route = Route(hops or route.hops, f"{route.why.partition(', over ')[0]}, over {how}")

    @property
    def _window_bytes(self) -> int:
        return min(link.window.nbytes for _, link in self._links)

    def _chunks(self, target: int) -> list[Chunk]:
        part_bytes, window = self._request.src.config.part_bytes, self._window_bytes
        if (layer := len(self._request.region.heads) * part_bytes) > window:
            raise CapacityError(
                f"one layer of a block has {layer:,} bytes, and a connection stages {window:,}; "
                "raise staging_bytes up to 64 MiB, or use smaller blocks"
            )

        def room(region: Region) -> int:
            return region.parts * max(part_bytes, _PART_BYTES)

        return list(pipeline.chunks(self._job, room, window, target, at_once=1))

    async def _each(self, work: Callable[[Chunk], Awaitable[None]], *, in_memory: bool = False) -> None:
        """Pieces overlap packing with a wire, a disk or a GPU. With none of those, the fewest pieces are fastest."""
        request, window = self._request, self._window_bytes
        if in_memory and not request.background:
            width, target = 2, window // 2
        else:
            width, largest = 2 if request.background else PIECES_IN_FLIGHT, min(window, MAX_NETWORK_WINDOW_BYTES)
            target = min(max(request.nbytes, PIECES_IN_FLIGHT * _MIN_PIECE_BYTES), largest) // PIECES_IN_FLIGHT
        # The digests of tiny parts outweigh their bytes, and must fit in one message.
        part_bytes = max(request.src.config.part_bytes, _PART_BYTES)
        await self._crew.each(
            self._chunks(min(target, MAX_MESSAGE_BYTES // 4 // _PART_BYTES * part_bytes)), work, width
        )

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        if not self._job.hold():
            raise TransferCancelledError("the transfer was stopped")
        try:
            yield
        except Exception as error:
            self._job.fail(error)
            raise
        finally:
            self._job.let_go()

    def _selection(self, ids: Ints, chunk: Chunk) -> list[Any]:
        (layers, heads), tags = chunk.region, self._request.tags
        bounds = [layers.start, layers.stop, heads.start, heads.stop]
        return [ids[chunk.rows].tobytes(), bounds, None if tags is None else tags[chunk.rows].tobytes()]

    def _wire_bytes(self, chunk: Chunk) -> int:
        return shuttle.wire_bytes(self._request.src.config, chunk)

    def _wanted(self, chunk: Chunk) -> list[Any]:
        return [self._selection(self._request.src_ids, chunk), self._wire_bytes(chunk), self._digests]

    async def _fetch(self, link: Link, chunk: Chunk) -> None:
        def land(address: int, claim: Claim) -> None:
            with self._held():
                link.window.show_to(self._local.device)
                threads = link.window.threads(self._local.kind)
                landed = shuttle.unpack(self._node.resources, self._job, self._side, chunk, address, claim, threads)
                self._job.deliver(chunk, *landed)

        async with link.slot(self._crew, self._wire_bytes(chunk)) as slot:
            claim = Claim.decode(await link.fetch(slot, self._links[0][0].offer.export, self._wanted(chunk)))
            await self._node.loop.on(self._lane, land, slot.address, claim)

    async def _read(self, link: Link, theirs: Memory, ours: Memory, chunk: Chunk) -> None:
        job, request, loop, resources = self._job, self._request, self._node.loop, self._node.resources
        plan = plan_blocks(request.src._geometry, request.dst._geometry, chunk.region, Mode.COPY)
        image, parts = MemorySide(request.dst, request.dst_ids).image(chunk), np.zeros(0, np.uint64)
        with self._held():
            if image.device is not None:
                await loop.on(self._lane, resources.cuda.wait_for_producer, job)
            await link.read(self._crew, theirs, ours, plan.runs(request.src_ids[chunk.rows], image.ids))
            if request.verify:
                digest = partial(pipeline.run_kernel, resources, job, image, image, chunk.region, Mode.DIGEST, 1)
                parts = await loop.on(self._lane, digest)
        question = [self._links[0][0].offer.export, self._selection(request.src_ids, chunk)]
        with self._crew.waiting():
            claimed = await link.channel.call("digest", [*question, self._asks_owner])
        with self._held():
            job.deliver(chunk, parts, Claim.decode([claimed, bytes(chunk.blocks)]).refutes(chunk.shaped(parts)))

    async def _push(self, link: Link, chunk: Chunk) -> None:
        def fill(address: int) -> Claim:
            with self._held():
                link.window.show_to(self._local.device)
                threads = link.window.threads(self._local.kind)
                return shuttle.pack(self._node.resources, self._job, self._side, chunk, address, self._digests, threads)

        await self._send(link, chunk, fill)

    async def _relay(self, source: Link, destination: Link, chunk: Chunk) -> None:
        # A copy of our own in between, so that neither peer can tie up the other's window.
        nbytes = self._wire_bytes(chunk)
        async with source.slot(self._crew, nbytes) as slot:
            claim = Claim.decode(await source.fetch(slot, self._links[0][0].offer.export, self._wanted(chunk)))
            parked = await self._node.loop.on(self._lane, slot.array[:nbytes].copy)

        def fill(address: int) -> Claim:
            start = address - destination.window.address
            destination.window.pool.memory.array[start : start + nbytes] = parked
            return claim

        await self._send(destination, chunk, fill)

    async def _send(self, link: Link, chunk: Chunk, fill: Callable[[int], Claim]) -> None:
        """The owner digests what it places, and compares that with the source's digests."""
        nbytes = self._wire_bytes(chunk)
        async with link.slot(self._crew, nbytes) as slot:
            offset = slot.address - link.window.address
            with link.in_ucx(self._crew):
                claim = await link.write(self._lane, offset, nbytes, partial(fill, slot.address))
            bad, whole, ids = claim.bad | self._job.mismatches(chunk, claim.parts), None, self._request.dst_ids
            if self._to_disk and chunk.region != self._request.region:
                self._ticket = self._ticket or link.channel.ticket()
                whole = self._selection(ids, Chunk(chunk.rows, self._request.region))
                bad |= self._wrong_once_whole(chunk, claim.parts)
            what = [self._selection(ids, chunk), nbytes, Claim(claim.parts, bad).encode(), whole]
            with self._held():
                found = await link.channel.call("place", [self._links[-1][0].offer.export, offset, what, self._ticket])
                self._job.deliver(chunk, claim.parts, np.frombuffer(found, np.bool_))

    def _wrong_once_whole(self, chunk: Chunk, parts: Parts) -> NDArray[np.bool_]:
        """A plain `expect` can be compared only with a block's last piece, which then keeps it from being sealed."""
        region, pieces = self._request.region, self._sent.setdefault(chunk.rows.start, {})
        pieces[chunk.region.layers.start] = chunk.shaped(parts)
        joined = np.concatenate([pieces[first] for first in sorted(pieces)], axis=1)
        if joined.shape[1] < len(region.layers):
            return np.zeros(chunk.blocks, np.bool_)
        return self._job.mismatches(Chunk(chunk.rows, region), joined)

    def _send_notices(self) -> None:
        request, completion = self._request, self._job.completion
        parts = b"" if completion.result is None else completion.result.digests._parts.tobytes()
        error = None if completion.error is None else f"{type(completion.error).__name__}: {completion.error}"
        for index, (storage, link) in enumerate(self._links):
            if storage.offer.notices:
                written = index == 1 or self._src is None
                selection = self._selection(request.dst_ids if written else request.src_ids, self._job.whole)
                fitting = parts if len(parts) < MAX_MESSAGE_BYTES // 2 else b""
                link.channel.tell("ended", [storage.offer.export, selection, written, fitting, error])


@lru_cache(maxsize=1024)
def _run_bytes(src: Geometry, dst: Geometry, region: Region) -> float:
    """The mean length of the runs that are contiguous on both sides."""
    plan = plan_blocks(src, dst, region, Mode.COPY)
    if plan.nbytes < _SHORTEST_RUN * plan.num_runs:
        return plan.nbytes / plan.num_runs
    return plan.nbytes / len(plan.runs(ONE_PAIR, ONE_PAIR).nbytes)
