"""Which of a request's blocks a hit needs, for each of vLLM's KV cache groups."""

from __future__ import annotations

from typing import Any, NamedTuple

from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size

from blockmgr.errors import ConfigError


class GroupRule(NamedTuple):
    """Which blocks of one of vLLM's groups a hit needs, as the fields of `LayerGroup`."""

    block_tokens: int
    window: int | None = None
    state: bool = False


def group_rules(vllm_config: Any, kv_cache_config: Any) -> dict[int, GroupRule]:
    """By the index of each group that a prefix decides. vLLM rebuilds the others itself."""
    groups = kv_cache_config.kv_cache_groups
    for name, layer in vllm_config.compilation_config.static_forward_context.items():
        if isinstance(layer, PrefillPrefixLMAttention):
            raise ConfigError(f"BlockmgrConnector cannot cache {name}, whose tokens attend to later ones; leave it out")
    rules = {index: _rule(vllm_config, groups[index]) for index in kv_cache_config.prefix_cacheable_group_ids}
    if not rules:
        raise ConfigError("this model has no KV that a prefix decides, so BlockmgrConnector has nothing to cache")
    return rules


def layer_specs(group: Any) -> list[Any]:
    """One for each layer, or before vLLM 0.35 one for all."""
    return list(specs_by_layer(group).values()) or ([group.kv_cache_spec] if hasattr(group, "kv_cache_spec") else [])


def specs_by_layer(group: Any) -> dict[str, Any]:
    """Before vLLM 0.35 it is empty where all layers share one spec."""
    return dict(getattr(getattr(group, "kv_cache_spec", group), "kv_cache_specs", {}))


def _rule(vllm_config: Any, group: Any) -> GroupRule:
    if hasattr(group, "manager_config"):  # vLLM 0.35 keeps a group's policy apart from its layers' specs.
        sized, policy, kind = group, group.manager_config.params, group.manager_cls
        aligned = getattr(policy, "enable_prefix_caching", False)
    else:
        sized = policy = layer_specs(group)[0]
        kind, aligned = type(policy), getattr(policy, "mamba_cache_mode", None) == "align"
    kinds = {base.__name__.removesuffix("Manager").removesuffix("Spec") for base in kind.__mro__}
    tokens = resolve_dcp_kv_block_size(sized, vllm_config.parallel_config.decode_context_parallel_size)
    if "Mamba" in kinds:
        if not aligned:
            raise ConfigError("vLLM keeps no snapshots of this model's state; start it with --enable-prefix-caching")
        return GroupRule(tokens, state=True)
    if "DFlashSlidingWindow" in kinds:
        # Only the window at a prompt's end is ever computed, and a hit ends up to a block before that. This KV is a
        # drafter's, so a block of zeros at the window's far edge can cost a draft, but never change an answer.
        return GroupRule(tokens, window=max(policy.sliding_window - tokens, 1))
    if "SlidingWindow" in kinds:
        # For multi-module drafters vLLM allocates and caches blocks below the window too, so they must be loaded.
        return GroupRule(tokens, window=policy.sliding_window + getattr(policy, "extra_retained_tokens", 0))
    if "ChunkedLocalAttention" in kinds:
        raise ConfigError("chunked local attention can be cached only with --disable-hybrid-kv-cache-manager")
    # With a reference sliding window, a token's KV also depends on where the prompt ended.
    causal = "RSWA" not in kinds and not any(getattr(spec, "non_causal", False) for spec in layer_specs(group))
    if "FullAttention" not in kinds or not causal or group.host_resident:
        raise ConfigError(f"BlockmgrConnector cannot cache this model's layers, which have a {kind.__name__}")
    return GroupRule(tokens)
