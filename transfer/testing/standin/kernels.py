"""The CUDA kernels' own source, compiled for the host, and the addresses that a launch touches."""

from __future__ import annotations

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from blockmgr.errors import UnavailableError
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.backends.cuda.launch import KERNELS
from blockmgr.transfer.backends.cuda.tasks import TASK
from blockmgr.transfer.plan import Mode

# A fortified longjmp, or a shadow stack, would refuse to switch between fibers.
_FLAGS = ("-O2", "-std=c++17", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fcf-protection=none")


@cache
def library() -> ctypes.CDLL:
    if (compiler := shutil.which("c++") or shutil.which("g++")) is None:
        raise UnavailableError("the CUDA stand-in compiles the kernels for the host; install g++")
    with tempfile.TemporaryDirectory() as directory:
        output = f"{directory}/kernels.so"
        command = [compiler, *_FLAGS, f"-I{KERNELS}", str(Path(__file__).with_name("shim.cpp")), "-o", output]
        built = subprocess.run(command, capture_output=True, text=True)
        if built.returncode:
            raise UnavailableError(f"the kernels do not compile for the host:\n{built.stderr}")
        return ctypes.CDLL(output)


def argument_bytes(name: str) -> int:
    return ctypes.c_int64.in_dll(library(), f"bytes_{name}").value


def run(name: str, argument: bytes, blocks: int, threads: int) -> bool:
    """Returns whether every access was aligned."""
    function = getattr(library(), f"run_{name}")
    function.restype = ctypes.c_bool
    return bool(function(argument, blocks, threads))


def touched(name: str, argument: bytes) -> Iterator[tuple[Ints, Ints]]:
    """The starts and ends of what a launch may touch. Each range comes before anything is read from it."""
    fields = np.frombuffer(argument, np.int64).tolist()
    if name == "measure_ticks":
        yield np.array(fields[:1]), np.array([fields[0] + 8 * fields[1]])
    if name != "copy_blocks":
        return
    table, src_ids, dst_ids, sums, stop, count, pairs, src_base, dst_base, _, mode = fields
    sum_bytes = 16 * count * pairs if mode & Mode.DIGEST else 0
    starts = np.array([table, src_ids, dst_ids, stop, sums if sum_bytes else stop])
    yield starts, starts + np.array([count * TASK.itemsize, 8 * pairs, 8 * pairs, 8, sum_bytes])
    tasks = np.frombuffer(ctypes.string_at(table, count * TASK.itemsize), TASK)
    for side, ids, base in (("src", src_ids, src_base), ("dst", dst_ids, dst_base))[: 1 + (mode & Mode.COPY)]:
        blocks = np.frombuffer(ctypes.string_at(ids, 8 * pairs), np.int64)
        starts = base + tasks[side] + blocks[:, None] * tasks[f"{side}_step"]
        spans = ((tasks["axes"]["count"] - 1) * tasks["axes"][side]).sum(axis=1) + tasks["run"]
        yield starts.ravel(), (starts + spans).ravel()
