"""vLLM's KV tensors as layouts, with no copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size
from vllm.v1.kv_cache_interface import (
    ChunkedLocalAttentionSpec,
    FullAttentionSpec,
    MambaSpec,
    SlidingWindowSpec,
    iter_layer_specs,
)

from blockmgr.cache import LayerGroup
from blockmgr.errors import ConfigError, LayoutError
from blockmgr.layouts import LayoutConfig, PhysicalLayout


def group_rules(vllm_config: Any, kv_cache_config: Any) -> dict[int, dict[str, Any]]:
    """For each of vLLM's groups that can be cached, which blocks a hit needs, as arguments of `LayerGroup`."""
    rules = {}
    for index in kv_cache_config.prefix_cacheable_group_ids:
        group = kv_cache_config.kv_cache_groups[index]
        spec = next(iter(iter_layer_specs(group.kv_cache_spec)))
        ranks = vllm_config.parallel_config.decode_context_parallel_size
        rule: dict[str, Any] = {"block_tokens": resolve_dcp_kv_block_size(spec, ranks)}
        if isinstance(spec, MambaSpec):
            if spec.mamba_cache_mode != "align":
                raise ConfigError("this model's state can be cached only with --mamba-cache-mode align")
            rule["state"] = True
        elif isinstance(spec, SlidingWindowSpec):
            rule["window"] = spec.sliding_window
        elif isinstance(spec, ChunkedLocalAttentionSpec):
            raise ConfigError("chunked local attention can be cached only with --disable-hybrid-kv-cache-manager")
        elif not isinstance(spec, FullAttentionSpec) or spec.non_causal or group.host_resident:
            raise ConfigError(f"BlockmgrConnector cannot cache this model's {type(spec).__name__} layers")
        rules[index] = rule
    if not rules:
        raise ConfigError("this model has no KV that a prefix decides, so BlockmgrConnector has nothing to cache")
    return rules


def wrap_groups(vllm_config: Any, kv_cache_config: Any, tensors: Mapping[str, Tensor]) -> list[tuple[int, LayerGroup]]:
    """Layer groups, each with the index of the vLLM group whose block ids it follows."""
    groups = []
    for index, rule in group_rules(vllm_config, kv_cache_config).items():
        # Layers of one group may differ in size, and a layer may read another's KV in place of having its own.
        alike: defaultdict[tuple[int, ...], dict[int, Tensor]] = defaultdict(dict)
        for name in kv_cache_config.kv_cache_groups[index].layer_names:
            pages = _pages(tensors[name], kv_cache_config.num_blocks, name)
            alike[tuple(pages.shape)].setdefault(pages.data_ptr(), pages)
        for (blocks, runs, run_bytes), layers in alike.items():
            config = LayoutConfig(blocks, len(layers), runs, 1, run_bytes, torch.uint8)
            layout = PhysicalLayout.builder(config).layer_separate().wrap(list(layers.values())).build()
            groups.append((index, LayerGroup(layout, **rule)))
    return groups


def _pages(tensor: Tensor, blocks: int, name: str) -> Tensor:
    """A layer as bytes [block, run, byte], in the order of memory.

    Backends arrange a page as they like, whatever the tensor's shape says, so it is never cut by token or by head.
    """
    if isinstance(tensor, Tensor) and tensor.ndim > 1 and not len(tensor) % blocks and tensor.stride(-1) == 1:
        split: Tensor = tensor.view(torch.uint8).unflatten(0, (blocks, -1))
        runs = [(1, 1)]
        for stride, size in sorted(zip(split.stride()[1:], split.shape[1:], strict=True)):
            if stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0], runs[-1][1] * size)
            elif size > 1:
                runs.append((stride, size))
        if len(runs) <= 2:
            (_, run_bytes), (stride, count) = runs[0], runs[1] if len(runs) > 1 else (0, 1)
            return split.as_strided((blocks, count, run_bytes), (split.stride(0), stride, 1))
    shown = f"shape {tuple(tensor.shape)} and strides {tensor.stride()}" if isinstance(tensor, Tensor) else "no tensor"
    raise LayoutError(f"layer {name} has {shown}, which is not {blocks} pages; set VLLM_KV_CACHE_LAYOUT=LBHNC")
