"""One of the remote suite's two processes. Each way of moving the blocks returns its seconds."""

from __future__ import annotations

import datetime
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from blockmgr.bench import namespaces
from blockmgr.bench.shapes import Shape
from blockmgr.bench.workload import Workload
from blockmgr.errors import IntegrityError
from blockmgr.layouts import PhysicalLayout
from blockmgr.transfer.backends.nixl import Agent, bindings
from blockmgr.transfer.engine import TransferEngine

_rank: RemoteRank | None = None


def start(index: int, namespace: str | None, tcp: bool, store: Path) -> None:
    global _rank
    device = "lo" if namespace is None else namespaces.DEVICE
    if namespace is not None:
        namespaces.enter(namespace)
    os.environ.update(UCX_NET_DEVICES=device, GLOO_SOCKET_IFNAME=device, UCX_TLS="tcp" if tcp else "all")
    dist.init_process_group("gloo", store.as_uri(), datetime.timedelta(seconds=120), world_size=2, rank=index)
    _rank = RemoteRank(index, device)


def call(method: str, *args: object) -> Any:
    return getattr(_rank, method)(*args)


class RemoteRank:
    """Rank 0 holds the blocks, and rank 1 receives them."""

    def __init__(self, index: int, device: str) -> None:
        self._index = index
        self._engine = TransferEngine(net_device=device)
        self._agent = Agent("UCX")
        self._nixl = bindings()
        self._job: Workload | None = None

    def prepare(self, shape: Shape, count: int, values: Tensor | None) -> tuple[bytes, bytes, dict[str, Any]]:
        raw, nixl = self._agent.raw, self._nixl
        self._forget()
        self._job = job = Workload(shape, count, values)
        if self._index:
            job.scattered.zero_()
        else:
            job.fill_host()
        spans = [(memory.data_ptr(), memory.nbytes, 0, "") for memory in (job.scattered, job.packed)]
        self._regions = nixl.nixlRegDList(nixl.DRAM_SEG, spans)
        raw.registerMem(self._regions, [])
        rows = (np.array(job.kv_ids)[:, None] + np.arange(2 * shape.layers) * job.scattered.shape[2]).ravel()
        pieces = np.zeros((len(rows), 3), np.uint64)
        pieces[:, 0], pieces[:, 1] = job.scattered.data_ptr() + rows * shape.piece_bytes, shape.piece_bytes
        self._lists = {"buffer": np.array([[job.packed.data_ptr(), job.nbytes, 0]], np.uint64), "pieces": pieces}
        self._pairs = list(zip(job.packed, (job.scattered[:, :, block] for block in job.kv_ids), strict=True))
        return self._engine.export(job.kv), raw.getLocalMD(), self._lists

    def meet(self, prepared: list[tuple[bytes, bytes, dict[str, Any]]]) -> None:
        """Raw NIXL's requests are built here, so that only their posting is timed."""
        raw, nixl = self._agent.raw, self._nixl
        blob, metadata, theirs = prepared[1 - self._index]
        self._remote = self._engine.attach(blob)
        self._peer = raw.loadRemoteMD(metadata).decode()
        operation = nixl.NIXL_READ if self._index else nixl.NIXL_WRITE
        self._requests = {
            way: raw.createXferReq(
                operation, *(nixl.nixlXferDList(nixl.DRAM_SEG, side[way]) for side in (self._lists, theirs)), self._peer
            )
            for way in theirs
        }

    def _forget(self) -> None:
        if self._job is not None:
            for request in self._requests.values():
                self._agent.raw.releaseXferReq(request)
            self._agent.raw.invalidateRemoteMD(self._peer)
            self._agent.raw.deregisterMem(self._regions, [])
            self._engine.peers.revoke(self._job.kv)

    @property
    def job(self) -> Workload:
        assert self._job is not None
        return self._job

    def read(self) -> float:
        return self._copy(self._remote, self.job.kv)

    def push(self) -> float:
        return self._copy(self.job.kv, self._remote)

    def _copy(self, src: PhysicalLayout, dst: PhysicalLayout) -> float:
        start = time.perf_counter()
        if not self._engine.copy(src, self.job.kv_ids, dst, self.job.kv_ids).wait().verified:
            raise IntegrityError("a copy that was timed as verified compared no digests")
        return time.perf_counter() - start

    def raw(self, way: str) -> float:
        raw, request, start = self._agent.raw, self._requests[way], time.perf_counter()
        status = raw.postXferReq(request, "")
        while status == self._nixl.NIXL_IN_PROG:
            time.sleep(0.001)  # UCX's own thread moves the bytes, and needs the core.
            status = raw.getXferStatus(request)
        return time.perf_counter() - start

    def gloo(self) -> float:
        dist.barrier()
        start = time.perf_counter()
        if self._index:
            dist.recv(self.job.packed, 0)
            for packed, block in self._pairs:
                block.copy_(packed)
        else:
            for packed, block in self._pairs:
                packed.copy_(block)
            dist.send(self.job.packed, 1)
        return time.perf_counter() - start

    def check_kv(self) -> None:
        self.job.check_kv()
        self.job.packed.zero_()

    def check_host(self) -> None:
        self.job.check_host()

    def close(self) -> None:
        self._forget()
        self._engine.close()
        dist.destroy_process_group()
        self._agent.close()
