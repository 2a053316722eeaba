"""What publishers and receivers of one model keep in the registry. docs/formats.md lists the entries."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Iterable, Iterator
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
_HISTORY = 1024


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


class RunHistory(NamedTuple):
    """The labels of a run's latest versions, oldest first."""

    run: str
    versions: list[Version]

    def has_passed(self, version: Version) -> bool:
        """Whether the run has published this version, or counted past it."""
        last = self.versions[-1]
        is_lower = isinstance(last, int) and isinstance(version, int) and version < last
        return is_lower or str(version) in map(str, self.versions)


class Reader(NamedTuple):
    """`has` is the key of the last publication fetched. `wants` is the version being waited for, or "" for any.

    One that is `passive` has closed, or takes versions only when it is told to.
    """

    label: str
    has: str | None = None
    wants: str | None = None
    passive: bool = False

    def awaits(self, key: str, version: Version) -> bool:
        """Whether a trainer must expect it to fetch this publication."""
        return self.has != key and (not self.passive if self.wants is None else self.wants in ("", str(version)))


class Holder(NamedTuple):
    """A receiver that serves its pieces of the version `key` once it is `ready`. It answers calls under `id`.

    Its `engine` is the name of its launch. `ticket` is its place in line, and `base` the version that it had before.
    """

    key: str
    version: Version
    id: str
    engine: str
    agent: bytes
    ticket: int = 0
    base: str | None = None
    ready: bool = False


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
        self._history_name = f"{self.prefix}history"
        self.readers_prefix, self.holders_prefix = f"{self.prefix}readers/", f"{self.prefix}holders/"
        self._announced = RunHistory("", [])

    def head(self) -> Head | None:
        data, run = self.registry.get_many([self.head_name, self._run_name])
        head = None if data is None else unpack(Head, data)
        return head if head is not None and (run is None or unpack(Run, run).name == head.run) else None

    def announce(self, head: Head) -> None:
        # A trainer that was replaced but is still open puts its old head back once its successor's has gone. The name
        # of the last run to publish outlasts that run, so that the old head is not taken for a new version.
        self.registry.put(self._run_name, pack(Run(head.run)), ttl=_RUN_SECONDS)
        self.registry.keep(self.head_name, pack(head))
        self._announced = RunHistory(head.run, [*self._announced.versions, head.version][-_HISTORY:])
        self.registry.put(self._history_name, pack(self._announced), ttl=_RUN_SECONDS)

    def last_run(self) -> str | None:
        return None if (data := self.registry.get(self._run_name)) is None else unpack(Run, data).name

    def history(self) -> RunHistory | None:
        return None if (data := self.registry.get(self._history_name)) is None else unpack(RunHistory, data)

    def forget_history(self) -> None:
        """A new trainer has begun, and may publish any of the old labels again."""
        self.registry.delete(self._history_name)

    def holders(self, plan: str = "") -> list[Holder]:
        """All of them, or those whose plan has this key."""
        return [unpack(Holder, entry) for entry in self.registry.items(self.holders_prefix + plan).values()]

    def readers(self) -> list[Reader]:
        return [unpack(Reader, entry) for entry in self.registry.items(self.readers_prefix).values()]

    def table_name(self, run: str, index: int) -> str:
        return f"{self.prefix}tables/{run}/{index}"

    def has_ranks(self, run: str, count: int) -> bool:
        return len(self.registry.names(self.table_name(run, 0).removesuffix("0"))) == count

    def tables(self, run: str, slots: list[str]) -> list[bytes]:
        """Each rank's rendezvous blob."""
        blobs = self.registry.get_many(self.table_name(run, index) for index in range(len(slots)))
        if None in blobs:
            raise PeerError(f"{slots[blobs.index(None)]} has left the registry")
        return [blob for blob in blobs if blob is not None]


def read_catalog(blobs: Iterable[bytes], slots: list[str]) -> tuple[Catalog, list[bytes]]:
    """All ranks' shards, and each rank's agent metadata."""
    agents = []

    def tables() -> Iterator[ShardTable]:
        for rendezvous in map(Rendezvous.decode, blobs):
            agents.append(rendezvous.agent_metadata)
            yield rendezvous.table

    catalog = Catalog(tables(), slots)
    catalog.check_cover()
    return catalog, agents


class Presence:
    """A receiver's entry, by which a trainer knows whom to wait for. It owns that entry; the Receiver calls it."""

    def __init__(self, directory: ModelDirectory, slot: str, *, passive: bool) -> None:
        self.id = secrets.token_hex(8)
        self._registry, self._name = directory.registry, f"{directory.readers_prefix}{self.id}"
        self._state = Reader(f"{slot} on {socket.gethostname()}", passive=passive)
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
            self._registry.put(self._name, pack(self._state._replace(wants=None, passive=True)), ttl=_FAREWELL_SECONDS)


def discover(url: str | os.PathLike[str], *, model: str, timeout: float = 60.0) -> ShardTable:
    """The shards of all ranks for the newest version of a model, with their digests. It waits `timeout` for one."""
    directory = ModelDirectory(url, model)
    with directory.registry:
        head = directory.registry.wait_until(directory.head, prefix=directory.head_name, timeout=seconds(timeout))
        if head is None:
            raise TransferTimeoutError(f"nobody published {model!r} at {directory.registry.url} within {timeout} s")
        merged: dict[str, ShardedTensor] = {}
        for blob, packed in zip(directory.tables(head.run, head.slots), head.digests, strict=True):
            for entry in signed(Rendezvous.decode(blob).table, packed).tensors:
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
