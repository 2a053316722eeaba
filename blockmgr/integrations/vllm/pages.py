"""vLLM's KV tensors as layouts, with no copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from blockmgr.cache.groups import LayerGroup
from blockmgr.errors import LayoutError
from blockmgr.integrations.vllm.groups import group_rules, specs_by_layer
from blockmgr.layouts import LayoutConfig, PhysicalLayout


def wrap_groups(vllm_config: Any, kv_cache_config: Any, tensors: Mapping[str, Tensor]) -> list[tuple[int, LayerGroup]]:
    """Layer groups, each with the index of the vLLM group whose block ids it follows."""
    groups = []
    for index, rule in group_rules(vllm_config, kv_cache_config).items():
        # Layers of one group may differ in size, and a layer may read another's KV in place of having its own.
        alike: defaultdict[tuple[int, ...], dict[int, Tensor]] = defaultdict(dict)
        group = kv_cache_config.kv_cache_groups[index]
        own, dtypes = specs_by_layer(group), {}
        for name in group.layer_names:
            spec = own.get(name) or group.kv_cache_spec
            pages = _pages(tensors[name], kv_cache_config.num_blocks, spec.page_size_bytes, name)
            alike[tuple(pages.shape)].setdefault(pages.data_ptr(), pages)
            dtypes[tuple(pages.shape)] = getattr(spec, "dtype", tensors[name].dtype)
        for (blocks, runs, run_bytes), layers in alike.items():
            config = LayoutConfig(blocks, len(layers), runs, 1, run_bytes, torch.uint8)
            layout = PhysicalLayout.builder(config).layer_separate().wrap(list(layers.values())).build()
            groups.append((index, LayerGroup(layout, dtype=dtypes[blocks, runs, run_bytes], **rule._asdict())))
    return groups


def zero_blocks(layout: PhysicalLayout, blocks: Sequence[int]) -> None:
    with torch.inference_mode():  # vLLM may have made the tensors in it.
        layers = [layout.view(layer) for layer in layout.config.layers]
        ids = torch.tensor(blocks, dtype=torch.int64, device=layers[0].device)
        for pages in layers:
            pages.index_fill_(0, ids, 0)


def _pages(tensor: Tensor, blocks: int, page_bytes: int, name: str) -> Tensor:
    """A layer as bytes [block, run, byte], in the order of memory.

    Backends arrange a page as they like, whatever the tensor's shape says, so it is never cut by token or by head.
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
