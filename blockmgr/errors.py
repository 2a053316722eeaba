"""The one error tree. Everything that blockmgr raises on purpose is a `BlockmgrError`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping


class BlockmgrError(Exception):
    """The root of the tree."""


class ConfigError(BlockmgrError, ValueError):
    """An argument, option or environment variable has a value that cannot be used."""


class LayoutError(ConfigError):
    """A shape, axis order or tensor does not make a layout, or two layouts do not match."""


class BlockIdError(ConfigError):
    """The block ids of a request are out of range, repeated, overlapping or not whole numbers."""


class UnavailableError(BlockmgrError, RuntimeError):
    """A device, backend or optional package that the request needs cannot run here."""


class ClosedError(BlockmgrError, RuntimeError):
    """The object was closed, or belongs to the process that this one was forked from."""


class CapacityError(BlockmgrError):
    """Memory, or a pool with a fixed budget, has no room for the request."""


class FormatError(BlockmgrError, ValueError):
    """A file or blob is damaged, too large, of another kind, or from a newer release."""


class StorageError(BlockmgrError, OSError):
    """The file system refused or failed: no access, a file in use, a truncated file, an I/O error."""


class DiskFullError(StorageError):
    """The file system or a quota has no room left."""


class RegistryError(BlockmgrError):
    """The registry cannot be reached or refused a request."""


class RefitError(BlockmgrError):
    """Weights cannot be published or installed as asked."""


class FleetRefitError(RefitError):
    """Some of many servers were not refitted. By URL, `errors` says why, and `versions` what the others have now."""

    def __init__(
        self,
        message: str,
        versions: Mapping[str, int | str] | None = None,
        errors: Mapping[str, Exception] | None = None,
    ) -> None:
        super().__init__(message)
        self.versions, self.errors = dict(versions or {}), dict(errors or {})


class TransferError(BlockmgrError):
    """A transfer failed after it was accepted. Its destination blocks are undefined."""


class IntegrityError(TransferError):
    """Bytes differ from their digest. `blocks` holds the destination ids of the bad blocks."""

    def __init__(self, message: str, blocks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.blocks = list(blocks)


class TransferTimeoutError(TransferError, TimeoutError):
    """A deadline passed."""


class TransferCancelledError(TransferError):
    """The transfer was cancelled, or its engine was closed, before it ended."""


class DeviceError(TransferError):
    """A CUDA call failed."""


class PeerError(TransferError):
    """A peer died, restarted, cannot be reached, or revoked what it had exported."""
