"""Make a process run out of threads, descriptors or memory, at one chosen place in blockmgr's code.

The hooks cannot be taken out again, so each `Shortage` needs a process of its own.
"""

import errno
import os
import resource
import selectors
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import torch

import blockmgr
from blockmgr.driver import Driver
from blockmgr.transfer.backends import nixl
from blockmgr.transfer.kernels import _host

_PACKAGE = f"{Path(blockmgr.__file__).parent}/"
_NOT_OURS = (str(Path(__file__).parent), f"{_PACKAGE}transfer/testing/", "<frozen importlib")
_PLUMBING = ("runtime/threads.py", "runtime/entry.py", "runtime/signals.py")
_UNUSED_ID = 54321

_AUDITED = {"open": "descriptor", "socket.__new__": "descriptor", "os.scandir": "descriptor"}
_AUDITED |= {"os.listdir": "descriptor", "mmap.__new__": "mapping"}
_WRAPPED = {
    "thread": [(threading.Thread, "start")],
    "descriptor": [(os, "dup"), (os, "pipe"), (socket.socket, "accept"), (selectors.EpollSelector, "__init__")],
    "array": [(np, name) for name in ("zeros", "empty", "full", "ones")] + [(_host, "new_agent"), (_host, "new_copy")],
    "tensor": [(torch, name) for name in ("zeros", "empty", "zeros_like", "empty_like")],
    "agent": [(nixl, "_new_agent")],
}
_CUDA_CALLS = ("cuMemAlloc", "cuMemHostAlloc", "cuMemHostRegister", "cuEventCreate", "cuStreamCreateWithPriority")
_ERRORS = {
    "thread": lambda: RuntimeError("can't start new thread"),
    "descriptor": lambda: OSError(errno.EMFILE, os.strerror(errno.EMFILE)),
    "mapping": lambda: OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)),
    "array": MemoryError,
    "tensor": lambda: RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    "agent": lambda: RuntimeError("Resource temporarily unavailable"),
}


class Shortage:
    """Notes every site that acquires something, and fails the one called `target`.

    If it is `lasting`, everything of that kind fails from then on, until `lift`.
    """

    def __init__(self, target=None, lasting=False):
        self.sites, self.struck = {}, False
        self._target, self._lasting, self._exhausted = target, lasting, None
        sys.addaudithook(self._audit)
        for kind, places in _WRAPPED.items():
            for owner, name in places:
                setattr(owner, name, self._wrap(kind, getattr(owner, name)))
        attempt = Driver.attempt

        def call_cuda(driver, name, *args):
            refused = name in _CUDA_CALLS and self._fails("cuda", name)
            return ("CUDA_ERROR_OUT_OF_MEMORY", None) if refused else attempt(driver, name, *args)

        Driver.attempt = call_cuda

    def lift(self):
        self._exhausted = None

    def _audit(self, event, args):
        # `open` with a number, and `accept`, make their objects around a descriptor that they already have.
        if event == "open" and isinstance(args[0], int):
            return
        if event in _AUDITED and not (event == "socket.__new__" and sys._getframe(2).f_code.co_name == "accept"):
            self._acquire(_AUDITED[event])

    def _wrap(self, kind, work):
        def wrapped(*args, **kwargs):
            self._acquire(kind, args[0].name if kind == "thread" else "")
            return work(*args, **kwargs)

        return wrapped

    def _acquire(self, kind, detail=""):
        if self._fails(kind, detail):
            raise _ERRORS[kind]()

    def _fails(self, kind, detail):
        if not (callers := _callers()):
            return False
        site = " ".join(filter(None, (kind, detail, "at", " < ".join(callers))))
        self.sites[site] = None
        if site == self._target and not self.struck:
            self.struck, self._exhausted = True, kind if self._lasting else None
            return True
        return kind == self._exhausted


def _callers():
    """The innermost two of blockmgr's frames, or nothing if a test, the stand-in or an import is acquiring."""
    frame, found = sys._getframe(), []
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    while frame is not None and len(found) < 2:
        path = frame.f_code.co_filename
        if (path.startswith(_NOT_OURS) and path != __file__) or path.endswith("/linecache.py"):
            break
        if path.startswith(_PACKAGE) and not path.endswith(_PLUMBING):
            found.append(f"{path.removeprefix(_PACKAGE)}:{frame.f_lineno}")
        frame = frame.f_back
    return found


class Limit:
    """The kernel's own limit, `spare` above what is in use. Unlike a `Shortage`, it reaches NIXL and UCX too."""

    struck = True

    def __init__(self, kind, spare):
        self.sites = {}
        self._limit = resource.RLIMIT_NPROC if kind == "threads" else resource.RLIMIT_NOFILE
        self._before = resource.getrlimit(self._limit)
        if kind == "threads" and os.getuid() == 0:  # Root has no such limit.
            os.setuid(_UNUSED_ID + os.getpid())
        if kind == "threads":
            processes = [each.info for each in psutil.process_iter(["uids", "num_threads"])]
            used = sum(each["num_threads"] for each in processes if each["uids"] and each["uids"].real == os.getuid())
        else:
            used = max(map(int, os.listdir("/proc/self/fd")))
        resource.setrlimit(self._limit, (used + spare, self._before[1]))

    def lift(self):
        resource.setrlimit(self._limit, self._before)
