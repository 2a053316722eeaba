"""What publishers and receivers of one model keep in the registry. docs/formats.md lists the entries."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import quote

import msgpack
import numpy as np

from blockmgr.errors import ConfigError, FormatError, PeerError, TransferTimeoutError
from blockmgr.registry import Registry
from blockmgr.runtime.handle import seconds
from blockmgr.transfer.digests import Digest
from blockmgr.transfer.plan import Parts
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.table import Rendezvous, ShardedTensor, ShardTable, with_digests

Version: TypeAlias = int | str
Entry = TypeVar("Entry", bound=NamedTuple)

PROTOCOL = 1
PRESENCE_SECONDS = 10.0  # How long a dead receiver is still taken for alive.
_FAREWELL_SECONDS = 120.0
_RUN_SECONDS = 30 * 86400.0
_MAX_NAME = 256


class Head(NamedTuple):
    """The newest complete publication. `serial` counts those of its run; `digests` has each rank's, packed, or None."""

    run: str
    serial: int
    version: Version
    slots: list[str]
    digests: list[bytes | None]
    deltas: bool

    @property
    def key(self) -> str:
        return f"{self.run}.{self.serial}"

    @property
    def shard_digests(self) -> Parts | None:
        """In the catalog's order. None unless every rank has digests."""
        known = [packed for packed in self.digests if packed is not None]
        return unpack_digests(b"".join(known)) if len(known) == len(self.digests) else None


class Run(NamedTuple):
    """The last run to publish."""

    name: str


class Reader(NamedTuple):
    """`has` is the key of the last publication fetched. `wants` is the version being waited for, or "" for any."""

    label: str
    has: str | None = None
    wants: str | None = None
    closed: bool = False


class RelayOffer(NamedTuple):
    """Where a receiver serves its pieces to others. `digests` is None until it holds the version `key`."""

    key: str
    ticket: int
    agent: bytes
    export: int
    address: int
    digests: bytes | None


class ModelDirectory:
    """The entries of one model. It owns a Registry, which its maker closes. Any thread may call it."""

    def __init__(self, url: str | os.PathLike[str], model: str) -> None:
        if not isinstance(model, str) or not 0 < len(model) <= _MAX_NAME or not model.isprintable():
            raise ConfigError(f"model is {model!r:.80}; give a name of 1 to {_MAX_NAME} printable characters")
        self.model = model
        self.registry = Registry(url)
        self.prefix = f"weights/{quote(model, safe='')}/"
        self.head_name = f"{self.prefix}head"
        self._run_name = f"{self.prefix}run"
        self.readers_prefix = f"{self.prefix}readers/"

    def head(self) -> Head | None:
        data, run = self.registry.get_many([self.head_name, self._run_name])
        head = None if data is None else unpack(Head, data)
        return head if head is not None and (run is None or unpack(Run, run).name == head.run) else None

    def announce(self, head: Head) -> None:
        # A trainer that was replaced but is still open puts its old head back once its successor's has gone. The name
        # of the last run to publish outlasts that run, so that the old head is not taken for a new version.
        self.registry.put(self._run_name, pack(Run(head.run)), ttl=_RUN_SECONDS)
        self.registry.keep(self.head_name, pack(head))

    def readers(self) -> list[Reader]:
        return [unpack(Reader, entry) for entry in self.registry.items(self.readers_prefix).values()]

    def table_name(self, run: str, index: int) -> str:
        return f"{self.prefix}tables/{run}/{index}"

    def has_ranks(self, run: str, count: int) -> bool:
        return len(self.registry.names(self.table_name(run, 0).removesuffix("0"))) == count

    def rendezvous(self, run: str, slots: list[str]) -> Iterator[Rendezvous]:
        blobs = self.registry.get_many(self.table_name(run, index) for index in range(len(slots)))
        for slot, blob in zip(slots, blobs, strict=True):
            if blob is None:
                raise PeerError(f"{slot} has left the registry")
            yield Rendezvous.decode(blob)

    def catalog(self, run: str, slots: list[str]) -> tuple[Catalog, list[bytes]]:
        """All ranks' shards, and each rank's agent metadata."""
        agents = []

        def tables() -> Iterator[ShardTable]:
            for rendezvous in self.rendezvous(run, slots):
                agents.append(rendezvous.agent_metadata)
                yield rendezvous.table

        catalog = Catalog(tables(), slots)
        catalog.check_cover()
        return catalog, agents


class Presence:
    """A receiver's entry, by which a trainer knows whom to wait for. It owns that entry; the Receiver calls it."""

    def __init__(self, directory: ModelDirectory, slot: str) -> None:
        self.id = secrets.token_hex(8)
        self._registry, self._name = directory.registry, f"{directory.readers_prefix}{self.id}"
        self._state = Reader(f"{slot} on {socket.gethostname()}")
        self._told: Reader | None = None
        self.tell()

    def tell(self, *, has: str | None = None, wants: str | None = None) -> None:
        self._state = state = self._state._replace(has=has or self._state.has, wants=wants)
        if state != self._told:
            self._told = None  # Not known, if the write is interrupted.
            self._registry.keep(self._name, pack(state), ttl=PRESENCE_SECONDS)
            self._told = state

    def leave(self) -> None:
        """A receiver that fetched a version and closed still counts as having read it."""
        if self._state.has is not None:
            self._registry.put(self._name, pack(self._state._replace(wants=None, closed=True)), ttl=_FAREWELL_SECONDS)


def discover(url: str | os.PathLike[str], *, model: str, timeout: float = 60.0) -> ShardTable:
    """The shards of all ranks for the newest version of a model, with their digests. It waits `timeout` for one."""
    directory = ModelDirectory(url, model)
    with directory.registry:
        head = directory.registry.wait_until(directory.head, prefix=directory.head_name, timeout=seconds(timeout))
        if head is None:
            raise TransferTimeoutError(f"nobody published {model!r} at {directory.registry.url} within {timeout} s")
        merged: dict[str, ShardedTensor] = {}
        for rendezvous, packed in zip(directory.rendezvous(head.run, head.slots), head.digests, strict=True):
            for entry in signed(rendezvous.table, packed).tensors:
                earlier = merged[entry.name].shards if entry.name in merged else ()
                merged[entry.name] = entry._replace(shards=earlier + entry.shards)
        return ShardTable(tuple(merged.values()))


def signed(table: ShardTable, packed: bytes | None) -> ShardTable:
    """A rank's table with the digests that a head has for it."""
    return table if packed is None else with_digests(table, (Digest(*each) for each in unpack_digests(packed).tolist()))


def checked_version(version: Version) -> Version:
    if isinstance(version, np.integer):
        version = int(version)
    if isinstance(version, str) and 0 < len(version) <= _MAX_NAME and version.isprintable():
        return version
    if type(version) is int and abs(version) < 1 << 63:
        return version
    raise ConfigError(f"version is {version!r:.80}; give a whole number, or a name of 1 to {_MAX_NAME} characters")


def pack(fields: tuple[Any, ...]) -> bytes:
    return bytes(msgpack.packb([PROTOCOL, *fields], unicode_errors="replace"))


def unpack(kind: type[Entry], data: bytes) -> Entry:
    """Fields after the known ones are ignored, so that a later release can add some."""
    try:
        protocol, *fields = msgpack.unpackb(data)
        if protocol == PROTOCOL:
            return kind._make(fields[: len(kind._fields)])
    except (ValueError, TypeError):
        raise FormatError("a registry entry under weights/ is not blockmgr's; use another registry") from None
    raise FormatError(f"a peer speaks refit protocol {protocol!r:.40}, not {PROTOCOL}; run one release everywhere")


def unpack_digests(packed: bytes) -> Parts:
    return np.frombuffer(packed, np.uint64).reshape(-1, 2)
