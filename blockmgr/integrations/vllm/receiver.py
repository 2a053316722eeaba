"""vLLM's weight-update interface, fed by a trainer's `Publisher`."""

from __future__ import annotations

import inspect
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, fields
from typing import Any

import torch
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo

from blockmgr.errors import ConfigError
from blockmgr.integrations.options import check_names
from blockmgr.integrations.vllm.reload import reload
from blockmgr.integrations.vllm.worker import LIVE
from blockmgr.weights import Receiver

_log = logging.getLogger(__name__)


@dataclass
class Source(WeightTransferInitInfo):
    registry: str = ""
    model: str = ""
    timeout: float = 60
    partial: bool = False


class WeightReceiver(WeightTransferEngine):
    """`start` fetches and verifies while the engine serves, and `update` installs the whole version."""

    init_info_cls = Source
    update_info_cls = WeightTransferUpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._source = Source()
        self._receiver: Receiver | None = None
        self._fetch: Future[Any] | None = None
        # vLLM's executor stops reading its workers' replies at the first error, and is out of step with the others
        # from then on. All ranks fail alike here, so the last one speaks for them.
        parallel = self.parallel_config
        self._speaks = parallel.distributed_executor_backend != "mp" or not (parallel.rank + 1) % parallel.world_size

    def parse_init_info(self, init_dict: dict[str, Any]) -> dict[str, Any]:
        return init_dict

    def init_transfer_engine(self, init_info: dict[str, Any]) -> None:
        try:
            self._connect(init_info)
        except Exception as error:
            if self._speaks:
                raise
            _log.error("cannot receive weights: %s", error)

    def _connect(self, given: dict[str, Any]) -> None:
        check_names(given, [field.name for field in fields(Source)], "init_info")
        source = Source(**given)
        if not source.registry or not source.model:
            raise ConfigError("init_info needs registry and model, the same as the trainer's Publisher was given")
        if (source.registry, source.model) != (self._source.registry, self._source.model):
            self.shutdown()
            world = get_world_group()
            self._receiver = Receiver(
                source.registry,
                model=source.model,
                loader=lambda tensors: reload(self.model, self.model_config, tensors, partial=self._source.partial),
                group=world.cpu_group if world.world_size > 1 else None,
                timeout=source.timeout,
            )
        self._source = source

    def start_weight_update(self) -> None:
        if self._receiver is not None:
            thread = ThreadPoolExecutor(1, "blockmgr-refit")
            self._fetch = thread.submit(self._receiver.prepare, self._source.timeout)
            thread.shutdown(wait=False)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        try:
            self.receive_weights(update_info)
        except Exception as error:
            frame = inspect.currentframe()
            worker = frame and frame.f_back and frame.f_back.f_locals.get("self")
            if self._speaks or not hasattr(worker, "_weight_update_active"):
                raise
            _log.error("the weight update failed: %s", error)
            _end_session(worker)

    def receive_weights(self, update_info: dict[str, Any]) -> None:
        fetch, self._fetch = self._fetch, None
        if self._receiver is None:
            raise ConfigError("call init_weight_transfer_engine first, with the registry and model of the Publisher")
        if update_info:
            raise ConfigError("update_info must be empty: the publication says what there is to load")
        if fetch is not None:
            fetch.result()
            identity = self._receiver.commit().identity
            if self.device.type != "cpu":
                torch.accelerator.synchronize()
            for connector in LIVE:
                connector.set_weights(identity, partial=self._source.partial)

    def finish_weight_update(self) -> None:
        if self._fetch is not None:
            self.receive_weights({})

    def shutdown(self) -> None:
        receiver, self._receiver, self._source, self._fetch = self._receiver, None, Source(), None
        if receiver is not None:
            receiver.close()


def _end_session(worker: Any) -> None:
    """As an error would have. vLLM has no public way."""
    if hasattr(worker, "_end_weight_update"):  # vLLM 0.35
        worker._end_weight_update(refresh=False)
    worker._weight_update_active = False
