"""The servers that are compared. All run the same model with the same flags, and are asked the same prompt."""

from __future__ import annotations

import importlib.util
import itertools
import json
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from blockmgr.bench.harness import Contender
from blockmgr.bench.results import Role
from blockmgr.bench.suites.engines.server import Daemon, VllmServer, free_port
from blockmgr.errors import UnavailableError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 4000
_FLAGS = (
    *("--dtype", "float32", "--max-model-len", "4096"),
    # The example connector stores only a prompt that is run in one step.
    *("--max-num-batched-tokens", "4096", "--block-size", "128", "--num-gpu-blocks-override", "40"),
    *("--gpu-memory-utilization", "0.15"),
)


def prompt(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 40_000), k=length)


def _transfer(connector: str, role: str = "kv_both", **extra: object) -> list[str]:
    config = {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": extra}
    return ["--kv-transfer-config", json.dumps(config)]


class ServerFleet:
    """Owns the servers, and the right answer to the prompt. The suite's thread calls it."""

    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self._directory, self._stack, self._numbers = directory.resolve(), stack, itertools.count()
        self._prompt = prompt(PROMPT_TOKENS, 0)
        self._reply: Any = None
        self._right: list[int] = []

    def expect(self, plain: VllmServer) -> None:
        self._right = self.ask(plain)["choices"][0]["token_ids"]

    @contextmanager
    def round(self) -> Iterator[None]:
        """The servers that start in it stop at its end."""
        outer = self._stack
        with ExitStack() as self._stack:
            yield
        self._stack = outer

    def start(self, flags: Sequence[str], env: Mapping[str, str] | None = None) -> VllmServer:
        threads = os.environ.get("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
        # The model runs in the engine core's process, as on one GPU. A worker of its own and the core would spin while
        # they wait for each other, on the cores that compute.
        own = {"OMP_NUM_THREADS": threads, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        server = VllmServer(MODEL, [*_FLAGS, *flags], self._log(), own | dict(env or {}))
        self._stack.callback(server.stop)
        return server

    def _log(self) -> Path:
        return self._directory / f"{next(self._numbers)}.log"

    def ask(self, server: VllmServer, **body: Any) -> Any:
        try:
            self._reply = server.complete(self._prompt, 1, **body)
        except OSError as error:
            raise UnavailableError(f"a request failed: {error}") from error
        return self._reply

    def contender(self, name: str, role: Role, start: Callable[[], VllmServer], files: Path | None = None) -> Contender:
        @cache
        def server() -> VllmServer:
            started = start()
            started.wait_ready()
            self.ask(started)
            return started

        def forget() -> None:
            server().reset()
            if files is not None:
                _leave_page_cache(files)
            server().wait_idle()

        return Contender(name, role, lambda: self.ask(server()), forget, lambda: self._check(name, server()))

    def _check(self, name: str, server: VllmServer) -> None:
        loaded = server.metric("external_prefix_cache_hits_total")
        if loaded < PROMPT_TOKENS - 128 or self._reply["choices"][0]["token_ids"] != self._right:
            raise AssertionError(f"{name} loaded {loaded:.0f} of {PROMPT_TOKENS} tokens, or gave another answer")

    def example(self) -> Contender:
        files = self._directory / "example"
        flags = _transfer("ExampleConnector", shared_storage_path=str(files))
        return self.contender("vLLM's example connector", "peer", lambda: self.start(flags), files)

    def lmcache(self, *, disk: bool) -> Contender:
        files = self._directory / "lmcache"

        def start() -> VllmServer:
            if importlib.util.find_spec("lmcache") is None:
                raise UnavailableError("LMCache is not installed")
            port = free_port()
            arguments = [
                *("lmcache.v1.multiprocess.server", "--host", "127.0.0.1", "--port", str(port), "--chunk-size", "128"),
                *("--supported-transfer-mode", "auto", "--disable-observability", "--disable-metrics"),
                *("--l1-size-gb", "1", "--l1-init-size-gb", "1", "--eviction-policy", "LRU"),
            ]
            if disk:
                tier = json.dumps({"type": "fs_native", "base_path": str(files)})
                arguments += ["--l2-adapter", tier, "--l2-store-policy", "skip_l1"]
            daemon = Daemon(arguments, port, self._log())
            self._stack.callback(daemon.stop)
            daemon.wait_ready()
            address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
            return self.start(_transfer("LMCacheMPConnector", "kv_both", **address))

        return self.contender("LMCache", "peer", start, files if disk else None)

    def nixl(self) -> list[VllmServer]:
        """A prefiller and a decoder, which are starting."""
        host = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
        return [
            self.start(_transfer("NixlConnector", role), host | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())})
            for role in ("kv_producer", "kv_consumer")
        ]


def _leave_page_cache(directory: Path) -> None:
    """blockmgr reads past the page cache, so without this only its peers would be reading from memory."""
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
