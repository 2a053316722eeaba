"""vLLM's hashes of the blocks on a disk, so that the next start can announce them. A key does not give them away."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgpack

from blockmgr.cache.keys import KEY_BYTES
from blockmgr.cache.tiers.disk.directory import ENGINE_FILE
from blockmgr.runtime.handle import RELEASE_SECONDS
from blockmgr.runtime.threads import WorkerPool

_log = logging.getLogger(__name__)

_HEADER = msgpack.packb(["vLLM block hashes", 2])
BYTES_PER_BLOCK = 256  # The file has up to two entries for each block.

Entry = tuple[bytes, int | bytes, int | bytes | None]  # A key, its block's hash and its parent's.


class HashJournal:
    """Owns a file in the disk tier's directory, and the thread that writes it. One thread calls it.

    It holds no tokens. What is lost or damaged costs an announcement, and no block.
    """

    def __init__(self, directory: str) -> None:
        self._path, self._writer = os.path.join(directory, ENGINE_FILE), WorkerPool("vllm-hashes", 1)
        self.length, self._warned = 0, False
        self.deleted = False
        """Whether the file was found gone, so that it has to be written anew."""

    def read(self) -> list[Entry]:
        entries: list[Entry] = []
        with (
            contextlib.suppress(OSError, ValueError, TypeError, msgpack.UnpackException),
            open(self._path, "rb") as file,
        ):
            if file.read(len(_HEADER)) == _HEADER:
                for key, own, parent in msgpack.Unpacker(file, max_buffer_size=1 << 16):
                    if not (_is_hash(own) and (parent is None or _is_hash(parent)) and len(key) == KEY_BYTES):
                        break
                    entries.append((bytes(key), own, parent))
        return entries

    def write(self, entries: Sequence[Entry], *, anew: bool) -> None:
        self.deleted &= not anew
        self.length = len(entries) + (0 if anew else self.length)
        self._writer.submit(partial(self._write, entries, anew))

    def close(self) -> None:
        self._writer.close(time.monotonic() + RELEASE_SECONDS)

    def _write(self, entries: Sequence[Entry], anew: bool) -> None:
        if not (anew or os.path.exists(self._path)):
            self.deleted = True
            return
        try:
            with open(self._path, "wb" if anew else "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(_HEADER * anew + b"".join(map(msgpack.Packer().pack, entries)))
        except OSError as error:
            if not self._warned:
                _log.warning("the next start may not announce the blocks on the disk: %s", error)
            self._warned = True


def _is_hash(value: Any) -> bool:
    return type(value) is int or (isinstance(value, bytes) and len(value) <= 64)
