"""The functions of `cuda.bindings.driver` that blockmgr calls, on the host, and as strict as the driver documents.

Types and constants are the real module's. A function returns the status, and then its results.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from blockmgr.transfer.testing.standin import kernels
from blockmgr.transfer.testing.standin.memory import AddressSpace, Allocation
from blockmgr.transfer.testing.standin.streams import ThreadStream

_FIRST_CONTEXT = 0x1000
_MAX_THREADS = 512  # The copy kernel's launch bound.


class CudaCallError(Exception):
    """Its argument is a CUresult's name, without CUDA_ERROR_."""


def _require(condition: object, error: str = "INVALID_VALUE") -> None:
    if not condition:
        raise CudaCallError(error)


def _entry(results: int = 0, *, context: bool = True) -> Callable[[Callable[..., Any]], Callable[..., tuple[Any, ...]]]:
    def wrap(function: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
        @functools.wraps(function)
        def call(self: Bindings, *args: Any) -> tuple[Any, ...]:
            name = function.__name__
            self.calls[name] += 1
            self.last_arguments[name] = args
            try:
                if name in self.refusals:
                    raise CudaCallError(self.refusals[name])
                if name != "cuDriverGetVersion":
                    started = self.started or self.active or name == "cuInit"
                    _require(started and self.pid == os.getpid(), "NOT_INITIALIZED")
                if context:
                    _require(self.thread.contexts, "INVALID_CONTEXT")
                    _require(not self.fault, self.fault)
                found = function(self, *args)
                return (cu.CUresult.CUDA_SUCCESS, *(found if results > 1 else [found] * results))
            except CudaCallError as refusal:
                return (getattr(cu.CUresult, f"CUDA_ERROR_{refusal}"), *[None] * results)

        return call

    return wrap


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.contexts: list[int] = []
        self.mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class Bindings:
    """`refusals` makes functions fail, by name. After a `fault` nothing runs and every call fails, as on a GPU."""

    def __init__(self, gpus: int) -> None:
        self.memory = AddressSpace()
        self.thread = _ThreadState()
        self.calls: Counter[str] = Counter()
        self.last_arguments: dict[str, tuple[Any, ...]] = {}
        self.refusals: dict[str, str] = {}
        self.fault = ""
        self.started, self.pid = False, os.getpid()
        self.registration_limit = 512 << 30
        self.active: set[int] = set()  # The GPUs that have a context.
        self.spoiled_capture = False
        self.version = cu.CUDA_VERSION
        self.streams: dict[int, ThreadStream] = {}
        self.default_streams = [ThreadStream(0, index, self._on_error) for index in range(gpus)]
        self._handles = itertools.count(0x2000)
        self._events: dict[int, tuple[int, threading.Event | None]] = {}
        self._functions: dict[int, tuple[int, str]] = {}
        self._kept: list[object] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("cu"):
            raise AttributeError(f"the stand-in has no {name}")
        return getattr(cu, name)

    def new_stream(self, device: int) -> ThreadStream:
        stream = ThreadStream(next(self._handles), device, self._on_error)
        self.streams[stream.cuda_stream] = stream
        return stream

    def _on_error(self, error: Exception) -> None:
        self.fault = self.fault or (str(error) if isinstance(error, CudaCallError) else "LAUNCH_FAILED")

    @property
    def _device(self) -> int:
        return self.thread.contexts[-1]

    def _stream(self, handle: Any) -> ThreadStream:
        legacy = int(handle) in (0, cu.CU_STREAM_LEGACY)
        stream = self.default_streams[self._device] if legacy else self.streams.get(int(handle))
        if stream is None or stream.device_index != self._device:
            raise CudaCallError("INVALID_HANDLE")
        return stream

    def _unsafe_in_capture(self) -> None:
        relaxed = self.thread.mode == cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        if not relaxed and any(stream.capturing for stream in self.streams.copy().values()):
            self.spoiled_capture = True
            raise CudaCallError("STREAM_CAPTURE_UNSUPPORTED")

    def _allocate(self, nbytes: int, device: int | None) -> int:
        self._unsafe_in_capture()
        array = self.memory.allocate(nbytes, device)
        array[:: 1 + (nbytes >> 14)] = 0xA5  # New memory holds anything.
        self._kept.append(array)
        return int(array.ctypes.data)

    @_entry(context=False)
    def cuInit(self, Flags: int) -> None:
        _require(Flags == 0)
        self.started = True

    @_entry(1, context=False)
    def cuDriverGetVersion(self) -> Any:
        return self.version

    @_entry(1, context=False)
    def cuDeviceGet(self, ordinal: int) -> Any:
        _require(0 <= ordinal < len(self.default_streams), "INVALID_DEVICE")
        return cu.CUdevice(ordinal)

    @_entry(1, context=False)
    def cuDeviceGetAttribute(self, attrib: Any, dev: Any) -> int:
        values = {"COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0, "MULTIPROCESSOR_COUNT": 24}
        return values[attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @_entry(1, context=False)
    def cuDeviceGetPCIBusId(self, length: int, dev: Any) -> bytes:
        return f"0000:F{int(dev):X}:00.0\0".encode().ljust(length)

    @_entry(1, context=False)
    def cuDevicePrimaryCtxRetain(self, dev: Any) -> Any:
        self.active.add(int(dev))
        return cu.CUcontext(_FIRST_CONTEXT + int(dev))

    @_entry(2, context=False)
    def cuDevicePrimaryCtxGetState(self, dev: Any) -> tuple[int, int]:
        return 0, int(int(dev) in self.active)

    @_entry(context=False)
    def cuCtxPushCurrent(self, ctx: Any) -> None:
        self.thread.contexts.append(int(ctx) - _FIRST_CONTEXT)

    @_entry(1, context=False)
    def cuCtxPopCurrent(self) -> Any:
        _require(self.thread.contexts, "INVALID_CONTEXT")
        return cu.CUcontext(_FIRST_CONTEXT + self.thread.contexts.pop())

    @_entry(1, context=False)
    def cuThreadExchangeStreamCaptureMode(self, mode: Any) -> Any:
        before, self.thread.mode = self.thread.mode, mode
        return before

    @_entry(1)
    def cuStreamCreateWithPriority(self, flags: int, priority: int) -> Any:
        # Without this flag a stream would take turns with the default one, which nothing here imitates.
        _require(flags == cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return cu.CUstream(self.new_stream(self._device).cuda_stream)

    @_entry(1)
    def cuStreamIsCapturing(self, hStream: Any) -> Any:
        return cu.CUstreamCaptureStatus(int(self._stream(hStream).capturing))

    @_entry()
    def cuStreamSynchronize(self, hStream: Any) -> None:
        self._unsafe_in_capture()
        self._stream(hStream).synchronize()
        _require(not self.fault, self.fault)

    @_entry()
    def cuStreamWaitEvent(self, hStream: Any, hEvent: Any, Flags: int) -> None:
        _require(Flags == 0)
        stream = self._stream(hStream)
        if (reached := self._events[int(hEvent)][1]) is not None:
            stream.put(reached.wait)

    @_entry()
    def cuStreamWaitValue32(self, stream: Any, addr: Any, value: int, flags: int) -> None:
        _require(flags == cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ and self.memory.find(int(addr)))
        word = ctypes.c_uint32.from_address(int(addr))

        def wait() -> None:
            while ctypes.c_int32(word.value - value).value < 0:
                time.sleep(0.001)

        self._stream(stream).put(wait)

    @_entry(1)
    def cuEventCreate(self, Flags: int) -> Any:
        handle = next(self._handles)
        self._events[handle] = self._device, None
        return cu.CUevent(handle)

    @_entry()
    def cuEventRecord(self, hEvent: Any, hStream: Any) -> None:
        _require(self._events[int(hEvent)][0] == self._device, "INVALID_HANDLE")
        self._events[int(hEvent)] = self._device, self._stream(hStream).mark()

    @_entry()
    def cuEventSynchronize(self, hEvent: Any) -> None:
        self._unsafe_in_capture()
        if (reached := self._events[int(hEvent)][1]) is not None:
            reached.wait()
        _require(not self.fault, self.fault)

    @_entry(1)
    def cuMemAlloc(self, bytesize: int) -> Any:
        return cu.CUdeviceptr(self._allocate(bytesize, self._device))

    @_entry(1)
    def cuMemHostAlloc(self, bytesize: int, Flags: int) -> int:
        _require(Flags == cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP)
        return self._allocate(bytesize, None)

    @_entry()
    def cuMemHostRegister(self, p: int, bytesize: int, Flags: int) -> None:
        self._unsafe_in_capture()
        _require(bytesize and Flags == cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP)
        _require(bytesize < self.registration_limit, "OUT_OF_MEMORY")
        known = self.memory.allocations.copy().values()
        _require(all(one.end <= p or p + bytesize <= one.start for one in known), "HOST_MEMORY_ALREADY_REGISTERED")
        self.memory.allocations[p] = Allocation(p, p + bytesize, None)

    @_entry()
    def cuMemHostUnregister(self, p: int) -> None:
        _require(self.memory.allocations.pop(p, None), "HOST_MEMORY_NOT_REGISTERED")

    @_entry(1)
    def cuPointerGetAttribute(self, attribute: Any, ptr: int) -> int:
        if (found := self.memory.find(ptr)) is None:
            raise CudaCallError("INVALID_VALUE")
        if attribute == cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            kinds = cu.CUmemorytype
            return int(kinds.CU_MEMORYTYPE_HOST if found.device is None else kinds.CU_MEMORYTYPE_DEVICE)
        _require(attribute == cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
        _require(found.device in (None, self._device))
        return ptr

    @_entry(2)
    def cuMemGetAddressRange(self, dptr: Any) -> tuple[Any, int]:
        if (found := self.memory.find(int(dptr))) is None:
            raise CudaCallError("NOT_FOUND")
        return cu.CUdeviceptr(found.start), found.end - found.start

    @_entry()
    def cuMemcpyAsync(self, dst: Any, src: Any, ByteCount: int, hStream: Any) -> None:
        self._copy([int(dst)], [int(src)], [ByteCount], self._stream(hStream))

    @_entry()
    def cuMemcpyBatchAsync(
        self, dsts: Any, srcs: Any, sizes: Any, count: int, attrs: Any, attrsIdxs: Any, numAttrs: int, hStream: Any
    ) -> None:
        _require(self.version >= 12080, "NOT_SUPPORTED")
        _require(len(dsts) == len(srcs) == len(sizes) == count >= numAttrs == len(attrs) == len(attrsIdxs))
        _require(attrsIdxs[0] == 0 and int(hStream) in self.streams)
        _require(attrs[0].srcAccessOrder == cu.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM)
        self._copy(list(map(int, dsts)), list(map(int, srcs)), list(sizes), self._stream(hStream))

    def _copy(self, dsts: list[int], srcs: list[int], sizes: list[int], stream: ThreadStream) -> None:
        starts = np.array(dsts + srcs)
        ends = starts + np.array(sizes * 2)
        _require(min(sizes) > 0 and self.memory.reaches(stream.device_index, starts, ends))

        def work() -> None:
            _require(not self.fault and self.memory.reaches(stream.device_index, starts, ends), "ILLEGAL_ADDRESS")
            for piece in reversed(list(zip(dsts, srcs, sizes, strict=True))):  # A batch has no order.
                ctypes.memmove(*piece)

        stream.put(work)

    @_entry(1)
    def cuModuleLoadData(self, image: bytes) -> Any:
        self._unsafe_in_capture()
        return cu.CUmodule(_FIRST_CONTEXT + self._device)

    @_entry(1)
    def cuModuleGetFunction(self, hmod: Any, name: bytes) -> Any:
        _require(int(hmod) - _FIRST_CONTEXT == self._device, "INVALID_HANDLE")
        _require(hasattr(kernels.library(), f"run_{name.decode()}"), "NOT_FOUND")
        handle = next(self._handles)
        self._functions[handle] = self._device, name.decode()
        return cu.CUfunction(handle)

    @_entry()
    def cuLaunchKernel(
        self,
        f: Any,
        gridDimX: int,
        gridDimY: int,
        gridDimZ: int,
        blockDimX: int,
        blockDimY: int,
        blockDimZ: int,
        sharedMemBytes: int,
        hStream: Any,
        kernelParams: int,
        extra: int,
    ) -> None:
        device, name = self._functions[int(f)]
        _require(device == self._device, "INVALID_HANDLE")
        _require(gridDimX > 0 and 0 < blockDimX <= _MAX_THREADS)
        _require(gridDimY == gridDimZ == blockDimY == blockDimZ == 1)
        argument = ctypes.string_at(ctypes.c_int64.from_address(kernelParams).value, kernels.argument_bytes(name))

        def work() -> None:
            _require(not self.fault)
            for starts, ends in kernels.touched(name, argument):
                _require(self.memory.reaches(device, starts, ends, across=True), "ILLEGAL_ADDRESS")
            _require(kernels.run(name, argument, gridDimX, blockDimX), "MISALIGNED_ADDRESS")

        self._stream(hStream).put(work)
