"""Axis orders, and reading a tensor as one."""

from __future__ import annotations

import itertools
import operator
from typing import TypeAlias

import torch
from torch import Tensor

from blockmgr.errors import LayoutError
from blockmgr.layouts.config import LayoutConfig, axis_sizes

Order: TypeAlias = tuple[str, ...]

WHOLE_ORDER = "block layer outer page head dim"
LAYER_ORDER = "block outer page head dim"


def parse_order(text: str, default: str) -> Order:
    """The axes of `default` in the order that `text` names them, outermost first."""
    order = tuple(text.lower().replace(",", " ").split()) if isinstance(text, str) else ()
    if sorted(order) != sorted(default.split()):
        raise LayoutError(f"order is {text!r}; it must name each of {default!r} once, outermost first")
    return order


def check_dense(tensor: Tensor, name: str) -> None:
    """Refuse a tensor whose strides do not lead to memory that it owns."""
    kind = type(tensor).__name__
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise LayoutError(f"{name} is a {kind}, not a plain dense torch tensor; pass the tensor that holds the bytes")
    if not tensor.numel():
        return
    if not tensor.data_ptr():
        raise LayoutError(f"{name}, a {kind} on {tensor.device}, has no memory; for a DTensor, pass .to_local()")
    last = tensor.storage_offset() + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if (last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise LayoutError(f"{name} reaches past its storage, which was shrunk or freed; allocate it again")


def logical_view(tensor: Tensor, config: LayoutConfig, order: Order, name: str) -> Tensor:
    """A view of a tensor whose axes are in `order`, with its axes in the logical order."""
    check_dense(tensor, name)
    if tensor.is_conj() or tensor.is_neg():
        raise LayoutError(f"{name} is a lazy conjugate or negation; wrap the tensor that holds the bytes")
    if tensor.dtype != config.dtype:
        raise LayoutError(
            f"{name} is {tensor.dtype} but the config says {config.dtype}; change the config, or pass .view(dtype)"
        )
    sizes = axis_sizes(config)
    shape = tuple(sizes[axis] for axis in order)
    wanted = f"the order {' '.join(order)!r} needs {shape}"
    if not _groups_axes(tuple(tensor.shape), shape):
        raise LayoutError(
            f"{name} has shape {tuple(tensor.shape)} but {wanted}; check the order, and slice off any padding"
        )
    try:
        view = tensor.detach().view(shape)
    except RuntimeError:
        raise LayoutError(
            f"{name} has strides {tensor.stride()}, which cannot be viewed as {wanted} without a copy"
        ) from None
    return view.permute([order.index(axis) for axis in sizes if axis in order])


def _groups_axes(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `given` is `shape` with neighbours joined or the last axis split. Any other is a mistaken order."""
    edges = [1, *itertools.accumulate(shape, operator.mul)]
    cuts = [1, *itertools.accumulate(given, operator.mul)]
    splits_last = set(edges) <= set(cuts) and all(cut in edges or cut > edges[-2] for cut in cuts)
    return cuts[-1] == edges[-1] and (splits_last or set(cuts) <= set(edges))
