"""What decides the bytes of a vLLM block, besides its request."""

from __future__ import annotations

import hashlib
import json
import logging
from typing import Any, TypeVar

import torch
import vllm.envs
from vllm.distributed import get_world_group
from vllm.platforms import current_platform

from blockmgr.cache.description import DescribedVersion, private_name
from blockmgr.errors import ConfigError
from blockmgr.integrations.vllm.checkpoints import checkpoint_name
from blockmgr.integrations.vllm.groups import layer_specs

T = TypeVar("T")

_log = logging.getLogger(__name__)

# They say where a model came from, not what it computes.
_INCIDENTAL = ("_name_or_path", "transformers_version")
_MEDIA_OPTIONS = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_encoder_attn_dtype"),
    *("video_pruning_rate", "video_pruning_method"),
)
_SPLIT_FACTS = ("TP, PP and DCP sizes", "cp_kv_cache_interleave_size", "KV cache specs")


class WeightVersions:
    """Makes the manager's weight versions, which also cover the pages' format. The thread that runs the model calls it.

    All ranks make one together, so that they arrive at the same versions. The split is left to the names of the layer
    groups, unless `by_split` is set at the start: the versions are then those of release 0.1.
    """

    def __init__(self, vllm_config: Any, kv_cache_config: Any, options: dict[str, Any]) -> None:
        parallel = vllm_config.parallel_config
        world = get_world_group() if parallel.world_size > 1 else None
        # Each machine may have a copy of its own, and one rank there reads it.
        reads = world is None or not world.local_rank or not world.rank_in_group
        found = _starting_weights(vllm_config, options) if reads else ()
        facts = _page_format(vllm_config, kv_cache_config)
        common = {name: value for name, value in facts.items() if name not in _SPLIT_FACTS}
        if _is_quantized_online(vllm_config.model_config):  # Each rank then takes its scales from its own slice.
            common["TP size of the online quantization"] = parallel.tensor_parallel_size
        formats = {
            by_split: (hashed(list(each.values())), {name: _shown(value) for name, value in each.items()})
            for by_split, each in ((True, facts), (False, common))
        }
        said = gather(vllm_config, (formats, private_name(), found))
        self._formats, private, _ = said[0]
        self.split_format: str = self._formats[True][0]
        self.by_split = False
        copies = {name for *_, found in said for name in found}
        self.unshared = None in copies or len(copies) > 1
        """Whether the engine was to share its blocks, and cannot."""
        if len(copies - {None}) > 1 and not parallel.rank:
            _log.warning("blocks are private to this engine, since its machines hold unlike copies of the checkpoint")
        private += f" in replica {parallel.data_parallel_index}"
        self._first = private if self.unshared or not copies else copies.pop()

    @property
    def first(self) -> DescribedVersion:
        return self.of(self._first)

    def of(self, weights: object) -> DescribedVersion:
        page_format, fields = self._formats[self.by_split]
        name = hashlib.sha256(f"{page_format} {weights!r}".encode()).hexdigest()
        return DescribedVersion(name, {"weights": weights, **fields})


def gather(vllm_config: Any, own: T) -> list[T]:
    """What each rank says. All of them call it."""
    if vllm_config.parallel_config.world_size == 1:
        return [own]
    world = get_world_group()
    return [world.broadcast_object(own, rank) for rank in range(world.world_size)]


def split_of(parallel: Any) -> str:
    sizes = parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.decode_context_parallel_size
    return "TP={} PP={} DCP={}".format(*sizes)


def _starting_weights(vllm_config: Any, options: dict[str, Any]) -> tuple[int | str | None, ...]:
    """Their name, or None if it cannot be found. Nothing if nobody else could use their blocks."""
    if vllm_config.load_config.load_format == "blockmgr":  # They get their name as they arrive.
        return ()
    if options.keys().isdisjoint(("disk_dir", "registry", "shared")):
        return ()
    try:
        if vllm_config.load_config.load_format == "dummy":
            raise ConfigError("its weights are random; a refit gives them a name")
        return (options["weight_version"] if "weight_version" in options else checkpoint_name(vllm_config),)
    except ConfigError as error:
        _log.warning("blocks are private to this engine: %s", error)
        return (None,)


def _page_format(vllm_config: Any, kv_cache_config: Any) -> dict[str, object]:
    """How this engine fills a page. Pages are opaque, so any of these may change what their bytes mean.

    The values are hashed in this order into every stored block's key.
    """
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    layers = vllm_config.compilation_config.static_forward_context.values()
    draft, lora, media = vllm_config.speculative_config, vllm_config.lora_config, model.multimodal_config
    # Long-context rotary scaling is switched on by the server's longest length, not by a request's.
    long_rope = "longrope" in str(getattr(model.hf_text_config, "rope_parameters", ""))
    return {
        "vLLM version": vllm.__version__,
        "device": current_platform.device_type,
        "model config": {name: value for name, value in model.hf_config.to_dict().items() if name not in _INCIDENTAL},
        "dtype, quantization, sliding window or KV dtype": [
            *(model.dtype, model.quantization, model.disable_sliding_window, vllm_config.cache_config.cache_dtype)
        ],
        "quantization config": model.quantization_config,
        # An image's hash covers the options of its request, but not those of the server.
        "media options": [getattr(media, name, None) for name in _MEDIA_OPTIONS],
        "max_model_len": model.max_model_len if long_rope else None,
        "TP, PP and DCP sizes": [
            *(parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.decode_context_parallel_size)
        ],
        "cp_kv_cache_interleave_size": parallel.cp_kv_cache_interleave_size,
        "KV layout": [kv_cache_config.kv_cache_layout, vllm.envs.VLLM_SSM_CONV_STATE_LAYOUT],
        "attention backend": sorted(
            {layer.get_attn_backend().get_name() for layer in layers if hasattr(layer, "get_attn_backend")}
        ),
        # A CPU's attention kernel packs K for the instructions that it has.
        "CPU and AMX": _cpu_packing() if current_platform.is_cpu() else None,
        "KV cache specs": [layer_specs(group) + policy_of(group) for group in kv_cache_config.kv_cache_groups],
        "drafter": draft and [draft.method, draft.model],
        "LoRA options": lora and [lora.lora_dtype, lora.target_modules, lora.enable_tower_connector_lora],
    }


def policy_of(group: Any) -> list[object]:
    """From vLLM 0.35 on, a window is in the group's policy and not in its specs."""
    return [group.manager_config.params] if hasattr(group, "manager_config") else []


def _is_quantized_online(model: Any) -> bool:
    saved = any(getattr(config, "quantization_config", None) for config in (model.hf_config, model.hf_text_config))
    return bool(model.quantization_config or (model.quantization and not saved))


def _cpu_packing() -> list[object]:
    return [current_platform.get_cpu_architecture().name, torch.cpu._is_amx_tile_supported()]


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def hashed(value: object) -> str:
    return hashlib.sha256(_json(value).encode()).hexdigest()


def _shown(value: object) -> str:
    text = value if isinstance(value, str) else _json(value)
    return text if len(text) <= 80 else f"hash {hashed(value):.12}"
