"""A served model's layers, put back for a while into the form that their checkpoint has.

At start vLLM loads a layer's tensors and then processes them for its kernels: it packs, quantises or drops them. It
keeps a record of what each layer held before that, and these classes repeat both steps from the record.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.model_executor.model_loader.reload.utils import get_layer_tensors, get_tensor_load_numel

_SMALL = 1 << 16  # Elements. Loaders read scales back as they load them, so these need values from the start.


@dataclass(eq=False)
class Weight:
    """One tensor in checkpoint form. Layers that are tied share it."""

    name: str
    template: Tensor
    """Its shape, dtype, class and loader."""
    served: Tensor | None
    """What the engine holds under that name, in the kernel's form, if anything."""
    required: bool

    @property
    def loaded_bytes(self) -> int:
        """Without the padding that no checkpoint holds."""
        return int(get_tensor_load_numel(self.template)) * self.template.element_size()

    def in_place(self) -> Tensor | None:
        """The served tensor, if it has the checkpoint's layout."""
        served, template = self.served, self.template
        if served is None or (served.shape, served.dtype) != (template.shape, template.dtype):
            return None
        return served if served.stride() == template.stride() else None

    def allocate(self, device: torch.device | str) -> Tensor:
        template = self.template
        return torch.empty_strided(template.shape, template.stride(), dtype=template.dtype, device=device)

    def initialize(self, data: Tensor) -> Tensor:
        if self.loaded_bytes < data.nbytes:
            return data.zero_()
        return data.fill_(1) if self.small else data

    @property
    def small(self) -> bool:
        return self.template.numel() <= _SMALL


class ModelLayer:
    """Owns the swap of one module's own tensors, and what undoes it. One thread calls it: for a served module,
    which it opens only between steps, the worker's."""

    def __init__(self, name: str, module: Any, shared: dict[int, Weight]) -> None:
        self.name, self.module, self._open = name, module, False
        method = getattr(module, "quant_method", None)
        self.method: Any = method if isinstance(method, QuantizeMethodBase) else None
        # An attention layer of a quantised model. Scales that a checkpoint leaves out get their defaults.
        self.scales_kv = isinstance(method, BaseKVCacheMethod)
        self._parameters, self._buffers = dict(module._parameters), dict(module._buffers)
        self._served: dict[str, Tensor] = get_layer_tensors(module)
        parameters, buffers = get_layerwise_info(module).restore_metadata
        self.recorded: dict[str, Tensor] = parameters | buffers
        unrecorded = {key: tensor for key, tensor in self._served.items() if key in SKIP_TENSORS}
        self.weights: dict[str, Weight] = {}
        for key, template in (self.recorded | unrecorded).items():
            if key in module._non_persistent_buffers_set:
                continue
            served = self._served.get(key)
            weight = Weight(f"{name}.{key}".lstrip("."), template, served, self._requires(key, template))
            self.weights[key] = weight if served is None else shared.setdefault(id(served), weight)

    def on(self, twin: Any) -> ModelLayer:
        """The same layer, of the module's twin in a shadow."""
        layer = copy.copy(self)
        layer.module = twin
        return layer

    @property
    def reads_weights_as_loaded(self) -> bool:
        """Whether its kernel is known to keep no copy. A CPU's keeps any in its closure, and may have none."""
        plain = type(self.method).__name__ in ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
        kernel = vars(self.module).get("cpu_linear")
        return self.method is None or (plain and isinstance(kernel, FunctionType) and kernel.__closure__ is None)

    def _requires(self, key: str, template: Tensor) -> bool:
        if self.scales_kv:
            return False
        if key in self._buffers:
            return template.is_floating_point() and not hasattr(self.module, "get_attn_backend")
        return template.numel() > 0

    def open(self, data_of: Callable[[Weight], Tensor], made: dict[Weight, Tensor]) -> None:
        """Give the module tensors in checkpoint form. `made` has those of the layers opened before it."""
        module, self._open = self.module, True
        if self.method is not None:
            for key in self._served.keys() & self._parameters.keys():
                del module._parameters[key]
        initial: dict[str, Tensor] = {}
        if self.scales_kv:
            self.method.create_weights(module)  # Their first values are how it tells which scales were loaded.
            initial = module._parameters
        for key, weight in self.weights.items():
            if weight not in made:
                made[weight] = initial[key] if key in initial else self._dress(data_of(weight), weight.template)
            vars(module).pop(key, None)
            (module._buffers if key in self._buffers else module._parameters)[key] = made[weight]

    def _dress(self, data: Tensor, template: Tensor) -> Tensor:
        tensor: Any = data.detach()
        tensor.__class__, tensor.__dict__ = type(template), dict(vars(template))
        restore_layer_refs(tensor, self.module)
        # After one of vLLM's own reloads, its record keeps the wrapper of that reload, which then drops every load.
        while getattr(getattr(tensor, "weight_loader", None), "__name__", "") == "online_process_loader":
            tensor.weight_loader = tensor.weight_loader.__wrapped__
        return tensor  # type: ignore[no-any-return]

    def process(self, device: torch.device) -> None:
        """Bring the loaded tensors into the kernel's form, and the engine's own tensor objects to those values."""
        module, on_cpu = self.module, device.type == "cpu"
        if self.method is not None:
            vars(module).pop("_already_called_process_weights_after_loading", None)
            if on_cpu and hasattr(self.method, "moe_kernel"):
                self.method.moe_kernel = None  # A CPU's experts are packed only as their kernel is made.
            self.method.process_weights_after_loading(module)
        for key, served in self._served.items():
            new = getattr(module, key)
            if on_cpu:
                served.data = new.data  # A CPU kernel may have kept the address of the new tensor.
            elif new.data_ptr() != served.data_ptr():
                served.data.copy_(new.data)  # CUDA graphs have kept that of the old one.
                new.data = served.data

    def close(self) -> None:
        if not self._open:
            return
        self._open = False
        for tensors, before in ((self.module._parameters, self._parameters), (self.module._buffers, self._buffers)):
            tensors.clear()
            tensors.update(before)
            for key in before:
                vars(self.module).pop(key, None)


def layers_of(model: Any) -> list[ModelLayer]:
    """The model as it was when it loaded its checkpoint, without the wrappers of --enable-lora."""
    names: dict[Any, str] = {}

    def visit(name: str, module: Any) -> None:
        if module is not None and (module := _unwrapped(module)) not in names:
            names[module] = name
            for key, child in list(module._modules.items()):
                visit(f"{name}.{key}" if name else key, child)

    visit("", model)
    shared: dict[int, Weight] = {}
    return [ModelLayer(name, module, shared) for module, name in names.items()]


def shadow_of(model: Any) -> tuple[Any, dict[Any, Any]]:
    """A second tree of modules over the same tensors, without those wrappers; and each module's twin in it."""
    twins: dict[Any, Any] = {}

    def own(value: Any) -> Any:
        if isinstance(value, Module):
            return twin(value)
        if isinstance(value, MethodType) and isinstance(value.__self__, Module):
            return MethodType(value.__func__, twin(value.__self__))
        return value.copy() if type(value) in (dict, OrderedDict, list, set) else value

    def twin(module: Any) -> Any:
        if (module := _unwrapped(module)) not in twins:
            twins[module] = new = object.__new__(type(module))
            vars(new).update({key: own(value) for key, value in vars(module).copy().items()})
            vars(new)["_modules"] = {key: own(child) for key, child in new._modules.items()}
            if not isinstance(vars(new).get("load_weights"), MethodType):
                vars(new).pop("load_weights", None)  # vLLM's wrapper, which would load the served model.
        return twins[module]

    return twin(model), twins


@contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """The served model itself without those wrappers, for a while."""
    with ExitStack() as undo:
        for parent in list(model.modules()):
            for key, child in list(parent._modules.items()):
                if isinstance(child, BaseLayerWithLoRA):
                    undo.callback(parent._modules.__setitem__, key, child)
                    parent._modules[key] = child.base_layer
        yield


def _unwrapped(module: Any) -> Any:
    return module.base_layer if isinstance(module, BaseLayerWithLoRA) else module
