"""What a cache-aware router is told."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

MAX_QUEUED_KEYS = 1 << 20


@dataclass(frozen=True, slots=True)
class CacheEvent:
    """A change in one tier. Stored `keys` continue each other, and the first continues `parent`, if known."""

    kind: Literal["stored", "removed", "cleared"]
    tier: str
    """`host` or `disk`."""
    keys: tuple[bytes, ...] = ()
    parent: bytes | None = None
    group: int = 0
    """The layer group's position in `BlockManager.groups`."""

    def _respelled(self, spell: Callable[[list[bytes]], list[bytes]]) -> CacheEvent:
        return replace(self, keys=tuple(spell(list(self.keys))), parent=self.parent and spell([self.parent])[0])


class EventQueue:
    """Owns the events that have not been taken. It is called under the cache's lock.

    Too many of them give way to "cleared": a router then knows too little, but nothing false.
    """

    def __init__(self) -> None:
        self._events: list[Iterable[CacheEvent]] = []
        self._tiers: set[str] = set()
        self._size = 0

    def add(self, event: CacheEvent) -> None:
        if self._size > MAX_QUEUED_KEYS:
            self._events, self._size = [[CacheEvent("cleared", tier) for tier in sorted(self._tiers)]], 0
        self._events.append((event,))
        self._tiers.add(event.tier)
        self._size += len(event.keys) + 1

    def add_found(self, tier: str, group: int, keys: list[bytes]) -> None:
        """Blocks whose order is not known, so each gets an event. They count as one, however large the tier is."""
        self._events.append(CacheEvent("stored", tier, (key,), None, group) for key in keys)
        self._tiers.add(tier)
        self._size += 1

    def take(self) -> Iterator[CacheEvent]:
        """Going through them needs no lock."""
        events, self._events, self._tiers, self._size = self._events, [], set(), 0
        return chain.from_iterable(events)
