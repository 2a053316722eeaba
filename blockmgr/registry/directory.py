"""Entries as files in a directory that only its owner can enter."""

from __future__ import annotations

import hashlib
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote_from_bytes

from blockmgr.errors import RegistryError
from blockmgr.registry import entry as form
from blockmgr.registry.entry import Entry, Header
from blockmgr.registry.inotify import DirectoryWatch
from blockmgr.registry.store import UnreachableError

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
    """Keeps nothing open between calls, so any thread may call it. `listen` runs on the registry's listener thread."""

    def __init__(self, path: Path) -> None:
        self.url = path.as_uri()
        self._path = path / SUBDIRECTORY
        self._watch = DirectoryWatch(self._path)
        self._swept = -_SWEEP_SECONDS
        with self._errors():
            os.close(self._enter(create=True))

    def write(self, entries: Sequence[Entry], *, replace: bool = True) -> None:
        with self._errors():
            try:
                self._write(entries, replace)
            except FileNotFoundError:  # the directory was wiped under us
                self._write(entries, replace)

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        with self._existing() as folder:
            return [None if folder is None else _live(folder, file_name(name), form.MAX_ENTRY_BYTES) for name in names]

    def headers(self, names: Sequence[str]) -> list[Header | None]:
        with self._existing() as folder:
            return [None if folder is None else _header(folder, file_name(name)) for name in names]

    def renew(self, entries: Sequence[Entry]) -> None:
        with self._existing() as folder:
            for entry in entries if folder is not None else ():
                with suppress(FileNotFoundError):
                    os.utime(file_name(entry.name), dir_fd=folder)

    def names(self, prefix: str) -> list[str]:
        found, start = [], _readable(prefix)
        with self._existing() as folder:
            if folder is None:
                return []
            for file in os.listdir(folder):
                if not file.startswith(start) or file.startswith(_SCRATCH):
                    continue
                data = _live(folder, file, form.HEADER_BYTES + form.MAX_NAME_BYTES) or b""
                header = form.decode_header(data)
                name = header and form.name_from_bytes(data[form.HEADER_BYTES :][: header.name_bytes])
                if name and name.startswith(prefix) and file_name(name) == file:
                    found.append(name)
        return found

    def delete(self, names: Sequence[str]) -> None:
        with self._existing() as folder:
            for name in names if folder is not None else ():
                with suppress(FileNotFoundError):
                    os.unlink(file_name(name), dir_fd=folder)

    def topic(self, prefix: str) -> bytes:
        return _readable(prefix).encode()

    def listen(self, changed: Callable[[bytes], None]) -> None:
        for file in self._watch.changes():
            if not file.startswith(_SCRATCH.encode()):
                changed(file.partition(b"+")[0])

    def interrupt(self) -> None:
        self._watch.stop()

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _write(self, entries: Sequence[Entry], replace: bool) -> None:
        folder = self._enter(create=True)
        try:
            for entry in entries:
                file = file_name(entry.name)
                if replace or _header(folder, file) is None:
                    _write_file(folder, file, entry.data)
            if time.monotonic() - self._swept > _SWEEP_SECONDS:
                self._swept = time.monotonic()
                _sweep(folder)
        finally:
            os.close(folder)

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

    @contextmanager
    def _existing(self) -> Iterator[int | None]:
        with self._errors():
            try:
                folder = self._enter(create=False)
            except FileNotFoundError:
                folder = None
            try:
                yield folder
            finally:
                if folder is not None:
                    os.close(folder)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = RegistryError if isinstance(error, PermissionError | NotADirectoryError) else UnreachableError
            raise kind(f"the registry directory {self._path} cannot be used: {error.strerror}") from error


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


def _load(folder: int, file: str, limit: int) -> tuple[bytes | None, float]:
    """Up to `limit` bytes of a file, and the seconds since it expired, which are negative while it lives."""
    try:
        handle = os.open(file, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder)
    except FileNotFoundError:
        return None, -1
    try:
        status = os.fstat(handle)
        data = os.read(handle, min(limit, status.st_size))
    except IsADirectoryError:
        return None, -1
    finally:
        os.close(handle)
    header = form.decode_header(data)
    return data, time.time() - status.st_mtime - header.ttl_ms / 1000 if header and header.ttl_ms else -1


def _live(folder: int, file: str, limit: int) -> bytes | None:
    data, overdue = _load(folder, file, limit)
    return data if overdue < 0 else None


def _header(folder: int, file: str) -> Header | None:
    return form.decode_header(_live(folder, file, form.HEADER_BYTES) or b"")


def _sweep(folder: int) -> None:
    """Remove what expired, or was left half written, a while ago."""
    for file in os.listdir(folder):
        with suppress(OSError):
            status = os.stat(file, dir_fd=folder)
            if time.time() - status.st_mtime < _SWEEP_SECONDS:
                continue
            if file.startswith(_SCRATCH):
                os.unlink(file, dir_fd=folder)
            elif _load(folder, file, form.HEADER_BYTES)[1] > _SWEEP_SECONDS:
                # No lock, since a frozen holder would stop everybody. An entry that was just rewritten is put back.
                aside = _SCRATCH + secrets.token_hex(12)
                os.rename(file, aside, src_dir_fd=folder, dst_dir_fd=folder)
                if _live(folder, aside, form.HEADER_BYTES) is not None:
                    os.link(aside, file, src_dir_fd=folder, dst_dir_fd=folder)
                os.unlink(aside, dir_fd=folder)
