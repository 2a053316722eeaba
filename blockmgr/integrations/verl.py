"""A checkpoint engine for verl. Importing this module registers it as the backend "blockmgr"."""

from __future__ import annotations

import asyncio
import queue
import secrets
from collections.abc import AsyncIterator, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.device import get_device_name, get_torch_device
from verl.workers.rollout.utils import ensure_async_iterator

from blockmgr.errors import ConfigError, RefitError
from blockmgr.integrations.options import check_names
from blockmgr.runtime.handle import seconds
from blockmgr.weights import Publisher, Receiver
from blockmgr.weights.state import own_rows

__all__: list[str] = []


class BlockmgrCheckpointEngine(CheckpointEngine):
    """One actor's or rollout worker's end. It owns a Publisher or a Receiver, and verl calls it on the worker's loop.

    verl gathers every tensor on every actor. Each keeps only its own rows, so all of them serve the rollout workers.
    """

    def __init__(
        self, bucket_size: int, is_master: bool = False, *, registry: str = "", timeout: float = 600, **unknown: Any
    ) -> None:
        check_names(unknown, ["registry", "timeout"], "engine_kwargs.blockmgr")
        if not registry:
            raise ConfigError("set checkpoint_engine.engine_kwargs.blockmgr.registry to a folder or a redis:// URL")
        self._registry, self._timeout = registry, seconds(timeout)
        self._own_name = f"verl-{secrets.token_hex(8)}"
        self._publisher: Publisher | None = None
        self._receiver: Receiver | None = None

    def prepare(self) -> dict[str, Any]:
        return {"name": self._own_name}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        # verl's step may be absent or repeat, and a worker that has just joined must not take the round before.
        shared = {"model": metadata[0]["name"], "version": secrets.token_hex(8)}
        actors, rollouts = (
            {key: [value] * size for key, value in shared.items()} for size in (actor_wg_world_size, rollout_world_size)
        )
        return actors, rollouts

    def init_process_group(self, *, model: str, version: str) -> None:
        self._model, self._version = model, version

    def finalize(self) -> None:
        """Memory and connections are kept for the next round."""

    async def send_weights(self, weights: Iterable[tuple[str, Tensor]], global_steps: int | None = None) -> None:
        place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        state = {name: own_rows(tensor, *place) async for name, tensor in ensure_async_iterator(weights)}
        if self._publisher is None:
            self._publisher = Publisher(self._registry, model=self._model, staging="host", timeout=self._timeout)
        self._publisher.publish(state, version=self._version)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Tensor]]:
        if self._receiver is None:
            alone = dist.new_group([dist.get_rank()], use_local_synchronization=True) if dist.is_initialized() else None
            self._receiver = Receiver(
                self._registry,
                model=self._model,
                loader=self._hand_over,
                staging="in_place",
                group=alone,
                timeout=self._timeout,
            )
        # verl hands a tensor that is larger than its bucket to the server by CUDA IPC, which host memory lacks.
        device = get_device_name() if get_torch_device().is_available() else "cpu"
        # A thread reads, and hands the loop one tensor at a time, so that only a few are in memory.
        handed, taken = asyncio.Queue[tuple[str, Tensor] | None](), queue.Queue[bool]()
        self._round = asyncio.get_running_loop(), handed, taken
        update = asyncio.ensure_future(asyncio.to_thread(self._receiver.update, version=self._version))
        update.add_done_callback(lambda _: handed.put_nowait(None))
        try:
            while (pair := await handed.get()) is not None:
                yield pair[0], pair[1].to(device)
                taken.put(True)
        finally:
            taken.put(False)
        await update

    def _hand_over(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        loop, handed, taken = self._round
        for pair in tensors:
            loop.call_soon_threadsafe(handed.put_nowait, pair)
            try:
                if taken.get(timeout=self._timeout):
                    continue
            except queue.Empty:
                pass
            raise RefitError(f"verl's rollout worker stopped taking weights at {pair[0]!r}; see its log")


CheckpointEngineRegistry.register("blockmgr")(BlockmgrCheckpointEngine)
