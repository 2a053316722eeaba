"""Where processes find each other: named blobs in a directory or in Redis."""

from blockmgr.registry.client import Registry
from blockmgr.registry.entry import MAX_NAME_BYTES, MAX_VALUE_BYTES
from blockmgr.registry.group import exchange

__all__ = ["MAX_NAME_BYTES", "MAX_VALUE_BYTES", "Registry", "exchange"]
