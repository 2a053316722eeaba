"""Serve the version in a receiver's buffer to other receivers, also when its trainer has moved on or gone.

Those that take the same pieces of a version draw tickets and form a binary tree. Only its root reads from the trainer,
so the trainer sends each piece, or its delta, once.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from blockmgr.driver import NO_STREAM
from blockmgr.errors import ClosedError
from blockmgr.runtime import rpc
from blockmgr.transfer.backends.ucx import Lease, PeerService
from blockmgr.transfer.plan import Parts
from blockmgr.weights.discovery import PRESENCE_SECONDS, Head, Holder, ModelDirectory, pack, unpack
from blockmgr.weights.passes import digests_at
from blockmgr.weights.receive.buffer import ReceiveBuffer
from blockmgr.weights.receive.client import Deadline
from blockmgr.weights.receive.holders import (
    CheckPieces,
    DescribeRank,
    HeldPieces,
    ListPieces,
    RankDescription,
    describe_pieces,
)
from blockmgr.weights.slices import select

_DRAWING = 0  # In place of a ticket.
_DRAW_SECONDS = 1.0  # Whoever takes longer to draw is dead or stuck.


class _Held(NamedTuple):
    """What the buffer has been filled with. `deltas` is the export and the list of those that it was patched with."""

    generation: int
    entry: Holder
    head: Head
    digests: Parts
    deltas: tuple[Lease, bytes] | None


class Relay:
    """Owns the exports of a ReceiveBuffer and its deltas, the run's compressed tables, and the entry that offers them.

    The Receiver's caller calls the public methods. Other receivers' requests arrive on the peer service's threads.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        peers: PeerService,
        buffer: ReceiveBuffer,
        tables: list[bytes],
        reader: str,
        engine: str,
    ) -> None:
        self._directory, self._registry, self._peers = directory, directory.registry, peers
        self._buffer, self._tables = buffer, tables
        self._prefix = f"{directory.holders_prefix}{buffer.plan.key}/"
        self._entry = Holder("", "", reader, engine, peers.metadata)
        self._generations = itertools.count()
        self._held: _Held | None = None
        self._export = peers.share_tensors([buffer.memory])
        peers.serve(DescribeRank, self._describe, reader)
        peers.serve(ListPieces, self._list, reader)
        peers.serve(CheckPieces, self._check, reader)

    def head(self, key: str) -> Head | None:
        """That of the version `key`, if the buffer has it."""
        return None if (held := self._holding(key)) is None else held.head

    def parents(self, head: Head, base: str | None, deadline: Deadline, *, any_base: bool) -> Iterator[Holder]:
        """Take a place in the tree. Gives the parent once it has the version, and then those to try if that fails.

        Unless `any_base` will do, they are those that can pass on a delta against `base`.
        """
        self._entry = self._entry._replace(key=head.key, version=head.version, ticket=_DRAWING, base=base, ready=False)
        self._post(self._entry)
        # Lamport's bakery. Two that drew at once would otherwise both take themselves for the root.
        ticket = 1 + max((other.ticket for other in self._others(head.key)), default=0)
        self._entry = self._entry._replace(ticket=ticket)
        self._post(self._entry)
        others: list[Holder] = []

        def all_have_drawn() -> bool:
            others[:] = self._others(head.key)
            return all(other.ticket != _DRAWING for other in others)

        if not all_have_drawn():
            self._registry.wait_until(all_have_drawn, prefix=self._prefix, timeout=_DRAW_SECONDS)
        ahead = [it for it in others if it.ready or (it.ticket and (it.ticket, it.id) < (ticket, self._entry.id))]
        ahead = sorted((it for it in ahead if any_base or it.base == base), key=lambda it: (it.ticket, it.id))
        middle = (len(ahead) - 1) // 2
        for other in ahead[middle:] + ahead[:middle]:
            if deadline.left() > 0 and self._becomes_ready(other, deadline):
                yield other

    def hold(self, head: Head, deltas: Mapping[int, NDArray[np.uint8]]) -> None:
        """The buffer has been filled with this version, in part by these deltas of the trainer's ranks."""
        self._drop()
        shared = None
        if deltas:
            rows = np.array([(owner, data.ctypes.data, len(data)) for owner, data in deltas.items()], np.int64)
            shared = self._peers.share_tensors(map(torch.from_numpy, deltas.values())), rows.tobytes()
        entry = self._entry._replace(ready=True)
        self._held = _Held(next(self._generations), entry, head, self._buffer.digests, shared)

    def offer(self) -> None:
        """Say what the buffer holds, after any try to fill it. With nothing in it, nobody may wait for this one."""
        if (held := self._holding(self._buffer.holds)) is None:
            self._drop()
            self._registry.delete(self._prefix + self._entry.id)
        else:
            self._post(held.entry)

    def close(self) -> None:
        self._drop()
        self._export.revoke()
        with suppress(ClosedError):  # Closing the engine or the registry has done these.
            self._peers.withdraw(self._entry.id)
        with suppress(ClosedError):
            self._registry.delete(self._prefix + self._entry.id)

    def _drop(self) -> None:
        held, self._held = self._held, None
        if held is not None and held.deltas is not None:
            held.deltas[0].revoke()

    def _holding(self, key: str | None) -> _Held | None:
        held = self._held
        return held if held is not None and held.head.key == key == self._buffer.holds else None

    def _others(self, key: str) -> list[Holder]:
        found = self._directory.holders(self._buffer.plan.key)
        return [other for other in found if other.key == key and other.id != self._entry.id]

    def _becomes_ready(self, other: Holder, deadline: Deadline) -> bool:
        def outcome() -> str | None:
            entry = self._registry.get(self._prefix + other.id)
            now = None if entry is None else unpack(Holder, entry)
            if now is None or now.key != other.key or (now.ticket != other.ticket and not now.ready):
                return "gave up"  # If it tries again, it is behind this one.
            return "ready" if now.ready else None

        wait = self._registry.wait_until
        return other.ready or wait(outcome, prefix=self._prefix + other.id, timeout=deadline.left()) == "ready"

    def _post(self, entry: Holder) -> None:
        self._registry.keep(self._prefix + entry.id, pack(entry), ttl=PRESENCE_SECONDS)

    def _describe(self, call: DescribeRank, _: rpc.Connection) -> RankDescription | Literal["gone"]:
        if (head := self.head(call.key)) is None or not 0 <= call.rank < len(self._tables):
            return "gone"
        return RankDescription(pack(head._replace(digests=[])), head.digests[call.rank], self._tables[call.rank])

    def _list(self, call: ListPieces, _: rpc.Connection) -> HeldPieces | Literal["gone"]:
        if (held := self._holding(call.key)) is None:
            return "gone"
        plan, address = self._buffer.plan, self._buffer.memory.data_ptr()
        pieces = None if call.plan == plan.key else describe_pieces(plan).tobytes()
        deltas = None if held.deltas is None or call.base != held.entry.base else (held.deltas[0].id, held.deltas[1])
        return HeldPieces(held.generation, self._export.id, address, held.digests.tobytes(), pieces, deltas)

    def _check(self, call: CheckPieces, _: rpc.Connection) -> bool:
        held, whole, rows = self._held, self._buffer.whole, np.frombuffer(call.rows, np.int64)
        if held is None or held.generation != call.generation:
            return False
        found = digests_at(select(whole.moves, rows), whole.devices[rows], NO_STREAM)
        is_intact = (found == held.digests[rows]).all()
        return bool(is_intact) and self._holding(held.head.key) is held
