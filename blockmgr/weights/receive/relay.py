"""Let receivers that take the same pieces read them from one another, so that the trainer sends each piece once.

Those after one version draw tickets and form a binary tree. Only its root reads from the trainer. Whatever goes wrong
with a parent sends its child to the trainer, and what arrives is checked against the publisher's digests either way.
"""

from __future__ import annotations

import logging
from contextlib import suppress

from blockmgr.errors import ClosedError, TransferError
from blockmgr.transfer.backends.ucx import PeerService, TensorRead
from blockmgr.weights.discovery import PRESENCE_SECONDS, Head, ModelDirectory, RelayOffer, pack, unpack, unpack_digests
from blockmgr.weights.receive.buffer import ReceiveBuffer
from blockmgr.weights.receive.client import Deadline, settle
from blockmgr.weights.table import HOST

log = logging.getLogger(__name__)


class Relay:
    """Owns the export of a ReceiveBuffer, and the entry that offers it. The Receiver's caller calls it."""

    def __init__(self, directory: ModelDirectory, peers: PeerService, buffer: ReceiveBuffer, reader: str) -> None:
        self._registry, self._peers, self._buffer = directory.registry, peers, buffer
        self._prefix = f"{directory.prefix}twins/{buffer.plan.key}/"
        self._name = f"{self._prefix}{reader}"
        self._export = peers.share_tensors([buffer.memory])
        self._ticket = 0
        self._read: tuple[int, TensorRead] | None = None

    def queue(self, head: Head) -> str | None:
        """Take a place in the tree for this version. Returns the parent's entry, or None for the root."""
        others = self._others()
        if self._ticket and not others:  # Nobody would read a ticket. A newcomer finds the offer afterwards.
            return None
        self._ticket = 1 + max((offer.ticket for offer in others.values() if offer.key == head.key), default=0)
        self._post(head.key, None)
        mine = (self._ticket, self._name)
        # Again, for those that drew a ticket meanwhile.
        offers = [(name, offer) for name, offer in self._others().items() if offer.key == head.key]
        ahead = sorted((offer.ticket, name) for name, offer in offers if offer.digests or (offer.ticket, name) < mine)
        return ahead[(len(ahead) - 1) // 2][1] if ahead else None

    def fetch(self, parent: str, head: Head, deadline: Deadline) -> bool:
        """Fill the buffer from the parent, in half of the time that is left. Returns whether that worked."""
        patience = Deadline(deadline.allowance() / 2)

        def settled() -> list[RelayOffer] | None:
            entry = self._registry.get(parent)
            offer = None if entry is None else unpack(RelayOffer, entry)
            if offer is None or offer.key != head.key:
                return []
            return None if offer.digests is None else [offer]

        for offer in self._registry.wait_until(settled, prefix=parent, timeout=patience.left()) or ():
            try:
                self._copy(offer, head, max(patience.left(), Deadline.FLOOR / 2))
                return True
            except TransferError as error:
                log.info("another receiver could not serve version %r, so the trainer will: %s", head.version, error)
        return False

    def offer(self) -> None:
        """Serve what the buffer holds, or stop being anybody's parent if that is nothing."""
        if self._buffer.holds is None:
            self._registry.delete(self._name)
        else:
            self._post(self._buffer.holds, self._buffer.digests.tobytes())

    def close(self) -> None:
        self._export.revoke()
        with suppress(ClosedError):  # Closing the registry has deleted it.
            self._registry.delete(self._name)

    def _copy(self, offer: RelayOffer, head: Head, timeout: float) -> None:
        buffer = self._buffer
        assert offer.digests is not None
        expected = buffer.plan.expect(unpack_digests(offer.digests), head.shard_digests)
        if self._read is None or self._read[0] != offer.address:
            moves = buffer.whole.moves
            moves = moves._replace(src=offer.address + buffer.starts[:-1], src_strides=moves.dst_strides)
            self._read = (offer.address, TensorRead(moves))
        buffer.holds = None
        peer = self._peers.connect(offer.agent)
        device = None if buffer.device == HOST else buffer.device
        handle = peer.read(
            offer.export, self._read[1], expect=expected, device=device, keep=[buffer.memory], timeout=timeout
        )
        try:
            handle.wait()
        finally:
            settle([handle])
        buffer.digests, buffer.holds = expected, head.key

    def _others(self) -> dict[str, RelayOffer]:
        entries = self._registry.items(self._prefix).items()
        return {name: unpack(RelayOffer, entry) for name, entry in entries if name != self._name}

    def _post(self, key: str, digests: bytes | None) -> None:
        offer = RelayOffer(
            key, self._ticket, self._peers.metadata, self._export.id, self._buffer.memory.data_ptr(), digests
        )
        self._registry.keep(self._name, pack(offer), ttl=PRESENCE_SECONDS)
