"""The job that the host, disk and latency suites share: blocks scattered over an engine's per-layer tensors."""

from __future__ import annotations

import numpy as np
import torch

from blockmgr.bench.shapes import Shape
from blockmgr.errors import IntegrityError
from blockmgr.layouts import PhysicalLayout
from blockmgr.layouts.memory import allocate_host
from blockmgr.transfer.engine import TransferEngine


class Workload:
    """`count` blocks at random places in `kv`, and room for them side by side in `host`.

    They are random bytes, or `values` over and over.

    Peers reach the same memory, on the same huge pages, through `scattered` [layer, outer, block, word] and
    `packed` [block, layer, outer, word]. All layers share one allocation, which lets torch move a block in one call.
    """

    def __init__(self, shape: Shape, count: int, values: torch.Tensor | None = None) -> None:
        capacity, words = 2 * count, shape.piece_bytes // 8
        random = np.random.default_rng(0)
        self.nbytes = count * shape.block_bytes
        self.kv_ids: list[int] = random.permutation(capacity)[:count].tolist()
        self.slots = list(range(count))
        self.scattered = _words(2 * self.nbytes).view(shape.layers, 2, capacity, words)
        self.packed = _words(self.nbytes).view(count, shape.layers, 2, words)
        if values is None:
            truth = random.bit_generator.random_raw(self.packed.shape).view(np.int64)
        else:
            truth = np.resize(values.view(torch.int64).numpy(), self.packed.shape)
        self._truth = torch.from_numpy(truth)

        config = shape.config(capacity)
        page = (config.page_size, shape.heads, shape.head_dim)
        layers = self.scattered.view(config.dtype).unflatten(-1, page).unbind()
        self.kv = PhysicalLayout.builder(config).layer_separate("outer block page head dim").wrap(layers).build()
        blocks = self.packed.view(config.dtype).unflatten(-1, page)
        self.host = PhysicalLayout.builder(shape.config(count)).fully_contiguous().wrap(blocks).build()
        self.fill_kv()

    def fill_kv(self) -> None:
        for block, truth in zip(self.kv_ids, self._truth, strict=True):
            self.scattered[:, :, block] = truth

    def fill_host(self) -> None:
        self.packed.copy_(self._truth)

    def check_kv(self) -> None:
        """Compare, then wipe, so that the next contender cannot pass on this one's work."""
        pairs = zip(self.kv_ids, self._truth, strict=True)
        _require(all(torch.equal(self.scattered[:, :, block], truth) for block, truth in pairs))
        self.scattered.zero_()

    def check_host(self) -> None:
        _require(torch.equal(self.packed, self._truth))
        self.packed.zero_()


class VerifiedCopy:
    """A copy that counts only if its digests were compared. The first call learns them; later ones expect them."""

    def __init__(
        self, engine: TransferEngine, src: PhysicalLayout, src_ids: list[int], dst: PhysicalLayout, dst_ids: list[int]
    ) -> None:
        self._copy = engine.copy
        self._move = (src, src_ids, dst, dst_ids)
        self._digests = engine.copy(*self._move).wait().digests

    def __call__(self) -> None:
        if not self._copy(*self._move, expect=self._digests).wait().verified:
            raise IntegrityError("a copy that was timed as verified compared no digests")


def _words(nbytes: int) -> torch.Tensor:
    # Zeroing touches every page, so that no contender pays for the page faults.
    return allocate_host(nbytes).tensor.view(torch.int64).zero_()


def _require(correct: bool) -> None:
    if not correct:
        raise IntegrityError("a contender left other bytes than those that it was asked to move")
