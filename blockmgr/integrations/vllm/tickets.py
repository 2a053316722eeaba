"""How a server's ranks tell `refit` that they have fetched a version. Any route that told it would stop the engine."""

from __future__ import annotations

import json
from typing import NamedTuple
from urllib.parse import quote

from blockmgr.errors import FormatError, RefitError
from blockmgr.registry import Registry

_FORMAT = 1
HALF_WRITTEN = "the weights are half written"
"""In the error of an update after which the server must not go on."""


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


def _decode(entry: bytes | None) -> FetchStatus:
    if entry is None:
        return FetchStatus(error="a rank has ended, or another refit has taken this one's place")
    try:
        number, version, error, *adapter = json.loads(entry)
    except (TypeError, ValueError):
        number = None
    if number != _FORMAT:
        raise FormatError("the server's entry under refits/ cannot be read; run one release of blockmgr on both sides")
    return FetchStatus(version, error, *adapter[:1])
