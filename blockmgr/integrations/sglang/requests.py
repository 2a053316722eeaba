"""The way from a request's fields to the backend, which SGLang never shows a request.

Each hook goes around one of SGLang's methods, and does nothing for another backend. All but `_write` run on the
scheduler's thread.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from sglang.srt.mem_cache.hicache_storage import PoolName

from blockmgr.errors import ConfigError
from blockmgr.integrations.sglang import server
from blockmgr.integrations.sglang.claims import LOADED, UNCLAIMED, Claims, PageClaim
from blockmgr.integrations.sglang.fields import terms_of
from blockmgr.integrations.terms import RequestTerms

_Method = Callable[..., Any]


@dataclass
class _FollowedRequest:
    terms: RequestTerms
    claimed: int = 0  # Pages.


class _Handed(list[str]):
    """A write's hashes, which take their claims to the backup thread."""

    claims: dict[str, PageClaim]


_requests: WeakKeyDictionary[Any, _FollowedRequest] = WeakKeyDictionary()
_serving: list[Any] = []  # The request that SGLang is busy with, if any.


def install(imported: Callable[[str, str], Any]) -> None:
    tree = imported("mem_cache.unified_radix_cache", "UnifiedRadixCache")
    inserts = ["insert_req", "cache_unfinished_req"] if hasattr(tree, "insert_req") else ["checkpoint_into_tree"]
    for name in inserts:
        _wrap(tree, name, _serve)
    _wrap(tree, "insert", _insert)
    _wrap(tree, "prefetch_from_storage", _prefetch)
    _wrap(tree, "query_storage_hit_length", _query)
    _wrap(imported("managers.scheduler", "Scheduler"), "_prefetch_kvcache", _serve)
    decoder = imported("disaggregation.decode_hicache_mixin", "DecodeHiCachePreallocMixin")
    _wrap(decoder, "_build_decode_prefix_match", _match_for_decoder)
    offloader = imported("disaggregation.decode_kvcache_offload_manager", "DecodeKVCacheOffloadManager")
    _wrap(offloader, "_compute_prefix_hash", _hash_for_decoder)
    for controller in (
        imported("managers.cache_controller", "HiCacheController"),
        imported("mem_cache.hybrid_cache.hybrid_cache_controller", "HybridCacheController"),
    ):
        _wrap(controller, "write_storage", _hand_over)
        _wrap(controller, "_page_backup", _write)


def claims_of(controller: Any) -> Claims | None:
    claims = getattr(getattr(controller, "storage_backend", None), "claims", None)
    return claims if isinstance(claims, Claims) else None


def _wrap(owner: Any, name: str, hook: _Method) -> None:
    if owner is None:
        return
    if (original := vars(owner).get(name)) is None:
        raise ConfigError(
            f"this SGLang has no {owner.__name__}.{name}, so what a request asks of the cache would be lost; "
            "install SGLang 0.5.21 or 1.0.1"
        )
    if not hasattr(original, "hooked_by_blockmgr"):
        hooked = functools.wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs))
        vars(hooked)["hooked_by_blockmgr"] = True
        setattr(owner, name, hooked)


def _request(req: Any) -> _FollowedRequest:
    if req not in _requests:
        terms = terms_of(req)
        terms.local = req.lora_id is not None and server.has_random_id(req.lora_id)
        _requests[req] = _FollowedRequest(terms)
    return _requests[req]


def _serve(method: _Method, owner: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    _serving.append(req)
    try:
        return method(owner, req, *args, **kwargs)
    finally:
        _serving.pop()


def _insert(insert: _Method, tree: Any, params: Any) -> Any:
    """Pages enter the tree here, for each chunk of a prefill and at the end. They are handed over later."""
    result = insert(tree, params)
    if (claims := claims_of(tree.cache_controller)) is None or result.last_device_node is None:
        return result
    nodes, page = _path(tree, result.last_device_node), tree.page_size
    hashes = list(itertools.chain.from_iterable(nodes.values()))
    # A page can wait on the device until it is evicted, so a claim has to outlast a pool's worth of others.
    claims.age(2 * tree.token_to_kv_pool_allocator.size_full // page)
    # In buffer-only mode, pages from the storage are inserted too.
    claims.reset(hashes[result.prefix_len // page :], UNCLAIMED if _serving else LOADED)
    if _serving:
        request = _request(_serving[-1])
        # With a drafter, a page covers the token after it too.
        del hashes[max(request.terms.store - tree.tree_core.is_eagle, 0) // page :]
        if tree.buffer_pipeline is not None and request.terms.ttl is None and not request.terms.keep:
            # Here each page would be copied from the device again. A store of the last extends those before it.
            request.claimed = max(request.claimed, len(hashes) - 1)
        claims.add(hashes, request.terms, request.terms.keep // page, request.claimed)
        request.claimed = max(request.claimed, len(hashes))
        _offer_again(tree, {node: own for node, own in nodes.items() if claims.any_due(own)})
    return result


def _path(tree: Any, node: int) -> dict[int, list[str]]:
    """The hashes of each node from the root to this one, which is on the device."""
    path = []
    while (found := tree.tree_core.snapshot_buffer_backup(node, False)) is not None:
        path.append((node, found.hash_values))
        node = found.parent_node_id
    return dict(reversed(path))


def _offer_again(tree: Any, nodes: dict[int, list[str]]) -> None:
    """Those that SGLang has written already, and would not write again. The rest wait for its write policy."""
    if tree.buffer_pipeline is not None:
        for node, hashes in nodes.items():
            if _disbelieve(tree, hashes):
                tree.buffer_pipeline.enqueue_backup_intent(node)
    elif written := list(filter(tree.is_backuped, nodes)):
        # A node counts as backed up from the start of its copy, when its host pages still hold other bytes.
        copying = {node for _, _, published in tree.ongoing_write_through.values() for node in published}
        for node in itertools.filterfalse(copying.__contains__, written):
            tree.write_backup_storage(node)


def _disbelieve(tree: Any, hashes: list[str]) -> bool:
    """Make the buffer-only mode forget that it has written these pages. Returns whether it had."""
    beliefs = tree.storage_existence_cache
    if not hasattr(beliefs, "pool"):  # SGLang 0.5
        believed = any(beliefs.contains(PoolName.KV, each) for each in hashes)
        beliefs.invalidate_beyond(PoolName.KV, hashes, 0)
        return believed
    believed = any(map(beliefs.pool(PoolName.KV).contains, hashes))
    for pool in tree.host_pool_group.entry_map:
        beliefs.pool(pool).invalidate_beyond(hashes, 0)
    return believed


def _hash_for_decoder(hash_pages: _Method, offloader: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    """A decoder that offloads its output has no tree. It hands over pages as soon as it has hashed them."""
    hashes = hash_pages(offloader, req, *args, **kwargs)
    if (claims := claims_of(offloader.cache_controller)) is not None:
        claims.age(0)
        claims.reset(hashes, UNCLAIMED)
        if (terms := _request(req).terms).store >= req.seqlen:
            claims.add(hashes, terms, 0, 0)
    return hashes


def _hand_over(
    write: _Method,
    controller: Any,
    host_indices: Any,
    token_ids: Any,
    hash_value: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (claims := claims_of(controller)) is not None:
        hash_value = _Handed(hash_value or ())
        others = [key for pool in kwargs.get("extra_pools") or () for key in pool.keys or ()]
        hash_value.claims = claims.hand_over([*hash_value, *others])
    return write(controller, host_indices, token_ids, hash_value, *args, **kwargs)


def _write(back_up: _Method, controller: Any, operation: Any) -> Any:
    if (claims := claims_of(controller)) is None:
        return back_up(controller, operation)
    with claims.writing(getattr(operation.hash_value, "claims", {})):
        return back_up(controller, operation)


def _prefetch(prefetch: _Method, tree: Any, handle: Any, node: int, tokens: Any, *args: Any, **kwargs: Any) -> Any:
    if claims_of(tree.cache_controller) is not None:
        args = _whole_prefix(tree, node, *args)
        if _serving:
            tokens = tokens[: max(_request(_serving[-1]).terms.load - len(kwargs["matched_prefix_tokens"]), 0)]
    return prefetch(tree, handle, node, tokens, *args, **kwargs)


def _query(query: _Method, tree: Any, node: int, tokens: Any, *args: Any, **kwargs: Any) -> Any:
    if claims_of(tree.cache_controller) is not None:
        args = _whole_prefix(tree, node, *args)
    return query(tree, node, tokens, *args, **kwargs)


def _whole_prefix(tree: Any, node: int, last_hash: str | None, prefix: list[str], *rest: Any) -> tuple[Any, ...]:
    """SGLang leaves the last node out of a lookup's prefix, and the shared store is searched along all of it."""
    if last_hash and last_hash not in prefix[-1:]:
        prefix = [*prefix, *tree.tree_core.get_hash_values(node)]
    return last_hash, prefix, *rest


def _match_for_decoder(match: _Method, queue: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    """The prefiller is promised this hit, and a shorter one might lack its state, so it is all or nothing."""
    found = match(queue, req, *args, **kwargs)
    is_ours = found.l3_storage_hit_length and claims_of(queue.tree_cache.cache_controller) is not None
    if is_ours and found.decode_prefix_len > _request(req).terms.load:
        found.l3_storage_hit_length, found.last_host_node = 0, None
    return found
