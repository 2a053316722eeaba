"""Read a state dict as slices of full tensors. Nothing here communicates or gathers."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from blockmgr.errors import ConfigError, LayoutError, RefitError
from blockmgr.layouts.device import device_of
from blockmgr.transfer.tensors import checked_slice
from blockmgr.weights.table import HOST, MAX_AXES


class LocalShard(NamedTuple):
    """A rank's part of a tensor that is sharded without DTensor: `tensor` is the slice at `offset` of `full_shape`."""

    tensor: Tensor
    offset: Sequence[int]
    full_shape: Sequence[int]


StateDict: TypeAlias = Mapping[str, Tensor | LocalShard]
Staging: TypeAlias = Literal["in_place", "device", "host"]

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class LocalTensor(NamedTuple):
    """One checked entry of a state dict."""

    tensor: Tensor
    offset: tuple[int, ...]
    full_shape: tuple[int, ...]
    device: int
    exact: bool = False  # It must keep its dtype.
    compute: Callable[[], Tensor] | None = None  # Gives its value, if `tensor` has only the right shape and dtype.

    def value(self) -> Tensor:
        return self.tensor if self.compute is None else self.compute()

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offset, self.tensor.shape, strict=True))

    @property
    def place(self) -> tuple[Any, ...]:
        """Equal for tied tensors, and for one tensor until its storage moves."""
        tensor = self.tensor
        return (tensor.data_ptr(), self.device, tensor.dtype, tensor.shape, tensor.stride(), *self[1:3])

    def is_at(self, place: tuple[Any, ...]) -> bool:
        """Whether bare addresses that were taken at `place` still lead to this tensor's elements."""
        return self.place == place and _has_memory(self.tensor)


def checked_staging(staging: Staging) -> Staging:
    if staging not in get_args(Staging):
        raise ConfigError(f"staging is {staging!r:.80}; choose from {', '.join(map(repr, get_args(Staging)))}")
    return staging


def read_state_dict(state_dict: StateDict) -> dict[str, LocalTensor]:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"expected a state dict, not a {type(state_dict).__name__}; pass the model")
    entries = {name: _local(name, value) for name, value in state_dict.items()}
    if not entries:
        raise RefitError("the state dict is empty; pass model.state_dict()")
    return entries


def unwrapped(module: Module) -> Module:
    """The module inside torch.compile, DDP, FSDP1 and activation checkpointing."""
    while inner := [child for name, child in module._modules.items() if child is not None and _wraps(module, name)]:
        module = inner[0]
    return module


def bare_state(module: Module) -> dict[str, Any]:
    """Its parameters and persistent buffers, under the names that they would have with no wrappers."""
    state = {name: value for name, value in module.state_dict().items() if not name.endswith("_extra_state")}
    # FSDP1 and checkpointing take their own steps out of the names. Inner wrappers go first, so paths stay valid.
    for path, inner in reversed(list(module.named_modules(remove_duplicate=False))):
        for step in ("_orig_mod", "module"):
            if step in inner._modules and _wraps(inner, step):
                kept = "".join(f"{part}." for part in path.split(".") if part and part not in _WRAPPED[1:])
                old = f"{kept}{step}."
                state = {kept + name[len(old) :] if name.startswith(old) else name: v for name, v in state.items()}
    return state


def _wraps(module: Module, child: str) -> bool:
    return child in _WRAPPED or (child == "module" and isinstance(module, DistributedDataParallel | DataParallel))


def ties(entries: Mapping[str, LocalTensor]) -> dict[str, str]:
    """For each tensor that is the same memory as an earlier one, the name of that one."""
    first: dict[tuple[Any, ...], str] = {}
    stored = {name: entry for name, entry in entries.items() if entry.tensor.numel() and entry.compute is None}
    pairs = ((name, first.setdefault(entry.place, name)) for name, entry in stored.items())
    return {name: original for name, original in pairs if name != original}


def mesh_ranks(state_dict: object) -> list[int] | None:
    """The global ranks that the DTensors of this state dict or module are spread over, if it has any."""
    if isinstance(state_dict, Module):
        state_dict = dict(state_dict.named_parameters())
    values = state_dict.values() if isinstance(state_dict, Mapping) else ()
    meshes = {id(value.device_mesh): value.device_mesh for value in values if is_dtensor(value)}
    if not meshes or not dist.is_initialized():
        return None
    return sorted({rank for mesh in meshes.values() for rank in mesh.mesh.flatten().tolist()})


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Importing it takes most of a second.
    return module is not None and isinstance(value, module.DTensor)


def is_sharded_tensor(value: object) -> bool:
    """Whether it is what FSDP1's sharded state dicts hold, where FSDP1 was given no device mesh."""
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return module is not None and isinstance(value, module.ShardedTensor)


def _has_memory(tensor: Tensor) -> bool:
    if not tensor.numel():
        return True
    # A view of freed storage has its offset as its address, which need not be null.
    last = tensor.storage_offset() + sum(map(operator.mul, tensor.shape, tensor.stride())) - sum(tensor.stride())
    return bool(tensor.data_ptr()) and (last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes()


def _local(name: object, value: Any) -> LocalTensor:
    if not isinstance(name, str) or not isinstance(value, Tensor | LocalShard):
        raise TypeError(f"a state dict maps names to tensors, but {name!r:.200} is a {type(value).__name__}; remove it")
    if is_dtensor(value):
        value = _from_dtensor(name, value)
    elif is_sharded_tensor(value):
        value = _from_sharded_tensor(name, value)
    tensor = value.tensor if isinstance(value, LocalShard) else value
    if not isinstance(tensor, Tensor):
        raise TypeError(f"a state dict holds tensors, but the LocalShard {name!r} holds a {type(tensor).__name__}")
    plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not plain or tensor.is_conj() or tensor.is_neg() or tensor.dim() > MAX_AXES:
        raise RefitError(f"{name!r} is not a plain dense tensor of up to {MAX_AXES} axes; convert it to one")
    if tensor.device.type not in ("cpu", "cuda") or not _has_memory(tensor):
        raise RefitError(
            f"{name!r} has no CPU or CUDA memory of its own (it is on {tensor.device}, or was freed); materialise it"
        )
    device = device_of(tensor)
    shape = tuple(tensor.shape)
    offset, full_shape = (0,) * len(shape), shape
    if isinstance(value, LocalShard):
        try:
            full_shape, offset, _ = checked_slice(value.full_shape, value.offset, shape)
        except LayoutError as error:
            raise RefitError(f"in {name!r}, {error}") from None
    return LocalTensor(tensor, offset, full_shape, HOST if device is None else device)


def _from_sharded_tensor(name: str, value: Any) -> LocalShard:
    shape, shards = tuple(value.size()), value.local_shards()
    if len(shards) > 1:
        raise RefitError(f"this rank holds {len(shards)} shards of {name!r}; give FSDP a device_mesh, or a LocalShard")
    if not shards:  # On the other ranks' kind of device, or a collective over it would leave them waiting.
        device, nothing = value.metadata().shards_metadata[0].placement.device().type, (0,) * len(shape)
        return LocalShard(torch.empty(nothing, dtype=value.dtype, device=device), nothing, shape)
    return LocalShard(shards[0].tensor, shards[0].metadata.shard_offsets, shape)


def _from_dtensor(name: str, value: Any) -> LocalShard:
    if not dist.is_initialized():
        raise RefitError(f"{name!r} is a DTensor, but there is no distributed process group; call init_process_group")
    mesh, shape = value.device_mesh, tuple(value.shape)
    local, coordinate = value._local_tensor, mesh.get_coordinate()
    if coordinate is None:
        return LocalShard(local.new_empty((0,) * max(len(shape), 1)), (0,) * len(shape), shape)
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for axis, placement in enumerate(value.placements):
        if placement.is_partial():
            raise RefitError(f"{name!r} holds partial sums; redistribute it to Shard or Replicate first")
        if not placement.is_replicate():
            cuts[placement.dim].append((int(getattr(placement, "split_factor", 1)), mesh.size(axis), coordinate[axis]))
    offset = []
    for size, held, steps in zip(shape, local.shape, cuts, strict=True):
        span = _span(size, tuple(steps))
        if span is None:
            raise RefitError(f"this rank's part of {name!r} is interleaved, not one slice; redistribute it to Shard")
        if span[1] != held:
            fault = "leave a gap" if held < span[1] else "overlap"
            raise RefitError(
                f"the shards of {name!r} {fault}: its placements give this rank {span[1]} of {size} along an axis, but "
                f"it holds {held}; split it as torch.chunk does, or pass a LocalShard"
            )
        offset.append(span[0])
    return LocalShard(local, offset, shape)


@lru_cache(maxsize=4096)
def _span(size: int, cuts: tuple[tuple[int, int, int], ...]) -> tuple[int, int] | None:
    """The start and length of what is left of an axis after each (groups, ranks, rank) cut, or None if it has holes.

    FSDP2 over tensor parallelism cuts each of several groups by itself, and the later cut then picks one group.
    """
    if not cuts:
        return 0, size
    kept = np.arange(size)
    for groups, ranks, rank in cuts:
        parts = [kept[slice(*chunk_bounds(len(kept), group, groups))] for group in range(groups)]
        kept = np.concatenate([part[slice(*chunk_bounds(len(part), rank, ranks))] for part in parts])
    if not len(kept):
        return size, 0
    return (int(kept[0]), len(kept)) if (np.diff(kept) == 1).all() else None


def own_rows(tensor: Tensor, rank: int, ranks: int) -> LocalShard:
    """A copy of one rank's chunk of a tensor that all of them have gathered, so that each need keep only that."""
    if not tensor.dim():
        return LocalShard(tensor.detach().clone(), (), ())
    start, end = chunk_bounds(len(tensor), rank, ranks)
    return LocalShard(tensor.detach()[start:end].clone(), (start, *[0] * (tensor.dim() - 1)), tensor.shape)


def chunk_bounds(size: int, index: int, count: int) -> tuple[int, int]:
    """The start and end of a chunk as torch.chunk cuts them, with empty ones at the end."""
    step = -(-size // count)
    return min(index * step, size), min((index + 1) * step, size)
