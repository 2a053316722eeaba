"""Answering peers: what is held here, and leases that keep blocks in place while a peer reads them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from blockmgr.cache.groups import Chain
from blockmgr.cache.keys import KEY_BYTES, unpack_keys
from blockmgr.cache.ledger import Ledger, Request, locate
from blockmgr.cache.scribe import Scribe
from blockmgr.cache.tier import Shelf
from blockmgr.errors import FormatError

if TYPE_CHECKING:
    from blockmgr.transfer.backends.ucx.exports import Grant
    from blockmgr.transfer.backends.ucx.hub import Hub

MAX_KEYS = 1 << 18

_MAX_REPLY_BYTES = 48 << 20
_MAX_LEASE_SECONDS = 600.0


class Lender:
    def __init__(self, ledger: Ledger, scribe: Scribe, network: Hub) -> None:
        self._ledger, self._scribe, self._network = ledger, scribe, network
        self._leases: set[Grant] = set()

    def answer(self, message: Any, caller: Any) -> Any:
        try:
            verb = message["verb"]
            if sum(map(len, message.get("chains", [message.get("keys", b"")]))) > MAX_KEYS * KEY_BYTES:
                raise ValueError(f"it has over {MAX_KEYS:,} keys")
            if verb == "find":
                return self._find([unpack_keys(packed) for packed in message["chains"]])
            if verb == "lend":
                seconds = min(float(message["seconds"]), _MAX_LEASE_SECONDS)
                return self._lend(message["group"], unpack_keys(message["keys"]), seconds, caller)
            if verb == "drop":
                self._drop(message["group"], message["tier"], unpack_keys(message["keys"]))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise FormatError(f"not a request of the cache: {error!r}") from error
        return None

    def close(self) -> None:
        for lease in self._leases.copy():
            lease.revoke()

    def _find(self, chains: list[Chain]) -> list[bytes]:
        with self._ledger.lock:
            return [mask.tobytes() for mask in self._ledger.held(Request(chains, self._ledger.epoch))]

    def _lend(self, group: int, keys: Chain, seconds: float, caller: Any) -> list[list[Any]]:
        ledger, config = self._ledger, self._ledger.groups.layouts[group].config
        keys = list(dict.fromkeys(keys))[: _MAX_REPLY_BYTES // (32 + 16 * config.num_layers * config.num_heads)]
        with ledger.lock:
            shelves, parts = ledger.usable(group), []
            for shelf, rows, slots in locate(shelves, keys, range(len(keys))):
                ledger.pin(holder := object(), shelf, slots)
                parts.append((shelf, [keys[row] for row in rows], slots, holder))
            for shelf in shelves:
                shelf.touch(keys)
        self._scribe.write_soon()
        reply = []
        try:
            for part in parts:
                reply.append(self._lease(*part, seconds, caller))
        finally:
            for *_, holder in parts[len(reply) :]:
                self._end(None, holder)
        return reply

    def _lease(
        self, shelf: Shelf, keys: Chain, slots: list[int], holder: object, seconds: float, caller: Any
    ) -> list[Any]:
        lease, digests = self._network.lease(shelf.layout, slots, seconds=seconds, holder=caller), shelf.expect(slots)
        self._leases.add(lease)
        lease.ended.add_done_callback(lambda _: self._end(lease, holder), released=True)
        return [shelf.tier.name, lease.blob, b"".join(keys), slots, None if digests is None else digests.tobytes()]

    def _end(self, lease: Grant | None, holder: object) -> None:
        self._leases.discard(lease)
        with self._ledger.lock:
            self._ledger.unpin(holder)

    def _drop(self, group: int, tier: str, keys: Chain) -> None:
        """A reader found these corrupt."""
        with self._ledger.lock:
            if (shelf := self._ledger.shelf(group, tier)) is not None:
                shelf.tier.tally.counts["corrupt_blocks"] += len(shelf.held(keys))
                shelf.remove(keys)
        self._scribe.write_soon()
