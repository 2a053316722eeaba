"""What an engine's backends share. Each part starts when it is first needed."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from typing import TYPE_CHECKING

from blockmgr.errors import BlockmgrError, ClosedError, TransferCancelledError
from blockmgr.runtime import exits
from blockmgr.runtime.handle import TransferHandle
from blockmgr.runtime.signals import uninterrupted
from blockmgr.transfer.backends.host import HostKernel
from blockmgr.transfer.capabilities import Capabilities
from blockmgr.transfer.deadlines import RELEASE_SECONDS
from blockmgr.transfer.staging import StagingPool
from blockmgr.transfer.workers import Lane, RightOfWay, Watchdog

if TYPE_CHECKING:
    from blockmgr.transfer.backends.cuda import CudaBackend
    from blockmgr.transfer.backends.ucx.hub import Hub

_log = logging.getLogger(__name__)


class Resources:
    def __init__(self, capabilities: Capabilities, staging_bytes: int, threads: int | None, net_device: str | None):
        self.capabilities = capabilities
        self.net_device = net_device
        self.host = HostKernel(threads)
        self.staging = StagingPool(staging_bytes)
        self.watchdog = Watchdog()
        self.disk_priority = RightOfWay()
        self.pid = os.getpid()
        self.closed = False
        self._lock = threading.RLock()
        self._lanes: dict[str, Lane] = {}
        self._cuda: CudaBackend | None = None
        self._hub: Hub | None = None
        # So that no thread is still copying while the interpreter frees the memory.
        exits.register(self, lambda: self.close(cancel=True))

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError("the engine is closed; make a new one")
        if self.pid != os.getpid():
            raise ClosedError("the engine belongs to the process that this one was forked from; make a new one here")

    def lane(self, name: str, width: int) -> Lane:
        with self._lock:
            if name not in self._lanes:
                self.check_open()
                self._lanes[name] = Lane(name, width)
            return self._lanes[name]

    @property
    def cuda(self) -> CudaBackend:
        with self._lock:
            if self._cuda is None:
                from blockmgr.transfer.backends.cuda import CudaBackend

                self.check_open()
                self._cuda = CudaBackend(self)
            return self._cuda

    @property
    def hub(self) -> Hub:
        with self._lock:
            if self._hub is None:
                from blockmgr.transfer.backends.ucx.hub import Hub

                self.check_open()
                self._hub = Hub(self)
            return self._hub

    def close(self, *, cancel: bool) -> None:
        if self.pid != os.getpid():
            return  # The threads, and whoever held the locks, stayed in the parent.
        try:
            for job in () if cancel else self.watchdog.refuse_more():
                with contextlib.suppress(BlockmgrError):
                    TransferHandle(job.completion).wait()
        finally:
            self._shut_down()

    @uninterrupted
    def _shut_down(self) -> None:
        for job in self.watchdog.refuse_more():
            job.abort(TransferCancelledError("the engine was closed before the transfer ended"))
        with self._lock:
            if self.closed:
                return
            self.closed = True
        deadline = time.monotonic() + RELEASE_SECONDS
        if self._hub is not None:
            self._hub.close(deadline)
        for lane in self._lanes.values():
            lane.close(deadline)
        self.watchdog.close(deadline)
        if stuck := self.watchdog.refuse_more():
            _log.warning("closed with %d transfers that hardware has not let go of; their memory is kept", len(stuck))
        self.staging.close()
        exits.forget(self)
