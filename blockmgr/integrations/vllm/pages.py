"""vLLM's KV tensors as layouts, with no copy."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockmgr.cache.groups import Groups, LayerGroup
from blockmgr.cache.tiers.disk.setups import holds_blocks
from blockmgr.errors import LayoutError
from blockmgr.integrations.vllm.groups import group_rules, specs_by_layer
from blockmgr.integrations.vllm.identity import WeightVersions, gather, hashed, policy_of, split_of
from blockmgr.integrations.vllm.places import Place, Placer
from blockmgr.layouts import LayoutConfig, PhysicalLayout

_log = logging.getLogger(__name__)


class _Layer(NamedTuple):
    """A layer of the vLLM group `group`. Its `pages` are bytes [block, run, head, token, byte]."""

    group: int
    name: str
    spec: Any
    pages: Tensor
    dtype: torch.dtype


class _LayerClaim(NamedTuple):
    """What a rank tells the others of a layer. Layers whose `kind` is equal go into one layout."""

    kind: str
    place: Place | str


def open_groups(
    vllm_config: Any,
    kv_cache_config: Any,
    tensors: Mapping[str, Tensor],
    versions: WeightVersions,
    disk_dir: str | None,
) -> list[tuple[int, LayerGroup]]:
    """Layer groups, each with the index of the vLLM group whose block ids it follows. All ranks call it together.

    Release 0.1 hashed the split into each key, and that cannot be undone. Where `disk_dir` has such blocks of these
    weights, the groups and the `versions` stay as they were then.
    """
    parallel, model = vllm_config.parallel_config, vllm_config.model_config.hf_config.model_type
    opaque, versions.by_split = _wrap_groups(vllm_config, kv_cache_config, tensors), True
    shard = parallel.rank % parallel.world_size, parallel.world_size
    found = disk_dir and holds_blocks(disk_dir, Groups([group for _, group in opaque]), model, *shard, versions.first)
    versions.by_split = any(gather(vllm_config, bool(found)))
    if not versions.by_split:
        return _place_groups(vllm_config, kv_cache_config, tensors, versions.split_format)
    if found:
        _log.warning(
            "%r holds blocks from blockmgr 0.1, so this engine keeps their names, and shares blocks only with engines "
            "that do too; to share with all, start with an empty disk_dir",
            disk_dir,
        )
    return opaque


def _wrap_groups(vllm_config: Any, kv_cache_config: Any, tensors: Mapping[str, Tensor]) -> list[tuple[int, LayerGroup]]:
    """Their pages are opaque, so they are of use only to the same rank of the same split."""
    rules, alike = group_rules(vllm_config, kv_cache_config), defaultdict(list)
    for layer in _layers(vllm_config, kv_cache_config, tensors):
        alike[layer.group, layer.pages.shape].append(layer)
    return [
        (index, LayerGroup(_layout(layers), dtype=layers[-1].dtype, **rules[index]._asdict()))
        for (index, _), layers in alike.items()
    ]


def _place_groups(
    vllm_config: Any, kv_cache_config: Any, tensors: Mapping[str, Tensor], split_format: str
) -> list[tuple[int, LayerGroup]]:
    """Each has its place in the whole model if that is known. The others are named by `split_format`."""
    parallel, placer, rules = (
        vllm_config.parallel_config,
        Placer(vllm_config),
        group_rules(vllm_config, kv_cache_config),
    )
    layers, claims = _layers(vllm_config, kv_cache_config, tensors), {}
    cut = {layer.name: layer for layer in layers}
    for layer in layers:
        place = placer.place(layer.name, layer.spec)
        if isinstance(place, Place) and place.total_heads is not None:
            if (pages := _by_head(tensors[layer.name], layer.spec, kv_cache_config)) is None:
                place = f"its tensor has the shape {tuple(tensors[layer.name].shape)}"
            else:
                cut[layer.name] = layer._replace(pages=pages)
        _, runs, _, tokens, size = cut[layer.name].pages.shape
        shape = [layer.group, runs, tokens, size, layer.dtype, isinstance(place, Place) and place._replace(meaning="")]
        claims[layer.name] = _LayerClaim(repr(shape), place)
    model = _agreed(gather(vllm_config, claims))
    alike: defaultdict[object, list[_Layer]] = defaultdict(list)
    for layer in layers:
        kind, place = model[layer.name]
        placed = isinstance(place, Place)
        alike[kind if placed else (layer.group, layer.pages.shape)].append(cut[layer.name] if placed else layer)
    unplaced = next((f"{name}: {place}" for name, (_, place) in model.items() if isinstance(place, str)), None)
    if unplaced and not parallel.rank:
        _log.info("blocks are shared only between engines with %s, because of %s", split_of(parallel), unplaced)
    groups = []
    for members in alike.values():
        index, own, (kind, place) = members[0].group, [layer.name for layer in members], model[members[0].name]
        if isinstance(place, Place):
            whole = {name: claim.place for name, claim in model.items() if claim.kind == kind}
            position = {"first_layer": list(whole).index(own[0]), "total_layers": len(whole)}
            if place.total_heads is not None:
                first = parallel.rank % parallel.tensor_parallel_size // place.replicas * members[0].pages.shape[2]
                position |= {"first_head": first, "total_heads": place.total_heads}
            meanings = [each.meaning for each in whole.values() if isinstance(each, Place)]
            name, replicas = hashed([meanings, policy_of(kv_cache_config.kv_cache_groups[index])]), place.replicas
        else:
            position, name, replicas = {}, f"{split_of(parallel)}: {hashed([split_format, own]):.32}", None
        layout, rule = _layout(members, **position), rules[index]._asdict()
        groups.append((index, LayerGroup(layout, dtype=members[0].dtype, replicas=replicas, name=name, **rule)))
    return groups


def _agreed(ranks: Sequence[Mapping[str, _LayerClaim]]) -> dict[str, _LayerClaim]:
    """The whole model's layers, stage by stage. A stage's ranks must list the same ones, and say the same of each."""
    model: dict[str, _LayerClaim] = {}
    holders: dict[str, list[str]] = {}
    for claims in ranks:
        for name, claim in claims.items():
            if model.setdefault(name, claim) != claim or holders.setdefault(name, list(claims)) != list(claims):
                model[name] = _LayerClaim("", "its ranks differ in their KV scales or their layers")
    return model


def _layers(vllm_config: Any, kv_cache_config: Any, tensors: Mapping[str, Tensor]) -> list[_Layer]:
    """A layer may read another's KV in place of having its own, and is then left out."""
    layers: dict[object, _Layer] = {}
    for index in group_rules(vllm_config, kv_cache_config):
        group = kv_cache_config.kv_cache_groups[index]
        own = specs_by_layer(group)
        for name in group.layer_names:
            spec = own.get(name) or group.kv_cache_spec
            pages = _pages(tensors[name], kv_cache_config.num_blocks, spec.page_size_bytes, name)[:, :, None, None]
            dtype = getattr(spec, "dtype", tensors[name].dtype)
            layers.setdefault((index, pages.shape, pages.data_ptr()), _Layer(index, name, spec, pages, dtype))
    return list(layers.values())


def _layout(layers: Sequence[_Layer], **position: int) -> PhysicalLayout:
    blocks, runs, heads, tokens, size = layers[0].pages.shape
    config = LayoutConfig(blocks, len(layers), runs, tokens, heads * size, torch.uint8, heads, **position)
    memory = PhysicalLayout.builder(config).layer_separate("block outer head page dim")
    return memory.wrap([layer.pages for layer in layers]).build()


def _by_head(tensor: Tensor, spec: Any, kv_cache_config: Any) -> Tensor | None:
    """As a `_Layer`'s pages. Where a head's tokens lie together they count as one, since a CPU's kernel mixes them."""
    if tensor.ndim != 4 or tensor.shape[1] != spec.num_kv_heads or not (order := kv_cache_config.kv_cache_layout):
        return None
    pages: Tensor = tensor.view(torch.uint8).unflatten(0, (kv_cache_config.num_blocks, -1))
    if order.index("N") < order.index("H"):
        return pages
    return pages.view(*pages.shape[:3], 1, -1) if pages[0, 0, 0].is_contiguous() else None


def zero_blocks(layout: PhysicalLayout, blocks: Sequence[int]) -> None:
    with torch.inference_mode():  # vLLM may have made the tensors in it.
        layers = [layout.view(layer) for layer in layout.config.layers]
        ids = torch.tensor(blocks, dtype=torch.int64, device=layers[0].device)
        for pages in layers:
            pages.index_fill_(0, ids, 0)


def _pages(tensor: Tensor, blocks: int, page_bytes: int, name: str) -> Tensor:
    """A layer as bytes [block, run, byte], in the order of memory.

    Backends arrange a page as they like, whatever the tensor's shape says, so this cuts it by neither token nor head.
    """
    whole = isinstance(tensor, Tensor) and tensor.ndim > 1 and not len(tensor) % blocks and tensor.stride(-1) == 1
    # In some layouts vLLM 0.35 hands over all the blocks that it has addresses for, not just those in use.
    if whole and tensor.nbytes <= blocks * page_bytes:
        split: Tensor = tensor.view(torch.uint8).unflatten(0, (blocks, -1))
        runs = [(1, 1)]
        for stride, size in sorted(zip(split.stride()[1:], split.shape[1:], strict=True)):
            if stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0], runs[-1][1] * size)
            elif size > 1:
                runs.append((stride, size))
        if len(runs) <= 2:
            (_, run_bytes), (stride, count) = runs[0], runs[1] if len(runs) > 1 else (0, 1)
            return split.as_strided((blocks, count, run_bytes), (split.stride(0), stride, 1))
    shown = f"shape {tuple(tensor.shape)} and strides {tensor.stride()}" if isinstance(tensor, Tensor) else "no tensor"
    raise LayoutError(f"layer {name} has {shown}, which is not {blocks} pages; set VLLM_KV_CACHE_LAYOUT=LBHNC")
