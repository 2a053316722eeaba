"""One rank's load plan: the slices that go straight to a weight, and the tensors that need the model's loader."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from blockmgr.errors import RefitError
from blockmgr.integrations.vllm.reload import support
from blockmgr.integrations.vllm.reload.layers import ModelLayer, layers_of
from blockmgr.integrations.vllm.reload.quantise import Quantiser, quantiser_for
from blockmgr.integrations.vllm.reload.trace import LoadTracer, Use, WeightRegion, wrong_dtype
from blockmgr.integrations.vllm.reload.verdict import DryRunReport
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.receive.coverage import Slice
from blockmgr.weights.receive.mapping import View
from blockmgr.weights.receive.planner import Assembly, Placement, RefitPlan, plan_placements
from blockmgr.weights.table import DTYPES

_VALUED = 4096  # Elements. Loaders look at the values of scales, so placeholders up to this size have some.
# Tensors for the loader are kept with the slices, where deltas and other servers can use them, up to the larger of:
KEPT_BYTES, _KEPT_SHARE = 4 << 20, 0.05


@dataclass(frozen=True, eq=False)
class RankPlan:
    """What one rank does with each version of a run. It never changes, so any thread may read it."""

    pieces: RefitPlan
    """A target is a weight's name, or a tensor of `loaded`."""
    layers: frozenset[str]
    """Those that are written."""
    padding: dict[str, list[tuple[WeightRegion, float]]]
    """For each weight that the slices do not fill."""
    loaded: dict[str, tuple[int, ...]]
    """The tensors that go through the model's loader before the pause, each with the offset of what is read of it."""
    staged: dict[str, int]
    """The weights that those fill, each with the bytes that are written."""
    quantisers: dict[str, Quantiser]
    calibrated: dict[str, float]
    """The scales of activations, which a trainer's unquantised weights say nothing of. They keep these values."""
    report: DryRunReport


def plan_rank(model: Any, vllm_config: Any, catalog: Catalog, views: Mapping[str, View], partial: bool) -> RankPlan:
    """Raises RefitError for what this rank can tell alone. The served model is only looked at."""
    support.check_server(vllm_config)
    layers = layers_of(model)
    for layer in layers:
        support.check_layer(layer)
    tracer = LoadTracer(model, layers, {})
    tracer.run((name, _placeholder(view.shape, DTYPES[view.dtype])) for name, view in views.items())
    reads, quantisers = tracer.reads(), _quantisers(tracer, layers, views)
    scales = {name + way.suffix: _placeholder(way.scale_shape, way.scale_dtype) for name, way in quantisers.items()}
    if scales:
        tracer.run(scales.items())
    uses, written, calibrated = tracer.uses, set(), dict[str, float]()
    has_kv_scheme = getattr(vllm_config.quant_config, "kv_cache_scheme", None)  # The weights may be unquantised.
    keeps_kv_scales = bool(quantisers or has_kv_scheme) and vllm_config.cache_config.cache_dtype.startswith("fp8")
    for layer in layers:
        own = [uses[weight.name] for weight in layer.weights.values()]
        if any(use.sources & quantisers.keys() for use in own):
            inputs = [weight for weight in layer.weights.values() if weight.name.endswith("input_scale")]
            calibrated |= {each.name: _kept(each.served) for each in inputs if not uses[each.name].written}
        if any(use.written for use in own) or not (partial or (layer.scales_kv and keeps_kv_scales)):
            _check_filled(layer, uses, calibrated, partial)
            if layer.scales_kv or any(use.written for use in own):
                written.add(layer.name)
        elif layer.scales_kv and keeps_kv_scales:
            calibrated |= {f"{layer.name}.{key}": _kept(getattr(layer.module, key)) for key in ("_k_scale", "_v_scale")}
    support.check_calibrated(vllm_config, calibrated)

    staged, for_loader = _unplaced(uses, tracer.consumed | scales.keys())
    placed = {name: use for name, use in uses.items() if use.written and name not in staged}
    boxes: dict[str, Slice] = {name: ((0,) * len(view.shape), view.shape) for name, view in views.items()}
    boxes = {name: box for name, box in boxes.items() if name in for_loader} | _blocks(uses, quantisers)
    taken = tracer.consumed.union(*(use.sources for use in uses.values()))
    tied = [
        sorted(uses[weight.name].sources)
        for layer in layers
        if isinstance(layer.module, VocabParallelEmbedding)
        for weight in layer.weights.values()
    ]
    return RankPlan(
        pieces=_pieces(catalog, views, placed, boxes),
        layers=frozenset(written),
        padding={name: use.fills for name, use in placed.items() if _copied_bytes(use) < _nbytes(use)},
        loaded={name: offset for name, (offset, _) in boxes.items()},
        staged={name: sum(uses[name].written.values()) for name in staged},
        quantisers=quantisers,
        calibrated=calibrated,
        report=DryRunReport(sorted(taken), reads, [names for names in tied if len(names) > 1], [*calibrated.values()]),
    )


def _check_filled(layer: ModelLayer, uses: Mapping[str, Use], calibrated: Mapping[str, float], partial: bool) -> None:
    for weight in layer.weights.values():
        use, required = uses[weight.name], weight.required and weight.name not in calibrated
        if use.written and layer.method is None and weight.in_place() is None:
            raise RefitError(f"the model rearranged {weight.name} after it was loaded, in a way of its own")
        if required and not use.written:
            advice = "a layer is replaced as a whole" if partial else "publish the whole state dict, or set partial"
            raise RefitError(f"nobody published {weight.name}; {advice}")
        if required and sum(use.written.values()) < weight.loaded_bytes:
            raise RefitError(
                f"only part of {weight.name} is filled, by {', '.join(sorted(use.sources)[:3])}; "
                "vLLM needs all of the tensors that it fuses there, each with its full shape"
            )


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if prod(shape) <= _VALUED:
        return torch.ones(shape, dtype=dtype, device="cpu")
    return torch.empty(shape, dtype=dtype, device="meta")


def _kept(scale: Tensor | None) -> float:
    """Kernels use the largest of the scales that were loaded."""
    return float("nan") if scale is None else float(scale.max())


def _quantisers(tracer: LoadTracer, layers: list[ModelLayer], views: Mapping[str, View]) -> dict[str, Quantiser]:
    owners = {weight: layer for layer in layers for weight in layer.weights.values()}
    copies = (copy for use in tracer.uses.values() for copy in use.copies)
    transposed = {copy.name for copy in copies if copy.region.strides[-1:] > (1,)}
    quantisers = {}
    for name, weight in tracer.unquantised.items():
        way = quantiser_for(owners[weight], weight, views[name].shape)
        if way is None or name + way.suffix in views or name in transposed:
            raise wrong_dtype(name, DTYPES[views[name].dtype], weight.template.dtype)
        quantisers[name] = way
    return quantisers


def _blocks(uses: Mapping[str, Use], quantisers: Mapping[str, Quantiser]) -> dict[str, Slice]:
    """What must be read of each matrix to quantise this rank's slices of it."""
    slices: dict[str, list[Slice]] = defaultdict(list)
    for use in uses.values():
        for copy in use.copies if len(use.copies) == len(use.written) else ():
            slices[copy.name].append((copy.offset, copy.region.shape))
    return {name: way.blocks_of(slices[name]) for name, way in quantisers.items()}


def _unplaced(uses: Mapping[str, Use], consumed: set[str]) -> tuple[set[str], set[str]]:
    """The weights that only the loader can fill, and the tensors that it needs. No weight is filled in both ways."""
    staged, names = set[str](), set(consumed)
    rest = {name: use for name, use in uses.items() if use.written}
    found = [
        name
        for name, use in rest.items()
        if use.computed or use.read or not use.copies or _copied_bytes(use) > _nbytes(use) or use.sources & names
    ]
    while found:
        staged.update(found)
        names.update(*(rest.pop(name).sources for name in found))
        found = [name for name, use in rest.items() if use.sources & names]
    return staged, names


def _copied_bytes(use: Use) -> int:
    assert use.weight is not None
    return sum(prod(region.shape) for region in {copy.region for copy in use.copies}) * use.weight.template.itemsize


def _nbytes(use: Use) -> int:
    assert use.weight is not None
    return use.weight.template.nbytes


def _pieces(
    catalog: Catalog, views: Mapping[str, View], placed: Mapping[str, Use], boxes: Mapping[str, Slice]
) -> RefitPlan:
    def cut(name: str, offset: tuple[int, ...], shape: tuple[int, ...]) -> View:
        view = views[name]
        for axis, (start, size) in enumerate(zip(offset, shape, strict=True)):
            if size != view.shape[axis]:
                view = view.narrow(axis, start, start + size)
        return view

    kept, streamed = list[Placement](), list[Placement]()
    for target, use in placed.items():
        assert use.weight is not None
        for name, offset, region in {copy.region: copy for copy in use.copies}.values():  # Of two, the last counts.
            view = cut(name, offset, region.shape)
            kept.append(Placement(target, view, region.start, region.strides, use.weight.template.dtype))
    room = max(KEPT_BYTES, _KEPT_SHARE * sum(map(_copied_bytes, placed.values())))
    assemblies = {name: Assembly((name,), DTYPES[views[name].dtype], box[1], None) for name, box in boxes.items()}
    fits = set()
    for name in sorted(assemblies, key=lambda name: assemblies[name].nbytes):
        if (room := room - assemblies[name].nbytes) >= 0:
            fits.add(name)
    for name, assembly in assemblies.items():
        (kept if name in fits else streamed).append(Placement(assembly, cut(name, *boxes[name])))
    return replace(plan_placements(catalog, kept), streamed=plan_placements(catalog, streamed) if streamed else None)
