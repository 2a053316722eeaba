"""The shape of a KV cache, apart from where its bytes sit."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import torch

from blockmgr.errors import FormatError, LayoutError
from blockmgr.runtime.forks import cached_property

MAX_LAYERS = 4096
MAX_HEADS = 4096
MAX_BYTES = 1 << 56


@dataclass(frozen=True)
class LayoutConfig:
    """`num_blocks` blocks, each a tensor [layer, outer, page, head, dim].

    `outer_dim` is 2 for K and V, or 1 for MLA. `page_size` is the tokens in a block. `inner_dim` is heads × dim.

    A rank that holds part of a model says which: its layers start at `first_layer` of `total_layers`, and its heads at
    `first_head` of `total_heads`. A total that is left out means that the layout holds all of them.
    """

    num_blocks: int
    num_layers: int
    outer_dim: int
    page_size: int
    inner_dim: int
    dtype: torch.dtype
    num_heads: int = 1
    _: KW_ONLY
    first_layer: int = 0
    total_layers: int | None = None
    first_head: int = 0
    total_heads: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype):
            raise LayoutError(f"dtype is {self.dtype!r}; pass a torch dtype, such as torch.bfloat16")
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name != "dtype" and not (value is None and field.name.startswith("total_")):
                object.__setattr__(self, field.name, _whole(field.name, value))
        if self.inner_dim % self.num_heads:
            raise LayoutError(
                f"inner_dim {self.inner_dim} is not a multiple of num_heads {self.num_heads}; it is heads × dim"
            )
        for noun, held, total, limit in (
            ("layer", self.layers, self.model_layers, MAX_LAYERS),
            ("head", self.heads, self.model_heads, MAX_HEADS),
        ):
            if held.stop > total:
                raise LayoutError(
                    f"first_{noun} {held.start} and num_{noun}s {held.stop - held.start} reach past "
                    f"total_{noun}s {total}; set total_{noun}s to the whole model's count"
                )
            if total > limit:
                raise LayoutError(f"a model has at most {limit} {noun}s, not {total}")
        if self.num_blocks * self.model_layers * self.model_heads * self.part_bytes > MAX_BYTES:
            raise LayoutError(f"{self} describes more than {MAX_BYTES} bytes; check its sizes")

    @cached_property
    def head_dim(self) -> int:
        """The elements of one head of one token."""
        return self.inner_dim // self.num_heads

    @cached_property
    def layers(self) -> range:
        """The layers that are held, numbered as in the whole model."""
        return range(self.first_layer, self.first_layer + self.num_layers)

    @cached_property
    def heads(self) -> range:
        """The heads that are held, numbered as in the whole model."""
        return range(self.first_head, self.first_head + self.num_heads)

    @cached_property
    def model_layers(self) -> int:
        """The layers of the whole model."""
        return self.total_layers or self.num_layers

    @cached_property
    def model_heads(self) -> int:
        """The heads of the whole model."""
        return self.total_heads or self.num_heads

    @cached_property
    def part_bytes(self) -> int:
        """The bytes of one head of one layer of one block."""
        return self.outer_dim * self.page_size * self.head_dim * self.dtype.itemsize

    @cached_property
    def layer_bytes(self) -> int:
        """The bytes of one layer of one block."""
        return self.num_heads * self.part_bytes

    @cached_property
    def block_bytes(self) -> int:
        """The bytes of one block."""
        return self.num_layers * self.layer_bytes

    @property
    def nbytes(self) -> int:
        """The bytes of all blocks."""
        return self.num_blocks * self.block_bytes


def _whole(name: str, value: Any) -> int:
    least = 0 if name.startswith("first_") else 1
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise LayoutError(f"{name} is {value!r}; it must be a whole number, {least} or more")


def axis_sizes(config: LayoutConfig) -> dict[str, int]:
    """Every axis with its size, in the logical order."""
    return {
        "block": config.num_blocks,
        "layer": config.num_layers,
        "outer": config.outer_dim,
        "page": config.page_size,
        "head": config.num_heads,
        "dim": config.head_dim,
    }


def model_fields(config: LayoutConfig) -> dict[str, int | str]:
    """What two layouts must agree on to hold parts of the same blocks."""
    return {
        "dtype": str(config.dtype),
        "outer_dim": config.outer_dim,
        "page_size": config.page_size,
        "layers in the model": config.model_layers,
        "heads in the model": config.model_heads,
        "head dim": config.head_dim,
    }


def first_difference(one: Mapping[str, Any], other: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    return next(((name, value, other[name]) for name, value in one.items() if value != other[name]), None)


def encode_config(config: LayoutConfig) -> dict[str, int | str]:
    """The config as plain values, for a file or a peer. Configs that mean the same encode the same."""
    plain = {field.name: getattr(config, field.name) for field in fields(config)}
    return plain | {"dtype": str(config.dtype), "total_layers": config.model_layers, "total_heads": config.model_heads}


def decode_config(plain: Any) -> LayoutConfig:
    try:
        return LayoutConfig(**{**plain, "dtype": decode_dtype(plain["dtype"])})
    except (KeyError, TypeError, LayoutError) as error:
        raise FormatError(f"not a layout config: {error}") from error


def decode_dtype(name: Any) -> torch.dtype:
    """The dtype that `str` spells as `name`."""
    dtype = vars(torch).get(name.removeprefix("torch.")) if isinstance(name, str) else None
    if not isinstance(dtype, torch.dtype):
        raise FormatError(f"{name!r:.80} is not a dtype of torch {torch.__version__}")
    return dtype
