"""Between the growing tensors of transformers and the manager's blocks."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from blockmgr.cache.manager import BlockManager
from blockmgr.errors import BlockmgrError, ClosedError
from blockmgr.layouts import LayoutConfig, PhysicalLayout
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.handle import TransferHandle

_log = logging.getLogger(__name__)

_BUFFER_BYTES = 64 << 20


class Pager:
    """A fixed buffer that blocks pass through, since transformers moves its tensors at every step.

    One thread at a time calls it, under its PrefixCache's lock.

    A row is a list of tensors [head, token, dim]: the keys and the values of each layer, which may all differ in shape.
    """

    def __init__(self, row: Sequence[Tensor], page_size: int) -> None:
        self._page = page_size
        self._copy: TransferHandle[int] | None = None
        block_bytes = page_size * sum(tensor[:, 0].nbytes for tensor in row)
        self._blocks = max(1, _BUFFER_BYTES // block_bytes)
        self._buffers = [tensor.new_zeros(tensor.shape[0], self._blocks * page_size, tensor.shape[2]) for tensor in row]
        alike: defaultdict[object, list[Tensor]] = defaultdict(list)
        for buffer in self._buffers:
            alike[buffer.shape, buffer.dtype, buffer.device].append(buffer)
        self.layouts = [self._wrap(buffers) for buffers in alike.values()]

    def _wrap(self, buffers: list[Tensor]) -> PhysicalLayout:
        heads, _, dim = buffers[0].shape
        # With heads on the outer axis, a head's page is one run in the buffer and in the tiers alike.
        config = LayoutConfig(self._blocks, len(buffers), heads, self._page, dim, buffers[0].dtype)
        return PhysicalLayout.builder(config).layer_separate("outer block page head dim").wrap(buffers).build()

    def load(self, manager: BlockManager, keys: list[bytes], row: Sequence[Tensor]) -> int:
        """Fill the start of the row. Returns the number of tokens that arrived and verified."""
        self._settle()
        for first in range(0, len(keys), self._blocks):
            part = keys[first : first + self._blocks]
            arrived = self._run(manager.load, part, range(len(part)))
            start, count = first * self._page, arrived * self._page
            for tensor, buffer in zip(row, self._buffers, strict=True):
                tensor[:, start : start + count] = buffer[:, :count]
            if arrived < len(part):
                return start + count
        return len(keys) * self._page

    def store(self, manager: BlockManager, keys: list[bytes], row: Sequence[Tensor], **terms: Any) -> None:
        """Blocks that are held already get the `terms` too."""
        self._settle()
        store, held = partial(manager.store, **terms), [*manager.contains(keys), False].index(False)
        for first in range(held, len(keys), self._blocks) or [held]:
            blocks = min(self._blocks, len(keys) - first)
            start, count = first * self._page, blocks * self._page
            for tensor, buffer in zip(row, self._buffers, strict=True):
                buffer[:, :count] = tensor[:, start : start + count]
            ids = [None] * first + list(range(blocks))
            self._run(store, keys[: first + blocks], ids)

    def _run(self, copy: Callable[..., TransferHandle[int]], keys: list[bytes], ids: Sequence[int | None]) -> int:
        @entry_point
        def start() -> TransferHandle[int]:
            self._copy = copy(keys, [ids] * len(self.layouts))
            return self._copy

        try:
            handle = start()
            handle.wait_released()
            return handle.wait()
        except ClosedError:
            raise
        except BlockmgrError as error:
            _log.warning("%d blocks were not moved: %s", len(keys), error)
            return 0

    def _settle(self) -> None:
        """After Ctrl-C, the last call's copy may still be reading or writing the buffer."""
        if self._copy is not None:
            self._copy.wait_released()


def batch_of(cache: Any) -> list[Tensor]:
    """The tensors [row, head, token, dim] of a transformers cache."""
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
