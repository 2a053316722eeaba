"""What the cache must know of a transformers model, so that it serves only what the model would compute."""

from __future__ import annotations

import hashlib
import json
import sys
from typing import Any

import torch

from blockmgr.errors import ConfigError, LayoutError
from blockmgr.transfer.tensors import digest

# They say where and how a model is run or was saved, not what it computes.
_INCIDENTAL = ("_name_or_path", "transformers_version", "use_cache")


def new_cache(model: Any) -> Any:
    """An empty cache whose sliding layers keep the tokens that leave their window, to be stored."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    cache = DynamicCache(config=model.config)
    for layer in cache.layers:
        if type(layer) is DynamicSlidingWindowLayer:
            layer.activate_past_recording()
        elif type(layer) is not DynamicLayer:
            raise ConfigError(
                f"{type(model).__name__} keeps its state in a {type(layer).__name__}; "
                "PrefixCache needs full or sliding-window attention in every layer"
            )
    return cache


def first_token(model: Any) -> tuple[str, Any]:
    """The name of the model's cache argument, which differs between releases, and its cache after one token."""
    from transformers import Cache

    if not hasattr(model, "generate") or model.config.is_encoder_decoder:
        raise ConfigError(f"PrefixCache needs a decoder-only model with generate(), not a {type(model).__name__}")
    new_cache(model)
    with torch.no_grad():
        output = model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True)
    for name, value in output.items():
        if isinstance(value, Cache):
            return name, value
    raise ConfigError(f"{type(model).__name__} returns no KV cache; call eval() on it, and check that it has one")


def weights_identity(model: Any) -> str:
    """A digest of the weights themselves: neither a name nor a revision would show that they were trained."""
    state = hashlib.sha256()
    for name, tensor in model.named_parameters():
        try:
            state.update(f"{name} {tensor.dtype} {tuple(tensor.shape)} {digest(tensor)}\n".encode())
        except LayoutError as error:
            raise ConfigError(f"cannot digest {name} ({error}); name the weights with weight_version") from error
    return state.hexdigest()


def settings(model: Any) -> str:
    """Everything but the weights that shapes the model's KV: its config, and which PEFT adapters are switched on."""
    config = {name: value for name, value in model.config.to_dict().items() if name not in _INCIDENTAL}
    adapters = [
        (name, module.active_adapters, module.disable_adapters, getattr(module, "scaling", None))
        for name, module in model.named_modules()
        if isinstance(getattr(type(module), "disable_adapters", None), property)
    ]
    return json.dumps([config, adapters], sort_keys=True, default=str)


def stable_length(model: Any) -> int:
    """The longest sequence whose KV does not depend on its length, as it does where rotary frequencies adapt."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    limit = sys.maxsize
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind = each.get("rope_type", "")
        if kind == "longrope":
            limit = min(limit, each["original_max_position_embeddings"])
        elif "dynamic" in kind:
            limit = min(limit, config.max_position_embeddings)
    return limit
