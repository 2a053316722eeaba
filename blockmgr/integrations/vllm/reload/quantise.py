"""A trainer's unquantised weights, quantised as the server's checkpoint is: symmetric int8 or FP8, with scales."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from blockmgr.errors import RefitError
from blockmgr.integrations.vllm.reload.layers import ModelLayer, Weight
from blockmgr.weights.casts import is_wide_float
from blockmgr.weights.receive.coverage import Slice

_LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
# A linear layer tells what its scales cover by their class, and experts by an attribute.
_STRATEGIES = {
    "PerTensorScaleParameter": "tensor",
    "ChannelQuantScaleParameter": "channel",
    "BlockQuantScaleParameter": "block",
}


class Quantiser(NamedTuple):
    """For one matrix of `shape`. Each `block` of it has a scale, in the tensor whose name ends in `suffix`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    block: tuple[int, int]
    suffix: str
    scale_shape: tuple[int, ...]
    scale_dtype: torch.dtype
    powers_of_two: bool

    def blocks_of(self, slices: list[Slice]) -> Slice:
        """The smallest slice of whole blocks that holds these, or else the whole matrix."""
        low, high = [], []
        for axis, (size, step) in enumerate(zip(self.shape, self.block, strict=True)):
            low.append(min((offset[axis] for offset, _ in slices), default=0) // step * step)
            end = max((offset[axis] + extent[axis] for offset, extent in slices), default=size)
            high.append(min(-(-end // step) * step, size))
        return tuple(low), (high[0] - low[0], high[1] - low[1])

    def run(self, name: str, values: Tensor, offset: tuple[int, ...]) -> list[tuple[str, Tensor]]:
        """The checkpoint's two tensors, of which only the blocks of `values`, at `offset`, are filled in."""
        (rows, columns), (high, wide), largest = values.shape, self.block, _LARGEST[self.dtype]
        padded = values.new_zeros((-(-rows // high) * high, -(-columns // wide) * wide), dtype=torch.float32)
        padded[:rows, :columns] = values
        blocks = padded.view(len(padded) // high, high, -1, wide)
        scale = torch.maximum(blocks.amax((1, 3), keepdim=True), -blocks.amin((1, 3), keepdim=True)) / largest
        if self.powers_of_two:
            scale = scale.log2().ceil().exp2()
        scale = scale.clamp_(min=torch.finfo(self.scale_dtype).tiny).to(self.scale_dtype)
        if not scale.isfinite().all():
            raise RefitError(f"{name} holds a value that is not finite, so it cannot be quantised")
        blocks.div_(scale.float())
        if not self.dtype.is_floating_point:
            blocks.round_()
        weight = values.new_empty(self.shape, dtype=self.dtype)
        weight[offset[0] :, offset[1] :][:rows, :columns] = padded.clamp_(-largest, largest)[:rows, :columns]
        scales = values.new_ones(self.scale_shape, dtype=self.scale_dtype)
        grid = scales.view(len(scales), -1)[offset[0] // high :, offset[1] // wide :]
        grid[: scale.shape[0], : scale.shape[2]] = scale[:, 0, :, 0]
        return [(name, weight), (name + self.suffix, scales)]


def quantiser_for(layer: ModelLayer, weight: Weight, shape: tuple[int, ...]) -> Quantiser | None:
    """For a checkpoint's matrix of `shape` that goes to this weight. None if it is quantised in another way."""
    key = weight.name.rpartition(".")[2]
    suffix = next((each for each in ("_scale", "_scale_inv") if key + each in layer.weights), None)
    if suffix is None or len(shape) != 2 or weight.template.dtype not in _LARGEST:
        return None
    scale, config = layer.weights[key + suffix].template, getattr(layer.method, "quant_config", None)
    strategy = getattr(scale, "quant_method", None) or _STRATEGIES.get(type(scale).__name__)
    if strategy not in _STRATEGIES.values() or not is_wide_float(scale.dtype):
        return None
    if strategy == "block":
        high, wide = getattr(config, "weight_block_size", None) or layer.module.weight_block_size
    else:
        high, wide = 1 if strategy == "channel" else shape[0], shape[1]
    grid = (1,) if strategy == "tensor" else (-(-shape[0] // high), -(-shape[1] // wide))
    powers_of_two = getattr(config, "scale_fmt", None) == "ue8m0"
    return Quantiser(shape, weight.template.dtype, (high, wide), suffix, grid, scale.dtype, powers_of_two)
