"""Move KV-cache blocks and model weights between GPU, host, disk and peers, with every byte verified."""

from __future__ import annotations

import ast
import importlib
from typing import TYPE_CHECKING

from blockmgr.errors import BlockIdError as BlockIdError
from blockmgr.errors import BlockmgrError as BlockmgrError
from blockmgr.errors import CapacityError as CapacityError
from blockmgr.errors import ClosedError as ClosedError
from blockmgr.errors import ConfigError as ConfigError
from blockmgr.errors import DeviceError as DeviceError
from blockmgr.errors import DiskFullError as DiskFullError
from blockmgr.errors import FormatError as FormatError
from blockmgr.errors import IntegrityError as IntegrityError
from blockmgr.errors import LayoutError as LayoutError
from blockmgr.errors import PeerError as PeerError
from blockmgr.errors import RefitError as RefitError
from blockmgr.errors import RegistryError as RegistryError
from blockmgr.errors import StorageError as StorageError
from blockmgr.errors import TransferCancelledError as TransferCancelledError
from blockmgr.errors import TransferError as TransferError
from blockmgr.errors import TransferTimeoutError as TransferTimeoutError
from blockmgr.errors import UnavailableError as UnavailableError
from blockmgr.runtime import exits  # noqa: F401 - Now, so that exit handlers registered after this import run before ours.

if TYPE_CHECKING:  # At run time these are imported on first use, so that `blockmgr --help` does not wait for torch.
    from blockmgr.cache.events import CacheEvent as CacheEvent
    from blockmgr.cache.groups import LayerGroup as LayerGroup
    from blockmgr.cache.manager import BlockManager as BlockManager
    from blockmgr.cache.pool import BlockPool as BlockPool
    from blockmgr.cache.scheduler.client import CacheClient as CacheClient
    from blockmgr.layouts import LayoutConfig as LayoutConfig
    from blockmgr.layouts import PhysicalLayout as PhysicalLayout
    from blockmgr.layouts.storage import Kind as Kind
    from blockmgr.registry import Registry as Registry
    from blockmgr.runtime.handle import TransferHandle as TransferHandle
    from blockmgr.transfer.backends.registry import Hop as Hop
    from blockmgr.transfer.backends.ucx import Export as Export
    from blockmgr.transfer.backends.ucx import Notice as Notice
    from blockmgr.transfer.backends.ucx import Peers as Peers
    from blockmgr.transfer.capabilities import Capabilities as Capabilities
    from blockmgr.transfer.capabilities import probe as probe
    from blockmgr.transfer.digests import BlockDigests as BlockDigests
    from blockmgr.transfer.digests import Digest as Digest
    from blockmgr.transfer.engine import TransferEngine as TransferEngine
    from blockmgr.transfer.job import TransferResult as TransferResult
    from blockmgr.transfer.route import Route as Route
    from blockmgr.transfer.tensors import digest as digest
    from blockmgr.weights import Publisher as Publisher
    from blockmgr.weights import Receiver as Receiver
    from blockmgr.weights.fingerprint import fingerprint as fingerprint
else:
    # The public names are those that this file imports `as` themselves, for Python as for a type checker.
    _HOMES = {
        alias.asname: node.module
        for node in ast.walk(ast.parse(__spec__.loader.get_source(__name__)))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'blockmgr' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
