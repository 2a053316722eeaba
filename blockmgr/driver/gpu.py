"""One GPU, in the primary context that torch uses too. Its streams, events, kernels and buffers last for the process.

Nothing is destroyed or freed, because freeing waits for the whole device. Events and buffers are used again.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from blockmgr.driver.nvrtc import Program, compile_for
from blockmgr.driver.pool import Pool
from blockmgr.driver.runtime import Stream
from blockmgr.runtime.signals import uninterrupted

if TYPE_CHECKING:
    from blockmgr.driver.api import Driver


# Drivers have crashed on a batch of tens of thousands of pieces.
_MAX_BATCH = 512
# From release 580, the driver fails to register 512 GiB in one call.
_MAX_REGISTERED_BYTES = 256 << 30


class _Thread(threading.local):
    gpu: Gpu | None = None


_thread = _Thread()


class Gpu:
    """Any thread may call any method. `pinned` lends mapped host memory, and `memory` the GPU's own."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver = driver
        self.index = index
        self._cu = cu = driver.cu
        self._device = driver.call("cuDeviceGet", index)
        self._context = driver.call("cuDevicePrimaryCtxRetain", self._device)
        self.arch = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.sms = self._attribute("MULTIPROCESSOR_COUNT")
        mapped = int(cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP)
        self.pinned = Pool(lambda nbytes: int(self.call("cuMemHostAlloc", nbytes, mapped)))
        self.memory = Pool(lambda nbytes: int(self.call("cuMemAlloc", nbytes)))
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
        """Borrow the thread, and leave it as it was. In the relaxed mode, no call here spoils a graph capture.

        Enter it only where Ctrl-C is held back, or the thread may be left on this GPU.
        """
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

    @uninterrupted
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

    @uninterrupted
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

    @uninterrupted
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

    @uninterrupted
    def reaches(self, addresses: Sequence[int]) -> bool:
        """Whether a kernel can use each of these addresses as it is."""
        attribute = self._cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        with self.current():
            return all(
                int(self.driver.attempt("cuPointerGetAttribute", attribute, at)[1] or 0) == at for at in addresses
            )

    @uninterrupted
    def holds_any(self, addresses: Sequence[int]) -> bool:
        """Whether any of these addresses is in a GPU's own memory."""
        cu, attempt = self._cu, self.driver.attempt
        attribute, own = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        with self.current():
            return any(int(attempt("cuPointerGetAttribute", attribute, at)[1] or 0) == int(own) for at in addresses)

    @uninterrupted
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

    @uninterrupted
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
