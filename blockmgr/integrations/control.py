"""An engine's managers, and an operator's way into them: a directory in which each has a Unix socket."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blockmgr.cache.manager import BlockManager, internals_of
from blockmgr.errors import BlockmgrError, ConfigError
from blockmgr.runtime.rpc.sockets import remove_if_dead

_log = logging.getLogger(__name__)

# A rank that cannot start with all these tiers does without as few as it can.
_TIERS = (("disk_dir", "disk_bytes"), ("registry",), ("shared", "shared_bytes"), ("host_bytes",))


def start_manager(kv: Any, **options: Any) -> tuple[BlockManager, bool]:
    """A manager, and whether it lacks a tier. The model is loaded by now, and a cache is no reason to end it."""
    try:
        return open_manager(kv, **options), False
    except (BlockmgrError, OSError, MemoryError) as error:
        tiers = [names for names in _TIERS if names[0] in options]
        for count in range(1, len(tiers) + 1):
            for left_out in (sorted(itertools.chain(*some)) for some in itertools.combinations(tiers, count)):
                with contextlib.suppress(BlockmgrError, OSError, MemoryError):
                    manager = open_manager(kv, left_out, **options)
                    _log.warning("the cache starts without %s: %s", ", ".join(left_out), error)
                    return manager, True
        raise


def open_manager(kv: Any, left_out: Sequence[str] = (), *, control: str | None = None, **options: Any) -> BlockManager:
    with contextlib.ExitStack() as undo:
        options = {name: value for name, value in options.items() if name not in left_out}
        manager = undo.enter_context(BlockManager(kv, **options))
        internals_of(manager).left_out.extend(left_out)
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
