"""Boxes of a peer's tensors: cut into pieces, then read in place or packed by their owner."""

from __future__ import annotations

import contextlib
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import IntegrityError
from blockmgr.layouts import device as gpu
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.storage import Kind
from blockmgr.transfer.backends.ucx.fabric import Memory
from blockmgr.transfer.backends.ucx.link import PIECES_IN_FLIGHT, Link
from blockmgr.transfer.backends.ucx.loop import Crew
from blockmgr.transfer.backends.ucx.node import Node, merged
from blockmgr.transfer.backends.ucx.window import MIN_WINDOW_BYTES
from blockmgr.transfer.kernels.host import ONE_PAIR
from blockmgr.transfer.plan import MAX_BOX_BYTES, Mode, Moves, Parts, Plan, Runs, plan_tensors

_LINE = 64
_PIECE_BYTES = MIN_WINDOW_BYTES - MAX_BOX_BYTES - 2 * _LINE  # With its last box, a piece fits in any window.


def extents(boxes: NDArray[np.void], side: str) -> tuple[Ints, Ints]:
    """The first byte of each box on the "src" or "dst" side, and one past its last."""
    reach = (boxes["axes"]["count"] - 1) * boxes["axes"][side]
    first = boxes[side]
    return first + np.minimum(reach, 0).sum(axis=1), first + np.maximum(reach, 0).sum(axis=1) + boxes["run"]


def run_boxes(node: Node, plan: Plan, device: int | None, src: int = 0, dst: int = 0, stream: Any = None) -> Parts:
    """`src` or `dst` is the address of a window's slot."""
    if device is None:
        return node.resources.host.run(plan, src_base=src, dst_base=dst, threads=1)
    from blockmgr.transfer.backends.cuda import run_now

    return run_now(plan, device, src_base=src, dst_base=dst, stream=stream)


class _Piece:
    """Some boxes, with each way to move them."""

    def __init__(self, boxes: NDArray[np.void], rows: slice) -> None:
        self.rows = rows
        self._boxes = boxes[rows].copy()
        self._boxes["part"] = np.arange(len(self._boxes))
        counts, run = self._boxes["axes"]["count"], self._boxes["run"]
        reach = np.cumprod(counts[:, ::-1], axis=1)[:, ::-1] * run[:, None]
        sizes = -(-reach[:, 0] // _LINE) * _LINE
        self.nbytes = int(sizes.sum())
        axes, strides = self._boxes["axes"], np.where(counts > 1, reach // counts, 0)
        self._packed = np.cumsum(sizes) - sizes, strides
        # A box that is dense on both sides is one descriptor, however many runs its digest takes.
        dense = ((axes["src"] == strides) & (axes["dst"] == strides) | (counts == 1)).all(axis=1)
        self.run_bytes = self.nbytes / np.where(dense, 1, counts.prod(axis=1)).sum()

    def _with(self, side: str, starts: Ints, strides: Ints) -> NDArray[np.void]:
        boxes = self._boxes.copy()
        boxes[side], boxes["axes"][side] = starts, strides
        return boxes

    @cached_property
    def to_pack(self) -> bytes:
        return self._with("dst", *self._packed).tobytes()

    @cached_property
    def to_unpack(self) -> Plan:
        boxes = self._with("src", *self._packed)
        return Plan(boxes, len(boxes), Mode.COPY_AND_DIGEST)

    @cached_property
    def landed(self) -> Plan:
        return Plan(self._with("src", self._boxes["dst"], self._boxes["axes"]["dst"]), len(self._boxes), Mode.DIGEST)

    @cached_property
    def runs(self) -> Runs:
        return Plan(self._boxes, 0, Mode.COPY).runs(ONE_PAIR, ONE_PAIR)


class TensorRead:
    """Moves from a peer's addresses to ours, planned once. Make a new one when either side's memory is replaced."""

    def __init__(self, moves: Moves) -> None:
        self._plan = plan = plan_tensors(moves, Mode.COPY_AND_DIGEST)
        self.num_moves = plan.num_moves
        self.nbytes = plan.nbytes
        sizes = plan.boxes["run"] * plan.boxes["axes"]["count"].prod(axis=1) + _LINE
        firsts = np.unique((np.cumsum(sizes) - sizes) // _PIECE_BYTES, return_index=True)[1].tolist()
        self._pieces = [_Piece(plan.boxes, slice(*rows)) for rows in zip(firsts, [*firsts[1:], None], strict=False)]

    @cached_property
    def _sources(self) -> bytes:
        return np.stack(merged(*extents(self._plan.boxes, "src"))).tobytes()


class Target(NamedTuple):
    expect: Parts | None
    device: int | None
    stream: Any
    keep: object


async def fetch(link: Link, crew: Crew, export: int, read: TensorRead, target: Target) -> Parts:
    node, plan, device = link.node, read._plan, target.device
    lane = node.lane(Kind.SYSTEM if device is None else Kind.DEVICE)
    ask = target.expect is None
    ours, theirs = np.zeros((2, plan.num_parts, 2), np.uint64)

    def unpack(piece: _Piece, address: int) -> Parts:
        link.window.show_to(device)
        return run_boxes(node, piece.to_unpack, device, src=address, stream=target.stream)

    async def move(piece: _Piece) -> None:
        if memories is not None and await link.worth_reading(crew, piece.run_bytes):
            with crew.touch():
                await link.read(crew, *memories, piece.runs)
                parts = await node.loop.on(lane, run_boxes, node, piece.landed, device, 0, 0, target.stream)
            with crew.waiting():
                claimed = await link.channel.call("digest", [export, piece.to_pack, True]) if ask else b""
        else:
            async with link.slot(crew, piece.nbytes) as slot:
                claimed = await link.fetch(slot, export, [piece.to_pack, piece.nbytes, ask])
                with crew.touch():
                    parts = await node.loop.on(lane, unpack, piece, slot.address)
        ours[piece.rows] = parts.reshape(-1, 2)
        if ask:
            theirs[piece.rows] = np.frombuffer(claimed, np.uint64).reshape(-1, 2)

    async with contextlib.AsyncExitStack() as stack:
        memories: tuple[Memory, Memory] | None = None
        longest = max((piece.run_bytes for piece in read._pieces), default=0)
        if link.can_read(on_gpu=device is not None, owner_digests=ask) and await link.worth_reading(crew, longest):
            source = await stack.enter_async_context(link.exposed(crew, export, read._sources))
            mine = node.registered(read, lambda: merged(*extents(plan.boxes, "dst")), device)
            if source is not None and mine is not None and (source.device is None or link.reach == "RDMA"):
                memories = source, mine
                if device is not None:
                    await node.loop.on(lane, gpu.synchronize, device, target.stream)
        await crew.each(read._pieces, move, PIECES_IN_FLIGHT)
        if memories is not None and not ask:
            with crew.waiting():
                await link.channel.call("digest", [export, None, False])
    totals = plan.totals(ours)
    wanted = plan.totals(theirs) if target.expect is None else np.asarray(target.expect, np.uint64)
    if bad := np.flatnonzero((totals != wanted).any(axis=1)).tolist():
        raise IntegrityError(
            f"{len(bad)} of {len(totals)} boxes from {link.channel.who} differ from their digests: they were damaged, "
            "or changed while they were read",
            bad,
        )
    return totals
