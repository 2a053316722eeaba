"""Hold back, fail or count the real disk's requests, and hold back kernels."""

import _thread
import ctypes
import threading
from concurrent.futures import Future
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from typing import NamedTuple

import pytest

from blockmgr.runtime.forks import keep_for_ever
from blockmgr.transfer import pipeline
from blockmgr.transfer.backends import posix
from blockmgr.transfer.native import NativeRunner

IN_PROGRESS, FAILED = 1, -2


class DiskRequest(NamedTuple):
    write: bool
    spans: list  # Of the file's bytes.


def stall_kernels(monkeypatch, wait):
    """Every copy that is not over at once calls `wait` before its kernel, while it holds its memory."""
    run_kernel, submit = pipeline.run_kernel, NativeRunner.submit

    def submit_later(runner, job, *rest):
        def later():
            wait()
            job.run(submit, runner, job, *rest)
            job.let_go()

        if job.hold():
            threading.Thread(target=later, daemon=True).start()
        return lambda: False

    monkeypatch.setattr(pipeline, "run_kernel", lambda *args, **named: (wait(), run_kernel(*args, **named))[1])
    monkeypatch.setattr(NativeRunner, "submit", submit_later)


def intercept_disk(monkeypatch, before):
    """Each request reaches the disk once `before(request)` has returned. If that raises, NIXL reports a failure.

    It runs on a thread of its own, so the copy goes on polling meanwhile, as it does when a disk is slow.
    """
    table, lists, requests, gates = posix.functions(), {}, {}, {}
    real = {}
    if table is None:
        pytest.skip("NIXL was installed without its C library")

    def replaces(name, *types):
        def install(function):
            kind = CFUNCTYPE(c_int, *types)
            real[name] = kind(getattr(table, name))
            keep_for_ever(callback := kind(function))
            monkeypatch.setattr(table, name, ctypes.cast(callback, c_void_p).value)

        return install

    @replaces("xfer_dlist_add_desc", c_void_p, c_size_t, c_size_t, c_size_t)
    def _(listed, start, size, owner):
        lists.setdefault(listed, []).append(range(start, start + size))
        return real["xfer_dlist_add_desc"](listed, start, size, owner)

    @replaces("create_xfer_req", c_void_p, c_int, c_void_p, c_void_p, c_void_p, ctypes.POINTER(c_void_p), c_void_p)
    def _(agent, write, memory, file, name, out, options):
        status = real["create_xfer_req"](agent, write, memory, file, name, out, options)
        lists.pop(memory, None)
        requests[out[0]] = DiskRequest(bool(write), lists.pop(file, []))
        return status

    def ask(request, gate):
        try:
            gate.set_result(before(request))
        except Exception as error:
            gate.set_exception(error)

    @replaces("post_xfer_req", c_void_p, c_void_p, c_void_p)
    def _(agent, handle, options):
        if handle not in requests:
            return real["post_xfer_req"](agent, handle, options)
        gates[handle] = Future()
        _thread.start_new_thread(ask, (requests.pop(handle), gates[handle]))  # Tests make `Thread.start` fail.
        return IN_PROGRESS

    @replaces("get_xfer_status", c_void_p, c_void_p)
    def _(agent, handle):
        if handle not in gates:
            return real["get_xfer_status"](agent, handle)
        if not gates[handle].done():
            return IN_PROGRESS
        return FAILED if gates.pop(handle).exception() else real["post_xfer_req"](agent, handle, None)
