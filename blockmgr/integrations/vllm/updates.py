"""Noticing that the weights have changed, which vLLM tells no connector.

A server's weights change in a call to its workers (`reload_weights`, a weight transfer engine, a worker extension), or
around a sleep or a cache reset, and all of these pass through vLLM's engine core. A program that has the core in its
own process can also write them whenever the engine is idle. After any of these, and before the next step is scheduled,
the workers compare their weights with a snapshot. So a pause that changed nothing costs one digest, and keeps the name.
"""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCore, EngineCoreProc

from blockmgr.integrations.vllm.scheduler import ConnectorScheduler
from blockmgr.integrations.vllm.worker import LIVE, ConnectorWorker

_log = logging.getLogger(__name__)

# Calls to the workers that vLLM makes often, or while it serves, and that write no weights.
_HARMLESS_CALLS = (
    *("has_incomplete_weight_update", "release_late_interaction_query_cache", "compute_weight_checksums"),
    *("init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
)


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
        self._in_doubt = False
        self.pausing = False
        """Whether the reset that is under way is part of a pause or a sleep, and was not asked for by itself."""
        self._on_workers(_weights_changed)
        _wrap(core, "collective_rpc", self._collective_rpc)
        _wrap(core, "add_lora", self._add_lora)
        _wrap(core, "remove_lora", self._remove_lora)
        _wrap(core, "_reset_caches", self._reset_caches)
        _wrap(core.scheduler, "reset_prefix_cache", self._reset_prefix_cache)
        _wrap(core.scheduler, "schedule", self._schedule)
        if not isinstance(core, EngineCoreProc):
            _wrap(core, "add_request", self._add_request)

    def _collective_rpc(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        method = arguments["method"]
        if method in _HARMLESS_CALLS or (self._own_receiver and method == "finish_weight_update"):
            return call()
        if self._own_receiver and method == "start_weight_update":
            # A partial update builds on the present name, which must still be true.
            if self._in_doubt and "weights" not in self._core.model_executor.sleeping_tags:
                self._check()
            return call()
        self._in_doubt = True
        result = call()
        if self._own_receiver and method == "update_weights":  # It has named the weights, and taken their snapshot.
            self._in_doubt = False
            self._end_old_kv()
        return result

    def _add_request(self, call: Callable[[], Any], _: object) -> Any:
        self._in_doubt |= not self._core.scheduler.has_unfinished_requests()
        return call()

    def _add_lora(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        added = call()
        self._connector.name_adapter(arguments["lora_request"])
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

    def _reset_prefix_cache(self, call: Callable[[], Any], _: object) -> Any:
        self._in_doubt = True  # Also if vLLM refuses the reset: few callers look.
        return call()

    def _schedule(self, call: Callable[[], Any], _: object) -> Any:
        # A paused engine may take an empty step while its weights are unmapped, or not loaded yet.
        if self._in_doubt and (self._core.scheduler.running or not self._core.is_sleeping()):
            self._check()
        return call()

    def _check(self) -> None:
        self._connector.adapters.forget_in_memory()
        if any(self._on_workers(_weights_changed)):
            _log.warning(
                "the weights have changed and have no name, so their blocks are private to this engine; "
                "updates through blockmgr's refit keep sharing"
            )
            self._on_workers(_forget_weights)
            self._end_old_kv()
        self._in_doubt = False

    def _end_old_kv(self) -> None:
        self._connector.weights_replaced()
        if self._core.vllm_config.model_config.is_multimodal_model and not self._core.scheduler.running:
            self._core.reset_encoder_cache()

    def _on_workers(self, function: Callable[[Any, list[str]], object]) -> list[object]:
        return list(self._core.model_executor.collective_rpc(function, args=(self._addresses,)))


def _weights_changed(worker: Any, addresses: list[str]) -> bool:
    return _connector_of(worker, addresses).weights_changed(worker.get_model())


def _forget_weights(worker: Any, addresses: list[str]) -> None:
    _connector_of(worker, addresses).forget_weights()


def _connector_of(worker: Any, addresses: list[str]) -> ConnectorWorker:
    [connector] = (each for each in LIVE if each.address in addresses and each.rank == worker.parallel_config.rank)
    return connector


def _wrap(owner: Any, name: str, around: Callable[[Callable[[], Any], dict[str, Any]], Any]) -> None:
    """Replace a method of one object. `around` gets the call, not yet made, and its arguments by name."""
    method = getattr(owner, name)
    names = list(inspect.signature(method).parameters)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(method, *args, **kwargs), dict(zip(names, args, strict=False)) | kwargs)

    setattr(owner, name, wrapper)
