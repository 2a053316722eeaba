"""The tiered prefix cache that a serving engine embeds."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from blockmgr.cache.events import CacheEvent
    from blockmgr.cache.groups import LayerGroup
    from blockmgr.cache.manager import BlockManager
    from blockmgr.cache.pool import BlockPool
    from blockmgr.cache.scheduler.client import CacheClient

__all__ = ["BlockManager", "BlockPool", "CacheClient", "CacheEvent", "LayerGroup"]

# These are imported on first use, so that a scheduler or the simulator does not wait for torch.
_HOMES = {
    "BlockManager": "manager",
    "BlockPool": "pool",
    "CacheClient": "scheduler.client",
    "CacheEvent": "events",
    "LayerGroup": "groups",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
