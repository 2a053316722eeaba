"""What a trainer sends for one receiver and for eight that ask at once, as the kernel counts it on its TCP sockets."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import socket
import struct
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import psutil
import torch

from blockmgr.bench.harness import Bench
from blockmgr.bench.results import Measurement, Target
from blockmgr.errors import IntegrityError, UnavailableError
from blockmgr.transfer.engine import TransferEngine
from blockmgr.weights import Publisher, Receiver

_RECEIVERS, _SECONDS = 8, 300
_BYTES, _TENSORS, _CHANGED = 32 << 20, 16, 0.01
_BYTES_ACKED = struct.Struct("120xQ")  # In Linux's struct tcp_info.
_ONE = "for one receiver"

_process: FanoutProcess | None = None


def run(bench: Bench, _: Path) -> None:
    context = multiprocessing.get_context("forkserver")
    with ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(1 + _RECEIVERS)]
        trainer, url = processes[:1], bench.directory / "registry"

        def on(some: list[ProcessPoolExecutor], method: str, *args: object) -> list[Any]:
            return [call.result(_SECONDS) for call in [each.submit(_call, method, *args) for each in some]]

        for payload in ("full", "delta"):
            sent: dict[int, tuple[float, ...]] = {}
            for count in (1, _RECEIVERS):
                receivers, totals = processes[1 : 1 + count], []
                on(trainer, "open", url, f"{payload} to {count}", bench.size(_BYTES), payload)
                on(receivers, "open", url, f"{payload} to {count}", bench.size(_BYTES), None)
                for version in range(bench.repeats + 1):
                    on(trainer + receivers, "step", version)
                    on(receivers, "update")
                    totals += on(trainer, "sent")
                sent[count] = tuple((after - before) / 1e6 for before, after in itertools.pairwise(totals))
            rows = [Measurement("for eight receivers", "ours", sent[_RECEIVERS]), Measurement(_ONE, "other", sent[1])]
            bench.record(f"what the trainer sends of a {payload} version", rows, unit="MB", target=Target(1.3, _ONE))
        on(processes, "close")


def _call(method: str, *args: object) -> Any:
    global _process
    _process = _process or FanoutProcess()
    return getattr(_process, method)(*args)


class FanoutProcess:
    """Owns the engine and the weights of the trainer or of one receiver. Its process's main thread calls it."""

    def __init__(self) -> None:
        os.environ.update(UCX_NET_DEVICES="lo", UCX_TLS="tcp")
        torch.set_num_threads(1)
        self._engine, self._ends = TransferEngine(), ExitStack()

    def open(self, url: Path, model: str, nbytes: int, payload: Literal["full", "delta"] | None) -> None:
        self._ends.close()
        torch.manual_seed(0)
        self._trained = {str(at): torch.randn(nbytes // _TENSORS // 2).bfloat16() for at in range(_TENSORS)}
        self._served = {name: torch.zeros_like(tensor) for name, tensor in self._trained.items()}
        self._end: Any = self._ends.enter_context(
            Publisher(url, model=model, payload=payload, engine=self._engine)
            if payload
            else Receiver(url, model=model, tensors=self._served, engine=self._engine)
        )

    def step(self, version: int) -> None:
        """Every process makes the same change, so that a receiver knows what it should get."""
        for tensor in self._trained.values():
            tensor[torch.randint(len(tensor), (int(len(tensor) * _CHANGED),))] *= 1.01
        if isinstance(self._end, Publisher):
            self._end.publish(self._trained, version=version)

    def update(self) -> None:
        self._end.update()
        if not all(torch.equal(tensor, self._trained[name]) for name, tensor in self._served.items()):
            raise IntegrityError("a receiver does not hold the trainer's weights")

    def sent(self) -> int:
        total = 0
        for connection in psutil.Process().net_connections("tcp"):
            with socket.fromfd(connection.fd, connection.family, connection.type) as own:
                info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
                total += _BYTES_ACKED.unpack(info.ljust(_BYTES_ACKED.size, b"\0"))[0]
        if not total:
            raise UnavailableError("this kernel does not count the bytes that a TCP socket sends")
        return total

    def close(self) -> None:
        self._ends.close()
        self._engine.close()
