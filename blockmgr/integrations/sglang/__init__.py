"""A HiCache storage backend and a weight loader for SGLang 0.5.21 to 1.0."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

from blockmgr.errors import BlockmgrError, ConfigError

if TYPE_CHECKING:
    from blockmgr.integrations.sglang.storage import BlockmgrStorage
    from blockmgr.integrations.sglang.weights import load_weights, refit

__all__ = ["BlockmgrStorage", "load_weights", "refit"]

_HOMES = {"BlockmgrStorage": "storage", "load_weights": "weights", "refit": "weights"}
_TOKENIZER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_HANDLERS = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


def _check_version() -> None:
    version = metadata.version("sglang")
    if not (0, 5, 21) <= tuple(map(int, re.findall(r"\d+", version)[:3])) < (1, 1):
        raise ConfigError(f"blockmgr supports SGLang 0.5.21 to 1.0.x, not {version}; install one of those")


def _register() -> None:
    """SGLang runs this as a plugin in each of its processes, whether or not the server uses blockmgr."""
    try:
        _check_version()
    except ConfigError:
        return  # Only a server that goes on to make the backend is stopped.
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def before_loading(scheduler: object) -> None:
        from blockmgr.integrations.sglang import server

        server.before_loading()

    def flush_first(update: Any, handlers: Any, recv_req: Any) -> Any:
        from blockmgr.integrations.sglang import weights

        return weights.flush_first(update, handlers, recv_req)

    def carry_fields(*args: Any, **kwargs: Any) -> None:
        from blockmgr.integrations.sglang import fields

        fields.carry(*args, **kwargs)

    HookRegistry.register(f"{_TOKENIZER}.generate_request", carry_fields, HookType.BEFORE)
    HookRegistry.register(f"{_HANDLERS}.update_weights_from_tensor", flush_first, HookType.AROUND)
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.init_model_worker", before_loading, HookType.BEFORE)
    HookRegistry.register(f"{_UPDATER}.update_weights_from_tensor", _report_refusal, HookType.AROUND)


def _report_refusal(update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An error from a weight loader would end the scheduler."""
    try:
        return update(*args, **kwargs)
    except BlockmgrError as error:
        return False, str(error)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has {', '.join(__all__)}")
        if name != "refit":
            _check_version()
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
