"""The trainer's side of vLLM's own weight-sync protocol. Importing this module registers it with vLLM's factory."""

from __future__ import annotations

import os
import secrets
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import Module
from vllm.distributed.weight_transfer.base import ModuleSource, TrainerInitInfo, TrainerWeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from blockmgr.errors import ConfigError
from blockmgr.registry.url import absolute
from blockmgr.weights import LocalShard, Publisher
from blockmgr.weights.state import StateDict, chunk_bounds, own_rows


@dataclass
class BlockmgrTrainerInitInfo(TrainerInitInfo):
    """What `WeightTransferTrainerFactory.trainer_init` takes to send weights through blockmgr.

    Its fields are the `registry`, this trainer's `rank`, the `model` name ("policy" by default), and `publisher`, a
    dict of further arguments of the Publisher.
    """

    backend: ClassVar[str] = "blockmgr"

    registry: str | os.PathLike[str]
    model: str = "policy"
    publisher: dict[str, Any] = field(default_factory=dict)


class WeightSender(TrainerWeightTransferEngine):
    """One trainer rank's end. It owns a Publisher, and the trainer's thread calls it."""

    init_info_cls = BlockmgrTrainerInitInfo

    def __init__(self, info: BlockmgrTrainerInitInfo, client: Any, source: Any) -> None:
        if source is None:
            raise ConfigError("blockmgr sends whole models; pass source=ModuleSource(model), or another WeightSource")
        if info.publisher.get("adapter"):
            raise ConfigError("vLLM's weight sync cannot load a LoRA; leave out adapter to merge it, or call refit")
        super().__init__(client=client, source=source, is_sender=info.is_sender)
        self._info, self._version = info, 0
        self._publisher = Publisher(info.registry, model=info.model, **info.publisher)

    @classmethod
    def trainer_init(cls, init_info: BlockmgrTrainerInitInfo, *, client: Any, source: Any = None) -> WeightSender:
        return cls(init_info, client, source)

    def send_weights(self) -> None:
        self._version += 1
        self._publisher.publish(_weights(self.source, self._info.rank), version=self._version)
        if self.is_sender:
            where = {"registry": absolute(self._info.registry), "model": self._info.model}
            ticket = {"ticket": secrets.token_hex(8)}
            self.client.init_weight_transfer_engine(where | ticket | {"version": self._version})
            self.client.start_weight_update()
            self.client.update_weights(ticket)
            self.client.finish_weight_update(str(self._version))

    def shutdown(self) -> None:
        self._publisher.close()


def _weights(source: Any, rank: int) -> StateDict | Module:
    if type(source) is ModuleSource:  # It would leave out buffers, and gather.
        module: Module = source._module
        return module
    ranks, is_old = range(dist.get_world_size() if dist.is_initialized() else 1), callable(source.metadata)  # To 0.32.
    described = {meta.name: meta for meta in (source.metadata() if is_old else source.metadata)}
    state = {
        name: LocalShard(torch.empty([0] * len(meta.shape), dtype=meta.dtype), [0] * len(meta.shape), meta.shape)
        for name, meta in described.items()
        if meta.shape  # A scalar has no empty part.
    }
    is_local = not is_old and source.implements_iter_local()
    for name, tensor in source if is_old else source.iter_local() if is_local else source.iter_full():
        meta = described[name]
        owners = [rank] if is_old and source.held_names() is not None else getattr(meta, "owners", None) or ranks
        if is_local and meta.placements:
            state[name] = LocalShard(tensor.detach().clone(), _offset(meta, owners.index(rank)), meta.shape)
        elif tensor is not None:
            state[name] = own_rows(tensor, owners.index(rank), len(owners))
    return state


def _offset(meta: Any, position: int) -> list[int]:
    offset, shape = [0] * len(meta.shape), list(meta.shape)
    for placement, at, size in zip(
        meta.placements, np.unravel_index(position, meta.mesh_shape), meta.mesh_shape, strict=True
    ):
        if (dim := getattr(placement, "dim", None)) is not None:
            start, end = chunk_bounds(shape[dim], int(at), size)
            offset[dim], shape[dim] = offset[dim] + start, end - start
    return offset


WeightTransferTrainerFactory.register_engine("blockmgr", WeightSender)
