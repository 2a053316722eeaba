"""The manager's events in vLLM's words, for the routers that listen to its KV events."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys

from blockmgr.cache.manager import BlockManager, internals_of
from blockmgr.integrations.events import Announcements
from blockmgr.integrations.vllm.journal import Entry, HashJournal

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
    """Owns the descriptions of the held blocks, and their journal. The first worker's thread calls it."""

    def __init__(self, manager: BlockManager, groups: Sequence[int]) -> None:
        # One of vLLM's groups may be several of ours, and the first speaks for it.
        self._manager, self._groups = manager, {groups.index(group): group for group in groups}
        self._blocks = Announcements(set(itertools.product(_MEDIA, self._groups)))
        self.settle = self._blocks.settle
        self._blocks.follow(manager.events())
        directory = internals_of(manager).disk_directory
        self._journal = None if directory is None else HashJournal(directory)
        if self._journal is not None:
            # vLLM's own offloading announces a block whose tokens it does not know in this form too.
            found = {
                key: BlockStored([own], parent, token_ids=[], block_size=0, lora_id=None, medium=None, lora_name=None)
                for key, own, parent in self._journal.read()
            }
            self._blocks.describe(found)
            self._blocks.settle(found)
            self._journal.write(_entries(self._blocks.described), anew=True)

    def expect(self, keys: Sequence[bytes], descriptions: Sequence[Any]) -> None:
        described = dict(zip(keys, descriptions, strict=True))
        new = {key: description for key, description in described.items() if key not in self._blocks.described}
        self._blocks.describe(described)
        if self._journal is not None and new:
            anew = self._journal.length + len(new) > 2 * len(self._blocks.described)
            self._journal.write(_entries(self._blocks.described if anew else new), anew=anew)

    def take(self) -> list[Any]:
        self._blocks.follow(self._manager.events())
        if self._journal is not None and self._journal.deleted:
            self._journal.write(_entries(self._blocks.described), anew=True)
        events = []
        for stored, description, tier, group in self._blocks.take():
            events.append(copy.copy(description) if stored else BlockRemoved(description.block_hashes, None))
            events[-1].medium, events[-1].group_idx = _MEDIA[tier], self._groups[group]
        return events

    def close(self) -> None:
        if self._journal is not None:
            self._blocks.follow(self._manager.events())
            self._journal.write(_entries(self._blocks.described), anew=True)
            self._journal.close()


def _entries(described: Mapping[bytes, Any]) -> list[Entry]:
    return [(key, event.block_hashes[0], event.parent_block_hash) for key, event in described.items()]
