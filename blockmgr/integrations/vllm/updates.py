"""Noticing that the weights have changed, which vLLM tells no connector.

A server's weights change in a call to its workers (`reload_weights`, a weight transfer engine, a worker extension), or
around a pause or a cache reset, and all of these pass through vLLM's engine core. A program that has the core in its
own process can also write them whenever the engine is idle. After any of these, and before the next step is scheduled,
the workers compare their weights with a snapshot. So a pause that changed nothing costs one digest, and keeps the name.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.request import RequestStatus

from blockmgr.cache.description import private_name
from blockmgr.integrations.vllm.media import resend_media
from blockmgr.integrations.vllm.scheduler import ConnectorScheduler
from blockmgr.integrations.vllm.worker import LIVE

_log = logging.getLogger(__name__)

# Calls to the workers that vLLM makes often, or while it serves, and that write no weights.
_HARMLESS_CALLS = (
    *("has_incomplete_weight_update", "release_late_interaction_query_cache", "compute_weight_checksums"),
    *("init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
)
_QUEUED = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


def calling_core() -> Any:
    """The engine core that is shaking hands with its connector, which it gives no reference to itself."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), EngineCore):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


class UpdateWatch:
    """Owns wrappers around the methods of one engine core, and runs on that core's thread."""

    def __init__(self, core: Any, connector: ConnectorScheduler, addresses: list[str]) -> None:
        self._core, self._connector, self._addresses = core, connector, addresses
        self._own_receiver = getattr(core.vllm_config.weight_transfer_config, "backend", None) == "blockmgr"
        self._in_doubt = self._just_refitted = self._was_paused = False
        parallel = core.vllm_config.parallel_config
        # Whether nobody else can have been given a way to write the weights without a call.
        self._sealed = isinstance(core, EngineCoreProc) and not (
            core.vllm_config.weight_transfer_config
            or parallel.worker_extension_cls
            or not parallel.worker_cls.startswith("vllm.")
        )
        self.pausing = False
        """Whether the reset that is under way is part of a pause or a sleep, and was not asked for by itself."""
        self._on_workers(_weights_changed)
        _wrap(core, "collective_rpc", self._collective_rpc)
        _wrap(core, "add_lora", self._add_lora)
        _wrap(core, "remove_lora", self._remove_lora)
        _wrap(core, "_reset_caches", self._reset_caches)
        _wrap(core, "_finish_pause", self._finish_pause)
        _wrap(core.scheduler, "reset_prefix_cache", self._reset_prefix_cache)
        _wrap(core.scheduler, "schedule", self._schedule)
        _wrap(core, "set_weight_version", self._set_weight_version)
        if not isinstance(core, EngineCoreProc):
            _wrap(core, "add_request", self._add_request)

    @property
    def holds_pause(self) -> bool:
        """Whether a pause must wait for loads. vLLM would take it for complete, and then fail to reset its cache."""
        scheduler = self._core.scheduler
        return scheduler.pause_state != PauseState.UNPAUSED and any(
            _is_loading(scheduler, request) for request in scheduler.requests.values()
        )

    def _collective_rpc(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        method = arguments["method"]
        own = method if self._own_receiver else None
        if own == "start_weight_update":
            # A partial update builds on the present name, which must still be true.
            if "weights" not in self._core.model_executor.sleeping_tags:
                self._check()
        elif own != "finish_weight_update" and method not in _HARMLESS_CALLS:
            self._in_doubt, self._sealed = True, False
        result = call()
        if own == "update_weights":  # It has named the weights.
            self._in_doubt = False
            self._end_old_kv()
        elif own == "finish_weight_update" and not self._in_doubt:
            self._on_workers(_weights_changed)  # Only now has vLLM derived a drafter's weights from the new ones.
            self._just_refitted = True
        return result

    def _set_weight_version(self, call: Callable[[], Any], _: object) -> Any:
        # `refit` ends with this call too, for weights that it has named.
        self._in_doubt, self._just_refitted = self._in_doubt or not self._just_refitted, False
        return call()

    def _add_request(self, call: Callable[[], Any], _: object) -> Any:
        self._in_doubt |= not self._core.scheduler.has_unfinished_requests()
        return call()

    def _add_lora(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        added, lora = call(), arguments["lora_request"]
        self._connector.isolate_adapter(lora, self._connector.name_adapter(lora)[0])
        return added

    def _remove_lora(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        removed = call()
        self._connector.adapters.unload(arguments["lora_id"])
        return removed

    def _reset_caches(self, call: Callable[[], Any], _: object) -> Any:
        self.pausing = True
        try:
            return call()
        finally:
            self.pausing = False

    def _reset_prefix_cache(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        self._in_doubt = True  # Also if vLLM refuses the reset: few callers look.
        if arguments.get("reset_running_requests"):
            _drop_loads(self._core.scheduler)
        if self._connector.handoffs.lends and all(self._on_workers(_revoke_loans)):
            self._connector.handoffs.revoked()
        done, core = call(), self._core
        # Where no write can follow unannounced, the next request need not wait for the digest.
        if done and self._sealed and not (self.pausing or core.is_sleeping()):
            self._check()
        return done

    def _finish_pause(self, call: Callable[[], Any], _: object) -> Any:
        self._in_doubt = self._was_paused = True
        return call()

    def _schedule(self, call: Callable[[], Any], _: object) -> Any:
        self._just_refitted = False
        # An empty step may come while the weights are unmapped, or not written yet. Paused requests do not count here.
        if (self._in_doubt or self._was_paused) and self._core.scheduler.has_unfinished_requests():
            if self._in_doubt:
                self._check()
            self._was_paused = False
        return call()

    def _check(self) -> None:
        self._connector.adapters.forget_in_memory()
        if any(self._on_workers(_weights_changed)):
            _log.warning(
                "the weights have changed and have no name, so their blocks are private to this engine; "
                "updates through blockmgr's refit keep sharing"
            )
            self._on_workers(_set_weights, private_name())
            self._end_old_kv()
        self._in_doubt = False

    def _end_old_kv(self) -> None:
        if not self._was_paused:  # Whoever pauses tells vLLM whether requests keep their KV.
            _recompute_requests(self._core.scheduler)
        self._connector.weights_replaced()
        resend_media(self._core)
        if self._core.scheduler.running:  # They may still need what the old weights encoded.
            self._connector.distrust_media()
        elif self._core.vllm_config.model_config.is_multimodal_model:
            self._core.reset_encoder_cache()

    def _on_workers(self, function: Callable[..., object], *args: object) -> list[object]:
        return list(self._core.model_executor.collective_rpc(function, args=(self._addresses, *args)))


def _recompute_requests(scheduler: Any) -> None:
    """Those that run or load start over, with the tokens that they have."""
    _drop_loads(scheduler)
    if scheduler.running:
        with contextlib.suppress(RuntimeError):  # It has preempted them, but cannot reset while a copy holds blocks.
            type(scheduler).reset_prefix_cache(scheduler, reset_running_requests=True)


def _drop_loads(scheduler: Any) -> None:
    """vLLM preempts only requests that run. Those that wait on what was loaded for them start over too."""
    for name, request in scheduler.requests.items():
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            scheduler.failed_recving_kv_req_ids.add(name)
        elif request.status not in _QUEUED or request.resumable or not request.num_computed_tokens:
            continue
        request.num_computed_tokens = 0
        if not _is_loading(scheduler, request):
            scheduler.kv_cache_manager.free(request)


def _is_loading(scheduler: Any, request: Any) -> bool:
    waits = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    return bool(waits) and request.request_id not in scheduler.finished_recving_kv_req_ids


def _weights_changed(worker: Any, addresses: list[str]) -> bool:
    [connector] = (each for each in LIVE if each.address in addresses and each.rank == worker.parallel_config.rank)
    return connector.weights_changed(worker)


def _revoke_loans(_: object, addresses: list[str]) -> bool:
    return all(connector.loans.revoke() for connector in LIVE if connector.address in addresses)


def _set_weights(_: object, addresses: list[str], name: str) -> None:
    for connector in LIVE:
        if connector.address in addresses:
            connector.set_weights(name)


def _wrap(owner: Any, name: str, around: Callable[[Callable[[], Any], dict[str, Any]], Any]) -> None:
    """Replace a method of one object. `around` gets the call, not yet made, and its arguments by name."""
    method = getattr(owner, name)
    names = list(inspect.signature(method).parameters)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(method, *args, **kwargs), dict(zip(names, args, strict=False)) | kwargs)

    setattr(owner, name, wrapper)
