"""Where in the whole model a rank's pages belong, so that servers of another TP or PP size can load them."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.runtime_context import get_server_args

from blockmgr.cache.groups import LayerGroup
from blockmgr.integrations.sglang.pages import Pages
from blockmgr.integrations.sglang.server import partition, setting
from blockmgr.layouts import LayoutConfig, PhysicalLayout

# The axes of a pool's buffer after the first, which is K or V, and which MLA lacks. Tokens are cut into pages here.
_AXES = {
    "layer_first": "layer block page head",
    "page_first": "block page layer head",
    "page_first_direct": "block layer page head",
    "page_head": "block head page layer",
}
# With any of these, the bytes of a head may depend on the split.
_BY_RANK = ("quantization", "quantization_param_path", "modelopt_quant", "rl_quant_profile", "speculative_algorithm")
_PLAIN_KV = (None, "auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")


def placed_groups(pool: Any, pages: Pages, config: Any) -> list[LayerGroup] | None:
    """The main pool's layer groups, with their layers, heads and replicas. None unless those are known."""
    ranks: int = config.tp_size
    if config.attn_cp_size * getattr(config, "dcp_size", 1) > 1:
        return None
    if any(map(setting, _BY_RANK)) or setting("kv_cache_dtype") not in _PLAIN_KV:
        return None
    kind, layers = type(pool).__name__, _layers(pool, config)
    stage = ", ".join(
        [f"stage {config.pp_rank} of {config.pp_size}, from layer {pool.start_layer}", *partition(config)]
    )
    name = None if layers else stage
    if kind == "MLATokenToKVPoolHost" and getattr(config, "is_rank_replicated", config.is_mla_model):
        if pool.layout in _AXES:
            return [LayerGroup(_by_head(pool, 1, 1, **layers), dtype=pool.dtype, replicas=ranks, name=name)]
        return [LayerGroup(layout, dtype=pool.dtype, replicas=ranks, name=stage) for layout in pages.layouts]
    if kind != "MHATokenToKVPoolHost" or pool.layout not in _AXES or not _has_tokens_first(pool):
        return None
    total = pool.head_num * ranks
    if pool.head_num == 1 < ranks and setting("model_path"):
        total = _model_config().get_total_num_kv_heads()
        if ranks % total:
            return None
    replicas = pool.head_num * ranks // total
    first = config.tp_rank // replicas * pool.head_num
    layout = _by_head(pool, 2, pool.head_num, first_head=first, total_heads=total, **layers)
    return [LayerGroup(layout, dtype=pool.dtype, replicas=replicas, name=name)]


def _layers(pool: Any, config: Any) -> dict[str, int]:
    """Which of the model's layers the pool has. Nothing, unless it has just one for each layer of its stage."""
    if config.pp_size == 1:
        return {"total_layers": pool.layer_num}
    from sglang.srt.distributed.utils import get_pp_indices

    total = _model_config().num_hidden_layers
    if get_pp_indices(total, config.pp_rank, config.pp_size) != (pool.start_layer, pool.start_layer + pool.layer_num):
        return {}
    return {"first_layer": pool.start_layer, "total_layers": total}


def _model_config() -> Any:
    from sglang.srt.arg_groups.model_override_base import model_config_of

    return model_config_of(get_server_args())


def _has_tokens_first(pool: Any) -> bool:
    """A host page has the GPU's order of tokens and heads, whatever the buffer's shape says."""
    if hasattr(pool, "_buffer_infos"):
        return all(info.buffers.layout.name == "NHD" for info in pool._buffer_infos)
    return getattr(pool.device_pool, "kv_cache_layout", None) == "nhd"


def _by_head(pool: Any, outer: int, heads: int, **position: int) -> PhysicalLayout:
    sizes = {"layer": pool.layer_num, "block": pool.size // pool.page_size, "page": pool.page_size, "head": heads}
    axes = _AXES[pool.layout].split()
    buffer = pool.kv_buffer.view(torch.uint8).view(outer, *map(sizes.__getitem__, axes), -1)
    width = heads * buffer.shape[-1]
    config = LayoutConfig(sizes["block"], pool.layer_num, outer, pool.page_size, width, torch.uint8, heads, **position)
    order = " ".join(["outer", *(axis for axis in axes if axis != "layer"), "dim"])
    return PhysicalLayout.builder(config).layer_separate(order).wrap(buffer.unbind(1 + axes.index("layer"))).build()
