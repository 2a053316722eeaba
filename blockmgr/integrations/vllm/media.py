"""Images, audio and video: names from their content, and that content for workers that must encode it again.

vLLM's hashes hold an item's identifier, which a client may choose: a uuid, or an image's EXIF id. vLLM trusts it while
the item is in its own caches. The tiers outlive those, and other servers' clients read them.
"""

from __future__ import annotations

from typing import Any

from cachetools import LRUCache
from torch.utils._pytree import keystr, tree_leaves_with_path
from vllm.v1.request import RequestStatus

from blockmgr.errors import ConfigError
from blockmgr.weights.fingerprint import tensors_name

_REMEMBERED = 1 << 17
"""More items than vLLM's encoder cache and prefix cache can hold."""


class MediaNames:
    """Owns the content that each recent identifier stood for. The scheduler's thread calls it."""

    def __init__(self, vllm_config: Any) -> None:
        self._encodes_here = vllm_config.ec_transfer_config is None
        self._seen: LRUCache[str, str | None] = LRUCache(_REMEMBERED)

    def of(self, feature: Any) -> str | None:
        """None if the model's input is not known, and so must not be cached."""
        name = self._content(feature)
        # Where one identifier has stood for two contents, vLLM may compute with either.
        if self._seen.get(feature.identifier, name) != name:
            name = None
        self._seen[feature.identifier] = name
        return name

    def distrust(self) -> None:
        self._seen.update(dict.fromkeys(self._seen))

    def _content(self, feature: Any) -> str | None:
        if feature.data is None or not self._encodes_here:
            return None
        parts = tree_leaves_with_path({key: feature.data[key].data for key in sorted(feature.data)})
        try:
            return tensors_name((keystr(path), part) for path, part in parts)
        except ConfigError:  # With --mm-processor-cache-type shm, the scheduler gets an address in place of tensors.
            return None


def resend_media(core: Any) -> None:
    """Let the workers encode the items of requests that start over.

    vLLM leaves out the data of items that a cache hit covers. Its first model runner is not sent a preempted request
    again, and would end the engine for want of that data.
    """
    if getattr(core.scheduler, "use_v2_model_runner", True):
        return
    items = [
        (name, index, feature)
        for name, request in core.scheduler.requests.items()
        if request.status != RequestStatus.WAITING
        for index, feature in enumerate(request.mm_features)
        if feature.data is not None and "address" not in feature.data  # An address in shared memory is never left out.
    ]
    if items:
        core.model_executor.collective_rpc(_restore_media, args=(items,))


def _restore_media(worker: Any, items: list[tuple[str, int, Any]]) -> None:
    for name, index, feature in items:
        state = worker.model_runner.requests.get(name)
        if state is not None and index < len(state.mm_features):
            state.mm_features[index] = feature
