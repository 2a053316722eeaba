"""The manager's events in SGLang's words, which its scheduler publishes with its own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from blockmgr.cache.manager import BlockManager
from blockmgr.integrations.events import Announcements

_MEDIA = {"host": "CPU_PINNED", "disk": "DISK"}
_OWNER = "blockmgr"


class PageEvents:
    """Owns the pages' descriptions. Any thread may use it. It tells of one tier: SGLang knows one place a page."""

    def __init__(self, tier: str) -> None:
        self._pages, self._tier = Announcements({(each, 0) for each in _MEDIA}), tier
        self._manager: BlockManager | None = None
        self._lock = threading.Lock()

    def follow(self, manager: BlockManager | None) -> None:
        with self._lock:
            self._manager = manager

    @contextlib.contextmanager
    def describing(self, keys: Sequence[bytes], hashes: Sequence[str], extra_info: Any) -> Iterator[None]:
        """Around a copy of pages. SGLang describes them then, also those that were found at the start."""
        given = (getattr(extra_info, "extra_info", None) or {}).get("kv_event_metadata") or {}
        described = {key: given[own] for key, own in zip(keys, hashes, strict=True) if own in given}
        yield
        if described:
            with self._lock:
                self._catch_up()
                self._pages.describe(described)
                self._pages.settle(described)

    def pending(self) -> int:
        with self._lock:
            self._catch_up()
            return self._pages.pending

    def take(self) -> list[Any]:
        from msgspec.structs import replace
        from sglang.srt.disaggregation.kv_events import BlockRemoved

        with self._lock:
            self._catch_up()
            changes = self._pages.take()
        return [
            replace(page if stored else BlockRemoved(page.block_hashes), medium=_MEDIA[tier], ownership=_OWNER)
            for stored, page, tier, _ in changes
            if tier == self._tier
        ]

    def _catch_up(self) -> None:
        if self._manager is not None:
            self._pages.follow(self._manager.events())
