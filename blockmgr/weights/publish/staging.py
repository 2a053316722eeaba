"""The memory that a publishing rank serves its shards from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blockmgr.errors import RefitError
from blockmgr.layouts import device as gpus
from blockmgr.transfer.plan import Mode, Parts
from blockmgr.weights import shared, slices
from blockmgr.weights.casts import check_casts, is_wide_float, scales_of
from blockmgr.weights.passes import Pass, allocate, devices_of, moves_of
from blockmgr.weights.state import LocalTensor, Staging, ties
from blockmgr.weights.table import HOST, Shard, ShardedTensor, ShardTable

_COPY = 'use staging="device" or "host", which copy'
_ANEW = "close this Publisher and make a new one"


class StagedShards:
    """Shards at fixed addresses, contiguous and in the wire dtype. Tied tensors share one.

    It owns the staging buffers. The Publisher's caller fills them, once the ShardServer has ended all leases.
    """

    def __init__(self, entries: Mapping[str, LocalTensor], staging: Staging, dtype: torch.dtype | None) -> None:
        self.staging, self._dtype = staging, dtype
        self._ties = ties(entries)
        # Quantised weights travel as they are, and rounding their scales would change every value.
        self._exact = {scale for _, scale in scales_of({name: entry.tensor for name, entry in entries.items()})}
        self._exact.update(name for name, entry in entries.items() if entry.exact)
        self._geometry = {name: self._geometry_of(name, entry) for name, entry in entries.items()}
        self._own = [name for name in entries if name not in self._ties]
        self._places = {name: entry.place for name, entry in entries.items()}
        sources = [entries[name] for name in self._own]
        self._staged = sources
        self.check(entries, staging)
        self.buffers: dict[int, list[Tensor]] = {}
        self.shared: shared.SharedBuffer | None = None  # Where all of the shards are staged on the host.
        if staging == "in_place":
            # Detached, so that the storage stays alive for readers even if a parameter is given another.
            self._staged = [entry._replace(tensor=entry.tensor.detach()) for entry in sources]
            for entry in self._staged:
                if entry.tensor.numel():
                    self.buffers.setdefault(entry.device, []).append(entry.tensor)
        else:
            self._staged = self._allocate(sources)
        index = {name: at for at, name in enumerate(self._own)}
        self._rows = {name: index[self._ties.get(name, name)] for name in entries}
        self.nbytes = sum(entry.tensor.nbytes for entry in self._staged)
        self._passes: tuple[object, list[int], Pass, list[int], Pass] | None = None

    def table(self, agent_name: str) -> ShardTable:
        def describe(name: str, entry: LocalTensor) -> ShardedTensor:
            tensor = entry.tensor
            shard = Shard(agent_name, entry.device, tensor.data_ptr(), entry.offset, tuple(tensor.shape))
            return ShardedTensor(name, str(tensor.dtype), tensor.element_size(), entry.full_shape, (shard,))

        return ShardTable(tuple(describe(name, self._staged[row]) for name, row in self._rows.items()))

    def check(self, entries: Mapping[str, LocalTensor], staging: Staging) -> None:
        """Refuse a state dict that is not the bound one with new values."""
        if staging != self.staging:
            raise RefitError(
                f"the staging mode changed from {self.staging!r} to {staging!r} after {self._own[0]!r} and the other "
                f"tensors were registered; set it back, or {_ANEW}"
            )
        if odd := entries.keys() ^ self._geometry.keys():
            name = min(odd)
            change = "new" if name in entries else "missing"
            raise RefitError(f"the tensor set changed: {name!r} is {change}; publish the same tensors, or {_ANEW}")
        tied, lost = ties(entries) if self._ties else {}, self.moved()
        for name, entry in entries.items():
            if (geometry := self._geometry_of(name, entry)) != self._geometry[name]:
                raise RefitError(
                    f"the shard geometry of {name!r} changed: (full shape, offset, shape, dtype, device) was "
                    f"{self._geometry[name]} and is {geometry}; {_ANEW}"
                )
            if (original := self._ties.get(name)) and tied.get(name, name) != tied.get(original, original):
                raise RefitError(
                    f"the shard geometry of {name!r} changed: it is no longer tied to {original!r}; {_ANEW}"
                )
            if staging == "in_place":
                self._check_in_place(name, entry, lost)

    def check_values(self, entries: Mapping[str, LocalTensor]) -> None:
        if self._dtype is not None:
            pairs = zip(self._own, self._staged, strict=True)
            cast = {name: entries[name] for name, into in pairs if into.tensor.dtype == self._dtype}
            check_casts({name: entry.tensor for name, entry in cast.items() if entry.compute is None}, self._dtype)
            for name, entry in cast.items():
                if entry.compute is not None and entry.tensor.dtype != self._dtype:  # One in memory at a time.
                    check_casts({name: entry.value()}, self._dtype)

    def moved(self) -> str | None:
        """A tensor served in place whose memory has gone, as by share_memory_ or resize_. Reading it could crash."""
        held = zip(self._own, self._staged, strict=True) if self.staging == "in_place" else ()
        return next((name for name, entry in held if not entry.is_at(self._places[name])), None)

    def fill(self, entries: Mapping[str, LocalTensor], with_digests: bool) -> Parts | None:
        """Take the values of a checked state dict. Returns a digest for each tensor of the table."""
        sources = [entries[name] for name in self._own]
        key = (with_digests, [(entry.place, entry.compute is None) for entry in sources])
        if self._passes is None or self._passes[0] != key:
            self._passes = (key, *self._plan(sources, with_digests))
        _, copied, copy, rest, digest = self._passes
        digests = np.zeros((len(sources), 2), np.uint64)
        devices = {entry.device for entry in sources} - {HOST}
        for device in devices:
            gpus.synchronize(device)
        if self.staging != "in_place":
            with torch.no_grad():
                for at in rest:
                    self._staged[at].tensor.copy_(sources[at].value())
        digests[copied] = copy.run()
        for device in devices:  # Readers are on no stream of ours.
            gpus.synchronize(device)
        if not with_digests:
            return None
        digests[rest] = digest.run()
        return digests[list(self._rows.values())]

    def _plan(self, sources: list[LocalTensor], with_digests: bool) -> tuple[list[int], Pass, list[int], Pass]:
        """Plain copies are digested as they are made. Casts, merges and shards in place are digested afterwards."""
        copies = self.staging != "in_place"
        plain = [
            copies and old.tensor.dtype == new.tensor.dtype and old.compute is None
            for old, new in zip(sources, self._staged, strict=True)
        ]
        copied, rest = ([at for at, fused in enumerate(plain) if fused is wanted] for wanted in (True, False))
        origins, others = [sources[at] for at in copied], [self._staged[at] for at in rest]
        into = moves_of([self._staged[at] for at in copied])
        moves = moves_of(origins)._replace(dst=into.dst, dst_strides=into.dst_strides)
        copy = Pass(moves, devices_of(origins), Mode.COPY_AND_DIGEST if with_digests else Mode.COPY)
        return copied, copy, rest, Pass(moves_of(others), devices_of(others), Mode.DIGEST)

    def _wire_dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        return self._dtype if self._dtype and name not in self._exact and is_wide_float(tensor.dtype) else tensor.dtype

    def _geometry_of(self, name: str, entry: LocalTensor) -> tuple[Any, ...]:
        tensor = entry.tensor
        return entry.full_shape, entry.offset, tuple(tensor.shape), self._wire_dtype(name, tensor), entry.device

    def _check_in_place(self, name: str, entry: LocalTensor, lost: str | None) -> None:
        tensor = entry.tensor
        if entry.compute is not None:
            raise RefitError(f"{name!r} has an adapter to merge, which in place cannot do; {_COPY}")
        if not tensor.is_contiguous():
            raise RefitError(f"{name!r} is not contiguous, so it cannot be served in place; {_COPY}")
        if self._wire_dtype(name, tensor) != tensor.dtype:
            raise RefitError(
                f"{name!r} needs a cast from {tensor.dtype} to {self._dtype}, which in place cannot do; {_COPY}"
            )
        if tensor.numel() and (tensor.data_ptr() != self._places[name][0] or name == lost):
            raise RefitError(f"the storage of {name!r} moved since it was registered in place; {_COPY}, or {_ANEW}")

    def _allocate(self, sources: list[LocalTensor]) -> list[LocalTensor]:
        staged = list(sources)
        origins = devices_of(sources)
        homes = origins if self.staging == "device" else np.full_like(origins, HOST)
        for home in np.unique(homes).tolist():
            rows = np.flatnonzero(homes == home).tolist()
            dtypes = [self._wire_dtype(self._own[at], sources[at].tensor) for at in rows]
            sizes = [sources[at].tensor.numel() * dtype.itemsize for at, dtype in zip(rows, dtypes, strict=True)]
            *starts, total = slices.end_to_end(np.array(sizes, np.int64)).tolist()
            gpu = int(origins[rows].max())
            if total and (homes == HOST).all():
                self.shared = shared.create(total, gpu)
            buffer = allocate(total, home, for_gpu=gpu) if self.shared is None else self.shared.buffer
            self.buffers[home] = [buffer]
            with torch.inference_mode(False):
                for at, dtype, start, size in zip(rows, dtypes, starts, sizes, strict=True):
                    view = buffer[start : start + size].view(dtype).view(sources[at].tensor.shape)
                    staged[at] = sources[at]._replace(tensor=view, device=home, compute=None)
        return staged
