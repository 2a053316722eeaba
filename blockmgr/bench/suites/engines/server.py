"""A real vLLM server on loopback, and a client for it."""

from __future__ import annotations

import contextlib
import importlib
import json
import multiprocessing
import os
import runpy
import socket
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families

from blockmgr.errors import UnavailableError

# What `vllm serve` runs. The CPU wheel has no working `vllm` command.
_SERVER = "vllm.entrypoints.launchers.api_server.entry"
_START_SECONDS = 600
_STOP_SECONDS = 30
_IDLE_SECONDS = 0.03
ENVIRONMENT = {
    # On loopback, and reporting to nobody.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # On a CPU, beside other servers.
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    # UCX's EFA module crashes a process at exit where the system has libefa.
    "UCX_MODULES": "^efa",
    "VLLM_SERVER_DEV_MODE": "1",
    # A server is three processes, and without bytecode each compiles all of vLLM.
    "PYTHONDONTWRITEBYTECODE": "",
}
FOR_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
)
"""The `kv_transfer_params` that vLLM's proxy and llm-d send to a prefiller."""

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([f"{__package__}.preload"])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def blockmgr_flags(role: str = "kv_both", /, **options: object) -> list[str]:
    config = {"kv_connector": "BlockmgrConnector", "kv_role": role, "kv_connector_extra_config": options}
    return ["--kv-transfer-config", json.dumps(config, default=str)]


def _run(arguments: list[str], log: Path, env: Mapping[str, str], forked: bool) -> None:
    os.environ.update(env)
    os.chdir(log.parent)
    with log.open("wb") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if not forked:
        os.execv(sys.executable, [sys.executable, "-m", *arguments])
    # This is vLLM's default. Its CPU platform overrides the variable, only to preload faster libraries.
    vars(importlib.import_module("vllm.envs"))["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    if threads := env.get("OMP_NUM_THREADS"):  # The fork server has imported torch already.
        torch.set_num_threads(int(threads))
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__")


class Daemon:
    """Owns a process that runs a Python module and listens on a port. One thread calls it.

    It starts at once, so that several can start together. Unless it is `forked`, it imports everything anew.
    """

    def __init__(
        self, arguments: Sequence[str], port: int, log: Path, env: Mapping[str, str] | None = None, forked: bool = True
    ) -> None:
        self.port, self.log = port, log
        log.touch()
        env = {**ENVIRONMENT, "VLLM_ENABLE_V1_MULTIPROCESSING": "1", **(env or {})}
        self._process = FORKS.Process(target=_run, args=(list(arguments), log, env, forked))
        self._process.start()

    def wait_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                return self._knock()
            time.sleep(0.1)
        lines = self.log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if "Error: " in line and " WARNING " not in line] or lines[-1:]
        raise UnavailableError(f"it did not start: {' '.join(errors[:1])[-600:]}")

    def _knock(self) -> None:
        socket.create_connection(("127.0.0.1", self.port), 1).close()

    def _processes(self) -> list[psutil.Process]:
        first = psutil.Process(self._process.pid)
        return [first, *first.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """Of all threads of all its processes. The id is that of clock_getcpuclockid, which Python lacks."""
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._processes())

    def wait_idle(self) -> float:
        """Wait, for a second at most, until it has stopped working. Returns its `cpu_seconds`."""
        deadline, before, now = time.monotonic() + 1, -1.0, self.cpu_seconds()
        while now - before > _IDLE_SECONDS / 20 and time.monotonic() < deadline:
            time.sleep(_IDLE_SECONDS)
            before, now = now, self.cpu_seconds()
        return now

    def confine(self, core: int) -> None:
        for process in self._processes():
            for thread in process.threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, {core})

    def suspend(self, suspended: bool) -> None:
        for process in self._processes():
            (process.suspend if suspended else process.resume)()

    def stop(self) -> None:
        if not self._process.is_alive():
            return
        self.suspend(False)
        children = self._processes()[1:]
        self._process.terminate()
        self._process.join(_STOP_SECONDS)
        for process in (*psutil.wait_procs(children, 5)[1], self._process):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join()


class VllmServer(Daemon):
    """It takes and gives token ids, so a model needs no tokenizer."""

    def __init__(
        self, model: str, flags: Sequence[str], log: Path, env: Mapping[str, str] | None = None, forked: bool = True
    ) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        arguments = [_SERVER, "--model", model, "--host", "127.0.0.1", "--port", str(port)]
        super().__init__([*arguments, "--enforce-eager", "--skip-tokenizer-init", *flags], port, log, env, forked)

    def _knock(self) -> None:
        urllib.request.urlopen(f"{self.url}/health", timeout=5).close()

    def open(self, route: str, **body: Any) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        return urllib.request.urlopen(request, timeout=_START_SECONDS)

    def post(self, route: str, **body: Any) -> Any:
        with self.open(route, **body) as reply:
            return json.load(reply)

    def complete(self, prompt: Sequence[int], tokens: int, **body: Any) -> Any:
        greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return self.post("/v1/completions", prompt=list(prompt), max_tokens=tokens, **greedy, **body)

    def reset(self, *, connector: bool = False) -> None:
        """Empty vLLM's own prefix cache, which it refuses while blocks are still being stored."""
        deadline = time.monotonic() + _STOP_SECONDS
        while not self.post(f"/reset_prefix_cache?reset_external={connector}")["success"]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"vLLM still holds blocks after {_STOP_SECONDS} s; see {self.log}")
            time.sleep(0.02)

    def metric(self, name: str, **labels: str) -> float:
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=_STOP_SECONDS) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = (sample for family in families for sample in family.samples if sample.name == f"vllm:{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
