"""Private files, whole reads and writes, and the writer's lock."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import io
import os
import stat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import StorageError
from blockmgr.runtime.forks import parent_only

_ZERO_RANGE, _PUNCH_HOLE = 0x11, 0x03  # Modes of fallocate that keep the file's size.
_ZEROS_BYTES = 4 << 20
_libc = ctypes.CDLL(None)


def open_private(path: str, *, write: bool = True) -> io.FileIO:
    """A regular file. One that is opened for writing is created if need be, for its owner alone."""
    fd = os.open(path, (os.O_RDWR | os.O_CREAT if write else os.O_RDONLY) | os.O_NONBLOCK, 0o600)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise StorageError(f"{path!r} is not a regular file; move it away, or choose another disk_dir")
    return io.FileIO(fd, "r+" if write else "r")


def read_start(path: str, count: int) -> bytes:
    """Up to `count` bytes of a file, and none if it is missing."""
    try:
        with open_private(path, write=False) as file:
            return bytes(read_at(file.fileno(), count, 0))
    except FileNotFoundError:
        return b""


def read_at(fd: int, count: int, offset: int) -> bytearray:
    """Short only at the end of the file."""
    data, done = bytearray(max(min(count, os.fstat(fd).st_size - offset), 0)), 0
    while done < len(data) and (more := os.preadv(fd, [memoryview(data)[done:]], offset + done)):
        done += more
    del data[done:]
    return data


def write_at(fd: int, data: bytes | bytearray | NDArray[Any], offset: int) -> None:
    view, done = (data.data if isinstance(data, np.ndarray) else memoryview(data)).cast("B"), 0
    while done < len(view):
        done += os.pwrite(fd, view[done:], offset + done)


def zero_at(fd: int, count: int, offset: int) -> None:
    """The file keeps its room there. Zeros are written only where the file system has no quicker way."""
    if not _zero_in_place(fd, count, offset):
        for start in range(0, count, _ZEROS_BYTES):
            write_at(fd, bytes(min(count - start, _ZEROS_BYTES)), offset + start)


def zero_from(fd: int, offset: int) -> None:
    """Zero the rest of a file, or else cut it off. The caller gives it its size back."""
    if not _zero_in_place(fd, os.fstat(fd).st_size - offset, offset):
        os.ftruncate(fd, offset)


def _zero_in_place(fd: int, count: int, offset: int) -> bool:
    def fallocate(mode: int) -> bool:
        return not _libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(count))

    return fallocate(_ZERO_RANGE) or (fallocate(_PUNCH_HOLE) and fallocate(0))


class Occupied(StorageError):
    """The directory is in use, or holds something else. It was left as it is."""


class WriterLock:
    """The lock file of a directory's one writer, for any thread. The kernel lets go when the holder dies."""

    def __init__(self, directory: str) -> None:
        self._path = os.path.join(directory, "lock")
        self._file = parent_only(open_private(self._path))
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.check()
        except OSError as error:
            self._file.close()
            if not isinstance(error, BlockingIOError):
                raise
            raise Occupied(f"{directory!r} is in use by another BlockManager") from None

    def check(self) -> None:
        """Once the lock file has left its path, another manager can take the directory."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._path)):
                return
        raise Occupied(f"{os.path.dirname(self._path)!r} was deleted or replaced while in use")

    def mark_used(self) -> None:
        os.utime(self._file.fileno())

    def last_used(self) -> float:
        return os.fstat(self._file.fileno()).st_mtime

    def close(self) -> None:
        with contextlib.suppress(ValueError):  # It is closed already.
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()
