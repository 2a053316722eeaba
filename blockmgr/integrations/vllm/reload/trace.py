"""The dry run: the model's own loader, on placeholders, with every tensor operation watched."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.utils.torch_utils import set_default_torch_dtype

from blockmgr.errors import BlockmgrError, RefitError
from blockmgr.integrations.vllm.reload import support
from blockmgr.integrations.vllm.reload.layers import ModelLayer, Weight, model_layers
from blockmgr.integrations.vllm.reload.verdict import DryRunReport
from blockmgr.transfer.tensors import digest
from blockmgr.weights.casts import check_casts, is_wide_float

_aten = torch.ops.aten


class Span(NamedTuple):
    """When the loader first and last uses a layer, as counts of the published tensors that it has asked for."""

    first: int
    last: int


def dry_run(
    model: Any, published: Iterable[tuple[str, Tensor]], vllm_config: Any, device: torch.device, *, partial: bool
) -> tuple[DryRunReport, dict[str, Span]]:
    """What a reload would do, and the span of each layer that it would write. The served model is left as it was."""
    config = vllm_config.model_config
    tracer = _LoadTracer(config.get_vocab_size())
    try:
        support.check_server(vllm_config)
        with model_layers(model) as layers, set_default_torch_dtype(config.dtype), torch.no_grad():
            for layer in layers:
                support.check_layer(layer)
            tracer.run(model, layers, published, device)
        spans = {}
        for layer in layers:
            if (span := tracer.span(layer)) or not partial:
                tracer.check_filled(layer, partial)
            if span or (layer.scales_kv and not partial):
                spans[layer.name] = span or Span(0, 0)
    except BlockmgrError as error:
        return DryRunReport(refusal=str(error)), {}
    except Exception as error:
        why = f"{type(error).__name__}: {error}".partition(". ")[0]  # It may go on to list every parameter.
        advice = "publish the names and shapes that the server's checkpoint has"
        return DryRunReport(refusal=f"vLLM cannot load {tracer.current} ({why:.300}); {advice}"), {}
    return tracer.report(), spans


@dataclass
class _Use:
    """What the loader did with one tensor's memory."""

    size: int = 0
    sources: set[str] = field(default_factory=set)
    """The published tensors that its values came from."""
    read: dict[str, int] = field(default_factory=dict)
    written: dict[str, int] = field(default_factory=dict)
    times: list[int] = field(default_factory=list)


class _LoadTracer(TorchDispatchMode):
    """Owns the record of one dry run, and drops each write to the served model. Used on the worker's thread.

    It follows memory, not names, so it needs to know nothing of how a model renames, fuses, shards or stacks.
    """

    def __init__(self, vocabulary: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.current = "the publication"
        self._uses: dict[Weight, _Use] = defaultdict(_Use)
        self._vocabulary, self._asked = vocabulary, 0
        self._report = DryRunReport()
        self._by_storage: Any = WeakIdKeyDictionary()
        self._values: list[_Use] = []  # The published tensors, and those computed from them.
        self._taken: set[str] = set()

    def run(
        self, model: Any, layers: list[ModelLayer], published: Iterable[tuple[str, Tensor]], device: torch.device
    ) -> None:
        def placeholder(weight: Weight) -> Tensor:
            return weight.initialize(weight.allocate(device)) if weight.small else weight.allocate("meta")

        placeholders: dict[Weight, Tensor] = {}
        with ExitStack() as undo:
            for layer in layers:
                undo.callback(_restore, vars(layer.module), dict(vars(layer.module)))  # A loader may set attributes.
                layer.open(placeholder, placeholders)
            for weight, tensor in placeholders.items():
                self._by_storage[tensor.untyped_storage()] = self._uses[weight]
            stream = self._stream(iter(published))
            with self:
                model.load_weights(stream)
            for _ in stream:
                pass

    def _stream(self, published: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        while True:
            self._asked += 1
            with _disable_current_modes():
                if (pair := next(published, None)) is None:
                    return
                name, tensor = pair
                self.current = f"{name} of shape {tuple(tensor.shape)}"
                self._report.shapes[name] = list(tensor.shape)
                if tensor.ndim == 2 and len(tensor) == self._vocabulary:
                    self._report.digests[name] = f"{tensor.dtype} {tuple(tensor.shape)} {digest(tensor)}"
                self._follow(tensor, {name})
            yield name, tensor

    def _follow(self, tensor: Tensor, sources: set[str]) -> None:
        self._by_storage[tensor.untyped_storage()] = use = _Use(tensor.nbytes, set(sources))
        if sources:
            self._values.append(use)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors((args, kwargs))
        for tensor in inputs:
            if use := self._use(tensor):
                use.times.append(self._asked)
        if func._schema.is_mutable:
            return self._write(func, args, kwargs, inputs)
        result = func(*args, **kwargs)
        storages, outputs = [tensor.untyped_storage() for tensor in inputs], _tensors(result)
        new = [tensor for tensor in outputs if not any(tensor.untyped_storage() is each for each in storages)]
        if new or not outputs:  # Otherwise it only made views.
            sources = self._read(inputs)
            for tensor in new:
                self._follow(tensor, sources)
            if func is _aten._local_scalar_dense.default:
                self._taken |= sources
            elif func is _aten._to_copy.default and sources:
                _check_range(args[0], result.dtype, min(sources))
        return result

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        target = kwargs["out"] if "out" in kwargs else args[0]
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        sources = self._read([tensor for tensor in inputs if tensor is not target])
        copies = func is _aten.copy_.default
        if copies and sources:
            _check_copy(args[1], target, min(sources))
        if (use := self._use(target)) is None:  # The served model's own.
            self._taken |= sources
            return target
        use.sources |= sources
        use.written.update(_view(target))
        return target if copies and (target.is_meta or args[1].is_meta) else func(*args, **kwargs)

    def _read(self, tensors: list[Tensor]) -> set[str]:
        sources: set[str] = set()
        for tensor in tensors:
            if (use := self._use(tensor)) and tensor.numel():
                use.read.update(_view(tensor))
                sources |= use.sources
        return sources

    def _use(self, tensor: Tensor) -> _Use | None:
        return self._by_storage.get(tensor.untyped_storage())  # type: ignore[no-any-return]

    def span(self, layer: ModelLayer) -> Span | None:
        """None if the loader does not write the layer."""
        uses = [self._uses[weight] for weight in layer.weights.values()]
        times = [time for use in uses for time in use.times]
        return Span(min(times), max(times)) if any(use.written for use in uses) else None

    def check_filled(self, layer: ModelLayer, partial: bool) -> None:
        for weight in layer.weights.values():
            use = self._uses[weight]
            sources = sorted(use.sources)
            differ = len({self._report.digests.get(name) for name in sources}) > 1
            if differ and isinstance(layer.module, VocabParallelEmbedding):
                raise RefitError(f"the server ties {sources[0]} to {sources[1]}, and the published ones differ")
            if use.written and layer.method is None and weight.in_place() is None:
                raise RefitError(f"the model rearranged {weight.name} after it was loaded, in a way of its own")
            if weight.required and not use.written:
                advice = "a layer is replaced as a whole" if partial else "publish the whole state dict, or set partial"
                raise RefitError(f"nobody published {weight.name}; {advice}")
            if weight.required and sum(use.written.values()) < weight.loaded_bytes:
                raise RefitError(
                    f"only part of {weight.name} is filled, by {', '.join(sources[:3])}; "
                    "vLLM needs all of the tensors that it fuses there, each with its full shape"
                )

    def report(self) -> DryRunReport:
        serials: Counter[str] = Counter()
        for value in self._values:
            name = min(value.sources)
            self._report.reads.append((name, serials[name], value.size, value.read))
            serials[name] += 1
        self._report.taken = list(self._taken.union(*(use.sources for use in self._uses.values())))
        return self._report


def _restore(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _view(tensor: Tensor) -> dict[str, int]:
    """A name for the bytes that the tensor covers in its storage, whatever the order of its axes, and their number."""
    item = tensor.element_size()
    axes = sorted((step * item, size) for step, size in zip(tensor.stride(), tensor.shape, strict=True) if step)
    axes = [(step, size) for step, size in axes if size != 1]
    return {f"{tensor.storage_offset() * item} {axes}": prod(size for _, size in axes) * item}


def _check_copy(source: Tensor, target: Tensor, name: str) -> None:
    """`copy_` would broadcast any shape and convert any dtype."""
    if source.numel() != target.numel() or torch.broadcast_shapes(source.shape, target.shape) != target.shape:
        raise RefitError(f"{name} gives shape {tuple(source.shape)} where the server has {tuple(target.shape)}")
    if source.dtype == target.dtype:
        return
    if is_wide_float(source.dtype) and is_wide_float(target.dtype):
        _check_range(source, target.dtype, name)
    elif source.is_floating_point() or target.is_floating_point() or not _same_integers(source, target.dtype):
        raise RefitError(
            f"{name} is {source.dtype}, and the server has it as {target.dtype}; "
            "publish it as the server's checkpoint holds it"
        )


def _same_integers(source: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(source.to(dtype).long(), source.long())


def _check_range(source: Tensor, dtype: torch.dtype, name: str) -> None:
    if is_wide_float(source.dtype) and dtype.is_floating_point and not source.is_meta:
        check_casts({name: source}, dtype)
