"""What a cache-aware router is told."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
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
        self._events: list[CacheEvent] = []
        self._size = 0

    def add(self, event: CacheEvent) -> None:
        if self._size > MAX_QUEUED_KEYS:
            self._events = [CacheEvent("cleared", tier) for tier in sorted({old.tier for old in self.take()})]
        self._events.append(event)
        self._size += len(event.keys) + 1

    def take(self) -> list[CacheEvent]:
        events, self._events, self._size = self._events, [], 0
        return events
