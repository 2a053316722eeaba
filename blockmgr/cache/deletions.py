"""A record of each `forget` and `clear`, for an engine whose own cache must follow them."""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

from blockmgr.cache.keys import Field, tenant_of


class Deletion(NamedTuple):
    """Of one tenant's blocks, or of all. It began at the Unix time `began`."""

    tenant: int | None
    began: float


class DeletionLog:
    """Owns the deletions so far, which any thread may read. None begins while `lock` is held."""

    def __init__(self) -> None:
        self.entries: list[Deletion] = []
        self.lock = threading.Lock()

    def add(self, tenant: int | None) -> None:
        with self.lock:
            self.entries.append(Deletion(tenant, time.time()))

    def cover(self, salt: Field, *, since: int) -> bool:
        """Whether any but the first so many has deleted this tenant's blocks."""
        return any(deletion.tenant in (None, tenant_of(salt)) for deletion in self.entries[since:])
