"""Names for images, audio and video, from their content.

vLLM's hashes hold an item's identifier, which a client may choose: a uuid, or an image's EXIF id. vLLM trusts it while
the item is in its own caches. The tiers outlive those, and other servers' clients read them.
"""

from __future__ import annotations

from typing import Any

from cachetools import LRUCache
from torch.utils._pytree import keystr, tree_leaves_with_path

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
