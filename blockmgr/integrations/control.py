"""An operator's way into running servers: a directory in which each of their managers has a Unix socket."""

from __future__ import annotations

import contextlib
import os
import secrets
from pathlib import Path
from typing import Any

from blockmgr.cache.manager import BlockManager
from blockmgr.errors import ConfigError
from blockmgr.runtime.rpc.sockets import remove_if_dead


def open_manager(kv: Any, *, control: str | None = None, **options: Any) -> BlockManager:
    with contextlib.ExitStack() as undo:
        manager = undo.enter_context(BlockManager(kv, **options))
        if control is not None:
            manager.serve(os.path.join(control, f"blockmgr-{secrets.token_hex(8)}.sock"))
        undo.pop_all()
        return manager


def live_sockets(directory: str) -> list[Path]:
    """Those of killed servers are deleted."""
    try:
        for path in (found := [path for path in Path(directory).iterdir() if path.match("blockmgr-*.sock")]):
            remove_if_dead(str(path))
    except OSError as error:
        raise ConfigError(f"cannot use {directory!r}: {error.strerror}; give the servers' option control") from None
    return sorted(path for path in found if path.exists())
