"""A receiver's reads from the ranks of a trainer."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import ClosedError, IntegrityError, PeerError, TransferError, TransferTimeoutError
from blockmgr.layouts.device import device_of
from blockmgr.layouts.geometry import Ints
from blockmgr.runtime.handle import TransferHandle, completion_of
from blockmgr.runtime.signals import shielded
from blockmgr.transfer.backends.ucx import Peer, PeerService, TensorRead
from blockmgr.transfer.plan import Mode, Moves, Parts
from blockmgr.weights import shared, slices
from blockmgr.weights.discovery import Head, unpack_digests
from blockmgr.weights.messages import CHANGED, CheckVersion, CloseVersion, OpenedVersion, OpenVersion, service
from blockmgr.weights.passes import Destination, Pass, allocate, differing
from blockmgr.weights.receive.planner import RefitPlan
from blockmgr.weights.slices import select
from blockmgr.weights.table import HOST

T = TypeVar("T")

_CLOSE_SECONDS = 2.0
_PACKED = HOST - 1  # In place of a device: the buffer that an owner has packed our strided slices in.
_CAST = HOST - 2  # And the one that it has cast slices into.


class Superseded(Exception):
    """The trainer has moved on from this version. The receiver waits for the next."""


class Deadline:
    """A deadline that still gives each step a little time, so that a short wait for a version does not cut its read."""

    FLOOR = 2.0

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._deadline = time.monotonic() + timeout

    def left(self) -> float:
        return self._deadline - time.monotonic()

    def allowance(self) -> float:
        return max(self.left(), self.FLOOR)


class _RankLink(NamedTuple):
    slot: str
    peer: Peer
    slices: bytes
    span: tuple[int, int]  # Of its shards' addresses, all that are read.
    casts: bytes


class _Step(NamedTuple):
    """The moves `at` of a destination, from one of the owner's memories to one device."""

    owner: int
    memory: int
    device: int
    at: Ints
    work: TensorRead | Pass


class ShardClient:
    """The ranks that one plan reads from. They lend one version at a time, from `acquire` to `release`.

    Meanwhile `expected` holds each piece's digest, where there are digests, and `nbytes` counts what was read.
    It owns the leases and the reads in flight. The Receiver's caller calls it, and any thread may `interrupt`.
    """

    def __init__(
        self,
        peers: PeerService,
        agents: Sequence[bytes],
        plan: RefitPlan,
        reader: str,
        *,
        keeps_base: bool,
        threads: int,
    ) -> None:
        self._plan, self._reader, self._keeps_base, self._threads = plan, reader, keeps_base, threads
        self._peers = peers
        self._ranks: dict[int, _RankLink] = {}
        ends = plan.moves.src + slices.spans(plan.moves.shape, plan.moves.itemsize, plan.moves.src_strides)
        for owner, rows in plan.by_owner.items():
            shards = plan.shard[rows] - plan.catalog.owner_starts[owner]
            wanted = slices.encode(shards, plan.offset[rows], plan.moves.shape[rows])
            uncast = rows.start + np.flatnonzero(plan.cast[rows] == 0)
            span = (int(plan.moves.src[uncast].min()), int(ends[uncast].max())) if len(uncast) else (0, 0)
            slot, casts = plan.catalog.owners[owner], plan.cast[rows].astype(np.uint8).tobytes()
            self._ranks[owner] = _RankLink(slot, peers.connect(agents[owner]), wanted, span, casts)
        self._opened: list[tuple[_RankLink, TransferHandle[Any]]] = []
        self._replies: dict[int, OpenedVersion] = {}
        self._running: list[TransferHandle[Any]] = []

    def acquire(self, head: Head, base: str | None, deadline: Deadline, hold: float = 0.0) -> None:
        """The caller gives it back, also after an error. A delta is offered if it is against the version `base`."""
        self.release()
        self.deadline, self.nbytes, self._head = deadline, 0, head
        seconds = deadline.allowance() + hold + Deadline.FLOOR
        with self._handles() as handles:
            for rank in self._ranks.values():
                message = OpenVersion(head.key, self._reader, base, self._keeps_base, seconds, rank.slices, rank.casts)
                handles.append(self._open(rank, message))
            states = dict(zip(self._ranks, map(self._wait, self._ranks, handles), strict=True))
        if not all(isinstance(reply, OpenedVersion) for reply in states.values()):
            raise Superseded
        self._replies = states
        given = [reply.digests for reply in states.values()]
        self.expected = (
            None if None in given else self._plan.expect(unpack_digests(b"".join(given)), head.shard_digests)
        )

    def check(self) -> None:
        """Raise unless every rank is alive and still has the version."""
        with self._handles() as handles:
            for owner, rank in self._ranks.items():
                call, name = (
                    CheckVersion(self._head.key, self._replies[owner].lease),
                    service(self._head.run, rank.slot),
                )
                handles.append(rank.peer.call(call, name, timeout=self.deadline.allowance()))
            if not all(map(self._wait, self._ranks, handles)):
                raise Superseded

    def pull(self, destination: Destination) -> Parts:
        # Mapped for one pull only, so that a receiver never keeps a dead trainer's memory.
        maps = {at: shared.attach(self._replies[at].ticket, *rank.span) for at, rank in self._ranks.items()}
        ways = [(reply.packed, reply.cast, maps[owner] is None) for owner, reply in self._replies.items()]
        if destination.compiled.get("ways") != ways:
            mapped = {owner for owner, found in maps.items() if found}
            destination.compiled.update(steps=list(self._steps(destination, mapped)), ways=ways)
        steps: list[_Step] = destination.compiled["steps"]
        rows, digests = destination.rows, np.empty((len(destination.rows), 2), np.uint64)
        with self._handles() as handles:
            remote = []
            for owner, memory, device, at, read in steps:
                if isinstance(read, TensorRead):
                    reply = self._replies[owner]
                    copy_place = {_PACKED: reply.packed, _CAST: reply.cast}.get(memory)
                    handle = self._ranks[owner].peer.read(
                        copy_place[0] if copy_place else dict(reply.exports)[memory],
                        read,
                        expect=None if self.expected is None else self.expected[rows[at]],
                        device=None if device == HOST else device,
                        keep=destination.keep,
                        timeout=self.deadline.allowance(),
                        patient=True,
                    )
                    handles.append(handle)
                    remote.append((owner, at, handle))
            for owner, _, _, at, copy in steps:
                if isinstance(copy, Pass) and (found := maps[owner]):
                    digests[at] = copy.run(src_base=found[1], threads=self._threads)
                    for bad in () if self.expected is None else differing(digests[at], self.expected[rows[at]]):
                        self._mismatch(owner, rows[at[bad]])
            for owner, at, handle in remote:
                try:
                    digests[at] = self._wait(owner, handle)
                except IntegrityError as error:
                    self._mismatch(owner, rows[at[(error.blocks or [0])[0]]])
        self.nbytes += int(self._plan.sizes[rows].sum())
        return digests

    def deltas(self) -> dict[int, NDArray[np.uint8]]:
        """From each rank that has one against the receiver's base."""
        buffers = {}
        with self._handles() as handles:
            for owner, reply in self._replies.items():
                if reply.delta is not None:
                    export, address, size = reply.delta
                    buffer = allocate(size, HOST)
                    buffers[owner] = buffer.numpy()[:size]
                    fields = ([size], 1, address, [1], buffer.data_ptr(), [1], 0, [1])
                    read = TensorRead(Moves(*(np.array([field], np.int64) for field in fields)))
                    peer = self._ranks[owner].peer
                    handles.append(
                        peer.read(export, read, keep=[buffer], timeout=self.deadline.allowance(), patient=True)
                    )
            for owner, handle in zip(list(buffers), handles, strict=True):
                self.nbytes += len(buffers[owner])
                try:
                    self._wait(owner, handle)
                except IntegrityError:
                    del buffers[owner]
        return buffers

    def finish(self) -> None:
        """Give the version back after reading it. Without digests, only the ranks' word shows that it stayed still."""
        if not self.release(wait=self.expected is None):
            raise Superseded

    def release(self, *, wait: bool = False) -> bool:
        """Whether, as far as is known, every rank kept the version until now."""
        handles = []
        with suppress(ClosedError):
            for rank, opening in self._opened:
                if not opening.cancel() and isinstance(reply := completion_of(opening).result, OpenedVersion):
                    close = CloseVersion(self._head.key, reply.lease)
                    handles.append(rank.peer.call(close, service(self._head.run, rank.slot), timeout=_CLOSE_SECONDS))
        self._opened = []
        try:
            return not wait or all(handle.wait() for handle in handles)
        except TransferError:
            return False

    def interrupt(self) -> None:
        """From another thread: end what is being waited for."""
        for handle in list(self._running):
            handle.cancel()

    @contextmanager
    def _handles(self) -> Iterator[list[TransferHandle[Any]]]:
        """None of them writes once this ends."""
        handles: list[TransferHandle[Any]] = []
        self._running = handles
        try:
            yield handles
        finally:
            settle(handles)

    def _open(self, rank: _RankLink, message: OpenVersion) -> TransferHandle[Any]:
        def on_late(reply: object) -> None:
            if isinstance(reply, OpenedVersion):
                with suppress(ClosedError):
                    rank.peer.release(reply.lease)

        name = service(self._head.run, rank.slot)
        opening = rank.peer.call(message, name, timeout=self.deadline.allowance(), on_late=on_late)
        self._opened.append((rank, opening))
        return opening

    def _steps(self, destination: Destination, mapped: set[int]) -> Iterator[_Step]:
        plan, rows = self._plan, destination.rows
        src, src_strides, memory = plan.moves.src.copy(), plan.moves.src_strides.copy(), plan.catalog.device[plan.shard]
        for owner, reply in self._replies.items():
            own = plan.by_owner[owner]
            if reply.cast is not None:
                at = own.start + np.flatnonzero(plan.cast[own])
                src[at], memory[at] = reply.cast[1] + src[at], _CAST
            if reply.packed is not None:
                at = own.start + slices.strided(select(plan.moves, own))
                packed, _ = slices.packed(select(plan.moves, at))
                src[at], src_strides[at], memory[at] = reply.packed[1] + packed.dst, packed.dst_strides, _PACKED
        moves = destination.moves._replace(src=src[rows], src_strides=src_strides[rows])
        routes = np.stack([plan.catalog.owner[plan.shard[rows]], memory[rows], destination.devices], axis=1)
        # Long runs are read in place and short ones go through a window, so each kind is kept together.
        gaps = [slices.has_gaps(moves.shape, moves.itemsize, side) for side in (moves.src_strides, moves.dst_strides)]
        order = np.lexsort((gaps[0] | gaps[1], *routes.T[::-1]))
        for at in np.split(order, np.flatnonzero(np.diff(routes[order], axis=0).any(axis=1)) + 1):
            if len(at):
                (owner, source, device), part = routes[at[0]].tolist(), select(moves, at)
                is_mapped = owner in mapped and source != _CAST
                if is_mapped:
                    yield _Step(owner, source, device, at, Pass(part, destination.devices[at], Mode.COPY_AND_DIGEST))
                else:
                    yield _Step(owner, source, device, at, read_into(self._peers, destination, device, part))

    def _wait(self, owner: int, handle: TransferHandle[T]) -> T:
        slot = self._ranks[owner].slot
        try:
            return handle.wait()
        except PeerError as error:
            raise PeerError(f"{slot} cannot be reached: {error}") from error
        except TransferTimeoutError as error:
            raise TransferTimeoutError(
                f"timed out reading version {self._head.version!r} from {slot}: {error}"
            ) from error

    def _mismatch(self, owner: int, piece: int) -> NoReturn:
        if not self.release(wait=True):
            raise Superseded
        fault = CHANGED if self._replies[owner].in_place else "was damaged in memory or on the way; try again"
        raise IntegrityError(
            f"{self._plan.name_of(piece)!r} from {self._ranks[owner].slot} differs from its digest in version "
            f"{self._head.version!r}: it {fault}"
        )


def read_into(peers: PeerService, destination: Destination, device: int, moves: Moves) -> TensorRead:
    """All reads into a destination share one registration on each device, and so do those who read from it later."""
    if (name := f"memory on {device}") not in destination.compiled:
        gpu = None if device == HOST else device
        destination.compiled[name] = peers.memory_of(one for one in destination.keep if device_of(one) == gpu)
    return TensorRead(moves, destination.compiled[name].holder)


@shielded()
def settle(handles: Sequence[TransferHandle[Any]]) -> None:
    """Stop whichever reads still run, and wait until none can write any more."""
    for handle in handles:
        handle.cancel()
    for handle in handles:
        handle.wait_released()
