"""Hear from the kernel which files of a directory change."""

from __future__ import annotations

import ctypes
import logging
import os
import select
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

_IN_MOVED_TO, _IN_DELETE = 0x80, 0x200
_EVENT = struct.Struct("iIII")
_RECHECK_MS = 1000


def changed_files(path: Path, stopped: threading.Event) -> Iterator[bytes]:
    """Names of files renamed into place or deleted, until `stopped` is set. An empty name means any file."""
    libc, watch = ctypes.CDLL(None, use_errno=True), -1
    if (descriptor := libc.inotify_init1(os.O_CLOEXEC)) < 0:
        logging.getLogger(__name__).info("registry waits will poll: inotify: %s", os.strerror(ctypes.get_errno()))
        return
    with open(descriptor, "rb", buffering=0) as events:
        poller = select.poll()
        poller.register(events, select.POLLIN)
        while not stopped.is_set():
            # Adding is idempotent, and follows a directory that was removed and made again.
            previous, watch = watch, libc.inotify_add_watch(descriptor, os.fsencode(path), _IN_MOVED_TO | _IN_DELETE)
            if watch != previous:
                yield b""
            elif poller.poll(_RECHECK_MS):
                data, end = events.read(1 << 16), 0
                while (start := end + _EVENT.size) <= len(data):
                    end = start + _EVENT.unpack_from(data, end)[3]
                    yield data[start:end].rstrip(b"\0")
