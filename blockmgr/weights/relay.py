"""Let receivers that take the same pieces read them from one another, so that the trainer sends each piece once.

Those after one version draw tickets and form a binary tree. Only its root reads from the trainer. Whatever goes wrong
with a parent sends its child to the trainer, and what arrives is checked against the publisher's digests either way.
"""

from __future__ import annotations

import logging
from contextlib import suppress

from blockmgr.errors import ClosedError, TransferError
from blockmgr.transfer.backends.ucx import PeerService, TensorRead
from blockmgr.weights.discovery import PRESENCE_SECONDS, Board, Head, Twin, pack, unpack, unpack_digests
from blockmgr.weights.landing import Landing
from blockmgr.weights.table import HOST
from blockmgr.weights.trainer import Clock, settle

log = logging.getLogger(__name__)


class Relay:
    def __init__(self, board: Board, peers: PeerService, landing: Landing, reader: str) -> None:
        self._registry, self._peers, self._landing = board.registry, peers, landing
        self._prefix = f"{board.prefix}twins/{landing.plan.key}/"
        self._name = f"{self._prefix}{reader}"
        self._export = peers.share_tensors([landing.buffer])
        self._ticket = 0
        self._read: tuple[int, TensorRead] | None = None

    def queue(self, head: Head) -> str | None:
        """Take a place in the tree for this version. Returns the parent's entry, or None for the root."""
        others = self._others()
        if self._ticket and not others:  # Nobody would read a ticket. A newcomer finds the offer afterwards.
            return None
        self._ticket = 1 + max((twin.ticket for twin in others.values() if twin.key == head.key), default=0)
        self._post(head.key, None)
        mine = (self._ticket, self._name)
        # Again, for those that drew a ticket meanwhile.
        twins = [(name, twin) for name, twin in self._others().items() if twin.key == head.key]
        ahead = sorted((twin.ticket, name) for name, twin in twins if twin.digests or (twin.ticket, name) < mine)
        return ahead[(len(ahead) - 1) // 2][1] if ahead else None

    def fetch(self, parent: str, head: Head, clock: Clock) -> bool:
        """Fill the landing from the parent, in half of the time that is left. Returns whether that worked."""
        patience = Clock(clock.allowance() / 2)

        def settled() -> list[Twin] | None:
            entry = self._registry.get(parent)
            twin = None if entry is None else unpack(Twin, entry)
            if twin is None or twin.key != head.key:
                return []
            return None if twin.digests is None else [twin]

        for twin in self._registry.wait_until(settled, prefix=parent, timeout=patience.left()) or ():
            try:
                self._copy(twin, head, max(patience.left(), Clock.FLOOR / 2))
                return True
            except TransferError as error:
                log.info("another receiver could not serve version %r, so the trainer will: %s", head.version, error)
        return False

    def offer(self) -> None:
        """Serve what the landing holds, or stop being anybody's parent if that is nothing."""
        if self._landing.holds is None:
            self._registry.delete(self._name)
        else:
            self._post(self._landing.holds, self._landing.digests.tobytes())

    def close(self) -> None:
        self._export.revoke()
        with suppress(ClosedError):  # Closing the registry has deleted it.
            self._registry.delete(self._name)

    def _copy(self, twin: Twin, head: Head, timeout: float) -> None:
        landing = self._landing
        assert twin.digests is not None
        expected = landing.plan.expect(unpack_digests(twin.digests), head.shard_digests)
        if self._read is None or self._read[0] != twin.address:
            moves = landing.whole.moves
            moves = moves._replace(src=twin.address + landing.starts[:-1], src_strides=moves.dst_strides)
            self._read = (twin.address, TensorRead(moves))
        landing.holds = None
        peer = self._peers.connect(twin.agent)
        device = None if landing.device == HOST else landing.device
        handle = peer.read(
            twin.export, self._read[1], expect=expected, device=device, keep=[landing.buffer], timeout=timeout
        )
        try:
            handle.wait()
        finally:
            settle([handle])
        landing.digests, landing.holds = expected, head.key

    def _others(self) -> dict[str, Twin]:
        entries = self._registry.items(self._prefix).items()
        return {name: unpack(Twin, entry) for name, entry in entries if name != self._name}

    def _post(self, key: str, digests: bytes | None) -> None:
        twin = Twin(key, self._ticket, self._peers.metadata, self._export.id, self._landing.buffer.data_ptr(), digests)
        self._registry.keep(self._name, pack(twin), ttl=PRESENCE_SECONDS)
