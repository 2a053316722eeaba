"""The shard table, which says where each part of each tensor is, and the rendezvous blob that carries it."""

from __future__ import annotations

import base64
import json
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from blockmgr.errors import ConfigError, FormatError, LayoutError
from blockmgr.transfer.digests import Digest
from blockmgr.transfer.tensors import checked_slice, digest

FORMAT_VERSION = 1
MAX_TABLE_BYTES = 256 << 20
MAX_AXES = 16
MAX_TENSOR_BYTES = 1 << 48
HOST = -1  # The device id of host memory.

DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Shard(NamedTuple):
    """The slice of `shape` at `shard_offset` of a tensor, which the agent `agent_name` holds contiguously at `addr`.

    `device_id` is a GPU's index, or -1 for the host. `digest` is taken at the slice's place in the full tensor.
    """

    agent_name: str
    device_id: int
    addr: int
    shard_offset: tuple[int, ...]
    shape: tuple[int, ...]
    digest: Digest | None = None


class ShardedTensor(NamedTuple):
    """A tensor of `full_shape` and its `shards`. `dtype` is a name such as "torch.bfloat16", of `elsize` bytes."""

    name: str
    dtype: str
    elsize: int
    full_shape: tuple[int, ...]
    shards: tuple[Shard, ...]


@dataclass(frozen=True)
class ShardTable:
    """Where each part of each of the published `tensors` is."""

    tensors: tuple[ShardedTensor, ...]

    def encode(self) -> bytes:
        """The table as UTF-8 JSON. An absent digest is left out."""
        return _dump(self._document())

    @staticmethod
    def decode(data: bytes | str) -> ShardTable:
        """Read what `encode` wrote. Raises FormatError if it is damaged, or from a newer release."""
        return _read_table(_load(data, "shard table"))

    def compare(self, tensors: Mapping[str, Tensor]) -> dict[str, Literal["agrees", "differs", "unverified"]]:
        """How each of these full tensors stands to the table. Only digests of all its shards make one agree."""
        listed = {entry.name: entry for entry in self.tensors}
        return {name: _compare(listed.get(name), tensor) for name, tensor in tensors.items()}

    def _document(self) -> dict[str, Any]:
        def shard_fields(shard: Shard) -> dict[str, Any]:
            fields = shard._asdict()
            if (known := fields.pop("digest")) is not None:
                fields["digest"] = known.hex()
            return fields

        tensors = [{**entry._asdict(), "shards": list(map(shard_fields, entry.shards))} for entry in self.tensors]
        return {"version": FORMAT_VERSION, "tensors": tensors}


@dataclass(frozen=True)
class Rendezvous:
    """All that a reader needs to reach one publishing rank: its agent's name, metadata and endpoint, and its table."""

    agent_name: str
    agent_metadata: bytes
    endpoint: str
    table: ShardTable

    def encode(self) -> bytes:
        """The blob: the table's JSON, with the agent's fields beside `tensors`."""
        agent = {
            "agent_name": self.agent_name,
            "agent_metadata": base64.b64encode(self.agent_metadata).decode(),
            "endpoint": self.endpoint,
        }
        return _dump({"version": FORMAT_VERSION, **agent, **self.table._document()})

    @staticmethod
    def decode(data: bytes | str) -> Rendezvous:
        """Read what `encode` wrote. Raises FormatError if it is damaged, or from a newer release."""
        document = _load(data, "rendezvous blob")
        name, metadata, endpoint = (
            _column([document], field, str)[0] for field in ("agent_name", "agent_metadata", "endpoint")
        )
        try:
            agent = base64.b64decode(metadata, validate=True)
        except ValueError as error:
            raise FormatError(f"the rendezvous blob's agent_metadata is not base64: {error}") from None
        return Rendezvous(name, agent, endpoint, _read_table(document))


def with_digests(table: ShardTable, digests: Iterable[Digest | None]) -> ShardTable:
    """The same table with these digests, one for each shard in order."""
    rest = iter(digests)
    return ShardTable(
        tuple(
            entry._replace(shards=tuple(shard._replace(digest=next(rest)) for shard in entry.shards))
            for entry in table.tensors
        )
    )


def shard_region(
    buffer: Tensor, full_shape: Sequence[int], shard_offset: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """A shard's slice, as a view of a flat buffer that holds the full tensor's elements in order."""
    whole, start, size = checked_slice(full_shape, shard_offset, shape)
    if not isinstance(buffer, Tensor):
        raise LayoutError(f"the buffer is a {type(buffer).__name__}; pass a tensor, as torch.frombuffer makes")
    if buffer.numel() != math.prod(whole):
        raise LayoutError(f"the buffer has {buffer.numel()} elements, and full_shape {whole} needs {math.prod(whole)}")
    return buffer.reshape(whole)[tuple(slice(at, at + count) for at, count in zip(start, size, strict=True))]


def _compare(entry: ShardedTensor | None, tensor: Tensor) -> Literal["agrees", "differs", "unverified"]:
    if entry is None:
        return "unverified"
    if (entry.dtype, entry.full_shape) != (str(tensor.dtype), tuple(tensor.shape)):
        return "differs"
    checked = {}
    for shard in entry.shards:
        if shard.digest is not None:
            region = shard_region(tensor, entry.full_shape, shard.shard_offset, shard.shape)
            if digest(region, offset=shard.shard_offset, full_shape=entry.full_shape) != shard.digest:
                return "differs"
            checked[shard.shard_offset, shard.shape] = shard.digest
    complete = checked and sum(math.prod(shape) for _, shape in checked) == tensor.numel()
    return "agrees" if complete and sum(checked.values(), Digest()) == digest(tensor) else "unverified"


def _dump(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _load(data: bytes | str, what: str) -> dict[str, Any]:
    if not isinstance(data, bytes | bytearray | str):
        raise FormatError(f"a {what} is bytes or text, not a {type(data).__name__}")
    if len(data) > MAX_TABLE_BYTES:
        raise FormatError(f"the {what} has {len(data):,} bytes, over the limit of {MAX_TABLE_BYTES:,}")
    try:
        document = json.loads(data.removeprefix("\ufeff") if isinstance(data, str) else data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the {what} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise FormatError(f"the {what} is not a JSON object")
    if type(version := document.get("version", FORMAT_VERSION)) is not int:
        raise FormatError(f"'version' is {version!r:.80} in the {what}; it must be of type int")
    if version != FORMAT_VERSION:
        raise FormatError(f"the {what} has version {version!r:.40}, and this release reads {FORMAT_VERSION}; upgrade")
    return document


def _read_table(document: dict[str, Any]) -> ShardTable:
    # Read by columns, not by rows: a large model has 100,000 shards.
    tensors = _column([document], "tensors", list)[0]
    names, dtypes = _column(tensors, "name", str), _column(tensors, "dtype", str)
    elsizes, full_shapes = _column(tensors, "elsize", int), _shapes(tensors, "full_shape")
    groups = _column(tensors, "shards", list)
    listed = list(chain.from_iterable(groups))
    agents, devices = _column(listed, "agent_name", str), _column(listed, "device_id", int)
    addresses, offsets, shapes = _column(listed, "addr", int), _shapes(listed, "shard_offset"), _shapes(listed, "shape")
    if listed and not (
        min(addresses) >= 0 and max(addresses) < 1 << 63 and HOST <= min(devices) <= max(devices) < 1024
    ):
        raise FormatError("a shard's addr or device_id is out of range")
    try:
        digests = [None if (text := shard.get("digest")) is None else Digest.fromhex(text) for shard in listed]
    except ConfigError as error:
        raise FormatError(f"in a shard table, {error}") from None
    if len(set(names)) != len(names):
        twice = next(a for a, b in zip(sorted(names), sorted(names)[1:], strict=False) if a == b)
        raise FormatError(f"the shard table lists {twice!r:.200} twice")
    for kind in set(zip(dtypes, elsizes, full_shapes, strict=True)):
        dtype, elsize, full_shape = kind
        if dtype not in DTYPES or DTYPES[dtype].itemsize != elsize:
            raise FormatError(f"{dtype!r:.80} is not a torch dtype with an elsize of {elsize}")
        if math.prod(max(size, 1) for size in full_shape) * elsize > MAX_TENSOR_BYTES:
            raise FormatError(f"a tensor of shape {full_shape} is over the limit of {MAX_TENSOR_BYTES:,} bytes")
    owners = [index for index, group in enumerate(groups) for _ in group]
    slices = zip(map(full_shapes.__getitem__, owners), offsets, shapes, strict=True)
    for slice, owner in dict(zip(slices, owners, strict=True)).items():
        try:
            checked_slice(*slice)
        except LayoutError as error:
            raise FormatError(f"in a shard of {names[owner]!r:.200}, {error}") from None
    shards = map(Shard._make, zip(agents, devices, addresses, offsets, shapes, digests, strict=True))
    grouped = [tuple(islice(shards, len(group))) for group in groups]
    return ShardTable(tuple(map(ShardedTensor._make, zip(names, dtypes, elsizes, full_shapes, grouped, strict=True))))


def _column(rows: list[Any], field: str, kind: type) -> list[Any]:
    try:
        values = list(map(operator.itemgetter(field), rows))
    except (KeyError, TypeError):
        raise FormatError(f"an entry of the shard table has no {field!r}") from None
    if set(map(type, values)) - {kind}:
        wrong = next(value for value in values if type(value) is not kind)
        raise FormatError(f"{field!r} is {wrong!r:.80} in the shard table; it must be of type {kind.__name__}")
    return values


def _shapes(rows: list[Any], field: str) -> list[tuple[int, ...]]:
    shapes = list(map(tuple, _column(rows, field, list)))
    sizes = list(chain.from_iterable(shapes))
    if set(map(type, sizes)) - {int} or min(sizes, default=0) < 0 or max(map(len, shapes), default=0) > MAX_AXES:
        raise FormatError(f"each {field!r} of a shard table must be up to {MAX_AXES} whole numbers, none negative")
    return shapes
