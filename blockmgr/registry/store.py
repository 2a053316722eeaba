"""What a registry needs from the place that holds its entries."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from blockmgr.errors import RegistryError
from blockmgr.registry.entry import Entry


class UnreachableError(RegistryError):
    """The store did not answer. Unlike a refusal, this may pass."""


class RegistryStore(Protocol):
    """Any thread may call it."""

    url: str  # without credentials

    def write(self, entries: Sequence[Entry], *, replace: bool = True) -> None:
        """Write each entry atomically, in order. With `replace` off, a live entry of that name stays."""

    def read(self, names: Sequence[str], limit: int) -> list[bytes]:
        """Up to `limit` bytes of each entry's stored form, and none where there is no live entry."""

    def renew(self, entries: Sequence[Entry]) -> None:
        """Start each entry's time to live again."""

    def names(self, prefix: str) -> list[str]: ...

    def delete(self, names: Sequence[str]) -> None: ...

    def changes(self, stopped: threading.Event) -> Iterator[bytes]:
        """The first bytes of the names that change, until `stopped` is set. These are hints, and may be lost."""

    def interrupt(self) -> None:
        """Have `changes` look at `stopped` now."""

    def close(self) -> None: ...
