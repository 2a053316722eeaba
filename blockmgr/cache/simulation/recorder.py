"""Record a server's requests as a trace, without their text."""

from __future__ import annotations

import json
import logging
import os
import secrets
import time
from collections import deque
from collections.abc import Sequence
from hashlib import blake2b

from blockmgr.cache.simulation.trace import MAX_BLOCKS
from blockmgr.paths import local_path
from blockmgr.runtime.handle import RELEASE_SECONDS
from blockmgr.runtime.threads import WorkerPool

_log = logging.getLogger(__name__)

_ID_BYTES = 8
MAX_BYTES = MAX_BLOCKS * (2 * _ID_BYTES + len('"",'))  # So `simulate` can read every file.
_MOST_WAITING = 4096


class TraceRecorder:
    """Owns a trace file, to which it appends, and the thread that writes it. Any thread may call it.

    A block's id is a hash under a secret that dies with the recorder, so a guessed prompt cannot be checked against it.
    A file that fails or is full ends the recording, with a warning.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = local_path(path, "trace")
        self._hasher = blake2b(digest_size=_ID_BYTES, key=secrets.token_bytes(16))
        self._waiting: deque[tuple[float, list[object]]] = deque()
        self._worker, self._stopped = WorkerPool("cache-trace", 1), False
        self._worker.submit(self._write)  # It makes the file, so that a wrong path shows at the start.

    def record(self, hashes: Sequence[object]) -> None:
        """One request, by the keys or hashes of its blocks. It does not wait, and skips requests if the disk lags."""
        if hashes and not self._stopped and len(self._waiting) < _MOST_WAITING:
            self._waiting.append((time.time(), list(hashes)))
            self._worker.submit(self._write)

    def close(self) -> None:
        self._stopped = True
        self._worker.close(time.monotonic() + RELEASE_SECONDS)

    def _write(self) -> None:
        try:
            with open(self._path, "ab", 0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                while self._waiting:
                    stamp, hashes = self._waiting.popleft()
                    request = {"timestamp": round(stamp, 3), "hash_ids": list(map(self._id, hashes))}
                    line = json.dumps(request, separators=(",", ":")).encode() + b"\n"
                    if (size := os.fstat(file.fileno()).st_size) + len(line) > MAX_BYTES:
                        raise OSError(f"it has reached {MAX_BYTES:,} bytes")
                    if file.write(line) < len(line):
                        file.truncate(size)
                        raise OSError("the disk is full")
        except OSError as error:
            if not self._stopped:
                _log.warning("cannot write the trace %r, so requests are not recorded: %s", self._path, error)
            self._stopped = True
            self._waiting.clear()

    def _id(self, block: object) -> str:
        (state := self._hasher.copy()).update(block if isinstance(block, bytes) else ascii(block).encode())
        return state.hexdigest()
