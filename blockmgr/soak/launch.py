"""Start a soak and wait for its report. This process and the supervisor each clean up if the other is killed."""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from blockmgr import env
from blockmgr.errors import StorageError
from blockmgr.soak.cast import CAST, Board, Role, Stage
from blockmgr.soak.disk import SmallDisk
from blockmgr.soak.report import Failure, SoakReport
from blockmgr.soak.supervisor import Abandoned, Patience, Supervisor
from blockmgr.soak.wire import Wire, fork

_PATIENCE = Patience()


def soak(
    seconds: float,
    seed: int,
    parent: str | None = None,
    *,
    cast: Sequence[Role] = CAST,
    patience: Patience = _PATIENCE,
    on_news: Callable[[SoakReport], object] = lambda _: None,
) -> SoakReport:
    """Its files are in a directory of its own under `parent`. Call it from a process with one thread."""
    try:
        directory = Path(tempfile.mkdtemp(prefix="blockmgr-soak-", dir=parent)).resolve()
    except OSError as error:
        raise StorageError(f"cannot make a directory in {parent!r}: {error.strerror}; choose another") from error
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        stage = Stage(seed, cast, directory, Board(cast))
        pid, wire = fork(lambda wire: _supervise(stage, seconds, patience, wire))
        stack.enter_context(wire.socket)
        stack.callback(os.waitpid, pid, 0)
        stack.callback(wire.socket.shutdown, socket.SHUT_RDWR)
        while (messages := wire.receive()) is not None:
            for message in messages:
                if "report" in message:
                    return SoakReport.decode(message["report"])
                on_news(SoakReport.decode(message["news"]))
    return SoakReport(seed, failures=[Failure("soak", "the supervisor died")])


def _supervise(stage: Stage, seconds: float, patience: Patience, launcher: Wire) -> None:
    os.setsid()  # Ctrl-C at the terminal is for the launcher alone.
    with contextlib.ExitStack() as stack, contextlib.suppress(Abandoned):
        stack.callback(shutil.rmtree, stage.directory, ignore_errors=True)
        disk = SmallDisk(stage.small_disk)
        stack.callback(disk.close)
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", UCX_TLS="all")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or pinning host memory would put a context on a GPU for each worker.
        os.environ.update({env.NET_DEVICE.name: "lo", env.WEIGHT_DIGESTS.name: "1"})
        from blockmgr.soak.workloads import WORKLOADS  # Once, here, so that a worker starts without importing torch.

        gc.freeze()  # Or each worker's collector would copy every page that it shares with this process.
        launcher.send(report=Supervisor(stage, WORKLOADS, disk, patience, launcher).run(seconds).encode())
