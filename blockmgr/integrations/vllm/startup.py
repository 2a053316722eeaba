"""The connector's options, and the setups in which it could not be right. Checked before the model is loaded."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import vllm
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from blockmgr.errors import ConfigError
from blockmgr.integrations.options import DEFAULT_HOST_BYTES, check_budgets, manager_options
from blockmgr.integrations.vllm import checkpoints

_WHERE = "kv_connector_extra_config"


def check_version() -> None:
    """The integration leans on vLLM's internals, so a release that nobody has read it against could answer wrongly."""
    release = tuple(int(part) for part in vllm.__version__.split(".")[:2] if part.isdigit())
    if not (0, 31) <= release <= (0, 36):
        raise ConfigError(
            f"blockmgr supports vLLM 0.31 to 0.36, and this is {vllm.__version__}; "
            "install one of those, or a newer blockmgr"
        )


def before_loading(vllm_config: Any, local_rank: int) -> None:
    """Called in each worker, so on the machine whose memory and disk the budgets ask for."""
    check_version()
    parallel = vllm_config.parallel_config
    # vLLM tells each replica of a dense model that it is the only one, but leaves it its number on this machine.
    replicas = max(parallel.data_parallel_size_local, (parallel.data_parallel_rank_local or 0) + 1)
    # Ray places the ranks as it likes. The last one on a machine knows how many are there.
    ranks = local_rank + 1 if parallel.distributed_executor_backend == "ray" else parallel.local_world_size * replicas
    for transfer in our_configs(vllm_config.kv_transfer_config):
        check_budgets(checked_options(vllm_config, transfer), ranks, _WHERE)
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        checkpoints.watch_start(vllm_config.model_config)


def our_configs(transfer: Any) -> Iterator[Any]:
    """This connector's own config, which may be inside a MultiConnector's."""
    if transfer.kv_connector == "BlockmgrConnector":
        yield transfer
    else:
        for child in transfer.kv_connector_extra_config.get("connectors", ()):
            yield from our_configs(KVTransferConfig(**child))


def log_as_vllm_does() -> None:
    """vLLM gives a handler to its own logger alone, so our lines would be lost. A user's settings for ours stay."""
    ours, theirs = logging.getLogger("blockmgr"), logging.getLogger("vllm")
    if not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), theirs.propagate
        ours.setLevel(ours.level or theirs.level)


def checked_options(vllm_config: Any, transfer: Any) -> dict[str, Any]:
    options = {"host_bytes": DEFAULT_HOST_BYTES} | manager_options(transfer.kv_connector_extra_config, _WHERE)
    for refusal in _refusals(vllm_config, transfer):
        raise ConfigError(f"BlockmgrConnector {refusal}")
    return options


def has_peers(transfer: Any) -> bool:
    """vLLM's KV memory is then registered with UCX."""
    return bool(transfer.kv_connector_extra_config.get("registry"))


def _refusals(config: Any, transfer: Any) -> Iterator[str]:
    parallel, model = config.parallel_config, config.model_config
    if transfer.kv_role != "kv_both" and not transfer.kv_connector_extra_config.get("registry"):
        yield f"needs a registry in {_WHERE} to be a {transfer.kv_role}; for a cache of its own, use kv_both"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        # Each rank would schedule by its own hits, and they would wait for each other for ever.
        yield "needs one scheduler for all ranks; use the executor mp or ray"
    if parallel.prefill_context_parallel_size > 1 and parallel.decode_context_parallel_size == 1:
        # vLLM would pass on the address of only one of these ranks.
        yield "supports prefill context parallelism only together with --decode-context-parallel-size"
    if parallel.enable_elastic_ep:
        yield "needs all ranks to start together; leave out --enable-elastic-ep"
    unannounced = not hasattr(KVConnectorBase_V1, "unregister_kv_caches")
    if (model.enable_sleep_mode or model.enable_cumem_allocator) and has_peers(transfer) and unannounced:
        flag = "--enable-sleep-mode" if model.enable_sleep_mode else "--enable-cumem-allocator"
        yield f"has peers with {flag} only from vLLM 0.33 on, which announces a sleep; upgrade, or drop the registry"
    if config.aux_output_config.enabled:
        yield "keeps no record of the experts that a hit was routed to; leave out --enable-return-routed-experts"
    if model.is_diffusion:
        yield "cannot cache a diffusion model, whose tokens attend to later ones; leave it out"
    if model.pooler_config and not model.is_prefix_caching_supported:
        yield "cannot cache a model whose pooling needs the whole prompt to be run; leave it out"
