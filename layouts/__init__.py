"""What the bytes of a KV cache mean and where they sit. No threads, no NIXL."""

from blockmgr.layouts.config import LayoutConfig
from blockmgr.layouts.layout import PhysicalLayout

__all__ = ["LayoutConfig", "PhysicalLayout"]
