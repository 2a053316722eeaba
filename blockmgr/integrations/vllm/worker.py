"""The connector's half in each vLLM worker: a block manager over that rank's KV tensors."""

from __future__ import annotations

import contextlib
import secrets
import time
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from multiprocessing.util import get_temp_dir
from typing import Any

from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.utils.network_utils import get_ip

from blockmgr.cache.manager import internals_of
from blockmgr.errors import TransferTimeoutError
from blockmgr.integrations.control import start_manager
from blockmgr.integrations.vllm import journal
from blockmgr.integrations.vllm.events import EventTranslator
from blockmgr.integrations.vllm.identity import WeightVersions
from blockmgr.integrations.vllm.leases import Leases
from blockmgr.integrations.vllm.loans import WorkerLoans
from blockmgr.integrations.vllm.metadata import LoadJob, StepMetadata, StoreJob, WorkerMetadata
from blockmgr.integrations.vllm.metrics import ConnectorStats
from blockmgr.integrations.vllm.pages import open_groups, zero_blocks
from blockmgr.integrations.vllm.snapshot import weights_snapshot
from blockmgr.runtime.handle import TransferHandle, finished

_IDLE_WAIT = 0.005
_STORE_WAIT = 10.0
_STATS_INTERVAL = 0.5
_WHOLE_STORE = {"shared_used_bytes", "shared_capacity_bytes", "shared_kept_bytes"}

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
        # By the index alone: vLLM tells each replica of a dense model that it is the only one.
        if "disk_dir" in options and parallel.data_parallel_index:
            options = options | {"disk_dir": f"{options['disk_dir']}/replica-{parallel.data_parallel_index}"}
        self._versions = WeightVersions(vllm_config, kv_cache_config, options)
        self._groups = open_groups(vllm_config, kv_cache_config, tensors, self._versions, options.get("disk_dir"))
        indexes, groups = zip(*self._groups, strict=True)
        # vLLM can keep the good start of a load only where it has every earlier block.
        self._keeps_prefix = len(kv_cache_config.kv_cache_groups) == 1 and not (groups[0].window or groups[0].state)
        self._snapshot: object = None
        self.rank: int = parallel.rank
        listened = getattr(vllm_config.kv_events_config, "enable_kv_cache_events", False) and parallel.rank == 0
        # The scheduler records the trace, since it sees whole prompts.
        options = options | {"weight_version": self._versions.first, "trace": None}
        if listened and "disk_dir" in options:  # The budget covers the journal too.
            blocks = options["disk_bytes"] // min(group.layout.config.block_bytes for group in groups)
            options["disk_bytes"] -= blocks * journal.BYTES_PER_BLOCK
        self.manager, reduced = start_manager(
            kv=groups,
            model=vllm_config.model_config.hf_config.model_type,
            rank=parallel.rank % parallel.world_size,
            world_size=parallel.world_size,
            events=listened,
            **options,
        )
        self.loans = WorkerLoans(self.manager, indexes)
        path = f"{get_temp_dir()}/blockmgr-{secrets.token_hex(8)}"  # The folder is private, and goes at exit.
        spans_machines = parallel.nnodes_within_dp > 1 or parallel.distributed_executor_backend == "ray"
        self.address: str = self.manager.serve(f"tcp://{get_ip()}:0" if spans_machines else path)
        self._events = EventTranslator(self.manager, indexes) if listened else None
        internals = internals_of(self.manager)
        self._deletions, self._deletions_reported, self._deletions_followed = internals.deletions, 0, 0
        self._leases = Leases(self.manager, internals.keep_share)
        self._chains: dict[str, list[bytes]] = {}
        self._loads: list[tuple[LoadJob, TransferHandle[Any]]] = []
        self._stores: dict[int, tuple[TransferHandle[int], list[bytes]]] = {}
        self._due: list[StoreJob] = []
        self._failed_blocks: set[int] = set()
        self._stats: dict[str, float] = {}
        self._stats_due = 0.0
        self._started_cold = reduced or self._versions.unshared
        LIVE.add(self)

    def set_weights(self, identity: str, *, partial: bool = False) -> None:
        """The weights that `identity` names have been written."""
        self.manager.set_weight_version(self._versions.of(identity), partial=partial)

    def weights_changed(self, worker: Any) -> bool:
        """Whether the weights differ from those at the last call."""
        before, self._snapshot = self._snapshot, weights_snapshot(worker)
        return before != self._snapshot

    def unregister(self) -> None:
        """vLLM is about to unmap the KV memory. An adapter would go on using the old pages."""
        self.loans.revoke()
        if (peers := internals_of(self.manager).peers) is not None:
            peers.unregister()

    def register(self) -> None:
        if (peers := internals_of(self.manager).peers) is not None:
            peers.register()

    def begin(self, metadata: StepMetadata) -> None:
        # With a drafter, vLLM's first model runner never calls `save` on a pipeline's earlier stages.
        self._start_stores()
        self._due, self._deletions_followed = metadata.stores, metadata.deletions.get(self.address, 0)
        self._leases.begin(metadata.released_leases)
        self.loans.begin(metadata)
        for load in metadata.loads:
            self._zero(load.zeroed_ids)
            self._loads.append((load, self.loans.borrow(load.handoff) if load.handoff else self._load(load)))

    def _load(self, load: LoadJob) -> TransferHandle[int]:
        if load.after:  # The shared store is searched from a request's start.
            self.manager.bind(load.after + load.keys)
        return self.manager.load(load.keys, [load.block_ids[index] for index, _ in self._groups], pin=load.request)

    def save(self, metadata: StepMetadata) -> None:
        self._start_stores()
        stores = [handle for handle, _ in self._stores.values()]
        with contextlib.suppress(TransferTimeoutError):
            if metadata.awaited:
                for handle in stores:
                    handle.wait_released(_STORE_WAIT)
            elif metadata.idle and (busy := [*(load for _, load in self._loads), *stores, *self.loans.lent.values()]):
                # With nothing to compute, vLLM would spin through steps, on cores that the copy needs.
                busy[0].wait_released(_IDLE_WAIT)

    def _start_stores(self) -> None:
        due, self._due = self._due, []
        for store in due:
            self._store(store)

    def _store(self, store: StoreJob) -> None:
        chain = self._chains.setdefault(store.request, [])
        if store.first > len(chain) or not self.manager.is_current([store.weights]):
            self._stores[store.number] = finished(0), []
            return
        chain[store.first :] = keys = self.manager.bind(store.hashes)
        ids = []
        for index, group in self._groups:
            assert group.block_tokens
            table: list[int | None] = [None] * (len(chain) * self.manager.block_tokens // group.block_tokens)
            for place, block_id in store.block_ids[index].items():
                table[place] = block_id
            ids.append(table)
        if self._events:
            self._events.expect(keys, store.descriptions)
        terms, keep = store.terms, store.terms.keep // self.manager.block_tokens
        with self._deletions.lock:
            if self._deletions.cover(terms.salt, since=self._deletions_followed):
                handle = finished(0)
            else:
                handle = self.manager.store(
                    chain.copy(), ids, ttl=terms.ttl, keep=keep, tenant=terms.salt, _local=terms.local
                )
        self._stores[store.number] = handle, keys
        if terms.retains:
            self._leases.ask(store.request, terms.retains, chain, handle)

    def results(self, ended: set[str]) -> Any:
        for request in ended:
            self._chains.pop(request, None)
            self._leases.ended(request)
        results, running = KVConnectorTransferResults(), []
        for load, handle in self._loads:
            if not handle.released():
                running.append((load, handle))
                continue
            if load.handoff and not handle.wait():
                # The tiers may have the full blocks, which are of use only where vLLM can keep the start of a load.
                running.append((replace(load, handoff=None), self._load(load) if self._keeps_prefix else finished(0)))
                continue
            self._stats_due = 0.0
            results.finished_recving.add(load.request)
            if not load.handoff and (arrived := handle.wait()) < len(load.keys):
                # Corrupt bytes may be NaNs, and some kernels read all of a page that is only partly written again.
                if self._keeps_prefix:
                    self._failed_blocks |= self._zero(load.block_ids, arrived)
                else:
                    self._zero(load.block_ids)
                    results.failed_recving.add(load.request)
        self._loads = running
        return results

    def _zero(self, block_ids: Mapping[int, Sequence[int | None]], first: int = 0) -> set[int]:
        zeroed = set()
        for index, group in self._groups:
            if blocks := [block for block in block_ids.get(index, ())[first:] if block is not None]:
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
        if self.rank:  # The figures are summed over the ranks, and all of them see the same store.
            self._stats |= dict.fromkeys(self._stats.keys() & _WHOLE_STORE, 0)
        return ConnectorStats.between(before, self._stats)

    def report(self) -> WorkerMetadata | None:
        released = [number for number, (handle, _) in self._stores.items() if handle.released()]
        events = self._events.take() if self._events else []
        for number in released:
            _, keys = self._stores.pop(number)
            if self._events:
                self._events.settle(keys)
        deletions = [(self.address, deletion) for deletion in self._deletions.entries[self._deletions_reported :]]
        self._deletions_reported += len(deletions)
        news = Counter(released), events, deletions, self.loans.ended()
        return WorkerMetadata(*news) if any(news) else None

    def close(self) -> None:
        LIVE.discard(self)
        if self._events:
            self._events.close()
        self.manager.close()
