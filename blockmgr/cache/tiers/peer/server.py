"""Answering peers: what is held here, and leases that keep blocks in place while a peer reads them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np

from blockmgr.cache.keys import KEY_BYTES, unpack_keys
from blockmgr.cache.tiers.base import Pin, TierContext, at
from blockmgr.errors import FormatError
from blockmgr.runtime import rpc

if TYPE_CHECKING:
    from blockmgr.transfer.backends.ucx import Lease, PeerService

MAX_KEYS = 1 << 18

_MAX_REPLY_BYTES = 48 << 20
_MAX_LEASE_SECONDS = 600.0


@dataclass(frozen=True)
class AskPeer(
    rpc.Call[list[bytes] | list[tuple[str, bytes, bytes, Annotated[list[int], rpc.Max(MAX_KEYS)], bytes | None]]]
):
    """To "find", `chains` has the keys of each group, and the other verbs those of `group`."""

    verb: Literal["hello", "find", "lend", "drop"]
    chains: list[bytes]
    group: int = 0
    seconds: float = 0
    tier: str = ""


class Lender:
    def __init__(self, context: TierContext, network: PeerService) -> None:
        self._context, self._network = context, network
        self._leases: set[Lease] = set()

    def answer(self, message: AskPeer, caller: rpc.Connection) -> Any:
        try:
            if sum(map(len, message.chains)) > MAX_KEYS * KEY_BYTES:
                raise ValueError(f"it has over {MAX_KEYS:,} keys")
            chains = [unpack_keys(packed) for packed in message.chains]
            if message.verb == "find":
                return self._find(chains)
            if message.verb == "lend":
                return self._lend(message.group, chains[0], min(message.seconds, _MAX_LEASE_SECONDS), caller)
            if message.verb == "drop":
                self._drop(message.group, message.tier, chains[0])
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise FormatError(f"not a request of the cache: {error!r}") from error
        return []

    def close(self) -> None:
        for lease in self._leases.copy():
            lease.revoke()

    def _find(self, chains: list[list[bytes]]) -> list[bytes]:
        masks = [np.zeros(len(keys), np.bool_) for keys in chains]
        with self._context.lock:
            for tier in self._context.local_tiers():
                for group, keys in enumerate(chains):
                    masks[group] |= tier.contains(group, keys)
        return [mask.tobytes() for mask in masks]

    def _lend(self, group: int, keys: list[bytes], seconds: float, caller: Any) -> list[list[Any]]:
        config = self._context.groups.layouts[group].config
        keys = list(dict.fromkeys(keys))[: _MAX_REPLY_BYTES // (32 + 16 * config.num_layers * config.num_heads)]
        parts, left = [], keys
        with self._context.lock:
            for tier in self._context.local_tiers():
                if (pin := tier.pin(group, left)).rows:
                    parts.append((tier.name, at(left, pin.rows), pin))
                    left = at(left, np.flatnonzero(~tier.contains(group, left)).tolist())
                else:
                    pin.release()
                tier.touch(group, keys)
        reply = []
        try:
            for part in parts:
                reply.append(self._lease(*part, seconds, caller))
        finally:
            for *_, pin in parts[len(reply) :]:
                self._end(None, pin)
        return reply

    def _lease(self, home: str, keys: list[bytes], pin: Pin, seconds: float, caller: Any) -> list[Any]:
        assert pin.blocks is not None
        layout, slots, digests, *_ = pin.blocks()
        lease = self._network.lease(layout, slots, seconds=seconds, holder=caller)
        self._leases.add(lease)
        lease.ended.add_done_callback(lambda _: self._end(lease, pin), released=True)
        return [home, lease.blob, b"".join(keys), slots, None if digests is None else digests.tobytes()]

    def _end(self, lease: Lease | None, pin: Pin) -> None:
        self._leases.discard(lease)
        with self._context.lock:
            pin.release()

    def _drop(self, group: int, home: str, keys: list[bytes]) -> None:
        """A reader found these corrupt."""
        with self._context.lock:
            for tier in self._context.local_tiers():
                if tier.name == home:
                    tier.stats.counts["corrupt_blocks"] += int(tier.contains(group, keys).sum())
                    tier.discard(group, keys)
