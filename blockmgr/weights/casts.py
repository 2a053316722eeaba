"""What a change of dtype must not do: overflow, or part a quantised weight from its scales."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from blockmgr.errors import RefitError

_SCALE = re.compile("scale|zero|absmax|quant_|g_idx|SCB")


def is_wide_float(dtype: torch.dtype) -> bool:
    """Whether its values mean something without a scale."""
    return dtype.is_floating_point and dtype.itemsize > 1


def check_casts(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> None:
    """Refuse a tensor with a finite value that would be infinite in `dtype`."""
    limit = torch.finfo(dtype).max
    # All reductions are queued before the first is read, so that a GPU is waited for once.
    extremes = {
        name: torch.stack(tensor.detach().aminmax())
        for name, tensor in tensors.items()
        if tensor.numel() and torch.finfo(tensor.dtype).max > limit
    }
    for name, pair in extremes.items():
        if not all(abs(value) <= limit for value in pair.tolist()):
            tensor = tensors[name].detach()
            if len(lost := tensor[tensor.isfinite() & tensor.to(dtype).isinf()]):
                raise RefitError(
                    f"{name!r} holds {lost[0].item():g}, which overflows {dtype} (up to {limit:g}); use a wider dtype"
                )


def scales_of(tensors: Mapping[str, Tensor]) -> list[tuple[str, str]]:
    """Each quantised weight, paired with each scale or zero point of its layer."""
    weights: dict[str, list[str]] = defaultdict(list)
    scales = []
    for name, tensor in tensors.items():
        layer, _, leaf = name.rpartition(".")
        if _SCALE.search(leaf):
            scales.append((layer, name))
        elif (tensor.itemsize == 1 and tensor.dtype != torch.bool) or (
            tensor.dtype == torch.int32 and "weight" in leaf
        ):
            weights[layer].append(name)
    pairs = []
    for layer, scale in scales:
        # In "w.absmax" the layer is the weight itself. "w13_scale" belongs to "w13" alone, and not to "w2" beside it.
        near = [layer] if layer in weights.get(layer.rpartition(".")[0], ()) else weights.get(layer, [])
        named = [weight for weight in near if scale.startswith(weight)]
        pairs += [(weight, scale) for weight in ([max(named, key=len)] if named else near)]
    return pairs
