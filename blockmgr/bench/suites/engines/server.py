"""A real vLLM server on loopback, and a client for it."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from blockmgr.errors import UnavailableError

# What `vllm serve` runs. The CPU wheel has no working `vllm` command.
_SERVER = "vllm.entrypoints.launchers.api_server.entry"
_START_SECONDS = 600
_STOP_SECONDS = 30
_ENVIRONMENT = {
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


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def blockmgr_flags(role: str = "kv_both", /, **options: object) -> list[str]:
    config = {"kv_connector": "BlockmgrConnector", "kv_role": role, "kv_connector_extra_config": options}
    return ["--kv-transfer-config", json.dumps(config, default=str)]


class Daemon:
    """A Python module that listens on a port. It starts at once, so that several can start together."""

    def __init__(self, arguments: Sequence[str], port: int, log: Path, env: Mapping[str, str] | None = None) -> None:
        self.port, self.log = port, log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                env={**os.environ, **_ENVIRONMENT, **(env or {})},
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def wait_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                return self._knock()
            time.sleep(0.1)
        lines = self.log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if "Error: " in line and " WARNING " not in line] or lines[-1:]
        raise UnavailableError(f"it did not start: {' '.join(errors[:1])[-600:]}")

    def _knock(self) -> None:
        socket.create_connection(("127.0.0.1", self.port), 1).close()

    def stop(self) -> None:
        if self._process.poll() is not None:
            return
        children = psutil.Process(self._process.pid).children(recursive=True)
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        for process in (*psutil.wait_procs(children, 5)[1], self._process):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()


class VllmServer(Daemon):
    """It takes and gives token ids, so a model needs no tokenizer."""

    def __init__(self, model: str, flags: Sequence[str], log: Path, env: Mapping[str, str] | None = None) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        arguments = [_SERVER, "--model", model, "--host", "127.0.0.1", "--port", str(port)]
        super().__init__([*arguments, "--enforce-eager", "--skip-tokenizer-init", *flags], port, log, env)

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
