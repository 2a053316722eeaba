"""The connector's half in each vLLM worker: a block manager over that rank's KV tensors."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import tempfile
import time
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.utils.network_utils import get_ip

from blockmgr.cache.manager import BlockManager
from blockmgr.errors import BlockmgrError, TransferTimeoutError
from blockmgr.integrations.vllm.events import EventTranslator
from blockmgr.integrations.vllm.identity import WeightNames
from blockmgr.integrations.vllm.metadata import LoadJob, StepMetadata, StoreJob, WorkerMetadata
from blockmgr.integrations.vllm.metrics import ConnectorStats
from blockmgr.integrations.vllm.pages import wrap_groups, zero_blocks
from blockmgr.integrations.vllm.snapshot import weights_snapshot
from blockmgr.runtime.handle import TransferHandle

_log = logging.getLogger(__name__)

_IDLE_WAIT = 0.005
_STORE_WAIT = 10.0
_STATS_INTERVAL = 0.5
_DISK = ("disk_dir", "disk_bytes")
# What a rank does without, in turn, if it cannot start with all its tiers.
_LEFT_OUT = (_DISK, ("registry",), (*_DISK, "registry"), ("host_bytes",), (*_DISK, "registry", "host_bytes"))

LIVE: weakref.WeakSet[ConnectorWorker] = weakref.WeakSet()
"""The connectors of this process, which the weight receiver tells of an update."""


class ConnectorWorker:
    """Owns one rank's block manager, its transfers in flight and the snapshot of its weights.

    The thread that runs the model calls it. The manager answers the scheduler's lookups on a thread of its own.
    """

    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, tensors: Mapping[str, Tensor], options: dict[str, Any]
    ) -> None:
        parallel = vllm_config.parallel_config
        wrapped = wrap_groups(vllm_config, kv_cache_config, tensors)
        self._groups = [index for index, _ in wrapped]
        groups = self._layer_groups = [group for _, group in wrapped]
        # vLLM can keep the good start of a load only where it has every earlier block.
        self._keeps_prefix = len(kv_cache_config.kv_cache_groups) == 1 and not (groups[0].window or groups[0].state)
        self._names = WeightNames(vllm_config, kv_cache_config, options)
        self._snapshot: object = None
        self.rank: int = parallel.rank
        listened = getattr(vllm_config.kv_events_config, "enable_kv_cache_events", False) and parallel.rank == 0
        self._events = EventTranslator(self._groups) if listened else None
        options = options | {"weight_version": self._names.current}
        # By the index alone: vLLM tells each replica of a dense model that it is the only one.
        if "disk_dir" in options and parallel.data_parallel_index:
            options["disk_dir"] += f"/replica-{parallel.data_parallel_index}"
        self.manager, reduced = _start_manager(
            kv=groups,
            model=vllm_config.model_config.hf_config.model_type,
            rank=parallel.rank % parallel.world_size,
            world_size=parallel.world_size,
            events=listened,
            **options,
        )
        socket_dir = tempfile.mkdtemp(prefix="blockmgr-")
        self._remove_socket = weakref.finalize(self, _remove, socket_dir, os.getpid())
        spans_machines = parallel.nnodes_within_dp > 1 or parallel.distributed_executor_backend == "ray"
        self.address: str = self.manager.serve(f"tcp://{get_ip()}:0" if spans_machines else f"{socket_dir}/rank")
        self._chains: dict[str, list[bytes]] = {}
        self._loads: list[tuple[LoadJob, TransferHandle[int]]] = []
        self._stores: dict[int, tuple[TransferHandle[int], list[bytes]]] = {}
        self._due: list[StoreJob] = []
        self._skipped: list[int] = []
        self._failed_blocks: set[int] = set()
        self._stats: dict[str, float] = {}
        self._stats_due = 0.0
        self._started_cold = reduced or self._names.unshared
        LIVE.add(self)

    def set_weights(self, identity: str, *, partial: bool = False) -> None:
        """The weight receiver has written the weights that `identity` names."""
        self.manager.set_weight_version(self._names.rename(identity, partial=partial))

    def weights_changed(self, worker: Any) -> bool:
        """Whether the weights differ from those at the last call."""
        before, self._snapshot = self._snapshot, weights_snapshot(worker)
        return before != self._snapshot

    def forget_weights(self) -> None:
        self.manager.set_weight_version(self._names.forget())

    def begin(self, metadata: StepMetadata) -> None:
        # With a drafter, vLLM's first model runner never calls `save` on a pipeline's earlier stages.
        self._start_stores()
        self._due = metadata.stores
        for load in metadata.loads:
            ids = [load.block_ids[group] for group in self._groups]
            for index, group in zip(self._groups, self._layer_groups, strict=True):
                if blocks := load.zeroed_ids.get(index):
                    zero_blocks(group.layout, blocks)
            self._loads.append((load, self.manager.load(load.keys, ids, pin=load.request)))

    def save(self, metadata: StepMetadata, *, wait: bool) -> None:
        self._start_stores()
        if metadata.disaggregated or (wait and self._stores):
            with contextlib.suppress(TransferTimeoutError):
                for handle, _ in self._stores.values():
                    handle.wait_released(_STORE_WAIT)
        elif metadata.idle and (self._loads or self._stores):
            # With nothing to compute, vLLM would spin through steps, on cores that the copy needs.
            handle = self._loads[0][1] if self._loads else next(iter(self._stores.values()))[0]
            with contextlib.suppress(TransferTimeoutError):
                handle.wait_released(_IDLE_WAIT)

    def _start_stores(self) -> None:
        due, self._due = self._due, []
        for store in due:
            self._store(store)

    def _store(self, store: StoreJob) -> None:
        chain = self._chains.setdefault(store.request, [])
        if store.first > len(chain) or not self.manager.is_current([store.weights]):
            self._skipped.append(store.number)
            return
        chain[store.first :] = keys = self.manager.bind(store.hashes)
        ids = []
        for index, group in zip(self._groups, self._layer_groups, strict=True):
            assert group.block_tokens
            table: list[int | None] = [None] * (len(chain) * self.manager.block_tokens // group.block_tokens)
            for place, block_id in store.block_ids[index].items():
                table[place] = block_id
            ids.append(table)
        if self._events:
            self._events.expect(keys, store.descriptions)
        self._stores[store.number] = self.manager.store(chain.copy(), ids), keys

    def results(self, finished: set[str]) -> Any:
        for request in finished:
            self._chains.pop(request, None)
        results, running = KVConnectorTransferResults(), []
        for load, handle in self._loads:
            if not handle.released():
                running.append((load, handle))
                continue
            self._stats_due = 0.0
            results.finished_recving.add(load.request)
            if (arrived := handle.wait()) < len(load.keys):
                bad = self._zero_failed(load, arrived if self._keeps_prefix else 0)
                if self._keeps_prefix:
                    self._failed_blocks.update(bad)
                else:
                    results.failed_recving.add(load.request)
        self._loads = running
        return results

    def _zero_failed(self, load: LoadJob, kept: int) -> set[int]:
        """Corrupt bytes may be NaNs, and some kernels read the whole of a page that is only partly written again."""
        zeroed = set()
        for index, group in zip(self._groups, self._layer_groups, strict=True):
            blocks = [block for block in load.block_ids[index][kept:] if block is not None]
            zero_blocks(group.layout, blocks)
            zeroed.update(blocks)
        return zeroed

    def failed_blocks(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def stats(self) -> ConnectorStats | None:
        now = time.monotonic()
        if now < self._stats_due and not any(handle.released() for handle, _ in self._stores.values()):
            return None
        before, self._stats, self._stats_due = self._stats, self.manager.stats(), now + _STATS_INTERVAL
        self._stats["cold_starts"] += self._started_cold
        return ConnectorStats.between(before, self._stats)

    def report(self) -> WorkerMetadata | None:
        released = [number for number, (handle, _) in self._stores.items() if handle.released()]
        events = self._events.translate(self.manager.events()) if self._events else []
        for number in released:
            _, keys = self._stores.pop(number)
            if self._events:
                self._events.settle(keys)
        released, self._skipped = released + self._skipped, []
        return WorkerMetadata(Counter(released), events) if released or events else None

    def close(self) -> None:
        LIVE.discard(self)
        self.manager.close()
        self._remove_socket()


def _start_manager(**options: Any) -> tuple[BlockManager, bool]:
    """A manager, and whether it lacks a tier. The model is loaded by now, and a cache is no reason to end it."""
    try:
        return BlockManager(**options), False
    except (BlockmgrError, OSError, MemoryError) as error:
        for names in _LEFT_OUT:
            if options.keys() >= set(names) or names is _LEFT_OUT[-1]:
                with contextlib.suppress(BlockmgrError, OSError, MemoryError):
                    manager = BlockManager(**{name: value for name, value in options.items() if name not in names})
                    _log.warning("the cache starts without %s: %s", ", ".join(sorted(options.keys() & names)), error)
                    return manager, True
        raise


def _remove(directory: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(directory, ignore_errors=True)
