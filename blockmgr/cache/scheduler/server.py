"""A rank's end of the scheduler's connection."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import NamedTuple

from blockmgr.cache.keys import KEY_BYTES, KeySpace, unpack_keys
from blockmgr.cache.scheduler.messages import (
    Delete,
    GetStats,
    GetWeights,
    Match,
    RankReply,
    Unkeep,
    Unpin,
    packed_space,
)
from blockmgr.cache.tiers.base import Selector
from blockmgr.errors import FormatError
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import RELEASE_SECONDS, TransferHandle
from blockmgr.runtime.threads import WorkerPool


class ServedCache(NamedTuple):
    """What the server calls in its manager. Only `delete` may block."""

    lookup: Callable[[bytes, str | None, bool], TransferHandle[int]]  # As the fields of a `Match`.
    sources: Callable[[str], list[tuple[str, int]]]
    unpin: Callable[[str], object]
    pinned: Callable[[], Collection[object]]
    space: Callable[[], KeySpace]
    note_tenant: Callable[[bytes, int], object]
    bind: Callable[[list[bytes]], object]
    deletions: Collection[object]
    delete: Callable[[Selector], object]
    unkeep: Callable[[], object]
    stats: Callable[[], dict[str, float]]


class CacheServer:
    """Owns a listening socket, and the loop on which all requests run. A client's pins end with its connection."""

    def __init__(self, cache: ServedCache, address: str | os.PathLike[str]) -> None:
        self._cache = cache
        self._pins: dict[rpc.Connection, dict[str, TransferHandle[int]]] = {}
        self._weights: tuple[KeySpace | None, bytes] = None, b""
        self._clearing = WorkerPool("cache-clear", 1)
        with contextlib.ExitStack() as parts:
            parts.callback(lambda: self._clearing.close(time.monotonic() + RELEASE_SECONDS))
            parts.callback((loop := rpc.EventLoop("cache-server")).close)
            parts.callback((server := rpc.RpcServer(loop, address)).close)
            server.serve(Match, self._match)
            server.serve(Unpin, lambda message, client: self._unpin(client, message.pin))
            server.serve(Delete, self._delete)
            server.serve(Unkeep, self._unkeep)
            server.serve(GetWeights, self._get_weights)
            server.serve(GetStats, lambda *_: self._reply(0)._replace(stats=list(cache.stats().items())))
            self.address = server.address
            self.close = parts.pop_all().close

    def _reply(self, hit: int, pin: str | None = None) -> RankReply:
        if (space := self._cache.space()) is not self._weights[0]:
            self._weights = space, packed_space(space)
        sources = [] if pin is None else self._cache.sources(pin)
        return RankReply(hit, self._weights[1], len(self._cache.deletions), sources, [])

    def _get_weights(self, message: GetWeights, client: rpc.Connection) -> RankReply:
        if message.first:
            self._cache.note_tenant(message.first, message.tenant)
        return self._reply(0)

    def _match(self, message: Match, client: rpc.Connection) -> RankReply | Awaitable[RankReply]:
        for keys in (message.keys, message.after):
            if len(keys) % KEY_BYTES:
                raise FormatError(f"a key has {KEY_BYTES} bytes, and {len(keys)} bytes are no number of keys")
        if message.after:  # The shared store is searched from a request's start.
            self._cache.bind(unpack_keys(message.after + message.keys))
        pins = self._pins_of(client)
        if message.pin in pins:
            pins[message.pin].cancel()
        lookup = self._cache.lookup(message.keys, message.pin, message.counted)
        if message.pin is not None:
            pins[message.pin] = lookup

        async def later() -> RankReply:
            return self._reply(await lookup, message.pin)

        return self._reply(lookup.wait(), message.pin) if lookup.done() else later()

    def _pins_of(self, client: rpc.Connection) -> dict[str, TransferHandle[int]]:
        if client not in self._pins:
            self._pins[client] = {}
            client.on_close(partial(self._leave, client))
        pins = self._pins[client]
        if len(pins) > 64 and len(pins) > 2 * len(live := self._cache.pinned()):  # Loads have let go of the others.
            pins = self._pins[client] = {pin: made for pin, made in pins.items() if pin in live or not made.done()}
        return pins

    def _unpin(self, client: rpc.Connection, pin: str) -> None:
        if (lookup := self._pins.get(client, {}).pop(pin, None)) is not None:
            lookup.cancel()  # Or it would pin its hit later.
        self._cache.unpin(pin)

    def _leave(self, client: rpc.Connection) -> None:
        for pin in list(self._pins[client]):
            self._unpin(client, pin)
        del self._pins[client]

    def _unkeep(self, message: Unkeep, client: rpc.Connection) -> RankReply:
        self._cache.unkeep()
        return self._reply(0)

    async def _delete(self, message: Delete, client: rpc.Connection) -> RankReply:
        await self._clearing.call(self._cache.delete, Selector(tenant=message.tenant, local=message.local))
        return self._reply(0)
