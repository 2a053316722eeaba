"""Which directory under a `disk_dir` a rank uses.

A setup is a model with its dtype, block geometry, split and engine settings. Each directory holds one rank of one setup
and has one writer, so a manager that finds `rank-0` in use, or made for another setup, goes on to `rank-0.1` and so on.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from blockmgr.cache.groups import Groups
from blockmgr.cache.naming import Naming, Version
from blockmgr.cache.tiers.disk import index
from blockmgr.cache.tiers.disk.directory import (
    ENGINE_FILE,
    Budget,
    CacheDirectory,
    group_paths,
    groups_in,
    owner_fields,
    rank_directories,
)
from blockmgr.cache.tiers.disk.files import Occupied, WriterLock, read_start
from blockmgr.cache.tiers.disk.migration import NEW
from blockmgr.cache.tiers.disk.survey import holding_of
from blockmgr.errors import BlockmgrError, DiskFullError, StorageError
from blockmgr.layouts.file import storage_error
from blockmgr.layouts.framing import HEADER_BYTES

_log = logging.getLogger(__name__)

EARLIER_SETUPS = 4
"""How many other setups keep their blocks, for a rollback."""
_MOST_DIRECTORIES = 1024


class Setup(NamedTuple):
    """What a rank asks of a directory. `owners` has each layer group's index header, less the engine's `settings`.

    `tag` ends the keys of its weights, and `unnamed_tag` those that release 0.1 made without a weight version.
    """

    rank: int
    owners: Sequence[Mapping[str, Any]]
    tag: bytes
    unnamed_tag: bytes
    settings: str | None

    def headers(self) -> Sequence[Mapping[str, Any]]:
        if self.settings is None:
            return self.owners
        return [
            {**owner, "identity": f"{owner['identity']} under the settings {self.settings}"} for owner in self.owners
        ]


def open_directory(disk_dir: str, setup: Setup, budget: Budget) -> tuple[CacheDirectory, str | None]:
    """The free directory with the most blocks of these weights, or a new one. The text says why others were unfit."""
    try:
        found = {path: _identity(path) for path in rank_directories(disk_dir, setup.rank)}
    except FileNotFoundError:
        found = {}
    except OSError as error:
        raise storage_error(error, f"use {disk_dir!r} for the disk tier") from error
    ours, scans, reasons, headers = {}, {}, [], setup.headers()
    own, plain = headers[0]["identity"], setup.owners[0]["identity"]
    for path in [path for path, identity in found.items() if identity in (own, plain)]:
        with contextlib.suppress(OSError, BlockmgrError):  # Opening it says what is wrong.
            # Release 0.1 recorded no settings, so only its blocks tell whose a directory is.
            if (held := (holding := holding_of(path, 0)).blocks_by_tag())[setup.tag] or found[path] == own:
                ours[path], scans[path] = held, holding.scan
    # These cannot be told from blocks of other weights, but their owner may still claim them.
    unclaimed = [path for path, held in ours.items() if held[setup.unnamed_tag] and not held[setup.tag]]
    if unclaimed:
        reasons.append(f"{unclaimed[0]!r} holds blocks without a weight version; see the changelog to open them")
    _delete_old_setups({path: identity for path, identity in found.items() if path not in ours})
    names = (f"rank-{setup.rank}" + (f".{number}" if number else "") for number in range(_MOST_DIRECTORIES))
    others = (path for name in names if (path := os.path.join(disk_dir, name)) not in ours)
    best = sorted((path for path in ours if path not in unclaimed), key=lambda path: -ours[path][setup.tag])
    for path in itertools.chain(best, others):
        try:
            owners = setup.owners if path in ours and found[path] == plain else headers
            directory = CacheDirectory(path, owners, budget, scans.get(path))
            return directory, None if path in ours or not reasons else reasons[0]
        except Occupied as error:
            reasons.append(str(error))
        except DiskFullError as error:
            raise DiskFullError(f"{error}. `blockmgr inspect` lists what else {disk_dir!r} holds") from error
    raise StorageError(f"{disk_dir!r} has {_MOST_DIRECTORIES} directories of this rank in use; choose another disk_dir")


def holds_blocks(disk_dir: str, groups: Groups, model: str, rank: int, world_size: int, version: Version) -> bool:
    """Whether a manager with these arguments would find blocks of its weights. Nothing is changed or raised."""
    plain = owner_fields(model, rank, world_size, groups.describe())[0]["identity"]
    tag = Naming(groups.key_space(model, rank, world_size)).with_weights(version).own.tag
    with contextlib.suppress(OSError):
        for path in rank_directories(disk_dir, rank):
            with contextlib.suppress(OSError, BlockmgrError):
                if (_identity(path) or "").startswith(plain) and holding_of(path, 0).blocks_by_tag()[tag]:
                    return True
    return False


def _identity(path: str) -> str | None:
    """The setup that a directory belongs to, if it says so in a format that this release knows."""
    with contextlib.suppress(OSError, BlockmgrError):
        header = index.decode_header(read_start(group_paths(path, 0)[0], HEADER_BYTES), path)
        return None if header is None else str(header["identity"])
    return None


def _delete_old_setups(found: Mapping[str, str | None]) -> None:
    """Only directories that nobody uses count, and only they go."""
    with contextlib.ExitStack() as locks:
        if len({*found.values()} - {None}) <= EARLIER_SETUPS:
            return
        idle = []
        for path, identity in found.items():
            with contextlib.suppress(OSError):
                if identity is not None:
                    lock = locks.enter_context(contextlib.closing(WriterLock(path)))
                    idle.append((max(lock.last_used(), os.path.getmtime(group_paths(path, 0)[0])), identity, path))
        recent = list(dict.fromkeys(identity for _, identity, _ in sorted(idle, reverse=True)))[:EARLIER_SETUPS]
        for path in (path for _, identity, path in idle if identity not in recent):
            _log.info("deleting %r, which %d later setups have followed", path, EARLIER_SETUPS)
            with contextlib.suppress(OSError):
                files = [file for group in groups_in(path) for file in group_paths(path, group)]
                files.append(os.path.join(path, ENGINE_FILE))
                # The first index goes last of these, so that the next start can finish after a crash.
                unfinished = [file + suffix for file in files for suffix in (NEW, index.UPGRADE)]
                for file in (*unfinished, *reversed(files), os.path.join(path, "lock")):
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(file)
                os.rmdir(path)
