"""What the shared tier asks of a file system or of S3.

A path is `<bucket>/<run>/<name>`. The 256 buckets are the first byte of a run's key, so each is a fair sample.
"""

from __future__ import annotations

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Bytes: TypeAlias = NDArray[np.uint8]

ROOT = "blockmgr-v1"
BUCKETS = 256
STALL_SECONDS = 2.0
PAGE_BYTES = 64 << 20  # What listing or deleting many files counts as, for its deadline.
_SLOWEST_BYTES_A_SECOND = 8e6


class StoredFile(NamedTuple):
    """A file of a run. `written` is in seconds since 1970, by the store's clock."""

    run: str
    name: str
    size: int
    written: float

    @property
    def path(self) -> str:
        return path_of(self.run, self.name)


def path_of(run: str, name: str) -> str:
    return f"{run[:2]}/{run}/{name}"


class StoreClient(ABC):
    """Owns the way to one store, and the deadlines of the calls in progress. Any thread may call it; calls block.

    What is not there is no error. All else raises StorageError, with no credentials in it.
    """

    url: str
    readers: int
    """How many reads to keep going."""
    step_bytes = 0
    """How much to read at a time from an object that is `opened`, or 0 if objects cannot be."""

    def __init__(self) -> None:
        self._due: dict[object, float] = {}

    @property
    def stalled(self) -> bool:
        """Whether a call is late. One on a hung file system may never return."""
        return min(self._due.copy().values(), default=float("inf")) < time.monotonic()

    @contextlib.contextmanager
    def _timed(self, nbytes: int = 0) -> Iterator[None]:
        token = object()
        self._due[token] = time.monotonic() + STALL_SECONDS + nbytes / _SLOWEST_BYTES_A_SECOND
        try:
            yield
        finally:
            del self._due[token]

    @abstractmethod
    def names(self, run: str) -> list[str]:
        """Of a run's files."""

    @abstractmethod
    def scan(self, first: int = 0) -> Iterator[list[StoredFile]]:
        """Each bucket's files, for all buckets, going round from the `first`."""

    @abstractmethod
    def read(self, path: str, ranges: Sequence[tuple[int, int]], into: Bytes) -> bool:
        """Put rising ranges (start, stop) of an object `into` a buffer that begins where the first does.

        The ranges and the buffer are aligned to 4 KiB. False if the object is gone, and FormatError if it is too short.
        """

    def opened(self, path: str, nbytes: int, read: Callable[[int], T]) -> T | None:
        """What `read` makes of `nbytes` from an object's descriptor, in aligned steps. None if the object is gone."""
        raise NotImplementedError

    @abstractmethod
    def put(self, path: str, data: Bytes) -> None:
        """The object appears whole or not at all. Its buffer and size are aligned to 4 KiB."""

    @abstractmethod
    def mark(self, path: str) -> None:
        """Make an empty file, or renew its time."""

    @abstractmethod
    def delete(self, paths: Sequence[str]) -> None: ...

    def prepare(self) -> None:  # noqa: B027
        """At a replica's start: make an empty store differ from a missing one."""

    def check_present(self) -> None:  # noqa: B027
        """Raise StorageError if the store is missing, and would only look empty."""

    def sync(self) -> None:  # noqa: B027
        """Make what was put survive a power cut."""
