"""One of SGLang's host pools as layouts, with no copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache import hicache_storage
from torch import Tensor

from blockmgr.cache.groups import LayerGroup
from blockmgr.errors import BlockIdError, LayoutError
from blockmgr.layouts import LayoutConfig, PhysicalLayout


class Pages:
    """Views of one host pool, which SGLang owns. They never change, so any thread may use them.

    The pool says where the pieces of a page lie, which serves for every kind of pool and every host layout.
    """

    def __init__(self, pool: Any) -> None:
        # SGLang 0.5 has no such function, and each of its keys covers one page.
        self._span: int = getattr(hicache_storage, "l3_page_span", lambda pool: pool.page_size)(pool)
        self._name = f"{type(pool).__name__} with the layout {pool.layout}"
        count = pool.size // pool.page_size
        if hasattr(pool, "owned_storage_pages"):  # Its indices count the pages of all ranks.
            raise LayoutError("BlockmgrStorage cannot follow a striped pool; leave out --enable-kv-cache-sharding")
        try:
            first, second, last = (self._pieces(pool, page) for page in (0, min(1, count - 1), count - 1))
            buffers = getattr(pool, "get_hybrid_pool_buffer", lambda: [pool.kv_buffer])()
        except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
            raise self._refusal(str(error)) from error
        alike: defaultdict[int, list[Tensor]] = defaultdict(list)
        for (start, size), (following, _), (end, _) in zip(first, second, last, strict=True):
            stride = following - start
            if end != start + stride * (count - 1):
                raise self._refusal("its pages are not evenly spaced")
            alike[size].append(self._view(buffers, start, (count, size), stride))
        self.layouts = [
            PhysicalLayout.builder(LayoutConfig(count, len(views), 1, 1, size, torch.uint8))
            .layer_separate()
            .wrap(views)
            .build()
            for size, views in alike.items()
        ]
        self.groups = [LayerGroup(layout, dtype=pool.dtype) for layout in self.layouts]
        self.nbytes = sum(layout.config.nbytes for layout in self.layouts)
        self.format = [self._name, str(pool.dtype), getattr(pool, "storage_format_tag", None), self._span]

    def ids(self, host_indices: Tensor, count: int) -> list[list[int]]:
        """For each layout, the pages that these token slots make up."""
        starts = host_indices[:: self._span]
        if len(host_indices) != count * self._span or (starts % self._span).any():
            raise BlockIdError(f"{len(host_indices)} host indices are not {count} whole pages of {self._span} tokens")
        return [(starts // self._span).tolist()] * len(self.layouts)

    def _pieces(self, pool: Any, page: int) -> list[tuple[int, int]]:
        addresses, sizes = pool.get_page_buffer_meta(torch.arange(page * self._span, (page + 1) * self._span))
        return [piece for piece in zip(_flat(addresses), _flat(sizes), strict=True) if piece[1]]

    def _view(self, buffers: Sequence[Tensor], start: int, shape: tuple[int, int], stride: int) -> Tensor:
        for buffer in buffers:
            storage = buffer.untyped_storage()
            offset = start - storage.data_ptr()
            if 0 <= offset <= storage.nbytes() - stride * (shape[0] - 1) - shape[1]:
                return torch.empty(0, dtype=torch.uint8).set_(storage, offset, shape, (stride, 1))
        raise self._refusal("its pages lie outside its buffers")

    def _refusal(self, why: str) -> LayoutError:
        return LayoutError(f"cannot wrap a {self._name}: {why}; try --hicache-mem-layout page_first")


def _flat(values: Sequence[Any]) -> Iterator[int]:
    for value in values:
        yield from _flat(value) if isinstance(value, list | tuple) else (value,)
