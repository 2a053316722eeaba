"""File reads and writes through NIXL's POSIX backend. kernels/posix.c calls it, by NIXL's C interface."""

from __future__ import annotations

import ctypes
import errno
import logging
import os
import threading
from functools import cache
from typing import Any, NoReturn

import numpy as np

from blockmgr.errors import StorageError, TransferCancelledError, UnavailableError
from blockmgr.layouts.file import BlockFile, storage_error
from blockmgr.layouts.geometry import Ints
from blockmgr.runtime.forks import keep_for_ever
from blockmgr.transfer.backends.nixl import agent_name, c_library, starting_agent
from blockmgr.transfer.kernels import _host
from blockmgr.transfer.staging import Buffer

# Linux AIO comes first: it is as fast here, containers allow it, and tearing it down waits for I/O in flight.
_QUEUES = ("use_aio", "use_uring", "use_posix_aio")
_FUNCTIONS = """
    create_agent destroy_agent create_params params_add destroy_params create_backend destroy_backend
    create_reg_dlist reg_dlist_add_desc destroy_reg_dlist register_mem deregister_mem
    create_xfer_dlist xfer_dlist_add_desc destroy_xfer_dlist
    create_xfer_req post_xfer_req get_xfer_status release_xfer_req destroy_xfer_req
"""

_local = threading.local()
_log = logging.getLogger(__name__)


@cache
def functions() -> Any:
    """The `Nixl` of posix.h, or None where NIXL was installed without its C library."""
    names, path = _FUNCTIONS.split(), c_library()
    if not os.path.exists(path):
        _log.warning("%s is missing, so files move one request at a time; install the whole `nixl` wheel", path)
        return None
    table = type("Nixl", (ctypes.Structure,), {"_fields_": [(name, ctypes.c_void_p) for name in names]})
    try:
        library = ctypes.CDLL(path)
        filled = table(*(ctypes.cast(library[f"nixl_capi_{name}"], ctypes.c_void_p) for name in names))
    except (OSError, AttributeError) as error:
        raise UnavailableError(f"NIXL's C library cannot be loaded ({error}); install `nixl` from PyPI") from error
    keep_for_ever(filled)  # Agents use it until they are freed, at exit.
    return filled


def thread_agent() -> object:
    """One for each thread, so that a request that hangs or fails disturbs no other. A failure closes it."""
    if getattr(_local, "pid", None) == os.getpid() and _host.is_open(_local.agent):
        return _local.agent
    table = ctypes.addressof(functions()) if functions() else 0
    for queue in _QUEUES:
        with starting_agent():
            agent = _host.new_agent(table, agent_name(), queue)
        if _host.is_open(agent):
            _local.agent, _local.pid = agent, os.getpid()
            return agent
    raise UnavailableError(
        "NIXL could not start its POSIX backend; install the `nixl` wheel from PyPI, allow Linux AIO or io_uring in "
        "the container, and check `ulimit -n`"
    )


def transfer(file: BlockFile, buffer: Buffer, at: Ints, offsets: Ints, sizes: Ints, *, write: bool) -> None:
    """Move `sizes` bytes between `buffer[at]` and the file's `offsets`. Returns only when the kernel has let go."""
    descriptor, pieces = file.borrow(), np.stack([at + buffer.address, offsets, sizes], axis=1, dtype=np.int64)
    memory, size = (buffer.address, len(buffer.array)), file.shape.file_bytes
    if error := _host.move(thread_agent(), *memory, descriptor.number, size, pieces.tobytes(), write):
        raise_error(error, file, write)


def raise_error(error: int, file: BlockFile | None = None, write: bool = False) -> NoReturn:
    """`error` is an errno, or one of posix.h."""
    if error == errno.ECANCELED:
        raise TransferCancelledError("the transfer was stopped")
    if error == errno.ENOMEM or file is None:
        raise MemoryError
    file.check_size(file.borrow().number)
    if error < 0:
        raise StorageError(f"NIXL failed on {file.path!r}; check the disk and try again")
    raise storage_error(OSError(error, os.strerror(error)), f"{'write' if write else 'read'} {file.path!r}")
