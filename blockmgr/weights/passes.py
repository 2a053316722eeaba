"""Bind moves to memory, and run them with the host kernel or a GPU's, whichever each one needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from blockmgr.layouts import device as gpus
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.memory import allocate_host
from blockmgr.transfer.kernels.host import HostKernel
from blockmgr.transfer.plan import Mode, Moves, Parts, plan_tensors
from blockmgr.weights import slices
from blockmgr.weights.slices import select
from blockmgr.weights.state import LocalTensor
from blockmgr.weights.table import HOST


@dataclass(frozen=True, eq=False)
class Destination:
    """The pieces `rows` of a plan, bound to memory: `moves.dst` are addresses on `devices`, which `keep` keeps alive.

    A source may leave its planned work in `compiled`, to use again for the next version.
    """

    rows: Ints
    moves: Moves
    devices: Ints
    keep: list[Tensor]
    compiled: dict[str, Any] = field(default_factory=dict)


class SliceSource(Protocol):
    """A trainer's ranks, a checkpoint, or a receive buffer that was filled from one of them."""

    def pull(self, destination: Destination) -> Parts:
        """Copy the pieces, check them as far as possible, and return their digests. No write follows its end."""


class Pass:
    """Moves, planned once. `devices[i]` is the GPU that move i touches, or HOST; `source` is one that all read.

    It owns the plans but not the memory. One thread at a time runs it.
    """

    def __init__(self, moves: Moves, devices: Ints, mode: Mode, source: int = HOST) -> None:
        self._count, self._mode = len(devices), mode
        groups = ((device, np.flatnonzero(devices == device)) for device in np.unique(devices).tolist())
        self._plans = [
            (source if device == HOST else device, rows, plan_tensors(select(moves, rows), mode))
            for device, rows in groups
        ]

    def run(self, *, src_base: int = 0, dst_base: int = 0, threads: int | None = None, stream: Any = None) -> Parts:
        """The digest of each move; zeros in `Mode.COPY`. On a GPU it runs after the work on `stream`."""
        digests = np.zeros((self._count, 2), np.uint64)
        for device, rows, plan in self._plans:
            if not plan.nbytes:
                continue
            if device == HOST:
                parts = HostKernel(threads).run(plan, src_base=src_base, dst_base=dst_base)
            else:
                from blockmgr.transfer.backends.cuda import run_now

                parts = run_now(plan, device, src_base=src_base, dst_base=dst_base, stream=stream)
            if self._mode is not Mode.COPY:
                digests[rows] = plan.totals(parts)
        return digests


def digests_at(moves: Moves, devices: Ints, stream: Any = None) -> Parts:
    """Of what the moves' destinations hold."""
    return Pass(moves._replace(src=moves.dst, src_strides=moves.dst_strides), devices, Mode.DIGEST).run(stream=stream)


def moves_of(entries: Sequence[LocalTensor]) -> Moves:
    """Each entry whole, with itself as the destination."""
    tensors = [entry.tensor for entry in entries]
    axes = max([1, *(tensor.dim() for tensor in tensors)])
    itemsize = np.array([tensor.element_size() for tensor in tensors], np.int64)
    address = np.array([tensor.data_ptr() for tensor in tensors], np.int64)
    strides = slices.padded([tensor.stride() for tensor in tensors], axes, 0) * itemsize[:, None]
    positions = slices.dense_strides(slices.padded([entry.full_shape for entry in entries], axes, 1), itemsize)
    pos = (slices.padded([entry.offset for entry in entries], axes, 0) * positions).sum(axis=1)
    shape = slices.padded([tensor.shape for tensor in tensors], axes, 1)
    return Moves(shape, itemsize, address, strides, address, strides, pos, positions)


def devices_of(entries: Sequence[LocalTensor]) -> Ints:
    return np.array([entry.device for entry in entries], np.int64)


def allocate(nbytes: int, device: int, *, for_gpu: int = HOST) -> Tensor:
    """Zeroed bytes on a device. Host memory is page-locked if it is `for_gpu`."""
    nbytes = max(nbytes, slices.ALIGNMENT)
    with torch.inference_mode(False):  # The buffer outlives the caller's mode.
        if device != HOST:
            buffer = gpus.allocate(nbytes, device)
            gpus.synchronize(device)
            return buffer
        return allocate_host(nbytes, pinned=for_gpu != HOST, near=None if for_gpu == HOST else for_gpu).tensor


def differing(one: Parts, other: Parts) -> Ints:
    return np.flatnonzero((one != other).any(axis=1))
