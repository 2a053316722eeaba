"""The process's CUDA driver, whose failures are exceptions, and its GPUs. Call them inside an entry point.

Nothing is destroyed or freed, because freeing waits for the whole device. Events and buffers are used again.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import re
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from blockmgr.driver.nvrtc import Program, compile_for
from blockmgr.driver.pool import BufferPool
from blockmgr.driver.runtime import Stream, TorchRuntime
from blockmgr.errors import CapacityError, ConfigError, DeviceError, UnavailableError
from blockmgr.runtime.forks import cached_property

NO_STREAM = object()  # In place of a stream, for memory that is known to be ready.

_LOWEST_ADDRESS = 4096
_FORKED = "CUDA does not survive a fork; start this process with the `spawn` method"
# Drivers have crashed on a batch of tens of thousands of pieces.
_MAX_BATCH = 512
# From release 580, the driver fails to register 512 GiB in one call.
_MAX_REGISTERED_BYTES = 256 << 30


class _CurrentGpu(threading.local):
    """The GPU whose context this thread has entered."""

    gpu: Gpu | None = None


_thread = _CurrentGpu()


class Driver:
    """Owns the process's `Gpu`s, for any thread.

    `cu` is `cuda.bindings.driver`, imported on first use. `runtime` is what torch knows of the GPUs.
    """

    def __init__(self, runtime: TorchRuntime, cu: Any = None) -> None:
        self.runtime = runtime
        self._cu = cu
        self._gpus: dict[int, Gpu] = {}
        self._lock = threading.Lock()
        self._pid: int | None = None

    @property
    def cu(self) -> Any:
        if self._cu is None:
            try:
                cu = importlib.import_module("cuda.bindings.driver")
            except ImportError as error:
                raise UnavailableError(f"{error}; install it with `pip install cuda-bindings`") from error
            version = getattr(importlib.import_module("cuda.bindings"), "__version__", "12.8")
            if tuple(map(int, re.findall(r"\d+", version)[:3])) < (12, 9, 1):
                raise UnavailableError(
                    f"cuda-bindings {version} would stop every Python thread while one waits for the GPU; "
                    "run `pip install 'cuda-bindings>=12.9.1,<13'`"
                )
            self._cu = cu
        return self._cu

    def in_use(self) -> Gpu | None:
        """A GPU on which this process has a context already, so that a question about a pointer starts nothing.

        Torch cannot tell: it pins memory before it counts as initialised, and a new thread's current device is 0.
        """
        if self.forked or not self.runtime.has_cuda():
            return None
        if known := list(self._gpus.values()):
            return known[0]
        index = 0
        # This fails past the last GPU, and wherever CUDA was not started.
        while (device := self.attempt("cuDeviceGet", index)[1]) is not None:
            if self._has_context(device):
                return self.gpu(index)
            index += 1
        return None

    def worked_on(self) -> Gpu | None:
        """As `in_use`, but this thread's current GPU goes first. A rank often has a stray context on the first GPU."""
        if (gpu := self.in_use()) is not None and self.runtime.started():
            index = self.runtime.current_device()
            if self._has_context(self.call("cuDeviceGet", index)):
                return self.gpu(index)
        return gpu

    def _has_context(self, device: Any) -> bool:
        return bool((state := self.attempt("cuDevicePrimaryCtxGetState", device)[1]) and state[1])

    @property
    def forked(self) -> bool:
        return self._pid not in (None, os.getpid())

    def check_process(self) -> None:
        if self.forked:
            raise UnavailableError(_FORKED)

    def attempt(self, name: str, *args: Any) -> tuple[str | None, Any]:
        """Returns the error's name, if there is one, and the call's result, or its several results."""
        function = getattr(self.cu, name)
        try:
            status, *results = function(*args)
        except RuntimeError as error:  # The bindings found no driver, or one without this function.
            raise UnavailableError(f"{name} cannot be called ({error}); install a current NVIDIA driver") from error
        return (self.cu.CUresult(status).name, None) if status else (None, results[0] if len(results) == 1 else results)

    def call(self, name: str, *args: Any) -> Any:
        failure, result = self.attempt(name, *args)
        if failure == "CUDA_ERROR_OUT_OF_MEMORY":
            raise CapacityError(f"{name} found no memory; free some, or call warmup() before it is all taken")
        if failure:
            raise DeviceError(f"{name} failed with {failure}; if every CUDA call now fails, restart the process")
        return result

    def gpu(self, index: int) -> Gpu:
        self.check_process()
        with self._lock:
            if index not in self._gpus:
                # This is the answer in the child of a process in which torch, and not blockmgr, had started CUDA.
                if (failure := self.attempt("cuInit", 0)[0]) == "CUDA_ERROR_NOT_INITIALIZED":
                    raise UnavailableError(_FORKED)
                if failure:
                    raise UnavailableError(f"cuInit failed with {failure}; see whether `nvidia-smi` works")
                self._pid = os.getpid()
                self._gpus[index] = Gpu(self, index)
            return self._gpus[index]

    def stream(self, stream: Any, device: int) -> Stream:
        """A caller's stream: one of torch's, a raw handle on `device`, or None for this thread's current one there."""
        if stream is None:
            stream = self.runtime.current_stream(device)
        if isinstance(stream, torch.Stream) and stream.device.type == "cuda" and not hasattr(stream, "cuda_stream"):
            # This is the kind that torch.accelerator gives.
            stream = torch.cuda.Stream(
                stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
            )
        if hasattr(stream, "cuda_stream"):
            device, stream = stream.device_index, stream.cuda_stream
        # Past the default streams' 0 to 2, a handle is a pointer. The driver would follow a `stream_id`, and crash.
        if type(stream) is not int or not (0 <= stream <= 2 or _LOWEST_ADDRESS <= stream < 1 << 64):
            raise ConfigError(f"stream is {stream!r:.80}; pass a torch.cuda.Stream, or its cuda_stream")
        # The bindings can be told to read 0 as a stream of the thread's own. To torch it is the legacy stream.
        found = Stream(device, self.cu.CUstream(stream or self.cu.CU_STREAM_LEGACY))
        if self.gpu(device).call("cuStreamIsCapturing", found.handle):
            raise ConfigError("the stream is capturing a CUDA graph; start copies and wait for them outside the graph")
        return found

    @cached_property
    def version(self) -> int:
        """The newest CUDA that the driver serves, as in 12080."""
        return int(self.call("cuDriverGetVersion"))

    @cached_property
    def batches_copies(self) -> bool:
        """cuMemcpyBatchAsync came in CUDA 12.8, and its arguments changed in 13."""
        driver, bindings = self.version, self.cu.CUDA_VERSION
        return bool(min(driver, bindings) >= 12080 and driver // 1000 >= bindings // 1000)


class Gpu:
    """One GPU, in the primary context that torch uses too. Any thread may call it.

    It owns our streams, events and kernels there. `pinned` lends mapped host memory, and `memory` the GPU's own.
    """

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver = driver
        self.index = index
        self._cu = cu = driver.cu
        self._device = driver.call("cuDeviceGet", index)
        self._context = driver.call("cuDevicePrimaryCtxRetain", self._device)
        self.arch = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.sms = self._attribute("MULTIPROCESSOR_COUNT")
        mapped = int(cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP)
        self.pinned = BufferPool(lambda nbytes: int(self.call("cuMemHostAlloc", nbytes, mapped)))
        self.memory = BufferPool(lambda nbytes: int(self.call("cuMemAlloc", nbytes)))
        self._lock = threading.Lock()
        self._streams: dict[Hashable, Stream] = {}
        self._modules: dict[Program, Any] = {}
        self._functions: dict[tuple[Program, str], Any] = {}
        self._events: dict[weakref.ref[Event], Any] = {}
        self._dropped: list[weakref.ref[Event]] = []
        self._registered: dict[int, list[int]] = {}

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.driver.call("cuDeviceGetAttribute", attribute, self._device))

    @property
    def bus_id(self) -> str:
        """As sysfs spells it."""
        text: bytes = self.driver.call("cuDeviceGetPCIBusId", 32, self._device)
        return text.partition(b"\0")[0].decode().strip().lower()[-12:]

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Borrow the thread, and leave it as it was. In the relaxed mode, no call here spoils a graph capture."""
        call, outer = self.driver.call, _thread.gpu
        if outer is self:  # Each call gives up the GIL, and a busy thread is slow to give it back.
            yield
            return
        self.driver.check_process()
        _thread.gpu = None  # A finalizer may call the driver at any point of this.
        call("cuCtxPushCurrent", self._context)
        try:
            relaxed = self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                _thread.gpu = self
                yield
            finally:
                _thread.gpu = None
                call("cuThreadExchangeStreamCaptureMode", mode)
        finally:
            self.driver.attempt("cuCtxPopCurrent")
            _thread.gpu = outer

    def call(self, name: str, *args: Any) -> Any:
        with self.current():
            return self.driver.call(name, *args)

    def stream(self, name: Hashable, *, urgent: bool = True) -> Stream:
        """One of our own, which never waits for the default stream. An urgent one gets SMs before the model does."""
        with self._lock:
            if name not in self._streams:
                flags = int(self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
                handle = self.call("cuStreamCreateWithPriority", flags, -1 if urgent else 0)
                self._streams[name] = Stream(self.index, handle)
            return self._streams[name]

    def record(self, stream: Stream) -> Event:
        """An event after all that is now queued on one of this GPU's streams."""
        try:
            handle = self._events.pop(self._dropped.pop())
        except IndexError:
            flags = self._cu.CUevent_flags  # A thread that waits for it sleeps, and does not spin.
            handle = self.call("cuEventCreate", int(flags.CU_EVENT_BLOCKING_SYNC) | int(flags.CU_EVENT_DISABLE_TIMING))
        event = Event(self, handle)
        self._events[weakref.ref(event, self._dropped.append)] = handle  # A `__del__` could swallow Ctrl-C.
        self.call("cuEventRecord", handle, stream.handle)
        return event

    def function(self, program: Program, name: str) -> Any:
        """The first use compiles the program, and loading it may wait for the whole device."""
        if (program, name) not in self._functions:
            image = compile_for(program, self.arch, self.driver.version)
            with self._lock:
                if program not in self._modules:
                    self._modules[program] = self.call("cuModuleLoadData", image)
                self._functions[program, name] = self.call("cuModuleGetFunction", self._modules[program], name.encode())
        return self._functions[program, name]

    def launch(self, function: Any, blocks: int, threads: int, stream: Stream, fields: Sequence[int]) -> None:
        """Each of our kernels takes one struct of 64-bit fields, which the driver copies before it returns."""
        struct = (ctypes.c_int64 * len(fields))(*fields)
        params = (ctypes.c_void_p * 1)(ctypes.addressof(struct))
        self.call(
            "cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream.handle, ctypes.addressof(params), 0
        )

    def copy(self, dsts: list[int], srcs: list[int], sizes: list[int], stream: Stream) -> None:
        """Queue pieces, of which none overlap, on the copy engines."""
        cu, call = self._cu, self.driver.call
        targets, sources = list(map(cu.CUdeviceptr, dsts)), list(map(cu.CUdeviceptr, srcs))
        with self.current():
            if len(sizes) > 1 and self.driver.batches_copies:
                attributes = cu.CUmemcpyAttributes()
                attributes.srcAccessOrder = cu.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
                # Or the driver is free to copy with a kernel of its own, on any number of SMs.
                attributes.flags = int(cu.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE)
                for rows in (slice(first, first + _MAX_BATCH) for first in range(0, len(sizes), _MAX_BATCH)):
                    batch = targets[rows], sources[rows], sizes[rows]
                    call("cuMemcpyBatchAsync", *batch, len(sizes[rows]), [attributes], [0], 1, stream.handle)
            else:
                for piece in zip(targets, sources, sizes, strict=True):
                    call("cuMemcpyAsync", *piece, stream.handle)

    def reaches(self, addresses: Sequence[int]) -> bool:
        """Whether a kernel can use each of these addresses as it is."""
        attribute = self._cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        with self.current():
            return all(
                int(self.driver.attempt("cuPointerGetAttribute", attribute, at)[1] or 0) == at for at in addresses
            )

    def holds_any(self, addresses: Sequence[int]) -> bool:
        """Whether any of these addresses is in a GPU's own memory."""
        cu, attempt = self._cu, self.driver.attempt
        attribute, own = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        with self.current():
            return any(int(attempt("cuPointerGetAttribute", attribute, at)[1] or 0) == int(own) for at in addresses)

    def allocation_end(self, address: int) -> int:
        """One past the last byte of the allocation that has this address."""
        start, nbytes = self.call("cuMemGetAddressRange", self._cu.CUdeviceptr(address))
        return int(start) + int(nbytes)

    def page_lock(self, address: int, nbytes: int) -> None:
        """All of it, or none."""
        flags, end = int(self._cu.CU_MEMHOSTREGISTER_PORTABLE | self._cu.CU_MEMHOSTREGISTER_DEVICEMAP), address + nbytes
        starts = self._registered[address] = []
        try:
            for start in range(address, end, _MAX_REGISTERED_BYTES):
                self.call("cuMemHostRegister", start, min(end - start, _MAX_REGISTERED_BYTES), flags)
                starts.append(start)
        except BaseException:
            self.page_unlock(address)
            raise

    def page_unlock(self, address: int) -> None:
        for start in self._registered.pop(address):
            self.call("cuMemHostUnregister", start)


class Event:
    """A point in a stream. A wait takes the event as it stands, so its handle can be used again once it is dropped."""

    def __init__(self, gpu: Gpu, handle: Any) -> None:
        self._gpu = gpu
        self._handle = handle

    def hold(self, stream: Stream) -> None:
        """Make a stream, on any GPU, wait for it."""
        self._gpu.driver.gpu(stream.device).call("cuStreamWaitEvent", stream.handle, self._handle, 0)

    def wait(self) -> None:
        """Afterwards the host also sees all that the earlier kernels wrote to mapped memory."""
        self._gpu.call("cuEventSynchronize", self._handle)


_active = Driver(TorchRuntime())


def active() -> Driver:
    return _active


@contextlib.contextmanager
def use(driver: Driver) -> Iterator[None]:
    """Put a stand-in in the driver's place, for every thread."""
    global _active
    before, _active = _active, driver
    try:
        yield
    finally:
        _active = before
