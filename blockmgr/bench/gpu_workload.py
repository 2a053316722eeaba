"""Blocks on a GPU and in pinned memory, for the suites that time copies between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from blockmgr import driver
from blockmgr.bench.shapes import Shape
from blockmgr.errors import IntegrityError, UnavailableError
from blockmgr.layouts import PhysicalLayout
from blockmgr.layouts.device import allocate, synchronize
from blockmgr.layouts.memory import allocate_host
from blockmgr.runtime.handle import TransferHandle
from blockmgr.transfer.engine import TransferEngine
from blockmgr.transfer.job import TransferResult


def pinned(nbytes: int, device: int) -> torch.Tensor:
    memory = allocate_host(nbytes, pinned=True, near=device)
    if memory.unlocked is not None:
        raise UnavailableError(f"host memory cannot be page-locked: {memory.unlocked}")
    return memory.tensor


class GpuWorkload:
    """Random blocks at random places in `scattered` [layer, outer, block, word] on the GPU, and in pinned `packed`."""

    def __init__(self, engine: TransferEngine, device: int, shape: Shape, count: int) -> None:
        self.engine, self.device, self.shape, self.nbytes = engine, device, shape, count * shape.block_bytes
        self.gpu = driver.active().gpu(device)
        self.idle = self.gpu.stream("benchmark")
        random, words = np.random.default_rng(0), shape.piece_bytes // 8
        self.ids: list[int] = random.permutation(2 * count)[:count].tolist()
        self.slots = list(range(count))
        self.scattered = allocate(2 * self.nbytes, device).view(torch.int64).view(shape.layers, 2, 2 * count, words)
        self.packed = pinned(self.nbytes, device).view(torch.int64).view(count, shape.layers, 2, words)
        self.index = torch.tensor(self.ids, device=self.scattered.device)
        self.packed.copy_(torch.from_numpy(random.bit_generator.random_raw(self.packed.shape).view(np.int64)))
        self._truth = self.packed.to(self.scattered.device, copy=True)

        config, page = shape.config(2 * count), (-1, shape.heads, shape.head_dim)
        layers = self.scattered.view(config.dtype).unflatten(-1, page).unbind()
        self.kv = PhysicalLayout.builder(config).layer_separate("outer block page head dim").wrap(layers).build()
        blocks = self.packed.view(config.dtype).unflatten(-1, page)
        self.host = PhysicalLayout.builder(shape.config(count)).fully_contiguous().wrap(blocks).build()
        engine.warmup(self.kv, self.host)
        self.digests = engine.copy(self.host, self.slots, self.kv, self.ids).wait().digests

    def start(self, offload: bool, blocks: int | None = None, **options: Any) -> TransferHandle[TransferResult]:
        ends = [(self.host, self.slots[:blocks]), (self.kv, self.ids[:blocks])]
        options |= {"expect": self.digests[:blocks], "stream": int(self.idle.handle)}
        return self.engine.copy(*ends[offload], *ends[not offload], **options)

    def copy(self, offload: bool, blocks: int | None = None, **options: Any) -> None:
        if not self.start(offload, blocks, **options).wait().verified:
            raise IntegrityError("a copy that was timed as verified compared no digests")

    def wipe(self, offload: bool) -> None:
        """So that no contender passes on another's work."""
        (self.packed if offload else self.scattered).zero_()
        synchronize(self.device)

    def check(self) -> None:
        on_gpu = self.scattered[:, :, self.index].permute(2, 0, 1, 3)
        if not (torch.equal(on_gpu, self._truth) and torch.equal(self.packed.to(on_gpu.device), self._truth)):
            raise IntegrityError("a contender left other bytes than those that it was asked to move")

    def pieces(self, host: list[int], gpu: list[int], size: int, offload: bool) -> Callable[[], None]:
        """One cuMemcpyAsync for each, which is the call behind cudaMemcpyAsync."""
        cu, stream = self.gpu.driver.cu, self.idle.handle
        dsts, srcs = (list(map(cu.CUdeviceptr, side)) for side in ((host, gpu) if offload else (gpu, host)))

        def run() -> None:
            with self.gpu.current():
                for dst, src in zip(dsts, srcs, strict=True):
                    cu.cuMemcpyAsync(dst, src, size, stream)
            self.gpu.call("cuStreamSynchronize", stream)

        return run
