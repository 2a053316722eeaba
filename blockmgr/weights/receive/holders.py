"""Read a version from receivers that hold it, whatever their split."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import FormatError, IntegrityError, PeerError, TransferError
from blockmgr.layouts.geometry import Ints
from blockmgr.runtime import rpc
from blockmgr.transfer.backends.ucx import Peer, PeerService, TensorRead
from blockmgr.transfer.plan import Moves, Parts, repeats
from blockmgr.weights import slices
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.discovery import Head, Holder, unpack, unpack_digests
from blockmgr.weights.passes import Destination, allocate, differing
from blockmgr.weights.receive.client import Deadline, read_into, settle
from blockmgr.weights.receive.planner import RefitPlan
from blockmgr.weights.slices import CASTS, select
from blockmgr.weights.table import HOST, MAX_TABLE_BYTES

T = TypeVar("T")

log = logging.getLogger(__name__)

_CALL_SECONDS = 5.0  # For a holder's answer from memory. One that takes longer is frozen.


class RankDescription(rpc.Message):
    """The packed head without its digests, and one trainer rank's digests and compressed rendezvous blob."""

    head: bytes
    digests: bytes | None
    table: bytes


class DescribeRank(rpc.Call[RankDescription | Literal["gone"]]):
    """Asks a holder for what a trainer rank had put in the registry for the version `key`."""

    key: str
    rank: int


class HeldPieces(rpc.Message):
    """Pieces that lie end to end from `address`, for as long as the holder has this `generation` of its buffer.

    `pieces` is `describe_pieces` of its plan, or None if that is the caller's too. Such a caller can use the `deltas`:
    an export, and a row of int64 for each, with its trainer rank, address and size.
    """

    generation: int
    export: int
    address: int
    digests: bytes
    pieces: bytes | None
    deltas: tuple[int, bytes] | None


class ListPieces(rpc.Call[HeldPieces | Literal["gone"]]):
    """`plan` is the key of the caller's, and `base` that of the version which it has."""

    key: str
    plan: str
    base: str | None


class CheckPieces(rpc.Call[bool]):
    """Asks whether these pieces, numbered in int64, are still of that generation and match their digests."""

    generation: int
    rows: bytes


def describe_pieces(plan: RefitPlan) -> Ints:
    """For each piece: its shard, its cast, where it starts in a buffer, its offset and its shape."""
    return np.column_stack([plan.shard, plan.cast, slices.end_to_end(plan.sizes)[:-1], plan.offset, plan.moves.shape])


def describe(peers: PeerService, holders: Sequence[Holder]) -> tuple[Head, list[bytes]]:
    """A version's head and compressed tables, from the first of its holders that answers."""
    for holder in holders:
        try:
            first = _ask(peers, holder, DescribeRank(holder.key, 0))
            head = unpack(Head, first.head)
            ranks = [first, *(_ask(peers, holder, DescribeRank(holder.key, at)) for at in range(1, len(head.slots)))]
            return head._replace(digests=[rank.digests for rank in ranks]), [rank.table for rank in ranks]
        except TransferError as error:
            log.info("a receiver could not describe version %r: %s", holder.version, error)
    raise PeerError("neither its trainer nor a receiver that had it answers")


def inflate(table: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(table, MAX_TABLE_BYTES + 1)
    except zlib.error as error:
        raise FormatError(f"a shard table from another receiver is damaged: {error}") from None


class _Opened(NamedTuple):
    holder: Holder
    peer: Peer
    reply: HeldPieces
    pieces: Ints


class _Overlaps(NamedTuple):
    """Slices that our piece `piece` has in common with the piece `row` of the opened holder `holder`."""

    piece: Ints
    holder: Ints
    row: Ints
    offset: Ints
    shape: Ints


class HolderClient:
    """The holders that one plan reads one version from: the ranks of as few of `engines` as have all that it takes.

    Holders give no lease, so every read is proved by digests. `expected` has each piece's if the holder takes the same
    pieces, and `nbytes` counts what was read. It owns the reads in flight, and the Receiver's caller calls it.
    """

    def __init__(
        self,
        peers: PeerService,
        plan: RefitPlan,
        head: Head,
        engines: Iterable[Sequence[Holder]],
        base: str | None,
        deadline: Deadline,
    ) -> None:
        self._peers, self._plan, self._published = peers, plan, head.shard_digests
        self.deadline, self.nbytes = deadline, 0
        self.expected: Parts | None = None
        self._opened: list[_Opened] = []
        mine, lacking = describe_pieces(plan), np.arange(len(plan.sizes))
        found = [_Overlaps(*(column[:0] for column in (lacking, lacking, lacking, plan.offset, plan.offset)))]
        for engine in engines:
            first = len(self._opened)
            for holder in engine:
                self._open(holder, ListPieces(head.key, plan.key, base), mine)
            if len(self._opened) == 1 and self._opened[0].reply.pieces is None:
                self.expected = plan.expect(unpack_digests(self._opened[0].reply.digests), self._published)
                found.append(_Overlaps(lacking, 0 * lacking, lacking, plan.offset, plan.moves.shape))
            elif len(self._opened) > first:
                found.append(_cover(plan, lacking, [each.pieces for each in self._opened[first:]], first))
            if not len(lacking := np.setdiff1d(lacking, found[-1].piece)):
                break
        if not self._opened and len(lacking):
            raise PeerError("neither its trainer nor a receiver that had it answers")
        if len(lacking):
            name = plan.name_of(lacking[0])
            raise PeerError(f"its trainer no longer offers it, and no receiver has what this rank needs of {name!r}")
        self._overlaps = _Overlaps(*map(np.concatenate, zip(*found, strict=True)))

    def check(self) -> None:
        """Raise unless every holder that is read from is alive and still has the version."""
        for number in np.unique(self._overlaps.holder).tolist():
            holder = self._opened[number].holder
            _ask(self._peers, holder, DescribeRank(holder.key, 0))

    def deltas(self) -> dict[int, NDArray[np.uint8]]:
        """By trainer rank, those that a holder of the same pieces was sent against the same base."""
        if self.expected is None or (offered := self._opened[0].reply.deltas) is None:
            return {}
        owner, address, size = np.frombuffer(offered[1], np.int64).reshape(-1, 3).T
        if size.min() < 1 or size.sum(dtype=np.float64) > self._plan.nbytes + len(size) * (1 << 16):
            raise PeerError("a receiver offers deltas that are larger than the version")
        starts, one = slices.end_to_end(size), np.ones_like(size)
        buffer, step = allocate(int(starts[-1]), HOST), one[:, None]
        moves = Moves(size[:, None], one, address, step, buffer.data_ptr() + starts[:-1], step, 0 * one, step)
        read = self._opened[0].peer.read(
            offered[0], TensorRead(moves), keep=[buffer], timeout=self.deadline.allowance()
        )
        try:
            read.wait()
        finally:
            settle([read])
        self.nbytes += int(size.sum())
        places = zip(owner.tolist(), starts.tolist(), size.tolist(), strict=False)
        return {rank: buffer.numpy()[start : start + length] for rank, start, length in places}

    def pull(self, destination: Destination) -> Parts:
        plan, rows, axes = self._plan, destination.rows, self._plan.catalog.axes
        place = np.full(len(plan.sizes), -1)
        place[rows] = np.arange(len(rows))
        wanted = np.flatnonzero(place[self._overlaps.piece] >= 0)
        piece, holder, row, offset, shape = (column[wanted] for column in self._overlaps)
        at, inside = place[piece], offset - plan.offset[piece]
        into, devices = select(destination.moves, at), destination.devices[at]
        dst, pos = (
            into.dst + (inside * into.dst_strides).sum(axis=1),
            into.pos + (inside * into.pos_strides).sum(axis=1),
        )
        into, reads = into._replace(shape=shape, dst=dst, pos=pos), []
        digests = np.zeros((len(rows), 2), np.uint64)
        try:
            for number, device in np.unique(np.column_stack([holder, devices]), axis=0).tolist():
                own, opened = np.flatnonzero((holder == number) & (devices == device)), self._opened[number]
                theirs = opened.pieces[row[own]]
                strides = slices.dense_strides(theirs[:, 3 + axes :], into.itemsize[own])
                src = opened.reply.address + theirs[:, 2] + ((offset[own] - theirs[:, 3 : 3 + axes]) * strides).sum(1)
                are_whole = (shape[own] == theirs[:, 3 + axes :]).all()
                handle = opened.peer.read(
                    opened.reply.export,
                    read_into(
                        self._peers, destination, device, select(into, own)._replace(src=src, src_strides=strides)
                    ),
                    expect=unpack_digests(opened.reply.digests)[row[own]] if are_whole else None,
                    device=None if device == HOST else device,
                    keep=destination.keep,
                    timeout=self.deadline.allowance(),
                )
                reads.append((handle, own, None if are_whole else opened))
            for handle, own, unproved in reads:
                np.add.at(digests, at[own], handle.wait())
                if unproved is not None:  # Only the holder can tell whether a part of its piece was right.
                    check = CheckPieces(unproved.reply.generation, np.unique(row[own]).tobytes())
                    if not unproved.peer.call(check, unproved.holder.id, timeout=self.deadline.allowance()).wait():
                        raise PeerError("the receiver that had it moved on, or found its copy damaged")
        finally:
            settle([handle for handle, *_ in reads])
        claimed = np.zeros((len(plan.sizes), 2), np.uint64)
        claimed[rows] = digests
        for bad in differing(digests, plan.expect(claimed, self._published)[rows])[:1]:
            raise IntegrityError(f"{plan.name_of(rows[bad])!r} from another receiver differs from the trainer's digest")
        self.nbytes += int(plan.sizes[rows].sum())
        return digests

    def _open(self, holder: Holder, call: ListPieces, mine: Ints) -> None:
        try:
            reply = _ask(self._peers, holder, call)
        except TransferError as error:
            log.info("a receiver could not serve version %r: %s", holder.version, error)
            return
        pieces = mine if reply.pieces is None else np.frombuffer(reply.pieces, np.int64).reshape(-1, mine.shape[1])
        self._opened.append(_Opened(holder, self._peers.connect(holder.agent), reply, pieces))


def _ask(peers: PeerService, holder: Holder, call: rpc.Call[T | Literal["gone"]]) -> T:
    reply = peers.connect(holder.agent).call(call, holder.id, timeout=_CALL_SECONDS).wait()
    if isinstance(reply, str):
        raise PeerError("it has moved on")
    return reply


def _cover(plan: RefitPlan, lacking: Ints, held: list[Ints], first: int) -> _Overlaps:
    """Slices of the pieces that holders `first` and on have, which tile whichever of our `lacking` pieces they can."""
    theirs, axes, ids = np.concatenate(held), plan.catalog.axes, _slice_ids(plan.catalog) * len(CASTS)
    holder, row = repeats(np.array(list(map(len, held)), np.int64))
    kinds, wanted = ids[theirs[:, 0]] + theirs[:, 1], ids[plan.shard[lacking]] + plan.cast[lacking]
    order = np.argsort(kinds, kind="stable")
    low, high = np.searchsorted(kinds[order], wanted), np.searchsorted(kinds[order], wanted + 1)
    pair, nth = repeats(high - low)
    piece, other = lacking[pair], order[low[pair] + nth]
    start, size = theirs[other, 3 : 3 + axes], theirs[other, 3 + axes :]
    offset = np.maximum(start, plan.offset[piece])
    shape = np.minimum(start + size, plan.offset[piece] + plan.moves.shape[piece]) - offset

    # A piece that one of them has whole needs no parts, and a part that several have is read once.
    is_whole = (shape == plan.moves.shape[piece]).all(axis=1)
    at = np.flatnonzero(is_whole | ((shape > 0).all(axis=1) & ~np.isin(piece, piece[is_whole])))
    at = at[np.unique(np.column_stack([piece, offset, shape])[at], axis=0, return_index=True)[1]]
    prints = np.zeros(len(plan.sizes), np.uint64)
    np.add.at(prints, piece[at], slices.fingerprints(offset[at], shape[at]))
    at = at[(prints == slices.fingerprints(plan.offset, plan.moves.shape))[piece[at]]]
    return _Overlaps(piece[at], first + holder[other[at]], row[other[at]], offset[at], shape[at])


def _slice_ids(catalog: Catalog) -> Ints:
    """A number for each shard, which its replicas share, and the same shard of a tensor that is tied to it."""
    ids = np.zeros(len(catalog.addr), np.int64)
    ids[catalog.replicas] = repeats(np.diff(catalog.slice_starts))[0]
    original = np.array([catalog.index[catalog.originals[name]] for name in catalog.names], np.int64)
    return np.asarray(ids + (catalog.tensor_starts[original] - catalog.tensor_starts[:-1])[catalog.tensor], np.int64)
