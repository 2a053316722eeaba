"""vLLM's connector interface. vLLM makes one instance in its scheduler and one in each worker."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.v1.engine.core import EngineCoreProc

from blockmgr.errors import ConfigError
from blockmgr.integrations.terms import passed_on
from blockmgr.integrations.vllm.handoff import HandOffs
from blockmgr.integrations.vllm.metadata import HandshakeMetadata, StepMetadata, WorkerMetadata
from blockmgr.integrations.vllm.metrics import ConnectorPromMetrics, ConnectorStats
from blockmgr.integrations.vllm.scheduler import ConnectorScheduler
from blockmgr.integrations.vllm.startup import checked_options, has_peers, log_as_vllm_does
from blockmgr.integrations.vllm.updates import UpdateWatch, calling_core
from blockmgr.integrations.vllm.worker import ConnectorWorker

# vLLM calls its own file and object tiers "disk".
_HIT_SOURCES = {"host": "host", "disk": "disk", "peers": "p2p", "shared": "disk"}


class BlockmgrConnector(KVConnectorBase_V1, SupportsHMA):
    """Keeps vLLM's KV blocks in host memory, on disk, at other instances and in a shared store, all verified.

    An instance owns either the scheduler's half or one worker's, and vLLM calls it on that process's main thread.
    """

    _scheduler: ConnectorScheduler
    _worker: ConnectorWorker
    _watch: UpdateWatch
    _embedded: bool

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = checked_options(vllm_config, vllm_config.kv_transfer_config)
        log_as_vllm_does()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Peers on one machine read by CUDA IPC, which cannot share the memory that vLLM 0.35 maps itself."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.LEGACY_IPC if has_peers(kv_transfer_config) else KVCacheAccess.IN_PROCESS

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        """A block is verified or zeroed, so vLLM 0.35 may keep the kernels that a stray NaN would upset."""
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def has_unordered_loads(self) -> bool:
        return True

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def shutdown(self) -> None:
        for name in ("_scheduler", "_worker"):
            if (side := self.__dict__.pop(name, None)) is not None:
                side.close()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], HandshakeMetadata]) -> None:
        if hasattr(self, "_scheduler"):  # vLLM 0.35 shakes hands again at each wake-up, with the same workers.
            return
        workers = [shaken for _, shaken in sorted(metadata.items()) if isinstance(shaken, HandshakeMetadata)]
        addresses = [worker.address for worker in workers]
        if len(addresses) != (ranks := self._vllm_config.parallel_config.world_size):
            raise ConfigError(
                f"BlockmgrConnector heard from {len(addresses)} of {ranks} workers; in a MultiConnector, "
                "it needs vLLM 0.35 to stand beside a connector that has a handshake of its own, such as NixlConnector"
            )
        if (core := calling_core()) is None:
            raise ConfigError("BlockmgrConnector must be started by vLLM's EngineCore, to see updates of the weights")
        # vLLM's default is to fail the request, which a cache has no reason to do.
        core.scheduler.recompute_kv_load_failures = True
        # Before 0.36, vLLM takes it that a producer never loads into blocks that a step in flight may still write.
        core.scheduler.defer_block_free |= self._vllm_config.max_concurrent_batches > 1
        handoffs = HandOffs(core.scheduler, [worker.manager for worker in workers])
        self._scheduler = ConnectorScheduler(
            self._vllm_config, self._kv_cache_config, addresses, self._kv_cache_manager, handoffs
        )
        self._embedded = not (envs.VLLM_ENABLE_V1_MULTIPROCESSING or isinstance(core, EngineCoreProc))
        self._watch = UpdateWatch(core, self._scheduler, addresses)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        from vllm.v1.metrics.cache_hit_source import CacheHitSource

        sources: Counter[Any] = Counter()
        for tier, tokens in self._scheduler.hit_tokens(request.request_id, num_external_tokens).items():
            sources[CacheHitSource(_HIT_SOURCES[tier])] += tokens
        return dict(sources)

    def build_connector_meta(self, scheduler_output: Any) -> StepMetadata:
        metadata = self._scheduler.build_metadata(scheduler_output)
        # An engine inside its caller's process stops stepping with its last request. A store that outlived the step
        # would then keep its blocks, and vLLM could neither reset its cache nor sleep.
        metadata.awaited |= self._embedded
        return metadata

    def update_connector_output(self, connector_output: Any) -> None:
        if isinstance(report := connector_output.kv_connector_worker_meta, WorkerMetadata):
            self._scheduler.reported(report)
        self._scheduler.handoffs.loaded(connector_output.finished_recving or set())

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        self._scheduler.finished(request)
        return False, (self._scheduler.handoffs.finished(request) or {}) | passed_on(request.kv_transfer_params) or None

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.frees_blocks_soon

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_work or self._watch.holds_pause

    def take_events(self) -> Iterable[Any]:
        events, self._scheduler.events = self._scheduler.events, []
        return events

    def reset_cache(self) -> bool:
        """A pause resets caches in case the weights change. The watch finds out whether they do, so the tiers stay."""
        if not self._watch.pausing:
            self._scheduler.clear()
        return True

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        self.shutdown()
        self._worker = ConnectorWorker(self._vllm_config, self._kv_cache_config, kv_caches, self._options)

    def unregister_kv_caches(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.unregister()

    def restore_kv_caches(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.register()

    def get_handshake_metadata(self) -> HandshakeMetadata:
        return HandshakeMetadata(self._worker.address, self._worker.loans.id)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.begin(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only after its whole load, so no layer ever waits."""

    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """Whole blocks are stored after the step, which keeps the connector out of CUDA graphs."""

    def wait_for_save(self) -> None:
        self._worker.save(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.results(finished_req_ids)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.failed_blocks()

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        return self._worker.stats() if hasattr(self, "_worker") else None

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self._worker.report()

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: dict[int, list[object]]
    ) -> ConnectorPromMetrics:
        return ConnectorPromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)
