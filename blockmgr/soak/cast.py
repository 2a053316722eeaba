"""The processes of a soak, and what each must get done."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Role(NamedTuple):
    """`suffers` names the faults that it gets. Ranks of a `gang` work in step, and are restarted together."""

    name: str
    workload: str
    suffers: tuple[str, ...]
    achieves: tuple[str, ...]
    gang: str | None = None
    tcp: bool = False

    @property
    def steady(self) -> bool:
        """Whether it lives through the whole run, so that a leak shows."""
        return not {"kill", "interrupt"}.intersection(self.suffers)


_MORTAL = ("freeze", "kill", "interrupt")
_HITS = ("hits in host memory", "hits on disk", "hits at peers", "hybrid hits")
_CACHE = ("blocks stored", "blocks loaded", "layers loaded one by one", "loads pinned by a client", "flushes", *_HITS)
_STORING = (*_CACHE, "hits in the store")
_PEER = ("blocks read from memory", "blocks read from disk", "blocks pushed")
_SHARED, _TCP = "copies through shared memory", "copies over TCP"
_RECEIVER = ("refits from one rank", "refits from shards")

CAST = (
    Role("cache-0", "cache", ("freeze", "host flip", "disk flip", "full disk"), (*_CACHE, "weight versions")),
    Role("cache-1", "cache", (*_MORTAL, "store damage"), _STORING),
    Role("cache-2", "cache", (*_MORTAL, "host flip", "disk flip", "store damage"), _STORING, tcp=True),
    Role("peer-0", "peer", ("freeze", "export flip"), (*_PEER, _SHARED, _TCP)),
    Role("peer-1", "peer", ("freeze", "export flip"), (*_PEER, _TCP), tcp=True),
    Role("peer-2", "peer", _MORTAL, _PEER),
    Role("trainer", "trainer", ("freeze",), ("versions published",)),
    Role("shard-0", "trainer", _MORTAL, ("versions published",), gang="shards"),
    Role("shard-1", "trainer", _MORTAL, ("versions published",), gang="shards"),
    Role("engine-0", "receiver", ("freeze", "weight flip"), _RECEIVER, gang="engine"),
    Role("engine-1", "receiver", ("freeze", "weight flip"), _RECEIVER, gang="engine", tcp=True),
    Role("receiver", "receiver", _MORTAL, (*_RECEIVER, "refits by delta", "refits in place")),
)


class Board:
    """Numbers that all processes see, by role and field. Processes that are forked later share it."""

    _FIELDS = ("frozen", "killed", "full", "step 0", "step 1", "holds 0", "holds 1", "version")

    def __init__(self, cast: Sequence[Role]) -> None:
        keys = [(role.name, field) for role in cast for field in self._FIELDS]
        self._places = {key: place for place, key in enumerate(keys)}
        self._numbers = memoryview(mmap.mmap(-1, 8 * len(keys))).cast("q")

    def __getitem__(self, key: tuple[str, str]) -> int:
        return self._numbers[self._places[key]]

    def __setitem__(self, key: tuple[str, str], number: int) -> None:
        self._numbers[self._places[key]] = number

    def reset(self, name: str) -> None:
        for field in self._FIELDS:
            self[name, field] = 0


@dataclass(frozen=True)
class Stage:
    """What the processes of one run have in common."""

    seed: int
    cast: Sequence[Role]
    directory: Path
    board: Board

    @property
    def small_disk(self) -> Path:
        return self.directory / "small"

    @property
    def registry(self) -> Path:
        return self.small_disk / "registry"

    @property
    def store(self) -> Path:
        return self.directory / "store"

    def home(self, role: Role) -> Path:
        return (self.small_disk if "full disk" in role.suffers else self.directory) / role.name

    def block_files(self, role: Role) -> list[Path]:
        return sorted(self.home(role).glob("**/*.blocks"))

    def gang(self, role: Role) -> list[Role]:
        return [other for other in self.cast if other == role or (role.gang is not None and other.gang == role.gang)]
