"""Everything but the parameters that decides what a model computes. What cannot be described is never cached."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from blockmgr.errors import ConfigError
from blockmgr.weights.fingerprint import config_of, tensors_name

# Code from anywhere else may depend on what we cannot see, such as a global or the length of the prompt.
_PACKAGES = {"torch", "transformers", "peft", "accelerate", "huggingface_hub", "kernels", *sys.stdlib_module_names}
_ATTENTION = {None, "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3"}
# The kinds of PEFT adapter that treat each token alone, whatever comes before or after it.
_ADAPTERS = {
    *("LORA", "ADALORA", "LOHA", "LOKR", "IA3", "OFT", "BOFT", "HRA", "VERA", "VBLORA", "FOURIERFT", "RANDLORA"),
    *("LN_TUNING", "TRAINABLE_TOKENS", "C3A", "MISS", "SHIRA", "ROAD", "DELORA", "GRALORA", "WAVEFT"),
}
# Records of how the model was loaded or is trained. `rope_deltas` is set by one call, and reset before the next.
_INCIDENTAL = {
    *vars(Module()),
    *("name_or_path", "base_model_name_or_path", "generation_config", "hf_quantizer", "hf_device_map", "rope_deltas"),
    *("_is_hf_initialized", "_weight_conversions", "_output_capturing_hooks_installed", "_use_kernels"),
    *("_kernels_mode", "all_tied_weights_keys", "warnings_issued", "_require_grads_hook", "_require_grads_hooks"),
}
_PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, slice)


def model_state(model: Any) -> str:
    """A hash of the buffers and attributes of every module. Raises ConfigError for a model that it cannot cover."""
    from transformers import PreTrainedConfig
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    seen: dict[int, object] = {}
    # For this call only, since a class can be patched at any time.
    class_name: Callable[..., str] = functools.cache(_module_class_name)

    def describe(value: Any) -> object:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Tensor):
            return tensors_name([("a buffer", value)])
        if isinstance(value, Mapping) and not isinstance(value, Module):
            return sorted(repr((describe(key), describe(item))) for key, item in value.items())
        if isinstance(value, list | tuple):
            return [describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(describe(item)) for item in value)
        if id(value) not in seen:
            seen[id(value)] = None  # For an object that leads back to itself.
            seen[id(value)] = hashlib.sha256(repr(describe_object(value)).encode()).hexdigest()
        return seen[id(value)]

    def describe_object(value: Any) -> object:
        if isinstance(value, Module):
            _check_module(value)
            fields = vars(value)
            own = {name: fields[name] for name in fields.keys() - _INCIDENTAL if not _is_incidental(name, fields[name])}
            # A `weight_version` is apt to name only the base model, so an adapter's parameters count as state.
            for name in getattr(type(value), "adapter_layer_names", ()):
                if isinstance(adapters := getattr(value, name, None), Module):
                    own[f"{name} parameters"] = dict(adapters.named_parameters())
            parts = sorted((own | value._buffers | value._modules).items())
            return class_name(type(value)), [(name, describe(part)) for name, part in parts]
        if isinstance(value, PreTrainedConfig):
            if (attention := value._attn_implementation) not in _ATTENTION:
                raise ConfigError(f"the attention implementation {attention!r} is not known")
            if attention in ALL_ATTENTION_FUNCTIONS:  # Anyone may register a function under a known name.
                _code_name(ALL_ATTENTION_FUNCTIONS[attention])
            return json.dumps(config_of(value), sort_keys=True, default=str), attention
        if isinstance(value, functools.partial):
            return describe([value.func, value.args, value.keywords])
        if isinstance(value, type) or inspect.isroutine(value):
            cells = getattr(value, "__closure__", None) or ()
            return _code_name(value), describe([cell.cell_contents for cell in cells])
        if dataclasses.is_dataclass(value) or _home(type(value)).startswith("peft."):
            _check_adapter(value)
            return _code_name(type(value)), describe({k: v for k, v in vars(value).items() if k not in _INCIDENTAL})
        if isinstance(value, torch.device):
            return value.type
        raise ConfigError(f"the model holds a {type(value).__name__}, whose effect is not known")

    if any(module.training for module in model.modules()):
        raise ConfigError("the model, or a part of it, is in training mode; call eval() on it")
    registry = torch.nn.modules.module
    if registry._global_forward_hooks or registry._global_forward_pre_hooks:
        raise ConfigError("a forward hook is registered for all modules")
    return str(describe(model))


def state_as_built(model: Any) -> str | None:
    """The state of a model that is made from this one's config and left alone, if the config alone tells it."""
    if any(hasattr(each, "rope_deltas") for each in model.modules()):
        return None
    try:
        config = copy.deepcopy(model.config)
        config._attn_implementation = None  # For the model's default.
        with torch.device("meta"):
            built = type(model)(config).eval()
        for path, module in built.named_modules():
            for name in module._non_persistent_buffers_set:
                module._buffers[name] = torch.zeros_like(getattr(model.get_submodule(path), name), device="cpu")
            if module._non_persistent_buffers_set:
                built._init_weights(module)
        return model_state(built)
    except Exception:  # It has saved buffers, or is a wrapper, or its constructor needs real memory.
        return None


def salt_of_0_1(model: Any) -> str:
    """All that the keys of release 0.1 held of the state: the config, and which adapters are switched on."""
    adapters = [
        (name, module.active_adapters, module.disable_adapters, getattr(module, "scaling", None))
        for name, module in model.named_modules()
        if isinstance(getattr(type(module), "disable_adapters", None), property)
    ]
    return json.dumps([config_of(model.config), adapters], sort_keys=True, default=str)


def _is_incidental(name: str, value: object) -> bool:
    if inspect.ismethod(value) and isinstance(value.__self__, Module) and value.__name__ == name:
        return bool(_code_name(value))  # PEFT swaps a method in for each call, and leaves the original as an attribute.
    return name == "_hf_hook" and type(value).__name__ == "AlignDevicesHook"


def _check_module(module: Module) -> None:
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        # Its own hooks only record outputs. Any other may change the prompt's activations, or want to see them.
        if not _home(hook).startswith("transformers."):
            raise ConfigError(f"a {type(module).__name__} has a forward hook")


def _module_class_name(kind: type[Module]) -> str:
    # Faster kernels are often patched into a class, or into the model's source file.
    code = [*vars(kind).values()]
    if hasattr(kind, "generate") and kind.__module__.startswith("transformers."):
        code += vars(sys.modules[kind.__module__]).values()
    for function in filter(inspect.isfunction, code):
        _code_name(function)
    _code_name(kind.forward)
    return _code_name(kind)


def _check_adapter(config: Any) -> None:
    if (kind := getattr(config, "peft_type", None)) is None:
        return
    # An activated LoRA starts at the last invocation in the prompt, so later tokens change the KV of earlier ones.
    if getattr(kind, "value", kind) not in _ADAPTERS or getattr(config, "alora_invocation_tokens", None):
        raise ConfigError(f"this {type(config).__name__} is not known to treat each token alone")


def _code_name(code: Any) -> str:
    name = f"{_home(code)}.{getattr(code, '__qualname__', type(code).__name__)}"
    if name.partition(".")[0] not in _PACKAGES:
        raise ConfigError(f"the model runs {name}, which is not part of torch, transformers or PEFT")
    return name


def _home(code: Any) -> str:
    """A wrapper takes the `__module__` of what it wraps, but keeps its own globals."""
    return str(getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None))
