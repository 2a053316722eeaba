"""Where in the whole model each of a rank's pages belongs, as far as that can be proved."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.worker_base import WorkerBase

# These keep the bytes of a head within that head's slice of the tensor, whatever the number of heads.
_BACKENDS_BY_HEAD = {
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"),
    *("ROCM_AITER_UNIFIED_ATTN", "CPU_ATTN"),
}
_SPECS_BY_HEAD = {"AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec"}
_MODES_BY_HEAD = {"NONE", "FP8_PER_TENSOR"}


class Place(NamedTuple):
    """A layer's page holds some of `total_heads` heads. If that is None, it is the model's whole page, and is not cut.

    So many neighbouring ranks are `replicas` of each other. `meaning` is what else decides the bytes, in any split.
    """

    total_heads: int | None
    replicas: int
    meaning: str


class Placer:
    """Owns what it has found in the model. The thread that starts the worker calls it."""

    def __init__(self, vllm_config: Any) -> None:
        self._parallel = vllm_config.parallel_config
        self._layers = vllm_config.compilation_config.static_forward_context
        self._projections = {
            attention: projection for model in loaded_models() for attention, projection in _projections(model)
        }

    def place(self, name: str, spec: Any) -> Place | str:
        """The place of a layer's page, or why it has none."""
        parallel, layer = self._parallel, self._layers.get(name)
        ranks: int = parallel.tensor_parallel_size
        if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
            return "context parallelism divides its tokens"
        if not isinstance(spec, AttentionSpec):
            return f"it has a {type(spec).__name__}"
        backend = layer.get_attn_backend().get_name() if hasattr(layer, "get_attn_backend") else None
        scales = [getattr(layer, scale).tolist() for scale in ("_k_scale", "_v_scale") if hasattr(layer, scale)]
        facts = [name, backend, scales if spec.dtype.itemsize == 1 else None]
        by_head = (
            backend in _BACKENDS_BY_HEAD
            and type(spec).__name__ in _SPECS_BY_HEAD
            and spec.kv_quant_mode.name in _MODES_BY_HEAD
            and spec.num_head_slots is spec.state_content_bytes is None
        )
        if spec.max_tp_shards == 1 or (ranks == 1 and not by_head):
            return Place(None, ranks, repr([*facts, spec]))
        if not by_head:
            return f"the pages of {backend} cannot be cut by head"
        total: int = spec.num_kv_heads
        if ranks > 1:
            # The model's config does not tell: layers may differ, and a model may divide its heads in its own way.
            made = self._projections.get(name)
            expected = (total, spec.head_size, ranks, parallel.rank % ranks)
            if made is None or (made.num_kv_heads, made.head_size, made.tp_size, made.tp_rank) != expected:
                return "its heads do not come from one QKVParallelLinear"
            total = made.total_num_kv_heads
        whole = dataclasses.replace(spec, num_kv_heads=total, page_size_padded=None)
        return Place(total, ranks * spec.num_kv_heads // total, repr([*facts, whole]))


def loaded_models() -> list[Any]:
    """The model and the drafter of the worker that is registering its tensors, which gives a connector neither."""
    for frame, _ in traceback.walk_stack(None):
        if isinstance(worker := frame.f_locals.get("self"), WorkerBase):
            models = [worker.get_model(), worker.get_draft_model()]
            return [model for model in models if model is not None]
    return []


def _projections(model: Any) -> Iterator[tuple[str, Any]]:
    """The name of each attention layer whose parent has no other, and one projection for it."""
    for parent in model.modules():
        names = [child.layer_name for child in parent.children() if isinstance(child, Attention)]
        if len(names) == 1:
            found = [module for module in parent.modules() if isinstance(module, QKVParallelLinear)]
            if list(map(type, found)) == [QKVParallelLinear]:
                yield names[0], found[0]
