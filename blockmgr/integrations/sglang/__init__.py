"""A HiCache storage backend for SGLang 0.5.21 to 1.0."""

from __future__ import annotations

import re
from importlib import metadata
from typing import TYPE_CHECKING

from blockmgr.errors import ConfigError

if TYPE_CHECKING:
    from blockmgr.integrations.sglang.storage import BlockmgrStorage

__all__ = ["BlockmgrStorage"]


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

    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.init_model_worker", before_loading, HookType.BEFORE)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "BlockmgrStorage":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has BlockmgrStorage")
        _check_version()
        from blockmgr.integrations.sglang.storage import BlockmgrStorage

        return BlockmgrStorage
