"""What the disk can do with no layouts and no digests: fio, and raw NIXL from huge pages. Both use direct I/O."""

from __future__ import annotations

import errno
import json
import os
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np

from blockmgr.errors import TransferTimeoutError, UnavailableError
from blockmgr.layouts.file import storage_error
from blockmgr.layouts.memory import allocate_host
from blockmgr.transfer.backends.nixl import Agent, bindings

Direction = Literal["write", "read"]

FIO_ENGINES = ("io_uring", "libaio")
REQUEST_BYTES = 1 << 20
QUEUE_DEPTH = 128
_TIMEOUT = 300


def fio_seconds(path: Path, nbytes: int, direction: Direction, engine: str, *, huge_pages: bool = False) -> float:
    """The time for `nbytes` at the rate that fio reports, which leaves out its start-up."""
    if shutil.which("fio") is None:
        raise UnavailableError("fio is not installed; install the system's `fio` package")
    options = {
        "name": "bench",
        "filename": path.name,  # fio reads colons in a path as separators, so it runs in the file's directory.
        "size": _whole_requests(nbytes),
        # A job that may write fills its buffers first, so fio's reads pay for no page faults, as ours do not.
        "rw": "rw",
        "rwmixread": 100 if direction == "read" else 0,
        "ioengine": engine,
        "bs": REQUEST_BYTES,
        "iodepth": QUEUE_DEPTH,
        "direct": 1,
        "output-format": "json",
    }
    command = ["fio", *(f"--{key}={value}" for key, value in options.items())]
    # fio's own option for huge pages needs reserved ones. This asks glibc for transparent ones, as blockmgr uses.
    variables = os.environ | ({"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if huge_pages else {})
    done = subprocess.run(command, cwd=path.parent, env=variables, capture_output=True, text=True, timeout=_TIMEOUT)
    if done.returncode:
        complaint = (done.stderr or done.stdout).strip().partition("\n")[0]
        raise UnavailableError(f"fio failed: {complaint}")
    job = json.loads(done.stdout[done.stdout.index("{") :])["jobs"][0]
    return nbytes / float(job[direction]["bw_bytes"])


class RawNixl:
    """One buffer and one file, registered once, and moved with one request."""

    def __init__(self, path: Path, nbytes: int) -> None:
        self._opened = ExitStack()
        self._path, self._nbytes, self._size = path, nbytes, _whole_requests(nbytes)
        self._agent: Agent | None = None
        self._lists: list[Any] = []

    def seconds(self, direction: Direction) -> float:
        if self._agent is None:
            self._agent = self._open()
        nixl, agent = bindings(), self._agent
        operation = nixl.NIXL_WRITE if direction == "write" else nixl.NIXL_READ
        request = agent.raw.createXferReq(operation, *self._lists, agent.name, "", [agent.backend])
        start = time.perf_counter()
        status = agent.raw.postXferReq(request)
        while status == nixl.NIXL_IN_PROG:
            if time.perf_counter() - start > _TIMEOUT:
                _abandoned.append((self, self._opened.pop_all()))
                raise TransferTimeoutError(f"raw NIXL did not {direction} {self._path} within {_TIMEOUT} s")
            status = agent.raw.getXferStatus(request)
        elapsed = time.perf_counter() - start
        agent.raw.releaseXferReq(request)
        return elapsed * self._nbytes / self._size

    def close(self) -> None:
        self._opened.close()

    def _open(self) -> Agent:
        nixl, size = bindings(), self._size
        memory = allocate_host(size)
        memory.array.view(np.uint64)[:] = np.random.default_rng(0).bit_generator.random_raw(size // 8)
        self._buffer = memory
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
            self._opened.callback(os.close, descriptor)
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
                raise UnavailableError("this file system has no direct I/O; choose another with --dir") from error
            raise storage_error(error, f"create {self._path}") from error
        try:
            agent = Agent("POSIX", {"use_uring": "true"})
        except UnavailableError:
            agent = Agent("POSIX", {"use_aio": "true"})
        self._opened.callback(agent.close)
        for kind, start, owner in ((nixl.DRAM_SEG, memory.address, 0), (nixl.FILE_SEG, 0, descriptor)):
            agent.raw.registerMem(nixl.nixlRegDList(kind, [(start, size, owner, "")]), [agent.backend])
            requests = [(start + offset, REQUEST_BYTES, owner) for offset in range(0, size, REQUEST_BYTES)]
            self._lists.append(nixl.nixlXferDList(kind, requests))
        return agent


# Nothing in NIXL cancels: what a stuck request may still touch is kept for good.
_abandoned: list[object] = []


def _whole_requests(nbytes: int) -> int:
    return -(-nbytes // REQUEST_BYTES) * REQUEST_BYTES
