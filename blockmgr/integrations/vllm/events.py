"""The manager's events in vLLM's words, for the routers that listen to its KV events."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys

from blockmgr.cache.events import CacheEvent

_MEDIA = {"host": MEDIUM_CPU, "disk": MEDIUM_STORAGE}


def describe_blocks(request: Any, hashes: Sequence[bytes], first: int, size: int) -> list[Any]:
    """An event for each block from `first` on. Only the scheduler knows the tokens, and only a worker the medium."""
    lora = request.lora_request
    return [
        BlockStored(
            block_hashes=[maybe_convert_block_hash(hashes[place])],
            parent_block_hash=maybe_convert_block_hash(hashes[place - 1]) if place else None,
            token_ids=request.all_token_ids[start : start + size],
            block_size=size,
            lora_id=lora.adapter_id if lora else None,
            lora_name=lora.name if lora else None,
            medium=None,
            extra_keys=to_event_extra_keys([generate_block_hash_extra_keys(request, start, start + size, 0)[0]]),
        )
        for place, start in enumerate(range(first * size, len(hashes) * size, size), first)
    ]


class EventTranslator:
    """Owns each block's description for as long as a tier holds the block. The first worker's thread calls it."""

    def __init__(self, groups: Sequence[int]) -> None:
        # One of vLLM's groups may be several of ours, and the first speaks for it.
        self._groups = {groups.index(group): group for group in groups}
        self._described: dict[bytes, Any] = {}
        self._places: dict[bytes, set[tuple[str, int]]] = {}

    def expect(self, keys: Sequence[bytes], descriptions: Sequence[Any]) -> None:
        self._described.update(zip(keys, descriptions, strict=True))

    def settle(self, keys: Iterable[bytes]) -> None:
        """Forget those of a finished store's blocks that no tier took."""
        for key in keys:
            if key not in self._places:
                self._described.pop(key, None)

    def translate(self, events: Iterable[CacheEvent]) -> list[Any]:
        translated = []
        for event in events:
            if event.kind == "cleared":
                # vLLM's event for this would tell routers that the GPU's blocks are gone too.
                for key, places in list(self._places.items()):
                    translated += [self._removed(key, place) for place in list(places)]
            elif event.tier in _MEDIA and event.group in self._groups:
                place = _MEDIA[event.tier], self._groups[event.group]
                for key in event.keys:
                    if event.kind == "stored" and key in self._described:
                        self._places.setdefault(key, set()).add(place)
                        translated.append(stored := copy.copy(self._described[key]))
                        stored.medium, stored.group_idx = place
                    elif event.kind == "removed" and place in self._places.get(key, ()):
                        translated.append(self._removed(key, place))
        return translated

    def _removed(self, key: bytes, place: tuple[str, int]) -> Any:
        event = BlockRemoved(block_hashes=self._described[key].block_hashes, medium=place[0], group_idx=place[1])
        self._places[key].remove(place)
        if not self._places[key]:
            del self._places[key], self._described[key]
        return event
