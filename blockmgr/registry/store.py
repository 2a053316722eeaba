"""What a registry needs from the place that holds its entries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from blockmgr.errors import RegistryError
from blockmgr.registry.entry import Entry, Header


class UnreachableError(RegistryError):
    """The store did not answer. Unlike a refusal, this may pass."""


class RegistryStore(Protocol):
    """Any thread may call it."""

    url: str  # without credentials

    def write(self, entries: Sequence[Entry], *, replace: bool = True) -> None:
        """Write each entry atomically, in order. With `replace` off, a live entry of that name stays."""

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        """The stored form of each live entry."""

    def headers(self, names: Sequence[str]) -> list[Header | None]:
        """The header of each live entry, without reading its value."""

    def renew(self, entries: Sequence[Entry]) -> None:
        """Start each entry's time to live again."""

    def names(self, prefix: str) -> list[str]: ...

    def delete(self, names: Sequence[str]) -> None: ...

    def topic(self, prefix: str) -> bytes:
        """A prefix in the spelling that `listen` reports."""

    def listen(self, changed: Callable[[bytes], None]) -> None:
        """Report a prefix of the names that change, until `interrupt`. Reports are hints and may be lost."""

    def interrupt(self) -> None: ...

    def close(self) -> None: ...
