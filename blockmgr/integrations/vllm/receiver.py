"""vLLM's weight-update interface, fed by a trainer's `Publisher`."""

from __future__ import annotations

import contextlib
import inspect
import logging
import secrets
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from torch import Tensor
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo

from blockmgr.errors import BlockmgrError, ConfigError, RefitError
from blockmgr.integrations.options import check_names
from blockmgr.integrations.vllm import tickets
from blockmgr.integrations.vllm.reload import rehearse, reloading
from blockmgr.integrations.vllm.worker import LIVE
from blockmgr.registry import Registry, exchange
from blockmgr.runtime.handle import seconds
from blockmgr.weights import Receiver

_log = logging.getLogger(__name__)

_COMMIT_SECONDS = 600.0  # For the slowest rank's loader, however short a wait for a version was asked for.


@dataclass
class Source(WeightTransferInitInfo):
    """What `init_info` may hold. With a `ticket`, the fetch starts at once, and is reported under that name."""

    registry: str = ""
    model: str = ""
    version: int | str | None = None
    partial: bool = False
    staging: Literal["host", "in_place"] = "host"
    timeout: float = 600
    ticket: str = ""


class WeightReceiver(WeightTransferEngine):
    """`init` can fetch and verify a version while the engine serves, and `update` installs all of it."""

    init_info_cls = Source
    update_info_cls = WeightTransferUpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._source = Source()
        self._receiver: Receiver | None = None
        self._fetch: _Fetch | None = None
        self._torn = False
        world = get_world_group()
        self._group = world.cpu_group if world.world_size > 1 else None
        # vLLM's executor stops reading its workers' replies at the first error, and is out of step with the others
        # from then on. All ranks fail alike here, so the last one speaks for them.
        parallel = self.parallel_config
        self._speaks = parallel.distributed_executor_backend != "mp" or not (parallel.rank + 1) % parallel.world_size

    def parse_init_info(self, init_dict: dict[str, Any]) -> dict[str, Any]:
        return init_dict

    def init_transfer_engine(self, init_info: dict[str, Any]) -> None:
        try:
            self._connect(_source(init_info))
        except Exception as error:
            if self._speaks:
                raise
            _log.error("cannot receive weights: %s", error)

    def _connect(self, source: Source) -> None:
        moved = any(getattr(source, name) != getattr(self._source, name) for name in ("registry", "model", "staging"))
        # Closing is how a fetch is ended. Whether it has ended by itself is not asked: ranks could differ on that.
        if self._receiver is None or moved or self._fetch is not None:
            self.shutdown()
            self._receiver = Receiver(
                source.registry,
                model=source.model,
                loader=self._load,
                staging=source.staging,
                group=self._group,
                timeout=max(source.timeout, _COMMIT_SECONDS),
            )
        self._source = source
        if source.ticket:
            self._fetch = _Fetch(self._receiver, source)

    def start_weight_update(self) -> None:
        """Nothing is touched before `update_weights`."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        try:
            self.receive_weights(update_info)
        except Exception as error:
            frame = inspect.currentframe()
            worker = frame and frame.f_back and frame.f_back.f_locals.get("self")
            if not self._speaks and hasattr(worker, "_weight_update_active"):
                _log.error("the weight update failed: %s", error)
                _end_session(worker)
            elif self._torn:
                raise RefitError(f"{tickets.TORN}: {error}") from error
            else:
                raise

    def receive_weights(self, update_info: dict[str, Any]) -> None:
        if self._receiver is None:
            raise ConfigError("call init_weight_transfer_engine first, with the registry and model of the Publisher")
        if update_info:
            raise ConfigError("update_info must be empty: the publication says what there is to load")
        if self._torn and self._source.partial:
            raise RefitError("a partial update cannot mend them; publish the whole model, and refit without partial")
        fetch, self._fetch = self._fetch, None
        if fetch is None:
            self._receiver.prepare(timeout=self._source.timeout, version=self._source.version)
        else:
            with contextlib.closing(fetch):
                fetch.wait()
        identity = self._receiver.commit().identity
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        self._torn = False
        for connector in LIVE:
            connector.set_weights(identity, partial=self._source.partial)

    def _load(self, published: Iterable[tuple[str, Tensor]]) -> None:
        model, quantized = self.model, self.model_config.quantization is not None
        required = [] if self._source.partial else [name for name, _ in model.named_parameters()]
        with reloading(model, self.model_config):
            # A stage of a pipeline, or a rank's share of the experts, may be the only one that a bad tensor is for.
            refusal = (rehearse(model, published, required=required, quantized=quantized) or "").encode()
            for each in [refusal] if self._group is None else exchange(refusal, self._group, timeout=_COMMIT_SECONDS):
                if each:
                    raise RefitError(each.decode())
            self._torn = True
            model.load_weights(iter(published))

    def finish_weight_update(self) -> None:
        """`update_weights` has left nothing to do."""

    def shutdown(self) -> None:
        with contextlib.ExitStack() as parts:
            for part in (self._fetch, self._receiver):
                if part is not None:
                    parts.callback(part.close)
            self._receiver = self._fetch = None


class _Fetch:
    """`prepare` on a thread, with an entry in the registry that says how it stands."""

    def __init__(self, receiver: Receiver, source: Source) -> None:
        self._name = tickets.prefix(source.ticket) + secrets.token_hex(8)
        self._ended: Future[object] = Future()
        self._registry = Registry(source.registry)
        self._registry.keep(self._name, tickets.encode(tickets.Progress()))
        # A daemon, so that a wait for a version cannot hold up the server's exit.
        threading.Thread(target=self._run, args=(receiver, source), name="blockmgr-refit", daemon=True).start()

    def _run(self, receiver: Receiver, source: Source) -> None:
        try:
            progress = tickets.Progress(receiver.prepare(timeout=source.timeout, version=source.version).version)
            self._ended.set_result(None)
        except Exception as error:
            progress = tickets.Progress(error=f"{type(error).__name__}: {error}")
            self._ended.set_exception(error)
        with contextlib.suppress(BlockmgrError):  # Whoever waits for the entry has a deadline.
            self._registry.keep(self._name, tickets.encode(progress))

    def wait(self) -> None:
        self._ended.result()

    def close(self) -> None:
        self._registry.close()


def _source(given: dict[str, Any]) -> Source:
    check_names(given, [field.name for field in fields(Source)], "init_info")
    source = Source(**given)
    if not source.registry or not source.model:
        raise ConfigError("init_info needs registry and model, the same as the trainer's Publisher was given")
    if source.staging not in ("host", "in_place"):
        raise ConfigError(f'staging is {source.staging!r:.80}; give "host" or "in_place"')
    if not isinstance(source.ticket, str) or not isinstance(source.partial, bool):
        raise ConfigError(
            f"ticket is {source.ticket!r:.80} and partial {source.partial!r:.80}; give text and a boolean"
        )
    seconds(source.timeout)
    return source


def _end_session(worker: Any) -> None:
    """As an error would have. vLLM has no public way."""
    if hasattr(worker, "_end_weight_update"):  # vLLM 0.35
        worker._end_weight_update(refresh=False)
    worker._weight_update_active = False
