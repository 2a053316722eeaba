"""Faults of the disk: flipped bits, and no room. The user's own file system is never filled."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import resource
from collections.abc import Iterable
from pathlib import Path
from random import Random

_BYTES = 48 << 20
_FILE_LIMIT = 1 << 20
_HEADER_BYTES = 4096
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_RECURSIVE_PRIVATE, _DETACH = 0x4000 | 0x40000, 2
_PUNCH_HOLE = 0x01 | 0x02
_SHARED_MEMORY = Path("/dev/shm")

_libc = ctypes.CDLL(None, use_errno=True)


def flip_bits(paths: Iterable[Path], count: int, rng: Random) -> None:
    for path in paths:
        with open(path, "r+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            for _ in range(count):
                at = rng.randrange(size)
                os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1 << rng.randrange(8)]), at)


def damage_objects(store: Path, rng: Random) -> None:
    """Half of a store's objects get a flipped bit, are cut short, or become another object. Any may be in use."""
    paths = [Path(top, name) for top, _, names in os.walk(store) for name in names if name.endswith(".kv")]
    for path in rng.sample(paths, len(paths) // 2):
        with contextlib.suppress(FileNotFoundError):
            size, kind = path.stat().st_size, rng.randrange(3)
            if kind == 0 and size:
                flip_bits([path], 1, rng)
            elif kind == 1:
                os.truncate(path, rng.randint(0, size))
            else:
                os.replace(rng.choice(paths), path)


class SmallDisk:
    """A tmpfs that only this process and its children see or, where that is forbidden, a limit on the size of files."""

    def __init__(self, path: Path) -> None:
        path.mkdir()
        self._path, self._ballast = path, path / "ballast"
        self._limited: tuple[int, tuple[int, int]] | None = None
        self.full = False
        flags = next((each for each in (_NEW_MOUNTS, _NEW_MOUNTS | _NEW_USER) if _may_mount(each, path)), None)
        self._mounted = flags is not None
        if flags is not None:
            _enter(flags)
            _mount(path, _BYTES)
        # With a /dev/shm of its own, the soak can measure it, and leaves nothing in it.
        self._own_shared_memory = self._mounted and _SHARED_MEMORY.is_dir() and _SHARED_MEMORY not in path.parents
        if self._own_shared_memory:
            _mount(_SHARED_MEMORY, 1 << 30)

    @property
    def method(self) -> str:
        return "a private tmpfs" if self._mounted else "RLIMIT_FSIZE"

    def shared_memory_bytes(self) -> int | None:
        return _used(_SHARED_MEMORY) if self._own_shared_memory else None

    def fill(self, pid: int, files: Iterable[Path], rng: Random) -> None:
        self.full = True
        if not self._mounted:
            before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (_FILE_LIMIT, before[1]))
            self._limited = pid, before
            return
        self._take_the_rest()
        # A preallocated file meets a full disk only where allocation is thin. Holes stand in for that.
        for path in files:
            with open(path, "r+b") as file:
                size = os.fstat(file.fileno()).st_size - _HEADER_BYTES
                hole = _HEADER_BYTES + rng.randrange(size // 2), size // 2
                _check(_libc.fallocate(file.fileno(), _PUNCH_HOLE, *map(ctypes.c_int64, hole)))
        self._take_the_rest()

    def relieve(self) -> None:
        self.full = False
        self._ballast.unlink(missing_ok=True)
        if self._limited is not None:
            (pid, before), self._limited = self._limited, None
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, before)

    def close(self) -> None:
        if self._mounted:
            _check(_libc.umount2(bytes(self._path), _DETACH))

    def _take_the_rest(self) -> None:
        with open(self._ballast, "ab", buffering=0) as file:
            try:
                for _ in range(_BYTES >> 20):
                    file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise


def _may_mount(flags: int, path: Path) -> bool:
    """A child tries, since there is no way back from a namespace that turns out to be useless."""
    if not (pid := os.fork()):
        try:
            _enter(flags)
            _mount(path, _BYTES)
            os._exit(0)
        finally:
            os._exit(1)
    return not os.waitpid(pid, 0)[1]


def _enter(flags: int) -> None:
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(flags))
    if flags & _NEW_USER:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    _check(_libc.mount(b"none", b"/", None, ctypes.c_ulong(_RECURSIVE_PRIVATE), None))


def _mount(path: Path, size: int) -> None:
    _check(_libc.mount(b"tmpfs", bytes(path), b"tmpfs", ctypes.c_ulong(0), b"size=%d,mode=700" % size))


def _used(path: Path) -> int:
    status = os.statvfs(path)
    return (status.f_blocks - status.f_bfree) * status.f_frsize


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
