"""A HiCache storage backend. Run with the factory and the host pools of SGLang 1.0.1, but no server."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from blockmgr.integrations.sglang.storage import BlockmgrStorage

__all__ = ["BlockmgrStorage"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "BlockmgrStorage":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has BlockmgrStorage")
        from blockmgr.integrations.sglang.storage import BlockmgrStorage

        return BlockmgrStorage
