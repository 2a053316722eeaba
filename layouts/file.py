"""The block file: a header, then one aligned slot a block. docs/formats.md gives the format."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import mmap
import os
import stat
import struct
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from blockmgr.errors import ClosedError, DiskFullError, FormatError, LayoutError, StorageError
from blockmgr.layouts.config import LayoutConfig, decode_config, encode_config, first_difference
from blockmgr.layouts.framing import HEADER_BYTES as HEADER_BYTES
from blockmgr.layouts.framing import allocate, frame, unframe
from blockmgr.layouts.storage import Kind
from blockmgr.runtime.signals import interruptible

StrPath: TypeAlias = str | os.PathLike[str]

VERSION = 2  # A file that is not packed is still written as version 1.
ALIGNMENT = 4096  # Direct I/O accepts multiples of this on every common device.
SEAL_BYTES = 16
NO_CELL = -1

MAGIC = b"blockmgr-blocks\n"
_ALLOCATED = struct.Struct("<I")  # The header's body is this flag, and then the config.
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_LOCK_SECONDS = 30


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def slot_bytes(config: LayoutConfig) -> int:
    """An unpacked slot has the data, and then a seal for each layer and head."""
    seals = config.num_layers * config.num_heads * SEAL_BYTES
    return round_up(round_up(config.block_bytes, SEAL_BYTES) + seals, ALIGNMENT)


class FileShape(NamedTuple):
    """A file's slots. With `packed_bytes` they have that size, and hold packed blocks.

    A block that does not pack is laid out as in an unpacked slot, and the end of that goes in a cell. Cells are cut
    from overflow slots, which hold no block of their own. Cell c is in slot c // `cells_per_slot`.
    """

    config: LayoutConfig
    packed_bytes: int = 0

    @property
    def slot_bytes(self) -> int:
        return self.packed_bytes or slot_bytes(self.config)

    @property
    def cell_bytes(self) -> int:
        return slot_bytes(self.config) - self.slot_bytes

    @property
    def cells_per_slot(self) -> int:
        return self.packed_bytes // self.cell_bytes if self.packed_bytes else 1

    @property
    def file_bytes(self) -> int:
        return HEADER_BYTES + self.config.num_blocks * self.slot_bytes

    def slot_offset(self, slots: Any) -> Any:
        """Of one slot or of an array, as is `cell_offset`."""
        return HEADER_BYTES + slots * self.slot_bytes

    def cell_offset(self, cells: Any) -> Any:
        return self.slot_offset(cells // self.cells_per_slot) + cells % self.cells_per_slot * self.cell_bytes

    def resized(self, slots: int) -> FileShape:
        return self._replace(config=replace(self.config, num_blocks=slots))


def storage_error(error: OSError, action: str) -> StorageError:
    """The typed form of what the file system said. `action` completes "cannot …"."""
    if isinstance(error, StorageError):
        return error
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DiskFullError(f"cannot {action}: {error.strerror}; free some space or ask for less")
    return StorageError(f"cannot {action}: {error.strerror or error}")


class Descriptor:
    """Owns a file descriptor, which is closed when the last reference to this goes, on whichever thread."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number).atexit = False


class BlockFile:
    """An open block file, created if there is none. It stays on disk when closed. Any thread may use it.

    In a packed file, the owner keeps each slot's cell in `cells`. A write says in `overflowed` which blocks did not
    pack. It leaves those out that have no cell, so the owner gives them one and writes them again.
    """

    kind, backend = Kind.DISK, "POSIX"

    def __init__(self, path: StrPath, config: LayoutConfig, *, packed_bytes: int = 0, read_only: bool = False) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.config, self.shape = config, FileShape(config, packed_bytes)
        self.cells = np.full(config.num_blocks if packed_bytes else 0, NO_CELL)
        self.overflowed = np.zeros(len(self.cells), np.bool_)
        self.read_only = read_only
        try:
            fd = self._open()
        except OSError as error:
            raise storage_error(error, f"use {self.path!r} for {self.shape.file_bytes:,} bytes of blocks") from error
        self._descriptor: Descriptor | None = Descriptor(fd)
        status = os.fstat(fd)
        self.identity = (status.st_dev, status.st_ino)
        self.direct = _try_direct_io(fd)
        self.note = f"{self.path} with " + ("direct I/O" if self.direct else "buffered I/O, as O_DIRECT is refused")

    def _open(self) -> int:
        if not self.read_only:
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK if self.read_only else os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise StorageError(f"{self.path!r} is not a regular file; give the path of a file to create or reopen")
            os.set_blocking(fd, True)
            with self._opening(fd):
                if not self._is_allocated(fd) and not self.read_only:
                    self._allocate(fd)
                self.check_size(fd)
        except BaseException:
            os.close(fd)
            raise
        return fd

    @contextlib.contextmanager
    def _opening(self, fd: int) -> Iterator[None]:
        """Keep a second process from seeing the file half made."""
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                fcntl.flock(fd, (fcntl.LOCK_SH if self.read_only else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise StorageError(f"another process keeps {self.path!r} locked; stop it and try again") from None
                interruptible(time.sleep, 0.01)
            except OSError:  # Some network file systems have no locks.
                yield
                return
        yield
        fcntl.flock(fd, fcntl.LOCK_UN)

    def _is_allocated(self, fd: int) -> bool:
        header = os.pread(fd, HEADER_BYTES, 0)
        if not header:
            return False
        stored, allocated = decode_header(header, self.path)
        if allocated and (difference := first_difference(_fields(stored), _fields(self.shape))):
            name, theirs, ours = difference
            raise LayoutError(
                f"{self.path!r} was made with {name}={theirs}, not {ours}; use that config or another path"
            )
        return allocated

    def _allocate(self, fd: int) -> None:
        # The first header marks the file as ours, so that a crash in between leaves one that the next open finishes.
        try:
            os.pwrite(fd, encode_header(self.shape, allocated=False), 0)
            os.fdatasync(fd)
            os.ftruncate(fd, HEADER_BYTES)  # What a crash left may be of another size, and have holes.
            allocate(fd, self.shape.file_bytes)
            os.fsync(fd)
            os.pwrite(fd, encode_header(self.shape, allocated=True), 0)
            os.fdatasync(fd)
        except OSError:
            os.unlink(self.path)
            raise
        sync_directory(os.path.dirname(self.path))

    def check_size(self, fd: int) -> None:
        status = os.fstat(fd)
        if not status.st_nlink:
            raise StorageError(f"{self.path!r} was deleted or replaced while it was open; build the layout again")
        if (size := status.st_size) < self.shape.file_bytes:
            raise StorageError(
                f"{self.path!r} is truncated: it has {size:,} of {self.shape.file_bytes:,} bytes; "
                "restore it, or delete it to start empty"
            )

    def check_open(self) -> None:
        self.borrow()

    def borrow(self) -> Descriptor:
        """It stays open while it is held, so that a `close` meanwhile cannot point its number at another file."""
        if (descriptor := self._descriptor) is None:
            raise ClosedError(f"the layout in {self.path!r} is closed; build it again")
        return descriptor

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        borrowed = self.borrow()
        yield borrowed.number

    @contextlib.contextmanager
    def rewriting(self, first: int, last: int) -> Iterator[None]:
        """Writing part of a slot rewrites the sectors around it, so such writers take turns, in every process."""
        span = self.shape.slot_offset(first), (last + 1 - first) * self.shape.slot_bytes
        with contextlib.ExitStack() as stack:
            try:
                # The lock belongs to an open file, which a duplicate would share, so the file is opened anew.
                with self.descriptor() as shared:
                    fd = os.open(f"/proc/self/fd/{shared}", os.O_RDWR)
                stack.callback(os.close, fd)
                fcntl.fcntl(fd, fcntl.F_OFD_SETLKW, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, *span, 0))
            except OSError as error:
                raise storage_error(error, f"lock {self.path!r} to write part of a block") from error
            # Closing is not enough: a child that was forked meanwhile holds the file open.
            stack.callback(fcntl.fcntl, fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, *span, 0))
            yield

    def flush(self) -> None:
        try:
            with self.descriptor() as fd:
                self.check_size(fd)
                os.fdatasync(fd)
        except OSError as error:
            raise storage_error(error, f"flush {self.path!r}") from error

    def close(self) -> None:
        self._descriptor = None


def sync_directory(path: StrPath) -> None:
    """Make the directory's entries survive a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def _try_direct_io(fd: int) -> bool:
    """Some file systems refuse the flag, and some accept it and then refuse the I/O."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
        with mmap.mmap(-1, ALIGNMENT) as page:
            os.preadv(fd, [page], HEADER_BYTES)
    except OSError:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)
        return False
    return True


def _fields(shape: FileShape) -> dict[str, int | str]:
    return encode_config(shape.config) | {"packed_bytes": shape.packed_bytes}


def encode_header(shape: FileShape, *, allocated: bool) -> bytes:
    version, fields = (VERSION, _fields(shape)) if shape.packed_bytes else (1, encode_config(shape.config))
    return frame(MAGIC, version, _ALLOCATED.pack(allocated) + json.dumps(fields).encode())


def decode_header(header: bytes, path: str) -> tuple[FileShape, bool]:
    if not header.startswith(MAGIC):
        raise FormatError(f"{path!r} is not a blockmgr block file and was left as it is; choose another path")
    if len(header) < HEADER_BYTES:
        raise StorageError(f"{path!r} is truncated inside its header; restore it, or delete it to start empty")
    body = unframe(header, MAGIC, VERSION, path)
    try:
        if body is None:
            raise ValueError("wrong checksum")
        fields = dict(json.loads(body[_ALLOCATED.size :]))
        packed_bytes = fields.pop("packed_bytes", 0)
        return FileShape(decode_config(fields), packed_bytes), bool(_ALLOCATED.unpack_from(body)[0])
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"the header of {path!r} is damaged ({error}); delete the file to start empty") from error
