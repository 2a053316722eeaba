"""The leases of vLLM's KV hints, which hold a session's blocks in their tiers for a while."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from blockmgr.cache.manager import BlockManager, internals_of
from blockmgr.runtime.handle import TransferHandle


class _Wish(NamedTuple):
    leases: dict[str, float]
    keys: list[bytes]
    store: TransferHandle[int]


class _Grant(NamedTuple):
    keys: list[bytes]
    until: float
    pinning: TransferHandle[int]


class Leases:
    """Owns a pin for each lease. With the kept blocks, they take at most `share` of a tier. One thread calls it."""

    def __init__(self, manager: BlockManager, share: float) -> None:
        self._manager, self._share = manager, share
        self._key_bytes = sum(
            group.layout.config.block_bytes * manager.block_tokens // (group.block_tokens or manager.block_tokens)
            for group in manager.groups
        )
        self._leases: dict[str, _Grant] = {}
        self._keys, self._next_end = 0, math.inf
        self._asked: dict[str, _Wish] = {}
        self._due: list[_Wish] = []
        self._invalid: list[_Wish] = []  # Their leases were invalidated before their stores had ended.

    def ask(self, request: str, leases: dict[str, float], keys: list[bytes], store: TransferHandle[int]) -> None:
        """They are granted when the request and its last store have ended."""
        self._asked[request] = _Wish(dict(leases), keys, store)

    def ended(self, request: str) -> None:
        if request in self._asked:
            self._due.append(self._asked.pop(request))

    def begin(self, released: list[tuple[str, bool]]) -> None:
        """Called before each step's stores, which are what evicts."""
        for wish in [wish for wish in self._due if wish.store.done()]:
            self._due.remove(wish)
            for name, seconds in wish.leases.items():
                self._grant(name, wish.keys, seconds)
        self._expire()
        dropped: list[list[bytes]] = []
        for name, invalidated in released:
            if invalidated:
                dropped += [self._leases[name].keys] if name in self._leases else []
                self._invalid += [wish for wish in self._due if name in wish.leases]
            self._release(name)
            for wish in (*self._due, *self._asked.values()):
                wish.leases.pop(name, None)
        for wish in [wish for wish in self._invalid if wish.store.done()]:
            self._invalid.remove(wish)
            dropped.append(wish.keys)
        held = {key for lease in self._leases.values() for key in lease.keys} if dropped else set()
        for keys in dropped:  # What other leases hold of them is a prefix.
            internals_of(self._manager).discard(keys, sum(map(held.__contains__, keys)))

    def _grant(self, name: str, keys: list[bytes], seconds: float) -> None:
        """It takes the place of an earlier one of this name, and lasts at least as long."""
        until = max(time.monotonic() + seconds, self._leases[name].until if name in self._leases else 0)
        self._release(name)
        stats = self._manager.stats()
        tiers = [tier for tier in ("host", "disk") if stats.get(f"{tier}_capacity_bytes")]
        free = (self._share * stats[f"{tier}_capacity_bytes"] - stats[f"{tier}_kept_bytes"] for tier in tiers)
        if keys := keys[: max(int(min(free, default=0) // self._key_bytes) - self._keys, 0)]:
            self._leases[name] = _Grant(keys, until, internals_of(self._manager).pin(keys, f"lease {name}"))
            self._keys, self._next_end = self._keys + len(keys), min(self._next_end, until)

    def _release(self, name: str) -> None:
        if (lease := self._leases.pop(name, None)) is not None:
            lease.pinning.cancel()
            self._manager.unpin(f"lease {name}")
            self._keys -= len(lease.keys)

    def _expire(self) -> None:
        if self._leases and (now := time.monotonic()) >= self._next_end:
            for name in [name for name, lease in self._leases.items() if lease.until <= now]:
                self._release(name)
            self._next_end = min((lease.until for lease in self._leases.values()), default=math.inf)
