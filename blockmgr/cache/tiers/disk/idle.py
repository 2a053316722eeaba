"""Deleting blocks from the directories that no manager uses now, such as those kept for a rollback."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from blockmgr.cache.tiers.base import Selector
from blockmgr.cache.tiers.disk import blocks, index, migration
from blockmgr.cache.tiers.disk.directory import ENGINE_FILE, group_paths, groups_in, rank_directories, shown_name
from blockmgr.cache.tiers.disk.files import Occupied, WriterLock, open_private, read_start
from blockmgr.cache.tiers.disk.survey import holding_of
from blockmgr.errors import BlockmgrError, TransferTimeoutError
from blockmgr.layouts.file import storage_error
from blockmgr.layouts.framing import HEADER_BYTES

_TURN_SECONDS = 30.0


def purge_idle(disk_dir: str, model: str, selector: Selector) -> None:
    """A tenant's blocks of every model, or all blocks of this one. A directory that fails does not hold up the rest."""
    try:
        with contextlib.ExitStack() as steps:
            for path in rank_directories(disk_dir) if os.path.isdir(disk_dir) else ():
                if groups_in(path) and (selector.tenant is not None or _model_of(path) == shown_name(model)):
                    steps.callback(_purge, path, selector)
    except OSError as error:
        raise storage_error(error, f"delete blocks from the idle directories in {disk_dir!r}") from error


@contextlib.contextmanager
def _turn(directory: str) -> Iterator[None]:
    """One deletion at a time, since a directory that another has locked would pass for one in use."""
    deadline, fd = time.monotonic() + _TURN_SECONDS, os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        while not _lock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB):
            if time.monotonic() > deadline:
                raise TransferTimeoutError(f"another deletion is still at work in {directory!r}; try again")
            time.sleep(0.01)
        yield
    finally:
        _lock(fd, fcntl.LOCK_UN)  # A forked child may have the descriptor too.
        os.close(fd)


def _lock(fd: int, operation: int) -> bool:
    try:
        fcntl.flock(fd, operation)
    except OSError as error:  # Some file systems lock no directories.
        return not isinstance(error, BlockingIOError)
    return True


def _model_of(directory: str) -> object:
    with contextlib.suppress(OSError, BlockmgrError):
        header = read_start(group_paths(directory, 0)[0], HEADER_BYTES)
        return (index.decode_header(header, directory) or {}).get("model")
    return None


def _purge(directory: str, selector: Selector) -> None:
    with _turn(directory), contextlib.suppress(Occupied), contextlib.closing(WriterLock(directory)):
        Path(directory, ENGINE_FILE).unlink(missing_ok=True)
        for group in groups_in(directory):
            paths = index_path, blocks_path = group_paths(directory, group)
            if (held := holding_of(directory, group)).owner is not None and held.problems:
                migration.settle(paths, held.owner)
                held = holding_of(directory, group)
            if held.shape is None:
                continue  # Nothing says that the file is ours.
            staying = held.entries.where(~selector.matches(held.entries.labels["tenant"]))
            if held.owner is not None:
                used, capacity = os.stat(index_path), held.shape.config.num_blocks
                with contextlib.closing(index.IndexFile(index_path, held.owner, capacity)) as file:
                    file.read(held.scan)
                    file.rewrite(staying, capacity)
                os.utime(index_path, ns=(used.st_atime_ns, used.st_mtime_ns))  # It says when the setup was last used.
            with open_private(blocks_path) as data:
                blocks.erase_others(data.fileno(), held.shape, staying.slots, staying.cells)
