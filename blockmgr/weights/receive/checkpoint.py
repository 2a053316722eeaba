"""A safetensors checkpoint as a set of shards, of which only the wanted slices are read.

Nothing is mapped, not even by the safetensors library: a mapped file that is cut short kills its reader.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockmgr.errors import FormatError, RefitError, StorageError
from blockmgr.layouts.geometry import Ints
from blockmgr.paths import local_path
from blockmgr.runtime.signals import check_signals
from blockmgr.transfer.plan import Mode, Moves, Parts, repeats
from blockmgr.weights import slices
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.passes import Destination, Pass, allocate, differing
from blockmgr.weights.receive.coverage import short_hash
from blockmgr.weights.receive.pretrained import Conversion, Translation
from blockmgr.weights.slices import select
from blockmgr.weights.table import DTYPES, HOST, MAX_AXES, MAX_TENSOR_BYTES, Shard, ShardedTensor, ShardTable

MAX_INDEX_BYTES = 100 << 20  # Also for a file's header.
CHUNK_BYTES = 8 << 20  # The longest read.
_GAP_BYTES = 32 << 10  # Reading through a shorter gap between a slice's rows is cheaper than another call.
_SAMPLE_BYTES = 16 << 10
_LENGTH_BYTES = 8
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{short}{bits}": f"{kind}{bits}" for short, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}


class _Stored(NamedTuple):
    file: int
    offset: int
    meta: Tensor


class Checkpoint:
    """A file, an index of files, or a directory that has either. The format has no digests to verify against.

    The addresses in its catalog count through the files, as if they lay end to end, and then through the tensors that
    are converted from stored ones. It owns read buffers but no descriptor. The Receiver's caller calls it.
    """

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.path = Path(local_path(url, "checkpoint"))
        try:
            self.folder = self.path if self.path.is_dir() else self.path.parent
            self._files, is_indexed = _files(self.path)
            statuses = list(map(Path.stat, self._files))
        except OSError as error:
            raise StorageError(f"cannot read the checkpoint {self.path}: {error}") from error
        self.expected: Parts | None = None  # For each piece of a plan, if they were read once before.
        self._buffers: dict[int, Tensor] = {}
        self._made: tuple[Conversion, dict[str, Tensor]] | None = None
        self._stamps = list(map(_stamp, statuses))
        self._starts = np.cumsum([0, *(status.st_size for status in statuses)])
        self._stored: dict[str, _Stored] = {}
        for number, file in enumerate(self._files):
            header = self._header(number)
            # Under an index the last file wins, as in from_pretrained.
            if not is_indexed and (twice := header.keys() & self._stored.keys()):
                raise RefitError(f"{min(twice)!r} is in {file} and in another file; remove one")
            self._stored |= header
        if not self._stored:
            raise FormatError(f"the checkpoint {self.path} holds no tensors")
        # Copying tools can give new weights the old size and date, but not the old time of change.
        changes = [status.st_ctime_ns for status in statuses]
        self.key = short_hash((socket.gethostname(), list(map(str, self._files)), self._stamps, changes))

    def outline(self) -> dict[str, Tensor]:
        """The stored tensors, on the meta device."""
        return {name: stored.meta for name, stored in self._stored.items()}

    def translate(self, translation: Translation) -> None:
        """Set `catalog` and `unused`, with these names."""
        places = {name: self._stored[source] for name, source in translation.stored.items()}
        starts, entries = self._starts.tolist(), []
        for name, (conversion, result) in translation.converted.items():
            places[name] = _Stored(len(starts) - 1, 0, conversion.results[result])
            starts.append(starts[-1] + places[name].meta.nbytes)
        for name, (file, offset, meta) in places.items():
            shard = Shard("", HOST, starts[file] + offset, (0,) * meta.dim(), tuple(meta.shape))
            entries.append(ShardedTensor(name, str(meta.dtype), meta.itemsize, shard.shape, (shard,)))
        self._starts, self._converted = np.array(starts), list(translation.converted.values())
        self.catalog = Catalog([ShardTable(tuple(entries))], [str(self.path)])
        self.unused = frozenset(translation.dropped)

    def pull(self, destination: Destination) -> Parts:
        digests = self._run(destination.moves, destination.devices, Mode.COPY_AND_DIGEST)
        if self.expected is not None and len(differing(digests, self.expected[destination.rows])):
            raise StorageError(f"{self.path} changed while it was being loaded; load it again once it is written")
        return digests

    def digest(self, moves: Moves) -> Parts:
        return self._run(moves, np.full(len(moves.src), HOST), Mode.DIGEST)

    def total(self, name: str) -> Parts:
        """The digest of a whole tensor."""
        return self.digest(self.catalog.whole(np.array([self.catalog.index[name]])))

    def sample(self) -> str:
        """A hash of every tensor's name, dtype, shape and first bytes. Copies agree on it, however they are split."""
        facts = []
        for name, meta in sorted(self.outline().items()):
            data = self._load(name, min(meta.nbytes, _SAMPLE_BYTES))
            facts.append((name, meta.dtype, meta.shape, hashlib.sha256(data.numpy().data).digest()))
        return short_hash(facts)

    def _run(self, whole: Moves, devices: Ints, mode: Mode) -> Parts:
        digests = np.zeros((len(devices), 2), np.uint64)
        origin, moves = _cut(whole)
        spans, files = _spans(moves), np.searchsorted(self._starts, moves.src, "right") - 1
        ends = slices.end_to_end(spans)
        if (gpu := int(devices.max(initial=HOST))) not in self._buffers:
            # The reads of a batch all start within one chunk, so they fit in two.
            self._buffers[gpu] = allocate(2 * CHUNK_BYTES, HOST, for_gpu=gpu)
        buffer = self._buffers[gpu]
        batches = np.flatnonzero(np.diff(ends[:-1] // CHUNK_BYTES) | np.diff(files)) + 1
        for at in np.split(np.arange(len(spans)), batches) if len(spans) else ():
            check_signals()
            places, file = ends[at] - ends[at[0]], int(files[at[0]])
            with self._reader(file) as read:
                offsets = moves.src[at] - self._starts[file]
                for place, span, offset in np.stack([places, spans[at], offsets], axis=1).tolist():
                    read(buffer.numpy()[place : place + span], offset)
            batch = select(moves, at)._replace(src=buffer.data_ptr() + places)
            np.add.at(digests, origin[at], Pass(batch, devices[origin[at]], mode).run())
        self._made = None
        for file in range(len(self._files)):  # A trainer that saves over it goes from one file to the next.
            with self._open(file):
                pass
        return digests

    @contextmanager
    def _reader(self, number: int) -> Iterator[Callable[[NDArray[np.uint8], int], None]]:
        """A function that fills an array from an offset of a file or, past the files, of a converted tensor."""
        if number < len(self._files):
            with self._open(number) as descriptor:
                yield partial(_read, descriptor)
            return
        conversion, result = self._converted[number - len(self._files)]
        if self._made is None or self._made[0] is not conversion:
            self._made = None
            self._made = conversion, {name: each.contiguous() for name, each in conversion.run(self._whole).items()}
        data = self._made[1][result].reshape(-1).view(torch.uint8).numpy()
        yield lambda into, offset: np.copyto(into, data[offset : offset + len(into)])

    def _whole(self, name: str) -> Tensor:
        meta = self._stored[name].meta
        return self._load(name, meta.nbytes).view(meta.dtype).view(meta.shape)

    def _load(self, name: str, nbytes: int) -> Tensor:
        data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        with self._open(self._stored[name].file) as descriptor:
            _read(descriptor, data.numpy(), self._stored[name].offset)
        return data

    @contextmanager
    def _open(self, number: int) -> Iterator[int]:
        """A descriptor of one file. What was read from it is good only if this ends without an error."""
        file = self._files[number]
        try:
            with open(
                file, "rb", buffering=0, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)
            ) as handle:
                try:
                    yield handle.fileno()
                except (EOFError, FormatError):
                    if _stamp(os.fstat(handle.fileno())) == self._stamps[number]:
                        raise
                changed = _stamp(os.fstat(handle.fileno())) != self._stamps[number]
        except (FileNotFoundError, EOFError):
            changed = True
        except OSError as error:
            raise StorageError(f"cannot read {file}: {error}") from error
        if changed:
            raise StorageError(f"{file} changed while it was being loaded; load it again once it is written")

    def _header(self, number: int) -> dict[str, _Stored]:
        file, size, found = self._files[number], self._stamps[number][1], {}
        with self._open(number) as descriptor:
            try:
                length = int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, 0), "little")
                if length > min(MAX_INDEX_BYTES, size):
                    raise ValueError(f"its header claims {length:,} bytes")
                header = json.loads(os.pread(descriptor, length, _LENGTH_BYTES))
                header.pop("__metadata__", None)
                base, reached = _LENGTH_BYTES + length, 0
                for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                    found[name] = _Stored(number, base + reached, _meta(name, entry))
                    if entry["data_offsets"] != [reached, reached := reached + found[name].meta.nbytes]:
                        raise ValueError(f"the offsets of {name!r:.200} do not follow from the shapes")
                if base + reached != size:
                    raise ValueError(f"it has {size:,} bytes, and its header describes {base + reached:,}")
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise FormatError(
                    f"{file} is not a whole safetensors file, or cannot be loaded: {error!s:.300}"
                ) from None
        return found


def _meta(name: str, entry: dict[str, Any]) -> Tensor:
    dtype, shape = DTYPES.get(f"torch.{_DTYPES.get(entry['dtype'])}"), tuple(entry["shape"])
    if dtype is None or len(shape) > MAX_AXES:
        raise ValueError(f"{name!r:.200} is {entry['dtype']!s:.40} of {len(shape)} axes")
    if not all(type(size) is int and size >= 0 for size in shape) or math.prod(filter(None, shape)) > MAX_TENSOR_BYTES:
        raise ValueError(f"{name!r:.200} has the shape {shape}")
    if entry["dtype"] == "F4":  # The file counts values, and torch counts pairs.
        if not shape or shape[-1] % 2:
            raise ValueError(f"{name!r:.200} is F4 of the shape {shape}, but torch needs an even last axis")
        shape = (*shape[:-1], shape[-1] // 2)
    return torch.empty(shape, dtype=dtype, device="meta")


def _spans(moves: Moves, axis: int = 0) -> Ints:
    """From the first source byte of each move to its last, over the axes from `axis` on."""
    return slices.spans(moves.shape[:, axis:], moves.itemsize, moves.src_strides[:, axis:])


def _cut(moves: Moves) -> tuple[Ints, Moves]:
    """The same bytes in the files' order, as moves that are one read each, and the move that each was cut from."""
    origin = np.arange(len(moves.shape))
    for axis in range(moves.shape.shape[1]):
        stride = moves.src_strides[:, axis]
        step = np.where(stride - _spans(moves, axis + 1) > _GAP_BYTES, 1, np.maximum(CHUNK_BYTES // stride, 1))
        rows, nth = repeats(-(-moves.shape[:, axis] // step))
        origin, moves, skipped = origin[rows], select(moves, rows), nth * step[rows]
        moves.shape[:, axis] = np.minimum(step[rows], moves.shape[:, axis] - skipped)
        moves = moves._replace(
            src=moves.src + skipped * moves.src_strides[:, axis],
            dst=moves.dst + skipped * moves.dst_strides[:, axis],
            pos=moves.pos + skipped * moves.pos_strides[:, axis],
        )
    order = np.argsort(moves.src, kind="stable")
    return origin[order], select(moves, order)


def _read(descriptor: int, into: NDArray[np.uint8], offset: int) -> None:
    while len(into):
        if not (count := os.preadv(descriptor, [into.data], offset)):
            raise EOFError
        into, offset = into[count:], offset + count


def _files(path: Path) -> tuple[list[Path], bool]:
    """The files of a checkpoint, and whether an index named them."""
    if path.is_dir():
        # First what from_pretrained takes, in its order. macOS puts a hidden ._NAME beside each file that it copies.
        known = [path / name for name in ("model.safetensors", "model.safetensors.index.json")]
        found = _configured(path) or [file for file in known if file.is_file()][:1]
        if len(found := found or list(path.glob("[!.]*.safetensors.index.json"))) != 1:
            if files := sorted(path.glob("[!.]*.safetensors")):
                return files, False
            raise FormatError(f"{path} holds no .safetensors file")
        path = found[0]
    if path.exists() and not path.is_file():
        raise FormatError(f"{path} is not a regular file")
    if path.suffix != ".json":
        return [path], False
    try:
        names = sorted(map(os.fspath, set(_json(path)["weight_map"].values())))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"{path} is not a safetensors index, which is JSON with a weight_map of file names: {error!s:.200}"
        ) from None
    return _beside(path, names), True


def _configured(folder: Path) -> list[Path]:
    """The file that the folder's config names, if it has one that does."""
    config = folder / "config.json"
    try:
        name = _json(config)["transformers_weights"] if config.is_file() else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    return _beside(config, [name] if isinstance(name, str) else [])


def _json(path: Path) -> Any:
    if path.stat().st_size > MAX_INDEX_BYTES:
        raise FormatError(f"{path} is over the limit of {MAX_INDEX_BYTES:,} bytes for an index")
    return json.loads(path.read_bytes())


def _beside(path: Path, names: list[str]) -> list[Path]:
    if any(Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name for name in names):
        raise FormatError(f"{path} names a file outside its own directory")
    return [path.parent / name for name in names]


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
