"""The server around the backend, as SGLang's runtime context describes it: options, settings and first weights."""

from __future__ import annotations

import logging
import math
import os
import traceback
from importlib import metadata
from typing import Any

from sglang.srt.runtime_context import get_context, get_parallel

from blockmgr.cache.description import private_name
from blockmgr.errors import ConfigError
from blockmgr.integrations.options import check_budgets, manager_options
from blockmgr.weights.fingerprint import file_stamps, fingerprint

_log = logging.getLogger(__name__)

_WHERE = "--hicache-storage-backend-extra-config"
_SGLANG_OPTIONS = (
    *("backend_name", "module_path", "class_name", "interface_v1", "file_storage_path", "prefetch_threshold"),
    *("prefetch_timeout_base", "prefetch_timeout_per_ki_token", "hicache_storage_pass_prefix_keys"),
)
# Each of these changes the bytes of a page, and none is in SGLang's keys.
_SETTINGS = (
    *("json_model_override_args", "dtype", "quantization", "quantization_param_path", "kv_cache_dtype"),
    *("attention_backend", "mamba_ssm_dtype", "context_length", "mm_process_config"),
    *("speculative_algorithm", "speculative_draft_model_path", "weight_version"),
)
# The other load formats take their weights from somewhere else than the model's files.
_FROM_FILES = (
    *("auto", "pt", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "npcache"),
    *("sharded_state", "gguf", "bitsandbytes", "mistral", "layered"),
)

# These are seldom set. Each names files that the weights, or the scales of the KV, are read from.
_OTHER_FILES = (
    "quantization_param_path",
    "modelopt_checkpoint_restore_path",
    "kt_weight_path",
    "decrypted_config_file",
)
_OTHER_SETTINGS = ("modelopt_quant", "quantize_and_serve", "rl_quant_profile", "enable_quant_communications")

_before_loading: dict[str, object] = {}


def before_loading() -> None:
    """If the command line names this backend, refuse wrong options, and note the state of the model's files."""
    if setting("hicache_storage_backend") == "dynamic":
        from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

        flag = setting("hicache_storage_backend_extra_config")
        given, *_ = HybridCacheController.parse_storage_backend_extra_config(flag)
        if str(given.get("module_path")).startswith("blockmgr."):
            checked_options(given)
            _before_loading[setting("model_path")] = file_stamps(setting("model_path"))


def checked_options(given: Any) -> dict[str, Any]:
    options = manager_options(given, _WHERE, others=_SGLANG_OPTIONS)
    if not ("disk_dir" in options or "shared" in options or options.get("host_bytes")):
        raise ConfigError(f"{_WHERE} names no tier; give disk_dir and disk_bytes, or shared and shared_bytes")
    ranks = math.prod(setting(name) or 1 for name in ("tp_size", "pp_size", "dp_size"))
    # In SGLang 0.5, this flag puts the replicas among the tensor-parallel ranks.
    if metadata.version("sglang").startswith("0.") and setting("enable_dp_attention"):
        ranks //= setting("dp_size")
    check_budgets(options, max(ranks // (setting("nnodes") or 1), 1), _WHERE)
    return options


def starting_weights(options: dict[str, Any], model_name: str) -> int | str:
    """The name of the weights that the server loaded at its start."""
    load_format = setting("load_format") or "auto"
    named: int | str | None = options.get("weight_version")
    if load_format == "dummy":
        return unshared("the weights are dummies")
    if named is not None:
        return named
    if load_format not in _FROM_FILES:
        return unshared(f"--load-format is {load_format}; set the option weight_version to share them")
    if setting("weight_cache_mode") == "client":
        return unshared("the weights come from a daemon; set the option weight_version to share them")
    path = setting("model_path") or model_name
    # Neither the files nor the model need be what they were when a running server loaded the one into the other.
    if _is_being_attached() and path not in _before_loading:
        return unshared("the backend was attached to a running server; set the option weight_version to share them")
    if options.keys().isdisjoint(("disk_dir", "registry", "shared")):
        return private_name()
    name = _name_of(path, setting("revision"), setting("download_dir"))
    if _before_loading.get(path, stamps := file_stamps(path)) != stamps:
        return unshared(f"{path!r} has changed since SGLang began to load it")
    return name


def _is_being_attached() -> bool:
    return any(frame.name == "attach_hicache_storage_wrapped" for frame in traceback.extract_stack())


def takes_events(storage_config: Any) -> bool:
    """Whether the server publishes KV events, and would not refuse a backend that has some of its own."""
    whole = storage_config.pp_size == getattr(storage_config, "dcp_size", 1) == 1
    return bool(setting("kv_events_config") and whole and not _is_being_attached())


def unshared(why: str) -> str:
    _log.warning("pages are not shared with peers or with the next start: %s", why)
    return private_name()


def settings() -> dict[str, object]:
    # An adapter that is named at the start gets its id from its name and path, so its files may have changed since.
    # One that is loaded later gets a random id, which is part of SGLang's keys.
    named = setting("lora_paths") if setting("enable_lora") else None
    adapters = [_name_of(adapter.lora_path) for adapter in named or ()]
    found: dict[str, object] = {"SGLang version": metadata.version("sglang"), "weights of adapters": adapters}
    found |= {name: setting(name) for name in _SETTINGS}
    # These count only where they are set, so that other servers keep the keys of release 0.1.
    found |= {name: (name, setting(name)) for name in _OTHER_SETTINGS if setting(name)}
    return found | {name: (name, _name_of(setting(name))) for name in _OTHER_FILES if setting(name)}


def partition(storage_config: Any) -> list[str]:
    """How many layers each stage has, if the user chose. Stages of equal size may then hold different layers."""
    chosen = os.environ.get("SGLANG_PP_LAYER_PARTITION")
    return [chosen] if chosen and storage_config.pp_size > 1 else []


def has_random_id(adapter: str) -> bool:
    return all(named.lora_id != adapter for named in setting("lora_paths") or ())


def replica(storage_config: Any) -> int:
    """SGLang's storage config tells replicas apart only under data-parallel attention."""
    return int(storage_config.dp_rank or (setting("model_path") and get_parallel().dp_rank) or 0)


def setting(name: str) -> Any:
    context = get_context()
    return context.config_leaf(name) if context.is_config_namespace_published("model") else None


def _name_of(path: str, revision: str | None = None, download_dir: str | None = None) -> str:
    try:
        return fingerprint(path, revision=revision, download_dir=download_dir)
    except ConfigError as error:
        return unshared(str(error))
