"""Move KV-cache blocks and model weights between GPU, host, disk and peers, with every byte verified."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from blockmgr.errors import (
    BlockIdError,
    BlockmgrError,
    CapacityError,
    ClosedError,
    ConfigError,
    DeviceError,
    DiskFullError,
    FleetRefitError,
    FormatError,
    IntegrityError,
    LayoutError,
    PeerError,
    RefitError,
    RegistryError,
    StorageError,
    TransferCancelledError,
    TransferError,
    TransferTimeoutError,
    UnavailableError,
)
from blockmgr.runtime import exits  # noqa: F401 - Now, so that exit handlers registered after this import run before ours.

if TYPE_CHECKING:
    from blockmgr.cache.events import CacheEvent
    from blockmgr.cache.groups import LayerGroup
    from blockmgr.cache.manager import BlockManager
    from blockmgr.cache.pool import BlockPool
    from blockmgr.cache.scheduler.client import CacheClient
    from blockmgr.layouts import LayoutConfig, PhysicalLayout
    from blockmgr.layouts.storage import Kind
    from blockmgr.registry import Registry
    from blockmgr.runtime.handle import TransferHandle
    from blockmgr.transfer.backends.registry import Hop
    from blockmgr.transfer.backends.ucx import Export, Notice, Peers
    from blockmgr.transfer.capabilities import Capabilities, probe
    from blockmgr.transfer.digests import BlockDigests, Digest
    from blockmgr.transfer.engine import TransferEngine
    from blockmgr.transfer.job import TransferResult
    from blockmgr.transfer.route import Route
    from blockmgr.transfer.tensors import digest
    from blockmgr.weights import Publisher, Receiver
    from blockmgr.weights.fingerprint import fingerprint

__all__ = [
    "BlockDigests",
    "BlockIdError",
    "BlockManager",
    "BlockPool",
    "BlockmgrError",
    "CacheClient",
    "CacheEvent",
    "Capabilities",
    "CapacityError",
    "ClosedError",
    "ConfigError",
    "DeviceError",
    "Digest",
    "DiskFullError",
    "Export",
    "FleetRefitError",
    "FormatError",
    "Hop",
    "IntegrityError",
    "Kind",
    "LayerGroup",
    "LayoutConfig",
    "LayoutError",
    "Notice",
    "PeerError",
    "Peers",
    "PhysicalLayout",
    "Publisher",
    "Receiver",
    "RefitError",
    "Registry",
    "RegistryError",
    "Route",
    "StorageError",
    "TransferCancelledError",
    "TransferEngine",
    "TransferError",
    "TransferHandle",
    "TransferResult",
    "TransferTimeoutError",
    "UnavailableError",
    "digest",
    "fingerprint",
    "probe",
]

# These are imported on first use, so that `blockmgr --help` does not wait for torch.
_HOMES = {
    "BlockDigests": "transfer.digests",
    "BlockManager": "cache.manager",
    "BlockPool": "cache.pool",
    "CacheClient": "cache.scheduler.client",
    "CacheEvent": "cache.events",
    "Capabilities": "transfer.capabilities",
    "Digest": "transfer.digests",
    "Export": "transfer.backends.ucx",
    "Hop": "transfer.backends.registry",
    "Kind": "layouts.storage",
    "LayerGroup": "cache.groups",
    "LayoutConfig": "layouts",
    "Notice": "transfer.backends.ucx",
    "Peers": "transfer.backends.ucx",
    "PhysicalLayout": "layouts",
    "Publisher": "weights",
    "Receiver": "weights",
    "Registry": "registry",
    "Route": "transfer.route",
    "TransferEngine": "transfer.engine",
    "TransferHandle": "runtime.handle",
    "TransferResult": "transfer.job",
    "digest": "transfer.tensors",
    "fingerprint": "weights.fingerprint",
    "probe": "transfer.capabilities",
}

if not TYPE_CHECKING:  # Or a misspelt name would pass the type checker.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'blockmgr' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"blockmgr.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
