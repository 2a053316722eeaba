"""A NIXL agent with the backends that work here, and safe defaults for living inside another program."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import logging.config
import os
import threading
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from blockmgr.errors import ConfigError, UnavailableError

BACKENDS = ("POSIX", "UCX", "GDS")

_SYSTEM_CONFIG = "/etc/nixl.cfg"

_loading = threading.Lock()
_bindings: Any = None
_changing: dict[str, threading.Lock] = {}
_agents: weakref.WeakSet[Agent] = weakref.WeakSet()


def keep_for_ever(thing: object) -> None:
    """Not even the interpreter's exit frees it: UCX's threads outlive that."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _leave_agents_to_the_parent() -> None:
    """A child that destroyed one would empty the epoll sets that both share, and wait for threads that it lacks."""
    global _loading
    _loading = threading.Lock()
    _changing.clear()
    for agent in _agents:
        keep_for_ever(agent.raw)


os.register_at_fork(after_in_child=_leave_agents_to_the_parent)


@contextlib.contextmanager
def variable(name: str, value: str | None) -> Iterator[None]:
    """Set or hide an environment variable for a moment, where NIXL has no parameter that prevails over it."""

    def become(value: str | None) -> None:
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    with _changing.setdefault(name, threading.Lock()):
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
        with _loading:
            _bindings = _bindings or _import_bindings()
    return _bindings


def _import_bindings() -> Any:
    # UCX's EFA module crashes the process at exit wherever the system has its own libefa, unless EFA is really there.
    if not os.path.isdir("/sys/module/efa"):
        os.environ.setdefault("UCX_MODULES", "^efa")
    # UCX would take SIGHUP from the program, and answer it by printing debug lines for ever.
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")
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
    """One NIXL agent.

    `raw` is NIXL's own `nixlAgent`, `backends` maps each backend that started to its handle, and `missing` says why
    each of the others did not. `params` gives a backend's start-up parameters. Naming a backend in `require` makes its
    absence an error.
    """

    def __init__(
        self,
        backends: Iterable[str] = BACKENDS,
        *,
        require: Iterable[str] = (),
        params: Mapping[str, Mapping[str, str]] | None = None,
        name: str | None = None,
    ) -> None:
        required = known_backends(require)
        wanted = known_backends([*backends, *required])
        self.name = name or f"blockmgr-{uuid.uuid4().hex}"
        self.backends: dict[str, int] = {}
        self.missing: dict[str, str] = {}
        self.raw: Any = None
        _agents.add(self)
        try:
            self.raw = _new_agent(self.name, serves_peers="UCX" in wanted)
        except UnavailableError as error:
            self.missing = dict.fromkeys(wanted, str(error))
        else:
            for backend in wanted:
                self._start(backend, (params or {}).get(backend, {}))
        if lacking := [f"{backend} ({self.missing[backend]})" for backend in required if backend in self.missing]:
            raise UnavailableError(f"required NIXL backends cannot run: {'; '.join(lacking)}")

    def _start(self, backend: str, params: Mapping[str, str]) -> None:
        if backend not in self.raw.getAvailPlugins():
            self.missing[backend] = f"this build of NIXL has no {backend} plugin; install the `nixl` wheel from PyPI"
            return
        try:
            self.backends[backend] = self.raw.createBackend(backend, dict(params))
        except Exception as error:  # NIXL's exception classes share no base of their own.
            self.missing[backend] = f"NIXL could not start its {backend} backend: {error}"

    def close(self) -> None:
        """Drop the agent. No transfer may be in flight: NIXL frees what the hardware still uses."""
        self.backends = {}
        self.raw = None


def known_backends(names: Iterable[str]) -> list[str]:
    """The names in NIXL's spelling, each once."""
    spelt = list(dict.fromkeys(str(name).upper() for name in ([names] if isinstance(names, str) else names)))
    if unknown := [name for name in spelt if name not in BACKENDS]:
        raise ConfigError(f"{unknown[0]!r} is not a backend; choose from {', '.join(BACKENDS)}")
    return spelt


def _new_agent(name: str, *, serves_peers: bool) -> Any:
    nixl = bindings()
    _avoid_an_unreadable_home()
    config = nixl.nixlAgentConfig()
    # A passive peer needs the progress thread; with no delay that thread takes a whole core.
    config.useProgThread = serves_peers
    config.pthrDelay = 100_000
    config.useListenThread = False
    config.syncMode = nixl.NIXL_THREAD_SYNC_RW
    # It is meant for the engine's own agents. Each of ours, one a disk thread, would connect to etcd and leave a key.
    with variable("NIXL_ETCD_ENDPOINTS", None):
        try:
            return nixl.nixlAgent(name, config)
        except Exception as error:  # NIXL's exception classes share no base of their own.
            raise UnavailableError(f"NIXL could not start an agent: {error}") from error


def _avoid_an_unreadable_home() -> None:
    """NIXL looks for its settings there, and gives up if it cannot look."""
    try:
        os.stat(os.path.expanduser("~/.nixl.cfg"))
    except FileNotFoundError:
        pass
    except OSError:
        os.environ.setdefault("NIXL_CONFIG_FILE", _SYSTEM_CONFIG if os.path.exists(_SYSTEM_CONFIG) else os.devnull)
