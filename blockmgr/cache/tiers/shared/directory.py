"""A shared store on a file system: NFS, Lustre, a local disk or tmpfs. It takes no locks."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import stat
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import psutil

from blockmgr.cache.tiers.shared.client import BUCKETS, PAGE_BYTES, ROOT, Bytes, StoreClient, StoredFile
from blockmgr.errors import FormatError, StorageError
from blockmgr.layouts.file import storage_error

T = TypeVar("T")

_GONE = (errno.ENOENT, errno.ESTALE)
_DIRECT_BYTES = 256 << 10  # Less is quicker through the page cache.
_MAX_UNSYNCED = 4096  # The kernel has written older files back by itself.
_RUN = re.compile(r"[0-9a-f]{32}")


class DirectoryClient(StoreClient):
    """Owns a store's directory. Files are private, unless its group may write to the directory. For any thread."""

    step_bytes = 1 << 20
    readers = 8

    def __init__(self, path: str) -> None:
        super().__init__()
        self.url, self._top, self._root = f"file://{path}", path, os.path.join(path, ROOT)
        self._unsynced: deque[str] = deque(maxlen=_MAX_UNSYNCED)
        self._real, self._mount = path, _mount_of(path)
        self._direct = self._mount[1] not in ("tmpfs", "ramfs")
        if not self._direct:  # A read is only a copy, which is best unpacked while it is in the core's own cache.
            self.step_bytes, self.readers = 256 << 10, min(len(os.sched_getaffinity(0)), 8)

    def prepare(self) -> None:
        with self._timed(), contextlib.suppress(OSError, StorageError):  # One that may only read still has the hits.
            _make_directory(self._root, self._mode())
            self._real = os.path.realpath(self._top)
            self._mount = _mount_of(self._real)

    def check_present(self) -> None:
        with self._call("find"):
            os.listdir(self._root)
            if self._is_mounted():
                return
        raise StorageError(
            f"the shared store {self.url!r} is missing or no longer mounted, so its blocks could not be deleted; "
            "mount it and try again, or restart this replica if the store has gone for good"
        )

    def names(self, run: str) -> list[str]:
        return self._names(f"{self._root}/{run[:2]}/{run}", 0)

    def scan(self, first: int = 0) -> Iterator[list[StoredFile]]:
        present = set(self._names(self._root))
        for number in range(first, first + BUCKETS):
            bucket, files = f"{number % BUCKETS:02x}", []
            for run in self._names(f"{self._root}/{bucket}") if bucket in present else ():
                if _RUN.fullmatch(run) and run.startswith(bucket):
                    files += (listed := self._files(run))
                    if not listed:  # A writer was killed before it made its file.
                        self._prune(f"{self._root}/{bucket}/{run}")
            yield files

    def read(self, path: str, ranges: Sequence[tuple[int, int]], into: Bytes) -> bool:
        base, nbytes, view = ranges[0][0], sum(stop - start for start, stop in ranges), into.data
        with self._call("read", nbytes), self._open(f"{self._root}/{path}", os.O_RDONLY, nbytes // len(ranges)) as fd:
            for start, stop in ranges:
                while start < stop:
                    start += (count := os.preadv(fd, [view[start - base : stop - base]], start))
                    if start < stop and (not count or os.fstat(fd).st_size < stop):
                        raise FormatError(f"{path} is too short")
            return True
        return False

    def opened(self, path: str, nbytes: int, read: Callable[[int], T]) -> T | None:
        with self._call("read", nbytes), self._open(f"{self._root}/{path}", os.O_RDONLY, nbytes) as fd:
            return read(fd)
        return None

    def put(self, path: str, data: Bytes) -> None:
        final = f"{self._root}/{path}"
        # It starts with the object's name, so whatever would delete the object deletes what a killed writer left.
        partial = f"{final}.{secrets.token_hex(8)}"
        with self._call("write to", len(data)):
            try:
                with self._create(partial, len(data)) as fd:
                    view = data.data
                    while view:
                        view = view[os.write(fd, view) :]
                os.rename(partial, final)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(partial)
                raise
            self._unsynced.append(final)

    def mark(self, path: str) -> None:
        with self._call("write to"):
            try:
                os.utime(f"{self._root}/{path}")
            except FileNotFoundError:
                with contextlib.suppress(FileExistsError), self._create(f"{self._root}/{path}", 0):
                    pass

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with self._call("delete from"):
                os.unlink(f"{self._root}/{path}")
        for run in set(map(os.path.dirname, paths)):
            self._prune(f"{self._root}/{run}")

    def sync(self) -> None:
        while self._unsynced:
            path = self._unsynced.popleft()
            with self._call("sync", PAGE_BYTES), self._open(path, os.O_RDONLY, 0) as fd:
                os.fsync(fd)

    @contextlib.contextmanager
    def _call(self, verb: str, nbytes: int = 0) -> Iterator[None]:
        try:
            with self._timed(nbytes), _unless_gone():
                yield
        except OSError as error:
            raise storage_error(error, f"{verb} the shared store {self.url!r}") from None

    @contextlib.contextmanager
    def _open(self, path: str, flags: int, nbytes: int, mode: int = 0) -> Iterator[int]:
        direct = self._direct and nbytes >= _DIRECT_BYTES
        try:
            fd = os.open(path, flags | os.O_NOFOLLOW | os.O_DIRECT * direct, mode)
        except OSError as error:
            if not direct or error.errno != errno.EINVAL:
                raise
            self._direct = False
            fd = os.open(path, flags & ~os.O_EXCL | os.O_NOFOLLOW, mode)
        try:
            yield fd
        finally:
            os.close(fd)

    def _is_mounted(self) -> bool:
        return _mount_of(self._real)[0].startswith(self._mount[0])

    def _mode(self) -> int:
        """Of new folders. None is made under a bare mount point, where no budget or deletion would find it later."""
        if not os.path.isdir(self._root):
            if not self._is_mounted():
                raise StorageError(f"the shared store {self.url!r} is no longer mounted; mount it again")
            os.makedirs(self._top, 0o700, exist_ok=True)
        top = os.stat(self._top).st_mode
        return top & 0o2770 if top & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP else 0o700

    @contextlib.contextmanager
    def _create(self, path: str, nbytes: int) -> Iterator[int]:
        mode, run = self._mode(), os.path.dirname(path)
        with contextlib.ExitStack() as opened:
            for tries_left in (2, 1, 0):  # A collector may remove a directory while it is empty.
                try:
                    for directory in () if os.path.isdir(run) else (self._root, os.path.dirname(run), run):
                        _make_directory(directory, mode)
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    fd = opened.enter_context(self._open(path, flags, nbytes, mode & 0o660))
                    break
                except FileNotFoundError:
                    if not tries_left:
                        raise
            _widen(fd, mode & 0o660)
            yield fd

    def _names(self, directory: str, nbytes: int = PAGE_BYTES) -> list[str]:
        with self._call("list", nbytes):
            return os.listdir(directory)
        return []

    def _files(self, run: str) -> list[StoredFile]:
        found = []
        with self._call("list"), contextlib.suppress(NotADirectoryError):
            for name in os.listdir(directory := f"{self._root}/{run[:2]}/{run}"):
                with _unless_gone():
                    if stat.S_ISREG((status := os.lstat(f"{directory}/{name}")).st_mode):
                        found.append(StoredFile(run, name, status.st_size, status.st_mtime))
        return found

    def _prune(self, run: str) -> None:
        with self._timed(), contextlib.suppress(OSError):  # They stay unless they are empty.
            os.rmdir(run)
            os.rmdir(os.path.dirname(run))


def _mount_of(path: str) -> tuple[str, str]:
    """The mount point and the type of the file system that a path lies in."""
    mounts = [(each.mountpoint.rstrip("/") + "/", each.fstype) for each in reversed(psutil.disk_partitions(all=True))]
    above = [each for each in mounts if f"{path}/".startswith(each[0])]
    return max(above, key=lambda each: len(each[0]), default=("", ""))


def _make_directory(path: str, mode: int) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, mode)
        _widen(path, mode)


def _widen(file: str | int, mode: int) -> None:
    """Give the group what the umask has taken from it."""
    if mode & stat.S_IRWXG:
        with contextlib.suppress(PermissionError):  # Some mounts fix the mode themselves.
            os.chmod(file, mode)


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _GONE:
            raise
