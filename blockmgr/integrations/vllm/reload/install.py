"""Each version's way into the weights: what is made ready beside serving, and the writes that need the pause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader import weight_utils
from vllm.utils.torch_utils import set_default_torch_dtype

from blockmgr.errors import RefitError
from blockmgr.integrations.vllm.reload.layers import ModelLayer, Weight, layers_of, without_adapters
from blockmgr.integrations.vllm.reload.plan import RankPlan
from blockmgr.integrations.vllm.reload.trace import LoadTracer
from blockmgr.weights.passes import Destination, SliceSource
from blockmgr.weights.receive.installer import Assembler
from blockmgr.weights.slices import select
from blockmgr.weights.table import HOST


class LoaderOutput(NamedTuple):
    """What the model's loader made of the tensors that have no place in the plan."""

    weights: dict[str, Tensor]
    writes: list[tuple[Any, Any, dict[str, Any]]]
    attributes: list[tuple[Any, str, Any]]


def run_loader(
    model: Any, plan: RankPlan, source: SliceSource, streamed: SliceSource | None, device: torch.device
) -> LoaderOutput:
    """Pass those tensors through the shadow, a few at a time. What is kept on `device` is this rank's share of them."""
    if not plan.loaded and not plan.staged:
        return LoaderOutput({}, [], [])
    kept, rest = Assembler(plan.pieces).tensors(source), plan.pieces.streamed
    passing = kept if rest is None or streamed is None else Assembler(rest).tensors(streamed)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, offset in plan.loaded.items():
            _, tensor = next(passing if rest is not None and name in rest.names else kept)
            way = plan.quantisers.get(name)
            yield from [(name, tensor)] if way is None else way.run(name, tensor.to(device), offset)

    layers = layers_of(model)
    weights = {weight for layer in layers for weight in layer.weights.values() if weight.name in plan.staged}
    staged = {weight.name: weight.initialize(weight.allocate(device)) for weight in weights}
    tracer = LoadTracer(model, layers, staged)
    tracer.run(tensors())
    for name, use in tracer.uses.items():
        if sum(use.written.values()) < plan.staged[name] if name in staged else use.sources:
            raise RefitError(f"vLLM fills {name} in another way with these values than in its dry run")
    attributes = [each for each in tracer.attributes() if not getattr(each[2], "is_meta", False)]
    return LoaderOutput({name: tracer.tensors[name] for name in staged}, tracer.deferred, attributes)


class RankInstaller:
    """Owns the way from one plan's pieces to the weights. The worker's thread calls it, between steps."""

    def __init__(self, plan: RankPlan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        self._rows: dict[str, list[int]] = defaultdict(list)
        for row, number in enumerate(plan.pieces.target.tolist()):
            if isinstance(target := plan.pieces.targets[number], str):
                self._rows[target].append(row)
        self._last: tuple[object, Destination] | None = None

    def install(self, model: Any, dtype: torch.dtype, source: SliceSource, output: LoaderOutput) -> None:
        """A layer needs extra memory only while it is processed, and only if its kernel has a layout of its own."""
        layers = [layer for layer in layers_of(model) if layer.name in self._plan.layers]
        with without_adapters(model), set_default_torch_dtype(dtype), torch.no_grad():
            direct = {
                weight: served.data
                for layer in layers
                for weight in layer.weights.values()
                if (served := weight.in_place()) is not None and served.device.type == self._device.type
            }
            for weight, data in direct.items():
                if weight.name in output.weights:
                    data.copy_(output.weights[weight.name])
                self._pad(weight, data)
            places = [data.data_ptr() for data in direct.values()]
            if self._last is None or self._last[0] != places:
                self._last = places, self._destination(direct)
            self._pull(source, self._last[1])
            for layer in layers:
                if not (layer.reads_weights_as_loaded and direct.keys() >= set(layer.weights.values())):
                    self._process(layer, direct, source, output)
            for func, args, kwargs in output.writes:
                func(*args, **kwargs)
            for module, key, value in output.attributes:
                _assign(module, key, value, self._device)
            _derive(model, dtype)

    def _process(
        self, layer: ModelLayer, direct: dict[Weight, Tensor], source: SliceSource, output: LoaderOutput
    ) -> None:
        new = {}
        for weight in layer.weights.values():
            if weight.name in output.weights:
                new[weight] = output.weights[weight.name].to(self._device)
            elif weight not in direct:
                new[weight] = self._pad(weight, weight.allocate(self._device))
        if new:
            self._pull(source, self._destination(new))
        made: dict[Weight, Tensor] = {}
        try:
            layer.open(lambda weight: direct[weight] if weight in direct else new[weight], made)
            if layer.scales_kv:  # It has made its own tensors.
                for weight in layer.weights.values():
                    if weight.name in self._plan.staged or weight.name in self._rows:
                        made[weight].data.copy_(direct[weight] if weight in direct else new[weight])
            layer.process(self._device)
        finally:
            layer.close()

    def _pad(self, weight: Weight, data: Tensor) -> Tensor:
        """Set what neither a piece nor the loader gives."""
        plan, name = self._plan, weight.name
        if name in plan.calibrated:
            data.fill_(plan.calibrated[name])
        elif name in plan.padding:
            weight.initialize(data)
            for (shape, strides, start), value in plan.padding[name]:
                data.as_strided(shape, strides, data.storage_offset() + start).fill_(value)
        elif name not in self._rows and name not in plan.staged and weight.in_place() is None:
            weight.initialize(data)
        return data

    def _destination(self, tensors: dict[Weight, Tensor]) -> Destination:
        groups = [self._rows.get(weight.name, []) for weight in tensors]
        rows = np.array([row for group in groups for row in group], np.int64)
        bases = np.repeat(np.array([data.data_ptr() for data in tensors.values()], np.int64), list(map(len, groups)))
        moves, device = select(self._plan.pieces.moves, rows), gpu_of(self._device)
        return Destination(rows, moves._replace(dst=moves.dst + bases), np.full(len(rows), device), [*tensors.values()])

    def _pull(self, source: SliceSource, destination: Destination) -> None:
        if len(destination.rows):
            source.pull(destination)


def gpu_of(device: torch.device) -> int:
    return HOST if device.type == "cpu" else device.index or 0


def _assign(module: Any, key: str, value: Any, device: torch.device) -> None:
    old = getattr(module, key, None)
    if isinstance(old, Tensor) and isinstance(value, Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype):
        old.copy_(value)  # CUDA graphs have kept its address.
    else:
        setattr(module, key, value.to(device) if isinstance(value, Tensor) else value)


def _derive(model: Any, dtype: torch.dtype) -> None:
    """What modules compute from each other's weights at the end of a load, such as MLA's absorbed projections."""
    if hasattr(weight_utils, "finalize_model_weights"):
        weight_utils.finalize_model_weights(model)
        return
    for module in model.modules():  # vLLM 0.32
        if is_deferred_attention_layer(module):
            module.process_weights_after_loading(dtype)
    if hasattr(model, "process_weights_after_loading"):
        model.process_weights_after_loading()
