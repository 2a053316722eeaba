"""What an engine's backends share. Each part starts when it is first needed."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from blockmgr.errors import BlockmgrError, ClosedError, TransferCancelledError, TransferTimeoutError
from blockmgr.runtime import exits
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.forks import check_process
from blockmgr.runtime.handle import RELEASE_SECONDS, TransferHandle
from blockmgr.runtime.signals import shielded
from blockmgr.runtime.threads import WorkerPool
from blockmgr.runtime.timers import Timer
from blockmgr.transfer.backends.registry import BACKENDS
from blockmgr.transfer.capabilities import Capabilities
from blockmgr.transfer.job import Job
from blockmgr.transfer.kernels.host import HostKernel
from blockmgr.transfer.native import NativeRunner
from blockmgr.transfer.plan import Parts, Plan
from blockmgr.transfer.sides import Image
from blockmgr.transfer.staging import StagingPool

B = TypeVar("B")

_log = logging.getLogger(__name__)
_CLOSED = "the engine is closed; make a new one"
_STUCK_SECONDS = 1.0  # Longer than the cache waits for a stopped copy before it blames the tier.


class GpuKernel(Protocol):
    """What the other backends need of the CUDA one, for a copy that has a GPU at one end."""

    def begin(self, job: Job) -> None: ...
    def wait_for_producer(self, job: Job) -> None: ...
    def run(self, job: Job, plan: Plan, src: Image, dst: Image) -> Parts: ...


class Resources:
    """Owns one engine's backends, workers, timer and staging, and the jobs that are not released. For any thread."""

    _pid: int

    @entry_point
    def __init__(self, capabilities: Capabilities, staging_bytes: int, threads: int | None, net_device: str | None):
        self.capabilities = capabilities
        self.net_device = net_device
        self.host = HostKernel(threads)
        self.staging = StagingPool(staging_bytes)
        self.timer = Timer("deadlines")
        self.native = NativeRunner(self.staging)
        self.jobs: set[Job] = set()
        self.closed = self._closing = False
        self._lock = threading.RLock()
        self._starting = threading.RLock()  # A backend may be slow to start, and must not hold up other copies.
        self._pools: dict[str, WorkerPool] = {}
        self._backends: dict[object, Any] = {}
        # So that no thread is still copying while the interpreter frees the memory.
        exits.register(self, lambda: self.close(cancel=True))

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(_CLOSED)
        check_process(self._pid, "engine")

    def pool(self, name: str, width: int) -> WorkerPool:
        with self._lock:
            if name not in self._pools:
                self.check_open()
                self._pools[name] = WorkerPool(name, width)
            return self._pools[name]

    def backend(self, kind: Callable[[Resources], B]) -> B:
        """This engine's instance of a backend class."""
        if kind not in self._backends:
            with self._starting:
                self.check_open()
                self._backends[kind] = self._backends.get(kind) or kind(self)
        found: B = self._backends[kind]
        return found

    def started(self, name: str) -> list[Any]:
        """The backend that is registered under this name, if it has started. This imports none."""
        return [each for each in self._backends.copy().values() if getattr(each, "plugin", None) == name]

    @property
    def cuda(self) -> GpuKernel:
        kernel: GpuKernel = self.backend(BACKENDS["cuda"].backend)
        return kernel

    def admit(self, job: Job, timeout: float) -> None:
        """Give a job its deadline, before any of it runs. If this raises, the job is unknown."""

        def expire() -> None:
            what = f"{job.request.nbytes:,} bytes over {' → '.join(job.route.hops)}"
            job.abort(TransferTimeoutError(f"{what} did not arrive in {timeout:g} s; retry, or raise timeout="))

        with self._lock:
            if self._closing:
                raise ClosedError(_CLOSED)
            self.timer.call_later(timeout, expire, unless=job.completion)
            self.jobs.add(job)
        job.completion.when(lambda: job.completion.released, lambda: self.jobs.discard(job))

    def release_if_stuck(self, job: Job, is_idle: Callable[[], bool]) -> None:
        """A read that never returns can only write staging, so a job that was stopped need not wait for it."""
        job.on_stop(lambda: self._look_later(job, is_idle))

    def _look_later(self, job: Job, is_idle: Callable[[], bool]) -> None:
        def look() -> None:
            job.release() if is_idle() else self._look_later(job, is_idle)

        if not job.completion.released:
            with contextlib.suppress(ClosedError):
                self.timer.call_later(_STUCK_SECONDS, look, unless=job.completion)

    @entry_point(closes=True)
    def close(self, *, cancel: bool = False) -> None:
        with self._lock:
            self._closing = True
        try:
            for job in () if cancel else self.jobs.copy():
                with contextlib.suppress(BlockmgrError):
                    TransferHandle(job.completion).wait()
        finally:
            self._shut_down()

    @shielded()
    def _shut_down(self) -> None:
        for job in self.jobs.copy():
            job.abort(TransferCancelledError("the engine was closed before the transfer ended"))
        with self._starting, self._lock:
            if self.closed:
                return
            self.closed = True
        deadline = time.monotonic() + RELEASE_SECONDS
        for part in (*self._backends.values(), *self._pools.values(), self.native, self.timer):
            part.close(deadline)
        if stuck := len(self.jobs):
            _log.warning("closed with %d transfers that hardware has not let go of; their memory is kept", stuck)
        self.staging.close()
        exits.forget(self)
