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

log = logging.getLogger(__name__)

_IN_MOVED_TO, _IN_DELETE = 0x80, 0x200
_EVENT = struct.Struct("iIII")
_RECHECK_MS = 1000


class DirectoryWatch:
    """Owns an inotify descriptor while one thread iterates over `changes`. Any other may `stop` that."""

    def __init__(self, path: Path) -> None:
        self._path = os.fsencode(path)
        self._lock = threading.Lock()
        self._stopped = False
        self._pipe: tuple[int, ...] = ()  # A pipe, since conda's Python has no `os.eventfd`.

    def changes(self) -> Iterator[bytes]:
        """Names of files renamed into place or deleted, until `stop`. An empty name means any file."""
        libc = ctypes.CDLL(None, use_errno=True)
        events = libc.inotify_init1(os.O_CLOEXEC)
        try:
            if events < 0:
                raise OSError(os.strerror(ctypes.get_errno()))
            with self._lock:
                self._pipe = os.pipe()
            poller = select.poll()
            poller.register(events, select.POLLIN)
            poller.register(self._pipe[0], select.POLLIN)
            watch = -1
            while not self._stopped:
                # Adding is idempotent, and follows a directory that was removed and made again.
                previous, watch = watch, libc.inotify_add_watch(events, self._path, _IN_MOVED_TO | _IN_DELETE)
                if watch != previous:
                    yield b""
                if events in dict(poller.poll(_RECHECK_MS)):
                    yield from _names(os.read(events, 1 << 16))
        except OSError as error:
            log.info("inotify is unavailable (%s); registry waits will poll", error)
        finally:
            with self._lock:
                for end in () if events < 0 else (events, *self._pipe):
                    os.close(end)
                self._pipe = ()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._pipe:
                os.write(self._pipe[1], b"\0")


def _names(data: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(data):
        start = end + _EVENT.size
        end = start + _EVENT.unpack_from(data, end)[3]
        yield data[start:end].rstrip(b"\0")
