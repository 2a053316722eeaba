"""The connector's half in vLLM's scheduler: it finds hits, orders stores and keeps their blocks."""

from __future__ import annotations

import hashlib
import itertools
import logging
import os
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

from blockmgr.cache.deletions import Deletion
from blockmgr.cache.description import is_private
from blockmgr.cache.keys import tenant_of
from blockmgr.cache.scheduler.client import CacheClient
from blockmgr.cache.simulation.recorder import TraceRecorder
from blockmgr.errors import PeerError
from blockmgr.integrations.terms import RequestTerms, read_terms
from blockmgr.integrations.vllm.checkpoints import AdapterNames
from blockmgr.integrations.vllm.events import describe_blocks
from blockmgr.integrations.vllm.groups import group_rules
from blockmgr.integrations.vllm.handoff import Cause, HandOffs
from blockmgr.integrations.vllm.media import MediaNames
from blockmgr.integrations.vllm.metadata import LoadJob, StepMetadata, StoreJob, WorkerMetadata

_log = logging.getLogger(__name__)

# Bound like a block's hash, it gives a key that names the weights.
_WEIGHTS = b"weights"
# Before 0.36, vLLM asks again after a failed load, which finds the good prefix. A tier that keeps failing must not hold
# the request there.
_LOAD_ATTEMPTS = 2
# vLLM preempts nobody while a store is about to free blocks. One that is this old may be stuck.
_HOLD_SECONDS = 2.0


@dataclass
class _Lookup:
    """The keys for a request's tokens from `start` to `end`, and how many of them are pinned, once the ranks say."""

    start: int
    end: int
    keys: list[bytes]
    after: list[bytes]
    hit: int | None = None


@dataclass
class _RequestState:
    """What the scheduler's thread knows of one request."""

    request: Any
    terms: RequestTerms
    adapter: str | None
    """None if the request cannot be cached."""
    media: list[tuple[int, str | None]] = field(default_factory=list)
    """Where each item starts, and its name. Nothing from the start of a nameless one on can be cached."""
    weights: bytes = b""
    lookup: _Lookup | None = None
    zeroed: dict[int, list[int]] = field(default_factory=dict)
    loads: int = 0
    hashes_sent: int = 0
    tokens_offered: int = 0


@dataclass
class _PendingStore:
    """Blocks that vLLM may not reuse until so many workers have copied them."""

    blocks: list[Any]
    workers: int
    since: float = field(default_factory=time.monotonic)


class ConnectorScheduler:
    """Owns the client that asks the workers for hits, and references to the blocks that are being stored.

    vLLM's scheduler thread calls it. It waits for no peer and no copy.
    """

    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, addresses: list[str], kv_manager: Any, handoffs: HandOffs
    ) -> None:
        self.handoffs = handoffs
        self._rules = group_rules(vllm_config, kv_cache_config)
        self._alignment, self._hash_tokens = resolve_kv_cache_block_sizes(kv_cache_config, vllm_config)
        # A drafter's KV at a position depends on the tokens after it. The hashes of vLLM 0.33 cover those; ours must.
        self._lookahead: int = vllm_config.num_prefill_lookahead_tokens
        self._unhashed = (
            0 if getattr(vllm_config, "num_hash_lookahead_tokens", 0) >= self._lookahead else self._lookahead
        )
        self._role = vllm_config.kv_transfer_config
        self._describes = bool(vllm_config.kv_events_config and vllm_config.kv_events_config.enable_kv_cache_events)
        self._kv_manager, self._pool = kv_manager, kv_manager.block_pool
        self._workers = len(addresses)
        self._client = CacheClient(addresses)
        self._key_tokens: int = self._client.block_tokens
        self._weights = self._client.bind([_WEIGHTS])[0]
        self.adapters, self._media = AdapterNames(), MediaNames(vllm_config)
        self._tracked: dict[str, _RequestState] = {}
        self._pending_stores: dict[int, _PendingStore] = {}
        self._numbers = itertools.count()
        self._metadata = StepMetadata()
        self.events: list[Any] = []
        options = self._role.kv_connector_extra_config
        self._has_store = options.get("shared") is not None
        self._recorder = TraceRecorder(options["trace"]) if options.get("trace") else None
        self._deletions: Counter[str] = Counter()
        self._deleted_at: dict[int | None, float] = {}  # By tenant, or None for all.
        self._stepped = False

    @property
    def frees_blocks_soon(self) -> bool:
        newest = next(reversed(self._pending_stores.values()), None)
        return newest is not None and time.monotonic() - newest.since < _HOLD_SECONDS

    @property
    def has_work(self) -> bool:
        """The first step brings vLLM the tiers' figures and the events of the blocks that were found."""
        return not self._stepped or bool(self._pending_stores) or self.handoffs.has_work

    def match(self, request: Any, computed: int) -> int | None:
        """How many tokens after the first `computed` can be loaded, or None if vLLM must ask again in its next step."""
        if request.request_id not in self._tracked and not self._track(request):
            return None
        tracked = self._tracked[request.request_id]
        self.handoffs.make_room(request)
        wanted = tracked.loads < _LOAD_ATTEMPTS + request.num_preemptions
        wanted = wanted and not getattr(request, "skip_reading_external_kv", False)
        wanted = wanted and not getattr(request, "skip_reading_prefix_cache", False)
        # The last token is always run, for its logits.
        end = min(max(request.num_tokens - max(self._lookahead, 1), 0), self._nameable(tracked)) if wanted else 0
        end = min(end, computed + tracked.terms.load)
        end -= end % self._alignment
        lookup = tracked.lookup
        # A request that waits for room keeps its answer, and with it its place in the queue.
        if lookup is None or (lookup.start, lookup.end, tracked.weights) != (computed, end, self._weights):
            self._end_lookup(tracked)
            earlier = computed // self._key_tokens if self._has_store and computed < end else 0
            names = self._names(tracked, computed - earlier * self._key_tokens, end)
            keys = self._client.bind([_WEIGHTS, *names])
            if keys[0] != self._weights:
                self.weights_replaced()
                return None
            if self._client.deletions > self._deletions.total():  # This step's report says whose blocks must go.
                return None
            tracked.weights, tracked.tokens_offered, tracked.hashes_sent = self._weights, 0, 0
            lookup = tracked.lookup = _Lookup(computed, end, keys[1 + earlier :], list(keys[1 : 1 + earlier]))
        if wanted and (handed := self.handoffs.match(request, computed, self._cause(tracked))):
            return handed
        if lookup.hit is None:
            lookup.hit = self._hit(tracked, lookup)
        return None if lookup.hit is None else lookup.hit * self._key_tokens

    def _track(self, request: Any) -> bool:
        """Whether the hit that vLLM has just found in its own cache still stands."""
        adapter, replaced = self.name_adapter(request.lora_request)
        hints, session = getattr(request, "kv_hints", None), getattr(request, "session_id", None)
        terms = read_terms(request.cache_salt, request.kv_transfer_params, request.num_prompt_tokens, hints, session)
        terms.local = is_private(adapter)
        tracked = self._tracked[request.request_id] = _RequestState(request, terms, adapter)
        self._metadata.released_leases += tracked.terms.releases
        if self._deleted_at and self._is_deleted(tracked):
            self._isolate(tracked)
            return False
        if self._recorder is not None:
            end = min(request.num_prompt_tokens, self._nameable(tracked), tracked.terms.store)
            self._recorder.record(self._names(tracked, 0, end - end % self._key_tokens))
        return not replaced

    def _hit(self, tracked: _RequestState, lookup: _Lookup) -> int | None:
        name = tracked.request.request_id
        while lookup.keys and (hit := self._client.lookup(lookup.keys, pin=name, after=lookup.after)) != 0:
            sources = self._client.hit_tiers(name)
            runs = itertools.takewhile(lambda run: run[0] in tracked.terms.tiers, sources)
            if hit is None or len(allowed := list(runs)) == len(sources):
                return hit
            # With a window, the start of a hit need not be one.
            self._client.unpin(name)
            keys = min(sum(count for _, count in allowed), hit - 1)
            lookup.keys = lookup.keys[: keys - keys % max(self._alignment // self._key_tokens, 1)]
        return 0

    def hit_tokens(self, request: str, tokens: int) -> Counter[str]:
        """How many of the first so many tokens of a request's hit each tier gives."""
        if self.handoffs.is_loading(request):
            return Counter(peers=tokens)
        found: Counter[str] = Counter()
        for tier, keys in self._client.hit_tiers(request):
            found[tier] += min(keys * self._key_tokens, tokens - found.total())
        return +found

    def _end_lookup(self, tracked: _RequestState) -> None:
        lookup, tracked.lookup = tracked.lookup, None
        if lookup is not None and lookup.hit != 0:
            self._client.unpin(tracked.request.request_id)

    def name_adapter(self, lora: Any) -> tuple[str | None, bool]:
        """Its name, and whether it replaces another, whose blocks in vLLM's own cache are then evicted."""
        name, replaced = ("", False) if lora is None else self.adapters.of(lora)
        if replaced:
            self._forget_old_weights()
            self.isolate_adapter(lora, name)
        return name, replaced

    def isolate_adapter(self, lora: Any, name: str | None) -> None:
        """Requests that know this adapter under an earlier name will run on what the workers hold now."""
        for tracked in self._tracked.values():
            own = tracked.request.lora_request
            if own is not None and own.lora_int_id == lora.lora_int_id and tracked.adapter not in (None, name):
                self._isolate(tracked)

    def _nameable(self, tracked: _RequestState) -> int:
        """How many of a request's first tokens have KV whose causes are all known."""
        for feature in tracked.request.mm_features[len(tracked.media) :]:  # A streamed request gains more.
            tracked.media.append((feature.mm_position.offset, self._media.of(feature)))
        unknown = [max(offset - self._lookahead, 0) for offset, name in tracked.media if name is None]
        return 0 if tracked.adapter is None else min(unknown, default=sys.maxsize)

    def _cause(self, tracked: _RequestState) -> Cause:
        tokens = self._nameable(tracked)
        return Cause(tracked.weights, tracked.adapter, tracked.terms.tags, tuple(tracked.media), tokens)

    def weights_replaced(self) -> None:
        self._weights = self._client.bind([_WEIGHTS])[0]
        self._forget_old_weights()

    def distrust_media(self) -> None:
        """vLLM's encoder cache has outlived the weights, so the items that it may hold are not cached."""
        self._media.distrust()
        for tracked in self._tracked.values():
            tracked.media.clear()

    def _forget_old_weights(self) -> None:
        """vLLM keeps its own prefix cache across a weight update, and would serve it."""
        self._pool.evict_blocks(set(range(len(self._pool.blocks))))
        for tracked in self._tracked.values():
            if tracked.request.num_computed_tokens:  # It goes on over KV of the old weights.
                self._isolate(tracked)

    def _isolate(self, tracked: _RequestState) -> None:
        """Nothing more is cached for a request, and nobody finds its blocks in vLLM's own cache."""
        self._end_lookup(tracked)
        tracked.adapter, hashes = None, tracked.request.block_hashes
        hashes[:] = [os.urandom(len(own)) for own in hashes]
        # Later hashes follow from the last one, and the first from the salt.
        tracked.request.cache_salt = os.urandom(16).hex()

    def allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        tracked = self._tracked.get(request.request_id)
        if tracked is None or (lookup := tracked.lookup) is None:
            return
        any_tier = tracked.terms.tiers == RequestTerms.tiers
        if handed := self.handoffs.allocated(request, blocks, tokens, lookup.keys if any_tier else []):
            handed.after = lookup.after
            tracked.lookup, tracked.zeroed = None, dict(handed.zeroed_ids)
            self._metadata.loads.append(handed)
            return
        if not (keys := list(lookup.keys[: tokens // self._key_tokens])):
            self._end_lookup(tracked)
            return
        tracked.lookup = None  # The load lets go of the pin.
        tracked.loads += 1
        ids = {}
        for group, rule in self._rules.items():
            first, count = lookup.start // rule.block_tokens, tokens // rule.block_tokens
            ids[group] = [None if block.is_null else block.block_id for block in blocks.blocks[group][first:][:count]]
            if rule.window:  # Only a DFlash drafter has a block there.
                below = ids[group][: -max(-(-(rule.window - 1) // rule.block_tokens), 1)]
                tracked.zeroed[group] = [block for block in below if block is not None]
        self._metadata.loads.append(LoadJob(request.request_id, keys, ids, dict(tracked.zeroed), lookup.after))

    def build_metadata(self, step: Any) -> StepMetadata:
        if self._role.is_kv_producer:
            states = step.kv_connector_block_state.boundary_state_offloads
            for name, scheduled in step.num_scheduled_tokens.items():
                tracked = self._tracked.get(name)
                if tracked is None or tracked.weights != self._weights:
                    continue
                tokens = self._final_tokens(tracked, scheduled)
                if tokens > tracked.tokens_offered or name in states:
                    self._store(tracked, tokens, states.get(name, ()))
                if self.handoffs.is_due(tracked.request, scheduled):
                    self._metadata.loans += self.handoffs.lend(tracked.request, self._cause(tracked))
        self.handoffs.add_to(self._metadata)
        metadata, self._metadata = self._metadata, StepMetadata()
        metadata.idle, self._stepped = not step.total_num_scheduled_tokens, True
        metadata.deletions.update(self._deletions)
        return metadata

    def _final_tokens(self, tracked: _RequestState, scheduled: int) -> int:
        """How many tokens fill whole keys, and have KV that nothing will write again after this step."""
        request = tracked.request
        tokens: int = min(
            self._nameable(tracked),
            tracked.terms.store,
            # A drafter with several modules runs its last positions again.
            request.num_computed_tokens + scheduled - max(self._lookahead - 1, 0),
            # Tokens that are speculated, or not sampled yet, have no hash.
            len(request.block_hashes) * self._hash_tokens,
            request.num_tokens - self._lookahead,
        )
        return max(tokens - tokens % self._key_tokens, 0)

    def _store(self, tracked: _RequestState, tokens: int, states: Any) -> None:
        request = tracked.request
        tables = self._kv_manager.get_blocks(request.request_id).blocks
        ids: dict[int, dict[int, int]] = {group: {} for group in self._rules}
        for group, rule in self._rules.items():
            # A state is overwritten in place, so only the snapshots that vLLM hands over are what their place says.
            if not rule.state:
                table, size = tables[group], rule.block_tokens
                places = range(tracked.tokens_offered // size, tokens // size)
                filled = ((place, table[place].block_id) for place in places if not table[place].is_null)
                ids[group] = {place: block for place, block in filled if block not in tracked.zeroed.get(group, ())}
        for group, block_id, boundary in states:
            if group in ids and boundary <= tokens and not boundary % self._rules[group].block_tokens:
                ids[group][boundary // self._rules[group].block_tokens - 1] = block_id
        tracked.tokens_offered = tokens
        blocks = [self._pool.blocks[block_id] for group in ids.values() for block_id in group.values()]
        if not blocks:
            return
        # A reference of our own keeps the blocks whether the request ends, is preempted or slides its window on.
        self._pool.touch(blocks)
        number = next(self._numbers)
        self._pending_stores[number] = _PendingStore(blocks, self._workers)
        first = min(tracked.hashes_sent, tokens // self._key_tokens)
        hashes = self._names(tracked, first * self._key_tokens, tokens)
        tracked.hashes_sent = first + len(hashes)
        described = []
        if self._describes:
            described = describe_blocks(request, self._hashes(request, 0, tokens), first, self._key_tokens)
        self._metadata.stores.append(
            StoreJob(number, request.request_id, tracked.weights, first, hashes, ids, described, tracked.terms)
        )
        self._metadata.awaited |= self.handoffs.needs_stores(request, not self._role.is_kv_consumer)

    def _hashes(self, request: Any, start: int, end: int) -> list[bytes]:
        """vLLM's own hashes, which cover the salt, the adapter, media and prompt embeddings: one for each key."""
        step = self._key_tokens // self._hash_tokens
        return list(request.block_hashes[start // self._hash_tokens + step - 1 : end // self._hash_tokens : step])

    def _names(self, tracked: _RequestState, start: int, end: int) -> list[bytes]:
        """Each hash with what it leaves out: the content of the adapter and media, and a drafter's lookahead."""
        adapter = (tracked.adapter or "").encode() + tracked.terms.tags
        names = [own + adapter for own in self._hashes(tracked.request, start, end)]
        chained = b""
        firsts = [max((offset - self._lookahead - start) // self._key_tokens, 0) for offset, _ in tracked.media]
        for (_, content), (first, last) in zip(tracked.media, itertools.pairwise([*firsts, None]), strict=True):
            chained = hashlib.sha256(b"%b%a" % (chained, content)).digest()
            names[first:last] = [name + chained for name in names[first:last]]
        if self._unhashed:
            tokens, ends = tracked.request.all_token_ids, itertools.count(start + self._key_tokens, self._key_tokens)
            names = [b"%b%a" % (name, tokens[at : at + self._unhashed]) for name, at in zip(names, ends, strict=False)]
        return names

    def reported(self, report: WorkerMetadata) -> None:
        self.events += report.events
        if report.deletions:
            self._follow_deletions(report.deletions)
        self.handoffs.ended(report.loans_ended)
        for number, workers in report.released.items():
            held = self._pending_stores[number]
            held.workers -= workers
            if not held.workers:
                self._pool.free_blocks(reversed(self._pending_stores.pop(number).blocks))

    def _follow_deletions(self, deletions: list[tuple[str, Deletion]]) -> None:
        """vLLM's own cache does not say whose a block is, so all of it goes. The others' blocks are in the tiers."""
        for address, (tenant, began) in deletions:
            self._deletions[address] += 1
            self._deleted_at[tenant] = max(began, self._deleted_at.get(tenant, 0))
        self._pool.evict_blocks(set(range(len(self._pool.blocks))))
        tenants = {tenant for _, (tenant, _) in deletions}
        for tracked in self._tracked.values():
            runs = tracked.request.num_computed_tokens and not tenants.isdisjoint((None, tenant_of(tracked.terms.salt)))
            if runs or self._is_deleted(tracked):
                self._isolate(tracked)

    def _is_deleted(self, tracked: _RequestState) -> bool:
        """Whether the request came before its tenant's blocks were deleted."""
        began = max(self._deleted_at.get(tenant, 0) for tenant in (None, tenant_of(tracked.terms.salt)))
        return bool(tracked.request.arrival_time <= began)

    def finished(self, request: Any) -> None:
        if (tracked := self._tracked.pop(request.request_id, None)) is not None:
            self._end_lookup(tracked)

    def clear(self) -> None:
        try:
            self._client.clear(local=True)
        except PeerError as error:
            # An error would end the engine. What a restart may find again is right for its weights.
            _log.warning("the cache may not have recorded its reset: %s", error)

    def close(self) -> None:
        self._client.close()
        if self._recorder is not None:
            self._recorder.close()
