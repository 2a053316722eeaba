"""A PEFT model's weights with its adapters merged in, or its adapter alone. The model itself is never changed."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter

from blockmgr.errors import RefitError
from blockmgr.weights.casts import is_wide_float
from blockmgr.weights.state import LocalTensor, is_dtensor, is_sharded_tensor, read_state_dict, unwrapped

CONFIG = "adapter_config.json"  # An adapter that is published alone has that file's bytes under this name.

_BASE = "base_layer."


def alone(model: Module, state: Mapping[str, Any]) -> dict[str, LocalTensor]:
    """What `save_pretrained` would write of the active adapter."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        raise RefitError(f"adapter=True needs a PeftModel, and this is a {type(model).__name__}; use get_peft_model")
    if len(active := model.active_adapters) != 1:
        raise RefitError(f"the adapters {active} are active; publish them merged, or choose one with set_adapter")
    tensors = peft.get_peft_model_state_dict(model, dict(state), active[0], save_embedding_layers=False)
    config = json.dumps(model.peft_config[active[0]].to_dict(), default=sorted, sort_keys=True)
    return read_state_dict({**tensors, CONFIG: torch.tensor(list(config.encode()), dtype=torch.uint8, device="cpu")})


def merged(model: Module, state: Mapping[str, Any]) -> dict[str, LocalTensor]:
    """The tensors that `merge_and_unload` would leave. A merged one is worked out when it is asked for."""
    entries = read_state_dict(state)
    if (peft := sys.modules.get("peft")) is None:
        return entries
    root = ""
    if isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        if any(config.is_prompt_learning for config in model.peft_config.values()):
            raise RefitError("a learned prompt cannot be merged into weights; publish it with adapter=True")
        model, root = model.base_model.model, "base_model.model."
    layers = {path: (layer, inner) for path, layer, inner in _adapted(peft, model, root)}
    inside: dict[str, list[str]] = {path: [] for path in layers}
    result = {}
    for name, entry in entries.items():
        if path := next(filter(layers.__contains__, _parents(name)), None):
            inside[path].append(name)
        elif name.startswith(root):  # The rest is what adapters share between layers.
            result[name.removeprefix(root)] = entry
    merge = lru_cache(maxsize=1)(lambda each: each.run())  # A layer's weight and bias are asked for in a row.
    kinds = set()
    for path, (layer, inner) in layers.items():
        own = {name.removeprefix(inner): entries[name] for name in inside[path] if name.startswith(inner)}
        if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
            job = _Merge(peft, layer, inner, own, state)
            own = {name: entry._replace(compute=partial(job.shard, merge, name)) for name, entry in job.base.items()}
            if job.gathers:  # Now, while all ranks are in step.
                own = {name: entry._replace(tensor=entry.value().clone(), compute=None) for name, entry in own.items()}
            elif type(layer) not in kinds:  # A method that cannot merge is refused before anything is staged.
                kinds.add(type(layer))
                merge(job)
        result |= {path.removeprefix(root) + name: entry for name, entry in own.items()}
    return result


def _adapted(peft: Any, module: Module, path: str) -> Iterator[tuple[str, Module, str]]:
    """Each module that PEFT has replaced: its path, the module that computes in its place, and the path of that."""
    layer: Any = unwrapped(module)
    inner, wrappers = path, peft.utils.other
    if isinstance(layer, wrappers.ModulesToSaveWrapper):
        names = (
            [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.modules_to_save]
        )
        step = f"modules_to_save.{names[0]}" if names else "original_module"
        layer, inner = unwrapped(layer.get_submodule(step)), f"{path}{step}."
    elif isinstance(layer, wrappers.TrainableTokensWrapper):
        layer, inner = unwrapped(layer.token_adapter), f"{path}token_adapter."
    if inner != path or isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
        yield path, layer, inner
        return
    for name, child in layer._modules.items():
        if child is not None:
            yield from _adapted(peft, child, f"{path}{name}.")


def _parents(name: str) -> Iterator[str]:
    return (name[: at + 1] for at, letter in enumerate(name) if letter == ".")


class _Merge:
    """PEFT's own merge, run on a copy of one layer. It owns that whole adapter. The publishing thread calls it."""

    def __init__(self, peft: Any, layer: Any, path: str, own: dict[str, LocalTensor], state: Mapping[str, Any]) -> None:
        self._layer, self._path, self._own, self._state = layer, path, own, state
        self.base = {name.replace(_BASE, ""): entry for name, entry in own.items() if _is_base(name)}
        if not all(is_wide_float(entry.tensor.dtype) for entry in self.base.values()):
            raise RefitError(f"{path[:-1]!r} is quantised, so merging would round the adapter away; use adapter=True")
        # Plain LoRA adds to each element by itself, so a rank needs only its own part of the weight.
        adds = isinstance(layer, peft.tuners.lora.LoraLayer) and not layer.lora_variant
        self.gathers = not adds and any(_is_split(state[path + name]) for name in own if _is_base(name))
        self._adapter = {name: _gathered(state[path + name], own[name]) for name in own if not _is_base(name)}

    def shard(self, merge: Any, name: str) -> Tensor:
        whole: Tensor = merge(self)[name]
        return whole[self.base[name].slices]

    @torch.no_grad()
    def run(self) -> dict[str, Tensor]:
        base = {
            name: _gathered(self._state[self._path + name], entry).clone() if self.gathers else _padded(entry)
            for name, entry in self._own.items()
            if _is_base(name)
        }
        twin: Any = _twin(self._layer)
        for name, tensor in (self._adapter | base).items():
            owner, _, leaf = name.rpartition(".")
            module = twin.get_submodule(owner)
            vars(module).pop(leaf, None)
            (module._buffers if leaf in module._buffers else module._parameters)[leaf] = Parameter(tensor, False)
        try:
            while hasattr(twin, "base_layer"):  # Adapters of one layer's parameters are wrapped around each other.
                if twin.disable_adapters and twin.merged:
                    twin.unmerge()
                elif not twin.disable_adapters and not twin.merged:
                    twin.merge()
                twin = twin.base_layer
        except (NotImplementedError, ValueError, RuntimeError) as error:
            raise RefitError(f"PEFT cannot merge {self._path[:-1]!r} ({error!s:.200}); use adapter=True") from error
        return dict(twin.state_dict())


def _is_base(name: str) -> bool:
    """Whether it belongs to the innermost layer, and not to an adapter around that."""
    return name.startswith(_BASE) and "lora_" not in name


def _twin(module: Module) -> Module:
    """The same modules and settings around the same tensors, free of wrappers and hooks."""
    module = unwrapped(module)
    twin = object.__new__(type(module))
    for key, value in vars(module).items():
        is_plain = type(value) in (list, set) or isinstance(value, dict)
        vars(twin)[key] = type(value)() if key.endswith("_hooks") else value.copy() if is_plain else value
    twin._modules.update({name: _twin(child) for name, child in module._modules.items() if child is not None})
    return twin


def _is_split(value: Any) -> bool:
    return is_dtensor(value) or is_sharded_tensor(value)


def _padded(entry: LocalTensor) -> Tensor:
    whole = entry.tensor.new_zeros(entry.full_shape)
    whole[entry.slices] = entry.tensor.detach()
    return whole


def _gathered(value: Any, entry: LocalTensor) -> Tensor:
    if is_dtensor(value):  # Its shard may have been offloaded.
        whole: Tensor = value.detach().to(value.device_mesh.device_type).full_tensor()
        return whole.to(entry.tensor.device)
    if is_sharded_tensor(value):
        dist.all_reduce(whole := _padded(entry), group=value._process_group)
        return whole
    return entry.tensor.detach()
