"""One of the five processes of a warm refit. Each way to refit returns the TimeSpan that it took on this rank."""

from __future__ import annotations

import datetime
import logging
import os
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from blockmgr.errors import IntegrityError
from blockmgr.transfer.backends.nixl import Agent, bindings
from blockmgr.transfer.backends.ucx import service_of
from blockmgr.transfer.engine import TransferEngine
from blockmgr.weights import Publisher, Receiver
from blockmgr.weights.passes import allocate
from blockmgr.weights.receive import fetcher
from blockmgr.weights.state import Staging
from blockmgr.weights.table import HOST

TRAINERS, SERVERS = [0, 1], [2, 3, 4]

_rank: RefitRank | None = None


class TimeSpan(NamedTuple):
    """On the monotonic clock, which all processes share. `pause` is how long training or serving could not go on."""

    start: float
    end: float
    pause: float


class _Reads(logging.Handler):
    """When a receiver last read and verified, from the record that it logs as that ends."""

    last: TimeSpan

    def emit(self, record: logging.LogRecord) -> None:
        assert isinstance(record.args, dict)
        now = time.monotonic()
        self.last = TimeSpan(now - record.args["seconds"], now, 0.0)


def start(index: int, model: Path, directory: Path) -> int:
    global _rank
    os.environ.update(UCX_NET_DEVICES="lo", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)  # As torchrun does.
    store, size = (directory / "gloo").as_uri(), len(TRAINERS + SERVERS)
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), world_size=size, rank=index)
    _rank = RefitRank(index, model, directory)
    return sum(tensor.nbytes for tensor in _rank.full.values())


def call(method: str, *args: object) -> Any:
    return getattr(_rank, method)(*args)


def _tensor_parallel(name: str, tensor: Tensor) -> Shard | Replicate:
    return Replicate() if tensor.dim() == 1 else Shard(int("o_proj" in name or "down_proj" in name))


class RefitRank:
    def __init__(self, index: int, model: Path, directory: Path) -> None:
        self._index, self._trains, self._directory = index, index in TRAINERS, directory
        meshes = [DeviceMesh("cpu", ranks) for ranks in (TRAINERS, SERVERS)]
        self._mesh = meshes[not self._trains]
        self._fan_out = dist.new_group([TRAINERS[0], *SERVERS])
        self.full = load_file(model / "model.safetensors")
        self._state = {name: self._cut(name, tensor) for name, tensor in self.full.items()}
        self._scratch = torch.zeros(max(tensor.nbytes for tensor in self.full.values()), dtype=torch.uint8)
        self._engine, self._version = TransferEngine(), 0
        self._ends: dict[Staging, Any] = {}
        self._far: Any = None
        self._engines = ExitStack()
        self._reads = _Reads()
        fetcher.log.addHandler(self._reads)
        fetcher.log.setLevel(logging.DEBUG)

    def _cut(self, name: str, tensor: Tensor) -> Any:
        placement = Shard(0) if self._trains else _tensor_parallel(name, tensor)
        return distribute_tensor(tensor, self._mesh, [placement], src_data_rank=None).clone()

    def _end(self, staging: Staging) -> Any:
        if staging not in self._ends:
            url, engine = self._directory / "registry", self._engine
            self._ends[staging] = (
                Publisher(url, model=staging, staging=staging, engine=engine)
                if self._trains
                else Receiver(url, model=staging, tensors=self._state, engine=engine)
            )
        return self._ends[staging]

    def _far_end(self) -> Any:
        """With an engine that maps none of a peer's memory, so that NIXL carries every byte, as between machines."""
        if self._far is None:
            url, engine = self._directory / "registry", self._engines.enter_context(TransferEngine())
            service_of(engine.peers)._context.locality.can_share = lambda *_: False  # type: ignore[method-assign]
            self._far = self._engines.enter_context(
                Publisher(url, model="far", engine=engine)
                if self._trains
                else Receiver(url, model="far", tensors=self._state, engine=engine)
            )
        return self._far

    def _begin(self) -> float:
        dist.barrier()
        return time.monotonic()

    def wipe(self) -> None:
        if not self._trains:
            for tensor in self._state.values():
                tensor.to_local().zero_()

    def check(self) -> None:
        for name, tensor in self._state.items():
            if not torch.equal(tensor.to_local(), self._cut(name, self.full[name]).to_local()):
                raise IntegrityError(f"rank {self._index} does not hold the trainer's {name}")

    def refit(self, staging: Staging) -> TimeSpan:
        end, self._version = self._end(staging), self._version + 1
        start = paused = self._begin()
        if self._trains:
            end.publish(self._state, version=self._version)
            if staging == "in_place":
                end.wait_for_readers(at_least=len(SERVERS))
        else:
            end.prepare()
            paused = time.monotonic()
            self._check_update(end.commit())
        return TimeSpan(start, now := time.monotonic(), now - paused)

    def transfer(self, staging: Staging | None, whole: bool) -> TimeSpan | None:
        """Reading and verifying a version that is ready. The `whole` of prepare also borrows it and agrees on it."""
        end, self._version = self._far_end() if staging is None else self._end(staging), self._version + 1
        if self._trains:
            end.publish(self._state, version=self._version).ready.wait()
        start = self._begin()
        if self._trains:
            return None
        end.prepare()
        span = TimeSpan(start, time.monotonic(), 0.0) if whole else self._reads.last
        self._check_update(end.commit())
        return span

    def _check_update(self, update: Any) -> None:
        if (update.verified, update.origin) != (True, "trainer"):
            raise IntegrityError(f"a refit that was timed as a verified transfer was {update}")

    def broadcast(self) -> TimeSpan:
        start = self._begin()
        for name, tensor in self._state.items():
            if self._trains:
                full = tensor.full_tensor()
            else:
                full = self._scratch[: self.full[name].nbytes].view(tensor.dtype).view(tensor.shape)
            if self._index not in TRAINERS[1:]:
                dist.broadcast(full, TRAINERS[0], self._fan_out)
            if not self._trains:
                placement = tensor.placements[0]
                mine = (
                    full.chunk(len(SERVERS), placement.dim)[SERVERS.index(self._index)]
                    if isinstance(placement, Shard)
                    else full
                )
                tensor.to_local().copy_(mine)
        return TimeSpan(start, now := time.monotonic(), now - start)

    def checkpoint(self) -> TimeSpan:
        path, group = self._directory / "checkpoint", self._mesh.get_group()
        if self._index == 0:
            shutil.rmtree(path, ignore_errors=True)
        start = self._begin()
        if self._trains:
            dcp.save(self._state, storage_writer=dcp.FileSystemWriter(path, sync_files=False), process_group=group)  # type: ignore[attr-defined]
        saved = time.monotonic()
        loading = self._begin()
        if not self._trains:
            dcp.load(self._state, checkpoint_id=path, process_group=group)  # type: ignore[attr-defined]
        return TimeSpan(start, now := time.monotonic(), saved - start if self._trains else now - loading)

    def expose(self, nbytes: int) -> tuple[bytes, int]:
        nixl, self._agent = bindings(), Agent("UCX")
        self._buffer = allocate(nbytes, HOST).fill_(int(self._trains))
        self._agent.raw.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(self._buffer.data_ptr(), nbytes, 0, "")]), [])
        return self._agent.raw.getLocalMD(), self._buffer.data_ptr()

    def meet(self, metadata: bytes, address: int) -> None:
        nixl, raw = bindings(), self._agent.raw
        ours, theirs = (
            nixl.nixlXferDList(nixl.DRAM_SEG, np.array([[at, self._buffer.nbytes, 0]], np.uint64))
            for at in (self._buffer.data_ptr(), address)
        )
        self._request = raw.createXferReq(nixl.NIXL_READ, ours, theirs, raw.loadRemoteMD(metadata).decode())

    def raw(self) -> float:
        raw, start = self._agent.raw, time.perf_counter()
        status = raw.postXferReq(self._request, "")
        while status == bindings().NIXL_IN_PROG:
            time.sleep(0.0005)  # Polling harder takes a core from UCX's own thread.
            status = raw.getXferStatus(self._request)
        return time.perf_counter() - start

    def check_raw(self) -> None:
        if not self._buffer.all():
            raise IntegrityError("raw NIXL did not copy the buffer")

    def close(self) -> None:
        for end in self._ends.values():
            end.close()
        self._engines.close()
        self._engine.close()
        dist.destroy_process_group()
