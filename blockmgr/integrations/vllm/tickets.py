"""How a server's ranks tell `refit` that they have fetched a version. Any route that told it would stop the engine."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

from blockmgr.errors import FormatError, RefitError, RegistryError
from blockmgr.registry import Registry

_FORMAT = 1
HALF_WRITTEN = "the weights are half written"
"""In the error of an update after which the server must not go on."""
REPLACED = "another refit has taken this one's place"


class FetchStatus(NamedTuple):
    """One rank's. It is still fetching while it has neither a version nor an error."""

    version: int | str | None = None
    error: str | None = None
    adapter: str | None = None
    """If the version is an adapter alone, the server's folder that the update puts it in."""


def prefix(ticket: str) -> str:
    return f"refits/{quote(ticket, safe='')}/"


def encode(status: FetchStatus) -> bytes:
    return json.dumps([_FORMAT, *(status if status.adapter else status[:2])]).encode()


def fetched(registry: Registry, ticket: str, timeout: float) -> FetchStatus:
    """Wait until every rank that has begun to fetch under this ticket has ended."""
    ranks = registry.names(prefix(ticket))
    if not ranks:
        raise RefitError(f"the server's {registry.url} is not this one; give a registry that both of them reach")

    def ended() -> list[FetchStatus] | None:
        found = [_decode(entry) for entry in registry.get_many(ranks)]
        return [each for each in found if each.error] or (None if FetchStatus() in found else found)

    found = registry.wait_until(ended, prefix=prefix(ticket), timeout=timeout)
    if found is None or found[0].version is None:
        why = found[0].error if found else f"it has not ended in {timeout:g} s"
        raise RefitError(f"the server's fetch failed, and it keeps its weights: {why}")
    if len(set(found)) > 1:
        raise RefitError("the server's replicas fetched unlike versions, so they keep their weights; pass version=")
    return found[0]


@contextlib.contextmanager
def turn(registry: Registry, server: str, ticket: str, timeout: float) -> Iterator[None]:
    """One refit at a time pauses a server. Another would take that pause for its user's, and never end its own."""
    folder = f"pauses/{hashlib.sha256(server.encode()).hexdigest()[:32]}/"
    own, entered = folder + ticket, False

    def is_alone() -> bool:
        nonlocal entered
        if not entered and not registry.names(folder):
            registry.keep(own, b"")
            entered = True
        names = registry.names(folder)
        if entered and names[:1] != [own]:  # Of those that came at once, the first by name stays.
            registry.delete(own)
            entered = False
        return names == [own]

    try:
        if not registry.wait_until(is_alone, prefix=folder, timeout=timeout):
            raise RefitError(f"another refit has kept {server} paused for {timeout:g} s, so this one did nothing")
        yield
    finally:
        with contextlib.suppress(RegistryError):  # It then expires.
            registry.delete(own)


def _decode(entry: bytes | None) -> FetchStatus:
    if entry is None:
        return FetchStatus(error=f"a rank has ended, or {REPLACED}")
    try:
        number, version, error, *adapter = json.loads(entry)
    except (TypeError, ValueError):
        number = None
    if number != _FORMAT:
        raise FormatError("the server's entry under refits/ cannot be read; run one release of blockmgr on both sides")
    return FetchStatus(version, error, *adapter[:1])
