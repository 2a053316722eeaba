"""Memory files, which a process on the same machine opens through /proc and then maps."""

from __future__ import annotations

import contextlib
import ctypes
import os
import uuid
from typing import BinaryIO, NamedTuple

_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None)  # conda's Python has no `os.memfd_create`.


class Ticket(NamedTuple):
    """What `attach` takes, for as long as the file's maker keeps it open."""

    pid: int
    descriptor: int
    name: str
    nbytes: int


def create(nbytes: int) -> tuple[BinaryIO, Ticket] | None:
    """A zeroed file, or None where a sandbox or a `ulimit` forbids it."""
    name = f"blockmgr-{uuid.uuid4().hex}"
    if (descriptor := _libc.memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        return None
    file = open(descriptor, "wb")  # noqa: SIM115
    try:
        file.truncate(nbytes)
    except OSError:
        file.close()
        return None
    return file, Ticket(os.getpid(), descriptor, name, nbytes)


def attach(ticket: Ticket, *, writable: bool = False) -> BinaryIO | None:
    """The ticket's file, or None if it is gone or out of reach."""
    with contextlib.suppress(OSError):
        # The number may have been used again, or the pid be another namespace's. So the file is held, and then checked.
        held = os.open(f"/proc/{ticket.pid}/fd/{ticket.descriptor}", os.O_PATH)
        try:
            path = f"/proc/self/fd/{held}"
            if os.readlink(path).startswith(f"/memfd:{ticket.name}") and os.fstat(held).st_size == ticket.nbytes:
                return open(path, "r+b" if writable else "rb", buffering=0)
        finally:
            os.close(held)
    return None
