"""SGLang's storage interface. Pages move straight between its host pools and the tiers."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn
from urllib.parse import quote

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult
from torch import Tensor

from blockmgr.cache.description import DescribedVersion, private_name
from blockmgr.cache.groups import Groups
from blockmgr.cache.keys import Keys
from blockmgr.cache.labels import UNKNOWN_TENANT
from blockmgr.cache.manager import BlockManager
from blockmgr.cache.tiers.disk.setups import holds_blocks
from blockmgr.errors import BlockmgrError, ConfigError, UnavailableError
from blockmgr.integrations.control import start_manager
from blockmgr.integrations.sglang import hooks, server
from blockmgr.integrations.sglang.claims import Claims
from blockmgr.integrations.sglang.events import PageEvents
from blockmgr.integrations.sglang.pages import Pages
from blockmgr.integrations.sglang.places import placed_groups
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.handle import TransferHandle

_log = logging.getLogger(__name__)

_KV: str = PoolName.KV.value


class BlockmgrStorage(HiCacheStorage):
    """The tier behind SGLang's host pool: a disk, other instances and a shared store.

    Each page that it returns is verified. It owns one manager for each host pool. SGLang's scheduler makes and clears
    it, and takes its events; its prefetch and backup threads make the other calls, at the same time.
    """

    # Each rank has tiers of its own, so it must store its pages even where another rank's are the same.
    requires_rank_local_backup = True

    def __init__(self, storage_config: Any, kwargs: Any = None) -> None:
        config = self._config = storage_config
        self._options = server.checked_options(config.extra_config)
        if config.should_split_heads or getattr(config, "unified_suffixes", None) is not None:
            raise ConfigError("BlockmgrStorage keeps pages by rank; leave out tp_lcm_size and the unified key scheme")
        # SGLang reads this after it has made the backend, and then uses the calls that need no copy.
        config.extra_config["interface_v1"] = 1
        hooks.install()
        self._settings, self._updates = server.settings(), hooks.weight_updates()
        if self._updates:
            self._weights: int | str = server.unshared("the weights were updated before the backend was attached")
        else:
            self._weights = server.starting_weights(self._options, config.model_name or "")
        self._options.pop("weight_version", None)
        self._slots: object = None
        self._holds_old_pages = False
        self._pages: dict[str, Pages] = {}
        self._placed: set[str] = set()  # The pools whose keys leave the TP and PP sizes out.
        self._managers: dict[str, BlockManager] = {}
        self._lock, self._pid = threading.Lock(), os.getpid()
        self.claims = Claims(self._options.get("ttl"))
        self._events = PageEvents("disk" if "disk_dir" in self._options else "host")
        self.publishes_kv_events = hasattr(HiCacheStorage, "take_kv_events") and server.takes_events(config)
        self.kv_event_shard = config.attn_cp_rank * config.tp_size + config.tp_rank
        self.kv_event_shard_count = config.attn_cp_size * config.tp_size

    def pending_kv_events(self) -> int:
        return self._events.pending()

    def take_kv_events(self) -> list[Any]:
        return self._events.take()

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._pages[_KV] = Pages(mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool is not getattr(self, "mem_pool_host", None):
            self._pages[str(host_pool_name)] = Pages(host_pool)
            # A pool that comes late needs its share of the budgets.
            self.close()

    def on_host_pools_registered(self) -> None:
        self._manager(_KV)

    @entry_point
    def _manager(self, pool: str) -> BlockManager:
        with self._lock:
            if not self._managers:
                for name in self._pages:
                    self._managers[name] = self._open(name)
                self._events.follow(self._managers[_KV] if self.publishes_kv_events else None)
            self._follow_updates()
            return self._managers[pool]

    def _follow_updates(self) -> None:
        # SGLang tells its storage of neither an update nor a flush. A flush gives the pool a new table of its slots.
        slots, updates = getattr(self.mem_pool_host, "slot_used", None), hooks.weight_updates()
        flushed, updated = slots is not self._slots, updates != self._updates
        self._slots, self._updates = slots, updates
        # Between an update and its flush, SGLang may still hand over pages of the old weights.
        if updated or (flushed and self._holds_old_pages):
            self._weights = private_name()
            for pool, manager in self._managers.items():
                manager.set_weight_version(self._identity(pool))
            self._holds_old_pages = updated  # Even if it flushed too, since that may have come first.

    def _open(self, pool: str) -> BlockManager:
        config, options = self._config, dict(self._options)
        # SGLang sized its pools for the model, so the budgets are shared as its own memory is.
        whole = sum(pages.nbytes for pages in self._pages.values())
        for budget in options.keys() & {"host_bytes", "disk_bytes"}:
            options[budget] = options[budget] * self._pages[pool].nbytes // whole
        if "disk_dir" in options:
            options["disk_dir"] = os.path.join(options["disk_dir"], f"{quote(pool, safe='')}-{server.replica(config)}")
        if pool != _KV or server.replica(config):  # One trace, of one cache.
            options.pop("trace", None)
        model, pages = f"{config.model_name} {pool}", self._pages[pool]
        rank = (config.pp_rank * config.attn_cp_size + config.attn_cp_rank) * config.tp_size + config.tp_rank
        ranks = config.pp_size * config.attn_cp_size * config.tp_size
        self._placed.discard(pool)
        groups = placed_groups(self.mem_pool_host, pages, config) if pool == _KV else None
        # Release 0.1 hashed the split into each key, and that cannot be undone.
        old = Groups(pages.groups), model, rank, ranks, self._identity(pool)
        if groups and "disk_dir" in options and holds_blocks(options["disk_dir"], *old):
            _log.warning("%r holds pages from blockmgr 0.1, so only servers with such pages share", options["disk_dir"])
        elif groups:
            self._placed.add(pool)
        manager, _ = start_manager(
            groups if groups and pool in self._placed else pages.groups,
            model=model,
            weight_version=self._identity(pool),
            rank=rank,
            world_size=ranks,
            events=self.publishes_kv_events and pool == _KV,
            **options,
        )
        return manager

    def _identity(self, pool: str) -> str:
        config = self._config
        sizes = [config.tp_size, config.pp_size, getattr(config, "dcp_size", 1), *server.partition(config)]
        split = "any" if pool in self._placed else sizes
        pages = self._pages[pool].format
        fields = {"weights": self._weights, **self._settings, "split": split, "page format": pages}
        return DescribedVersion(repr([self._weights, list(self._settings.values()), split, pages]), fields)

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        manager = self._manager(_KV)
        return manager.match(self._bind(manager, keys, extra_info)[-len(keys) :]) if keys else 0

    def _bind(self, manager: BlockManager, keys: Sequence[str], extra_info: Any) -> list[bytes]:
        """The request's keys from its start, as far as SGLang tells them, to the end of these."""
        hashes = [*(getattr(extra_info, "prefix_keys", None) or ()), *keys]
        chain = manager.bind(hashes)
        assert isinstance(chain, Keys)
        chain.tenant = UNKNOWN_TENANT  # A store names it.
        return chain

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: Tensor, extra_info: Any = None, pool: str = _KV
    ) -> list[bool]:
        manager = self._manager(pool)
        chain = self._bind(manager, keys, extra_info)
        own = chain[len(chain) - len(keys) :]
        with self._events.describing(own, keys, extra_info if pool == _KV else None):
            loaded = _moved(manager.load, own, self._pages[pool].ids(host_indices, len(keys)))
        return [index < loaded for index in range(len(keys))]

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: Tensor, extra_info: Any = None, pool: str = _KV
    ) -> list[bool]:
        manager = self._manager(pool)
        chain = self._bind(manager, keys, extra_info)
        own = chain[len(chain) - len(keys) :]
        chain = chain if pool == _KV else own  # The other pools need not have every page.
        before, pages = len(chain) - len(own), self._pages[pool].ids(host_indices, len(keys))
        done = [True] * len(keys)  # SGLang would log a page that must stay out as a failure.
        for run, terms in self.claims.stores(keys):
            ids = [[None] * (before + run.start) + each[run] for each in pages]
            with self._events.describing(own[run], keys[run], extra_info if pool == _KV else None):
                _moved(functools.partial(manager.store, **terms), chain[: before + run.stop], ids)
            done[run] = manager.contains(own[run])
        return done

    def batch_exists_v2(self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        held = self.batch_exists(keys, extra_info)
        hits, ends = {_KV: held}, set(range(1, held + 1))
        for transfer in pool_transfers or ():
            manager = self._manager(transfer.name)
            window = max(1, len(transfer.keys or ())) if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES else held
            run, possible = 0, set()
            chain = self._bind(manager, keys[:held], extra_info)
            for end, present in enumerate(manager.contains(chain[len(chain) - held :]), 1):
                run = run + 1 if present else 0
                if run >= min(window, end):
                    possible.add(end)
            hits[transfer.name] = max(possible, default=0)
            if transfer.hit_policy != getattr(PoolHitPolicy, "BLOCK_GROUPS", None):  # Those never limit the hit.
                ends &= possible
        return PoolTransferResult(max(ends, default=0), hits, sorted(ends))

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        load = functools.partial(self.batch_get_v1, extra_info=extra_info)
        return {each.name: load(each.keys or [], each.host_indices, pool=each.name) for each in transfers}

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        store = functools.partial(self.batch_set_v1, extra_info=extra_info)
        return {each.name: store(each.keys or [], each.host_indices, pool=each.name) for each in transfers}

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnavailableError(
            "BlockmgrStorage moves pages only within the host pool; use batch_get_v1 and batch_set_v1"
        )

    set = batch_get = batch_set = get

    def clear(self) -> None:
        with contextlib.ExitStack() as steps:  # One that fails does not hold up the others.
            for pool in self._pages:
                steps.callback(self._manager(pool).clear)

    @entry_point(closes=True)
    def close(self) -> None:
        with self._lock:
            self._events.follow(None)
            while self._managers:
                self._managers.popitem()[1].close()


def _moved(copy: Callable[..., TransferHandle[int]], keys: list[bytes], ids: object) -> int:
    """A copy that fails is a miss. An error would end SGLang's thread, and its requests would wait for good."""
    try:
        handle = copy(keys, ids)
        handle.wait_released()
        return handle.wait()
    except BlockmgrError as error:
        _log.warning("%d pages were not moved: %s", len(keys), error)
        return 0
