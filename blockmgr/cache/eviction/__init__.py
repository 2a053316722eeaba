"""Which blocks a tier holds, and which it gives up next. Plain and synchronous: the caller holds the lock."""

from blockmgr.cache.eviction.index import POLICIES, BlockIndex

__all__ = ["POLICIES", "BlockIndex"]
