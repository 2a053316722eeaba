"""Compile CUDA source with NVRTC, once for each architecture. It needs no GPU."""

from __future__ import annotations

import importlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from blockmgr.errors import DeviceError, UnavailableError

# NVRTC comes without the standard headers.
_STDINT = b"""#pragma once
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef long long int64_t;
"""
# The kernels need nothing newer. Some later numbers belong to chips of their own, or were renamed, as 101 was.
_PTX_ARCH = 90


class Program(NamedTuple):
    """A CUDA source file, and the headers that it includes."""

    source: Path
    headers: tuple[Path, ...] = ()


@cache
def compile_for(program: Program, arch: int, driver: int | None = None) -> bytes:
    """Machine code for sm_`arch`, or PTX for the driver to finish where the GPU is newer than NVRTC.

    `driver` is the CUDA version of the driver that is to load it, as in 12080.
    """
    if driver is not None and (major := _call("nvrtcVersion")) > driver // 1000:
        raise UnavailableError(
            f"NVRTC is of CUDA {major}, and this driver loads only code of CUDA {driver // 1000}; "
            f"update the driver, or run `pip install 'cuda-bindings=={driver // 1000}.*'`"
        )
    older = [known for known in _call("nvrtcGetSupportedArchs") if known <= arch]
    if not older:
        raise UnavailableError(f"this NVRTC no longer compiles for sm_{arch}; install a torch built for an older CUDA")
    kind, target = ("CUBIN", f"sm_{arch}") if arch in older else ("PTX", f"compute_{min(max(older), _PTX_ARCH)}")
    options = [f"--gpu-architecture={target}".encode(), b"--std=c++17", b"--device-as-default-execution-space"]
    headers = {b"stdint.h": _STDINT} | {path.name.encode(): path.read_bytes() for path in program.headers}
    source, name = program.source.read_bytes(), program.source.name
    unit = _call("nvrtcCreateProgram", source, name.encode(), len(headers), list(headers.values()), list(headers))
    try:
        try:
            _call("nvrtcCompileProgram", unit, len(options), options)
        except DeviceError as error:
            log = _output(unit, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"{name} does not compile for {target}:\n{log}") from error
        return _output(unit, kind)
    finally:
        _call("nvrtcDestroyProgram", unit)


def _output(unit: Any, kind: str) -> bytes:
    output = bytes(_call(f"nvrtcGet{kind}Size", unit))  # The bindings fill it in place.
    _call(f"nvrtcGet{kind}", unit, output)
    return output


def _call(name: str, *args: Any) -> Any:
    try:
        status, *results = getattr(importlib.import_module("cuda.bindings.nvrtc"), name)(*args)
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(f"NVRTC cannot be loaded ({str(error).strip()}); {_way_to_nvrtc()}") from error
    if status:
        raise DeviceError(f"{name} failed with {status!r}")
    return results[0] if results else None


def _way_to_nvrtc() -> str:
    """The bindings load only the NVRTC of their own major version, and pip takes the newest beside any torch."""
    if not torch.version.cuda:
        return "a CUDA build of torch brings it, as does `pip install nvidia-cuda-nvrtc`"
    major = torch.version.cuda.partition(".")[0]
    return f"torch brings that of CUDA {major}, which needs `pip install 'cuda-bindings=={major}.*'`"
