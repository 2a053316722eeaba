"""NIXL's bindings and agents, with safe defaults for living inside another program."""

from __future__ import annotations

import contextlib
import importlib
import logging.config
import os
import threading
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from blockmgr.errors import UnavailableError
from blockmgr.runtime.forks import keep_in_child, on_fork

_SYSTEM_CONFIG = "/etc/nixl.cfg"

_locks: dict[str, threading.RLock] = {}
_bindings: Any = None
on_fork(_locks.clear)


@contextlib.contextmanager
def variable(name: str, value: str | None) -> Iterator[None]:
    """Set or hide an environment variable for a moment, where NIXL has no parameter that prevails over it."""

    def become(value: str | None) -> None:
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    with _locks.setdefault(name, threading.RLock()):
        before = os.environ.get(name)
        try:
            become(value)
            yield
        finally:
            become(before)


def bindings() -> Any:
    """NIXL's low-level module, imported on first use."""
    global _bindings
    if _bindings is None:
        with _locks.setdefault("import", threading.RLock()):
            _bindings = _bindings or _import_bindings()
    return _bindings


def c_library() -> str:
    """Where NIXL's C library belongs: beside the libnixl.so that its bindings loaded."""
    bindings()
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        folders = [line[line.index("/") : line.rindex("/") + 1] for line in maps if "/libnixl.so" in line]
    return "".join(folders[:1]) + "libnixl_capi.so"


def _import_bindings() -> Any:
    # UCX's EFA module crashes the process at exit wherever the system has its own libefa, unless EFA is really there.
    if not os.path.isdir("/sys/module/efa"):
        os.environ.setdefault("UCX_MODULES", "^efa")
    # UCX would take SIGHUP from the program, and answer it by printing debug lines for ever.
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")
    # Otherwise memory that was freed stays pinned for as long as UCX makes no progress.
    os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "1024")
    os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)
    # Importing NIXL calls dictConfig, which closes the program's log handlers and adds one that prints to stdout.
    configure, raise_exceptions = logging.config.dictConfig, logging.raiseExceptions
    importer = threading.get_ident()
    logging.config.dictConfig = lambda config: None if threading.get_ident() == importer else configure(config)
    try:
        return importlib.import_module("nixl")._bindings
    except ImportError as error:
        raise UnavailableError(f"NIXL cannot be imported ({error}); install it with `pip install nixl`") from error
    finally:
        logging.config.dictConfig, logging.raiseExceptions = configure, raise_exceptions


class Agent:
    """Owns a NIXL agent, `raw`, with one plugin, whose handle is `backend`. Any thread may use it.

    A forked child never frees it: that would empty the epoll sets that both share, and wait for threads that it lacks.
    """

    def __init__(self, plugin: str, params: Mapping[str, str] | None = None) -> None:
        self.name = agent_name()
        bindings()
        try:
            self.raw: Any = keep_in_child(_new_agent(self.name, serves_peers=plugin == "UCX"))
            if plugin not in self.raw.getAvailPlugins():
                raise LookupError("this build has no such plugin; install the `nixl` wheel from PyPI")
            self.backend: int = self.raw.createBackend(plugin, dict(params or {}))
        except Exception as error:  # NIXL's exception classes share no base of their own.
            self.close()
            raise UnavailableError(f"NIXL could not start its {plugin} backend: {error}") from error

    def close(self) -> None:
        """Drop the agent. No transfer may be in flight: NIXL frees what the hardware still uses."""
        self.raw = None


def _new_agent(name: str, *, serves_peers: bool) -> Any:
    nixl = bindings()
    config = nixl.nixlAgentConfig()
    # A passive peer needs the progress thread; with no delay that thread takes a whole core.
    config.useProgThread = serves_peers
    config.pthrDelay = 100_000
    config.useListenThread = False
    config.syncMode = nixl.NIXL_THREAD_SYNC_RW
    with starting_agent():
        return nixl.nixlAgent(name, config)


def agent_name() -> str:
    return f"blockmgr-{uuid.uuid4().hex}"


def starting_agent() -> contextlib.AbstractContextManager[None]:
    _avoid_an_unreadable_home()
    # It is meant for the engine's own agents. Each of ours, one a disk thread, would connect to etcd and leave a key.
    return variable("NIXL_ETCD_ENDPOINTS", None)


def _avoid_an_unreadable_home() -> None:
    """NIXL looks for its settings there, and gives up if it cannot look."""
    try:
        os.stat(os.path.expanduser("~/.nixl.cfg"))
    except FileNotFoundError:
        pass
    except OSError:
        os.environ.setdefault("NIXL_CONFIG_FILE", _SYSTEM_CONFIG if os.path.exists(_SYSTEM_CONFIG) else os.devnull)
