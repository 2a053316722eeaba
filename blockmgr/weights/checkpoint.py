"""A safetensors checkpoint as a set of shards, mapped so that only the slices that are wanted are read."""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import struct
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import ConfigError, FormatError, StorageError
from blockmgr.transfer.plan import Mode, Parts
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.destination import Destination
from blockmgr.weights.passes import Pass
from blockmgr.weights.table import DTYPES, HOST, MAX_AXES, Shard, ShardedTensor, ShardTable

MAX_INDEX_BYTES = 100 << 20
_LENGTH = struct.Struct("<Q")
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{short}{bits}": f"{kind}{bits}" for short, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}


class Checkpoint:
    """A file, an index of files, or a directory that has either. The format has no digests to verify against."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.path = _path(url)
        self._maps: list[NDArray[np.uint8]] = []
        try:
            self._files = _files(self.path)
            self._stamps = list(map(_stamp, self._files))
            # The key becomes a cache's weight identity, and copying tools can give new weights the old size and date.
            births = [(status.st_ino, status.st_ctime_ns) for status in map(Path.stat, self._files)]
            tables = list(map(self._map, self._files))
        except OSError as error:
            raise StorageError(f"cannot read the checkpoint {self.path}: {error}") from error
        self.catalog = Catalog(tables, list(map(str, self._files)), same_tensors=False)
        if not self.catalog.names:
            raise FormatError(f"the checkpoint {self.path} holds no tensors")
        self.key = hashlib.sha256(repr((self._stamps, births)).encode()).hexdigest()[:16]

    def pull(self, destination: Destination) -> Parts:
        self._check_unchanged()  # Reading a mapped file past its end would kill the process.
        digests = Pass(destination.moves, destination.devices, Mode.COPY_AND_DIGEST).run()
        self._check_unchanged()
        return digests

    def _check_unchanged(self) -> None:
        for file, stamp in zip(self._files, self._stamps, strict=True):
            if not file.exists() or _stamp(file) != stamp:
                raise StorageError(f"{file} changed while it was being loaded; load it again once it is written")

    def _map(self, file: Path) -> ShardTable:
        import safetensors

        with open(file, "rb") as handle:
            try:
                with safetensors.safe_open(file, "np"):  # Checks the header, and that the offsets tile the file.
                    pass
            except safetensors.SafetensorError as error:
                raise FormatError(f"{file} is not a whole safetensors file: {error}") from None
            (length,) = _LENGTH.unpack(handle.read(_LENGTH.size))
            header = json.loads(handle.read(length))
            self._maps.append(np.frombuffer(mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))
        base = self._maps[-1].ctypes.data + _LENGTH.size + length
        header.pop("__metadata__", None)
        tensors = []
        for name, entry in header.items():
            dtype, shape = f"torch.{_DTYPES.get(entry['dtype'])}", tuple(entry["shape"])
            if dtype not in DTYPES or len(shape) > MAX_AXES:
                raise FormatError(
                    f"{name!r} in {file} is {entry['dtype']} of {len(shape)} axes, which cannot be loaded"
                )
            shard = Shard(file.name, HOST, base + entry["data_offsets"][0], (0,) * len(shape), shape)
            tensors.append(ShardedTensor(name, dtype, DTYPES[dtype].itemsize, shape, (shard,)))
        return ShardTable(tuple(tensors))


def _path(url: str | os.PathLike[str]) -> Path:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if isinstance(text, str) and "://" in text:
        scheme, _, rest = text.partition("://")
        rest = rest.removeprefix("localhost")
        text = unquote(rest) if scheme.lower() == "file" and rest.startswith("/") else ""
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError("a checkpoint is given as file:///absolute/path, with three slashes, or as a path")
    return Path(text).absolute()


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        indexes = sorted(path.glob("*.safetensors.index.json"))
        if len(indexes) != 1:
            if files := sorted(path.glob("*.safetensors")):
                return files
            raise FormatError(f"{path} holds no .safetensors file")
        path = indexes[0]
    if path.exists() and not path.is_file():
        raise FormatError(f"{path} is not a regular file")
    if path.suffix != ".json":
        return [path]
    if path.stat().st_size > MAX_INDEX_BYTES:
        raise FormatError(f"{path} is over the limit of {MAX_INDEX_BYTES:,} bytes for an index")
    try:
        names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        if any(Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name for name in names):
            raise FormatError(f"{path} names a file outside its own directory")
    except FormatError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise FormatError(f"{path} is not a safetensors index, which is JSON with a weight_map of file names") from None
    return [path.parent / name for name in names]


def _stamp(file: Path) -> tuple[str, int, int]:
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns
