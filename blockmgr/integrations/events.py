"""Which blocks routers have been told of. The manager knows keys, and only the engine what they stand for."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from blockmgr.cache.events import CacheEvent

Place = tuple[str, int]  # A tier and a layer group.


class Announcement(NamedTuple):
    stored: bool
    description: Any
    tier: str
    group: int


class Announcements:
    """Owns each block's description for as long as one of the `places` holds the block. One thread at a time calls it.

    A block is announced once it is both held and described, in either order.
    """

    def __init__(self, places: Collection[Place]) -> None:
        self.described: dict[bytes, Any] = {}
        self._wanted = places
        self._held: dict[bytes, set[Place]] = {}
        self._changes: list[Announcement] = []

    def describe(self, descriptions: Mapping[bytes, Any]) -> None:
        for key, description in descriptions.items():
            # One without tokens is a stand-in, for a block that was found at the start.
            if key not in self.described or not self.described[key].token_ids:
                self.described[key] = description
                self._changes += (Announcement(True, description, *place) for place in sorted(self._held.get(key, ())))

    def settle(self, keys: Iterable[bytes]) -> None:
        """Forget the descriptions of those blocks that no tier took."""
        for key in keys:
            if key not in self._held:
                self.described.pop(key, None)

    def follow(self, events: Iterable[CacheEvent]) -> None:
        for event in events:
            if event.kind == "cleared":
                # The engines' own event for this would tell routers that the GPU's blocks are gone too.
                for key, places in list(self._held.items()):
                    for place in [place for place in places if place[0] == event.tier]:
                        self._remove(key, place)
            elif (place := (event.tier, event.group)) in self._wanted:
                for key in event.keys:
                    (self._add if event.kind == "stored" else self._remove)(key, place)

    @property
    def pending(self) -> int:
        return len(self._changes)

    def take(self) -> list[Announcement]:
        changes, self._changes = self._changes, []
        return changes

    def _add(self, key: bytes, place: Place) -> None:
        self._held.setdefault(key, set()).add(place)
        if key in self.described:
            self._changes.append(Announcement(True, self.described[key], *place))

    def _remove(self, key: bytes, place: Place) -> None:
        if place in (places := self._held.get(key, set())):
            places.remove(place)
            if key in self.described:
                self._changes.append(Announcement(False, self.described[key], *place))
            if not places:
                del self._held[key]
                self.described.pop(key, None)
