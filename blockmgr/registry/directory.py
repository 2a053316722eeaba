"""Entries as files in a directory that only its owner can enter."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote_from_bytes, unquote_to_bytes

from blockmgr.errors import RegistryError
from blockmgr.registry import entry as form
from blockmgr.registry.entry import Entry
from blockmgr.registry.inotify import changed_files
from blockmgr.registry.store import UnreachableError

T = TypeVar("T")

# Entries live one level down, so that the directory a user names keeps its permissions and its other files.
SUBDIRECTORY = "blockmgr-registry"
_READABLE_CHARS = 96
_SCRATCH = "#"  # percent-encoding never yields this
_SWEEP_SECONDS = 60.0


def _readable(name: str) -> str:
    return quote_from_bytes(form.name_to_bytes(name[:_READABLE_CHARS]), safe="")[:_READABLE_CHARS]


@lru_cache(maxsize=256)
def file_name(name: str) -> str:
    """The start of the name, so that a listing opens few files, and a hash, so that any name fits."""
    return f"{_readable(name)}+{hashlib.sha256(form.name_to_bytes(name)).hexdigest()[:32]}"


class DirectoryStore:
    """Keeps nothing open between calls, so any thread may call it."""

    def __init__(self, path: Path) -> None:
        self.url = path.as_uri()
        self._path = path / SUBDIRECTORY
        self._swept = -_SWEEP_SECONDS
        self._inside(lambda folder: None, create=True)

    def write(self, entries: Sequence[Entry], *, replace: bool = True) -> None:
        def write(folder: int) -> None:
            for entry in entries:
                file = file_name(entry.name)
                if replace or form.decode_header(_live(folder, file, form.HEADER_BYTES)) is None:
                    _write_file(folder, file, entry.data)
            if time.monotonic() - self._swept > _SWEEP_SECONDS:
                self._swept = time.monotonic()
                _sweep(folder)

        self._inside(write, create=True)

    def read(self, names: Sequence[str], limit: int) -> list[bytes]:
        found = self._inside(lambda folder: [_live(folder, file_name(name), limit) for name in names])
        return found or [b""] * len(names)

    def renew(self, entries: Sequence[Entry]) -> None:
        self._each(os.utime, [entry.name for entry in entries])

    def names(self, prefix: str) -> list[str]:
        return self._inside(lambda folder: list(_names(folder, prefix))) or []

    def delete(self, names: Sequence[str]) -> None:
        self._each(os.unlink, names)

    def changes(self, stopped: threading.Event) -> Iterator[bytes]:
        for file in changed_files(self._path, stopped):
            if not file.startswith(_SCRATCH.encode()):
                yield unquote_to_bytes(re.sub(rb"(%.?)?\+.*", b"", file))  # The cut can fall inside an escape.

    def interrupt(self) -> None:
        with suppress(OSError):
            tempfile.NamedTemporaryFile(prefix=_SCRATCH, dir=self._path).close()

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _each(self, act: Callable[..., object], names: Sequence[str]) -> None:
        def each(folder: int) -> None:
            for name in names:
                with suppress(FileNotFoundError):
                    act(file_name(name), dir_fd=folder)

        self._inside(each)

    def _inside(self, work: Callable[[int], T], *, create: bool = False, again: bool = True) -> T | None:
        """What the work makes of the open directory. None if that is gone, unless it is to be created."""
        try:
            folder = self._enter(create=create)
            try:
                return work(folder)
            finally:
                os.close(folder)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and again:  # It may have been wiped under a write.
                return self._inside(work, create=True, again=False) if create else None
            kind = RegistryError if isinstance(error, PermissionError | NotADirectoryError) else UnreachableError
            raise kind(f"the registry directory {self._path} cannot be used: {error.strerror}") from error

    def _enter(self, *, create: bool) -> int:
        """Open the directory and check it, at every call: it may have been wiped or swapped since the last."""
        if create and not os.path.lexists(self._path):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.mkdir(mode=0o700, exist_ok=True)
        folder = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        status = os.fstat(folder)
        if status.st_uid == os.geteuid() and not status.st_mode & 0o077:
            return folder
        os.close(folder)
        if status.st_uid != os.geteuid():
            raise RegistryError(f"{self._path} belongs to user {status.st_uid}; use your own directory, or redis://")
        raise RegistryError(f"{self._path} is open to other users, and its entries are trusted; chmod 700 or remove it")


def _names(folder: int, prefix: str) -> Iterator[str]:
    start = _readable(prefix)
    for file in os.listdir(folder):
        data = _live(folder, file, form.HEADER_BYTES + form.MAX_NAME_BYTES) if file.startswith(start) else b""
        header = form.decode_header(data)
        name = header and form.name_from_bytes(data[form.HEADER_BYTES :][: header.name_bytes])
        if name and name.startswith(prefix) and file_name(name) == file:
            yield name


def _write_file(folder: int, file: str, data: bytes) -> None:
    scratch = _SCRATCH + secrets.token_hex(12)
    try:
        with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as out:
            out.write(data)
        os.replace(scratch, file, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(scratch, dir_fd=folder)
        raise


def _live(folder: int, file: str, limit: int, grace: float = 0) -> bytes:
    """Up to `limit` bytes of a file, or none if it is absent or expired more than `grace` seconds ago."""
    try:
        handle = os.open(file, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder)
        try:
            status = os.fstat(handle)
            data = os.read(handle, min(limit, status.st_size))
        finally:
            os.close(handle)
    except (FileNotFoundError, IsADirectoryError):
        return b""
    header = form.decode_header(data)
    return b"" if header and 0 < header.ttl_ms / 1000 <= time.time() - status.st_mtime - grace else data


def _sweep(folder: int) -> None:
    """Remove what expired, or was left half written, a while ago."""
    for file in os.listdir(folder):
        with suppress(OSError):
            status = os.stat(file, dir_fd=folder)
            if time.time() - status.st_mtime < _SWEEP_SECONDS:
                continue
            if file.startswith(_SCRATCH):
                os.unlink(file, dir_fd=folder)
            elif stat.S_ISREG(status.st_mode) and not _live(folder, file, form.HEADER_BYTES, _SWEEP_SECONDS):
                # No lock, since a frozen holder would stop everybody. An entry that was just rewritten is put back.
                aside = _SCRATCH + secrets.token_hex(12)
                os.rename(file, aside, src_dir_fd=folder, dst_dir_fd=folder)
                if _live(folder, aside, form.HEADER_BYTES):
                    os.link(aside, file, src_dir_fd=folder, dst_dir_fd=folder)
                os.unlink(aside, dir_fd=folder)
