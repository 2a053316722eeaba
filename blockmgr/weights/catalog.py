"""The shard tables of all ranks as one set of arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from blockmgr.errors import RefitError
from blockmgr.layouts.geometry import Ints
from blockmgr.runtime.forks import cached_property
from blockmgr.transfer.plan import Moves, Parts
from blockmgr.weights import slices
from blockmgr.weights.table import DTYPES, ShardTable


class Catalog:
    """One row for each shard, owner by owner, in the order of each owner's table.

    Shards of the same slice are replicas. `replicas` lists the rows of each distinct, non-empty slice together, and
    the slices of each tensor together: slice s is `replicas[slice_starts[s]:slice_starts[s + 1]]`, and tensor t has the
    slices `tensor_starts[t]` up to `tensor_starts[t + 1]`. It never changes, so any thread may read it.
    """

    def __init__(self, tables: Iterable[ShardTable], owners: Sequence[str]) -> None:
        self.owners = owners
        self.index: dict[str, int] = {}
        self.kinds: list[tuple[str, tuple[int, ...]]] = []
        tensor: list[int] = []
        device: list[int] = []
        addr: list[int] = []
        offsets: list[tuple[int, ...]] = []
        shapes: list[tuple[int, ...]] = []
        counts = [0]
        for owner, table in enumerate(tables):
            numbers = self._enter(table, owner)
            tensor += [number for number, entry in zip(numbers, table.tensors, strict=True) for _ in entry.shards]
            if shards := list(chain.from_iterable(entry.shards for entry in table.tensors)):
                columns = list(zip(*shards, strict=True))
                device += columns[1]
                addr += columns[2]
                offsets += columns[3]
                shapes += columns[4]
            counts.append(len(tensor))
        self.names = list(self.index)
        self.axes = max([1, *(len(shape) for _, shape in self.kinds)])
        self.full_shape = slices.padded([shape for _, shape in self.kinds], self.axes, 1)
        self.itemsize = np.array([DTYPES[dtype].itemsize for dtype, _ in self.kinds], np.int64)
        self.tensor, self.device, self.addr = (np.array(column, np.int64) for column in (tensor, device, addr))
        self.offset, self.shape = slices.padded(offsets, self.axes, 0), slices.padded(shapes, self.axes, 1)
        self.owner_starts = np.array(counts, np.int64)
        self.owner = np.repeat(np.arange(len(counts) - 1), np.diff(counts))
        self._group()

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self.kinds[self.index[name]][1]

    @cached_property
    def originals(self) -> dict[str, str]:
        """One name for all tensors that were published from the same memory, such as a tied head and its embedding."""
        places = np.concatenate([np.stack([self.owner, self.device, self.addr], axis=1), self.offset], axis=1)
        places, starts = places[self.replicas], self.slice_starts[self.tensor_starts].tolist()
        first: dict[object, str] = {}
        return {
            name: first.setdefault((self.kinds[at], places[starts[at] : starts[at + 1]].tobytes()), name)
            for name, at in sorted(self.index.items())
        }

    def moves(self, shard: Ints, offset: Ints, shape: Ints) -> Moves:
        """Slices of these shards, at `offset` in their full tensors, with the source repeated as the destination."""
        itemsize = self.itemsize[self.tensor[shard]]
        strides = slices.dense_strides(self.shape[shard], itemsize)
        src = self.addr[shard] + ((offset - self.offset[shard]) * strides).sum(axis=1)
        positions = slices.dense_strides(self.full_shape[self.tensor[shard]], itemsize)
        return Moves(shape, itemsize, src, strides, src, strides, (offset * positions).sum(axis=1), positions)

    def whole(self, shard: Ints) -> Moves:
        return self.moves(shard, self.offset[shard], self.shape[shard])

    def check_cover(self) -> None:
        rows = self.replicas[self.slice_starts[:-1]]
        prints, volumes = np.zeros(len(self.names), np.uint64), np.zeros(len(self.names), np.int64)
        np.add.at(prints, self.tensor[rows], slices.fingerprints(self.offset[rows], self.shape[rows]))
        np.add.at(volumes, self.tensor[rows], self.shape[rows].prod(axis=1))
        needed = self.full_shape.prod(axis=1)
        wrong = (volumes != needed) | (prints != slices.fingerprints(0 * self.full_shape, self.full_shape))
        for tensor in np.flatnonzero(wrong)[:1]:
            held, whole = volumes[tensor], needed[tensor]
            fault = "leave a gap" if held < whole else "overlap" if held > whole else "overlap and leave a gap"
            raise RefitError(
                f"the shards of {self.names[tensor]!r} {fault}: they hold {held:,} elements of a tensor of shape "
                f"{self.kinds[tensor][1]}; every element must be in one shard, or in identical replicas of one"
            )

    def check_replicas(self, digests: Parts) -> None:
        first = np.repeat(self.replicas[self.slice_starts[:-1]], np.diff(self.slice_starts))
        for at in np.flatnonzero((digests[self.replicas] != digests[first]).any(axis=1))[:1]:
            one, other = first[at], self.replicas[at]
            raise RefitError(
                f"{self.owners[self.owner[one]]} and {self.owners[self.owner[other]]} hold different values for the "
                f"same part of {self.names[self.tensor[one]]!r}; make replicas equal first, or leave the tensor out"
            )

    def total(self, name: str, digests: Parts) -> Parts:
        """The digest of a full tensor, from those of all shards."""
        tensor = self.index[name]
        starts = self.slice_starts[self.tensor_starts[tensor] : self.tensor_starts[tensor + 1]]
        return np.asarray(digests[self.replicas[starts]].sum(axis=0), np.uint64)

    def _enter(self, table: ShardTable, owner: int) -> list[int]:
        names = [entry.name for entry in table.tensors]
        kinds = [(entry.dtype, entry.full_shape) for entry in table.tensors]
        if owner and (odd := self.index.keys() ^ set(names)):
            name = min(odd)
            has, lacks = (0, owner) if name in self.index else (owner, 0)
            raise RefitError(
                f"ranks disagree on the tensor set: {self.owners[has]} has {name!r} and {self.owners[lacks]} does not; "
                "publish the same names on every rank"
            )
        if not owner:
            self.index, self.kinds = {name: at for at, name in enumerate(names)}, kinds
        numbers = list(map(self.index.__getitem__, names))
        if (known := list(map(self.kinds.__getitem__, numbers))) != kinds:
            name, theirs, mine = next(row for row in zip(names, known, kinds, strict=True) if row[1] != row[2])
            raise RefitError(
                f"ranks disagree on {name!r}: it is {theirs[0]} {theirs[1]} on {self.owners[0]} and {mine[0]} "
                f"{mine[1]} on {self.owners[owner]}; pass shards as DTensor or LocalShard, of one dtype and full shape"
            )
        return numbers

    def _group(self) -> None:
        rows = np.flatnonzero(self.shape.all(axis=1))
        keys = np.concatenate([self.tensor[rows, None], self.offset[rows], self.shape[rows]], axis=1)
        order = np.lexsort(keys.T[::-1])
        self.replicas: Ints = rows[order]
        keys = keys[order]
        fresh = np.ones(len(rows), np.bool_)
        fresh[1:] = (keys[1:] != keys[:-1]).any(axis=1)
        self.slice_starts: Ints = np.append(np.flatnonzero(fresh), len(rows))
        self.tensor_starts: Ints = np.searchsorted(keys[fresh, 0], np.arange(len(self.names) + 1))
