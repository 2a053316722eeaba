"""What layouts need of a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from blockmgr import driver
from blockmgr.driver import Event, Gpu, numa
from blockmgr.errors import BlockmgrError, LayoutError, UnavailableError
from blockmgr.runtime.entry import entry_point

_MADV_WIPEONFORK = 18

_locked_by: dict[int, Gpu] = {}


def usable(index: int | None) -> int:
    """The index, by default the current one, of a GPU that can run. Any other raises with the probe's reason."""
    from blockmgr.transfer.capabilities import probe

    _check_index(index)
    runtime = driver.active().runtime
    # Asking torch for the current device, or for the count, starts CUDA. A masked GPU must not do that.
    if index is None:
        index = runtime.current_device() if runtime.started() else 0
    why = probe(trials=False).why_not(f"cuda:{index}")
    if why is None and index >= (count := runtime.count()):
        why = f"torch can use {count} GPUs; `blockmgr probe` tries each one, and says why it fails"
    if why is not None:
        raise UnavailableError(f"cuda:{index} cannot be used: {why}")
    return index


def _check_index(index: int | None) -> None:
    if index is not None and (type(index) is not int or index < 0):
        raise LayoutError(f"device is {index!r}; pass a GPU's index, such as 0")


def allocate(nbytes: int, index: int | None) -> torch.Tensor:
    """Zeroed bytes on GPU `index`, by default the current one."""
    index = usable(index)
    driver.active().gpu(index)  # In a forked process this says so, where torch would raise an error of its own.
    memory = driver.active().runtime.zeros(nbytes, index)
    synchronize(index)  # Or the zeros could land on top of a copy that was given another stream.
    return memory


def device_of(tensor: torch.Tensor) -> int | None:
    """The index of the tensor's GPU, or None for host memory."""
    if tensor.device.type not in ("cpu", "cuda"):
        raise LayoutError(f"a tensor is on {tensor.device}; only CPU and CUDA tensors can be used")
    return driver.active().runtime.device_of(tensor)


def current_stream(index: int) -> Any:
    """This thread's, to pass as `stream=` from another."""
    return driver.active().runtime.current_stream(index)


@entry_point
def record(index: int, stream: Any = None) -> Event:
    """An event after what is now queued on one stream, by default the current one."""
    cuda = driver.active()
    found = cuda.stream(stream, index)
    return cuda.gpu(found.device).record(found)


@entry_point
def synchronize(index: int, stream: Any = None) -> None:
    """Wait for what is now queued on one stream, by default the current one."""
    if stream is not driver.NO_STREAM:
        record(index, stream).wait()


@entry_point
def is_page_locked(tensor: torch.Tensor) -> bool:
    """Whether a kernel can reach this host memory at its own address."""
    with contextlib.suppress(UnavailableError):
        if tensor.numel() and (gpu := driver.active().in_use()) is not None:
            span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
            return gpu.reaches([tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size() - 1])
    return False


def page_lock(address: int, nbytes: int, near: int | None) -> str | None:
    """Page-lock untouched host memory and map it into every GPU. Returns None, or why that cannot be done.

    A forked child finds zeros there, unless the memory is shared. Otherwise a fork would copy every locked page, and
    before Linux 5.9 the parent's next write would part it from the page that the GPU goes on using.
    """
    _check_index(near)
    try:
        gpu = driver.active().gpu(usable(near))
        if (node := numa.node_of(gpu.bus_id)) is not None:
            numa.prefer(address, nbytes, node)
        gpu.page_lock(address, nbytes)
    except BlockmgrError as error:
        return str(error)
    _locked_by[address] = gpu
    if not gpu.reaches([address]):
        page_unlock(address)
        return "this system maps registered memory at another address"
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), _MADV_WIPEONFORK)
    return None


def page_lock_array(array: NDArray[np.uint8], near: int | None) -> str | None:
    """`page_lock` a view of a mapping, for as long as any view of that lives."""
    address, whole = array.ctypes.data, array.base
    assert whole is not None
    if (why := page_lock(address, array.nbytes, near)) is None:
        # Holding the mapping keeps the pages in place until they are unlocked.
        weakref.finalize(whole, lambda _: page_unlock(address), whole.base).atexit = False
    return why


@entry_point
def page_unlock(address: int) -> None:
    """Undo `page_lock`. Finalizers call it."""
    gpu = _locked_by.pop(address)
    with contextlib.suppress(BlockmgrError):  # A context that has failed keeps nothing locked for long.
        gpu.page_unlock(address)
