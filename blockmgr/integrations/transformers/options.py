"""Which calls of `generate` can start from a stored prefix."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from blockmgr.errors import ConfigError

# These choose tokens from the logits, or end the run, or shape its result. None of them changes how a prompt is run.
_HARMLESS = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "early_stopping", "max_time", "stop_strings"),
    *("do_sample", "num_beams", "num_return_sequences", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "repetition_penalty", "length_penalty", "no_repeat_ngram_size", "bad_words_ids"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "renormalize_logits", "remove_invalid_values"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "sequence_bias"),
    *("suppress_tokens", "begin_suppress_tokens", "watermarking_config", "prefix_allowed_tokens_fn"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version"),
    *("output_scores", "output_logits", "return_dict_in_generate", "disable_compile", "use_cache"),
    *("generation_config", "logits_processor", "stopping_criteria", "streamer", "tokenizer"),
}
_EXACT_CACHES = ("dynamic", "static", "hybrid", "hybrid_chunked", "sliding_window")
_FIXED_ROTARY = ("default", "linear", "yarn", "llama3", "proportional")


def option(model: Any, kwargs: Mapping[str, Any], name: str) -> Any:
    """The value that `generate` will use."""
    if name in kwargs:
        return kwargs[name]
    given = getattr(kwargs.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if given is None else given


def check_call(model: Any, input_ids: Tensor, mask: Tensor | None, kwargs: Mapping[str, Any]) -> None:
    """Raises ConfigError, with the reason, unless the prompts' KV depends on their tokens alone."""
    from transformers import GenerationConfig

    if torch.is_autocast_enabled(model.device.type):
        raise ConfigError("autocast is on")
    if kwargs.get("use_cache") is False:
        raise ConfigError("use_cache is off")
    fields = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
    defaults = GenerationConfig._get_default_generation_params() | {"guidance_scale": 1}
    for name in sorted((fields | kwargs.keys()) - _HARMLESS):
        value = option(model, kwargs, name)
        if isinstance(value, Tensor):
            raise ConfigError(f"{name} is not part of the keys")
        # A model's own choice of cache is only a default, and ours takes its place.
        replaced = name == "cache_implementation" and name not in kwargs and value in _EXACT_CACHES
        if not (value is None or replaced or (name in fields and value in (False, defaults.get(name)))):
            raise ConfigError(f"{name} is set")
    if mask is None:
        pad, ends = option(model, kwargs, "pad_token_id"), option(model, kwargs, "eos_token_id")
        if pad is not None and pad not in torch.as_tensor(-1 if ends is None else ends) and pad in input_ids:
            raise ConfigError("the prompts hold padding, but there is no attention_mask")
    elif mask.shape != input_ids.shape or not torch.equal(mask.long(), mask.bool().long().sort().values):
        raise ConfigError('the prompts are not padded on the left; set padding_side="left" on the tokenizer')
    elif not mask[:, -1].all():
        raise ConfigError("a prompt is empty")
    if input_ids.shape[1] > stable_length(model):
        raise ConfigError("at this length the model's position encoding depends on the length")


def stable_length(model: Any) -> int:
    """The longest sequence whose KV depends on neither its length nor its padding."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    # Llama 4 scales its queries by their column, which counts the padding.
    limits = [config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else sys.maxsize]
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind = each.get("rope_type", "default")
        if kind == "longrope":
            limits.append(each["original_max_position_embeddings"])
        elif kind not in _FIXED_ROTARY:
            limits.append(config.max_position_embeddings - 1 if kind == "dynamic" else 0)
    return int(min(limits))
