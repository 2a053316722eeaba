"""An engine in a child process, with one layout that the test drives."""

import contextlib
import ctypes
import gc
import itertools
import os
import signal
import threading
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from blockmgr import LayoutConfig, PhysicalLayout, TransferEngine
from blockmgr.errors import BlockmgrError, ClosedError
from blockmgr.registry import Registry
from blockmgr.runtime.rpc import sockets
from blockmgr.transfer.backends.ucx import Lease, TensorRead, protocol, service_of
from blockmgr.transfer.job import Job
from blockmgr.transfer.plan import Moves, logical_strides
from blockmgr.transfer.testing import Constant, Seeded, checksum, fill

CONFIG = LayoutConfig(32, num_layers=4, outer_dim=2, page_size=16, inner_dim=1024, dtype=torch.bfloat16, num_heads=8)
BLOCKS = list(range(CONFIG.num_blocks))


def blocks_of(config=CONFIG, seed=None, order="block layer outer page head dim"):
    layout = PhysicalLayout.builder(config).fully_contiguous(order).allocate_system().build()
    if seed is not None:
        fill(layout, Seeded(seed))
    return layout


def peer_of(reader, owner):
    return service_of(reader.peers).connect(service_of(owner.peers).metadata)


def read_of(*pairs):
    rows = []
    for src, dst in pairs:
        size = src.element_size()
        strides = [[stride * size for stride in tensor.stride()] for tensor in (src, dst)]
        logical = logical_strides(src.shape, size)
        rows.append((src.shape, size, src.data_ptr(), strides[0], dst.data_ptr(), strides[1], 0, logical))
    return TensorRead(Moves(*(np.array(column, np.int64) for column in zip(*rows, strict=True))))


class Listener:
    """A program with a SIGHUP handler of its own, which then starts UCX."""

    def hears_hangups(self):
        heard = []
        signal.signal(signal.SIGHUP, lambda *_: heard.append(True))
        with TransferEngine(require=["UCX"]):
            signal.raise_signal(signal.SIGHUP)
        return bool(heard)


class Worker:
    """`kv` holds Seeded(seed). `inbox` is there to be written."""

    def __init__(self, seed=1, net_device=None, unreachable_seconds=None, stall_seconds=None):
        if unreachable_seconds:
            sockets.UNREACHABLE_SECONDS = unreachable_seconds
        if stall_seconds:
            protocol.STALL_SECONDS = stall_seconds
        self.engine = TransferEngine(net_device=net_device, require=["UCX"])
        self.kv, self.inbox = blocks_of(seed=seed), blocks_of()
        self.handles = []

    def export(self, name="kv"):
        return self.engine.export(getattr(self, name))

    def publish(self, url, name):
        self.registry = Registry(url)
        self.registry.keep(name, self.export())

    def checksums(self, name="inbox"):
        return checksum(getattr(self, name))

    def paint(self, byte):
        fill(self.inbox, Constant(byte))

    def lease(self, name="kv", **options):
        self.leased = self.engine.peers.lease(getattr(self, name), BLOCKS, **options)
        return self.leased.blob

    def lease_ended(self):
        return self.leased.ended.wait(60)

    def expire_lease(self):
        """What its timer would do, at a moment that the test chooses."""
        self.leased._lease.end("expired")
        return self.lease_ended()

    def attach(self, blob):
        self.remote = self.engine.attach(blob)

    def _copy(self, push, timeout):
        src, dst = (self.kv, self.remote) if push else (self.remote, self.inbox)
        return self.engine.copy(src, BLOCKS, dst, BLOCKS, timeout=timeout)

    def copy(self, push=False, timeout=60):
        return str(self._copy(push, timeout).wait().route)

    def begin(self, push=False, timeout=60, copies=1):
        self.handles = [self._copy(push, timeout) for _ in range(copies)]

    def keep_copying(self, push):
        """From when this returns until one fails, some copies are in mid-transfer."""

        def again(handle):
            with contextlib.suppress(BlockmgrError):
                handle.wait()
                self.handles.append(following := self._copy(push, 60))
                following.add_done_callback(again)

        self.begin(push, copies=4)
        for handle in self.handles[:]:
            handle.wait()
            handle.add_done_callback(again)

    def outcomes(self):
        names = set()
        for handle in self.handles:
            try:
                names.add("verified" if handle.wait(60).verified else "unverified")
            except BlockmgrError as error:
                names.add(type(error).__name__ if handle.done() else "hung")
        return names

    def released(self, timeout=0):
        try:
            for handle in self.handles:
                handle.wait_released(timeout)
        except TimeoutError:
            return False
        return True

    def freeze_after(self, pieces):
        """The process stops itself, as by SIGSTOP, when it has packed or confirmed so many more."""
        left, in_use = itertools.count(pieces, -1), Lease.in_use

        def counted(lease):
            if next(left) == 0:
                signal.raise_signal(signal.SIGSTOP)
            return in_use(lease)

        Lease.in_use = counted

    def remove(self):
        self.engine.peers.remove(self.remote)

    def cycle(self, blob, times):
        for _ in range(times):
            self.attach(blob)
            self.engine.copy(self.remote, [0, 1], self.inbox, [0, 1]).wait()
            self.engine.copy(self.inbox, [0], self.remote, [0]).wait()
            self.remove()

    def remove_while_a_finished_copy_holds_its_slot(self):
        let_go, removed = Job.let_go, threading.Event()

        def linger(job):
            let_go(job)
            if threading.current_thread().name == "blockmgr-peer-host":
                removed.wait(60)

        with mock.patch.object(Job, "let_go", linger):
            self.engine.copy(self.remote, [0], self.inbox, [0]).wait()
        connection = self.remote._storage.peer._connection
        self.remove()
        while connection.why_closed is None:
            os.sched_yield()
        removed.set()

    def windows(self):
        """How many are kept for the next connection, and how many are given up."""
        context = service_of(self.engine.peers)._context
        pools = context.client_windows, context.server_windows
        return sum(len(pool._spare) for pool in pools), sum(len(pool._abandoned) for pool in pools)

    def cycle_busy(self, blob, times):
        for _ in range(times):
            self.attach(blob)
            self.engine.copy(self.remote, [0], self.inbox, [0]).wait()
            self.begin(copies=2)
            self.remove()
            assert self.released(60)

    def fork(self):
        """A child that outlives this process, as a data loader's may."""
        if (pid := os.fork()) == 0:
            os.closerange(0, 3)
            os.read(os.pipe()[0], 1)
        return pid

    def fork_and_exit(self):
        """The exit code of a child that tries what it inherited, and then tears the interpreter down."""
        peers, lease = self.engine.peers, self.engine.peers.lease(self.kv, BLOCKS)
        if (pid := os.fork()) == 0:
            try:
                lease.revoke(), peers.revoke(self.kv), peers.release(self.remote), peers.remove(self.remote)
                for call in (lambda: peers.share(self.kv), lambda: peers.lease(self.kv, [0]), lease.ended.wait):
                    with pytest.raises(ClosedError):
                        call()
                vars(self).clear()
                del peers, lease
                ctypes.pythonapi.Py_Exit(0)
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), lease.ended.done()

    def usage(self):
        gc.collect()
        process = psutil.Process()
        memory = process.memory_info()
        return {"fds": process.num_fds(), "threads": process.num_threads(), "rss": memory.rss, "vms": memory.vms}

    def close(self):
        self.engine.close(cancel=True)
