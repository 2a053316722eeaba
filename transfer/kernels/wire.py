"""Run a plan into a stream or out of one. A stream has the boxes end to end, each in 12 bits a value if it packs.

Whatever their dtype, the bytes are tried as bfloat16. The plan's side in the stream must have no gaps within a box.
"""

from __future__ import annotations

import errno
import os
from typing import NamedTuple

import numpy as np

from blockmgr.errors import FormatError, TransferCancelledError
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.kernels import _host
from blockmgr.transfer.kernels.host import KERNELS, ONE_PAIR, HostKernel
from blockmgr.transfer.plan import Parts, Plan

NOTE_BYTES = 4

_STREAM, _PACK, _UNPACK = 4, 16, 32
_LARGE_BYTES = 1 << 20  # Less than this is copied with the GIL held, and left in the cache.


class WireCopy(NamedTuple):
    """A plan's side in memory. Any thread may use it. The caller keeps the memory alive; setting `stop[0]` cancels.

    With a plan that only copies whole runs, that memory may hold the stream too: from its start to `encode`, and up
    to its end to `decode`.
    """

    host: HostKernel
    plan: Plan
    ids: Ints = ONE_PAIR
    base: int = 0
    stop: bytearray = bytearray(1)

    def encode(self, address: int, room: int) -> tuple[Parts, int, bytes]:
        """The digest parts, the stream's size, and the size of each box's notes, which `decode` needs."""
        notes = bytearray(NOTE_BYTES * len(self.ids) * len(self.plan.boxes))
        return *self._run(_PACK, address, room, notes), bytes(notes)

    def decode(self, address: int, nbytes: int, notes: bytes) -> Parts:
        """Reads nothing outside the stream, whatever it and the notes hold."""
        return self._run(_UNPACK, address, nbytes, bytearray(notes))[0]

    def _run(self, flags: int, address: int, room: int, notes: bytearray) -> tuple[Parts, int]:
        plan, large, kernel = self.plan, room > _LARGE_BYTES, KERNELS.index(self.host.name)
        memory = plan.packed, plan.num_parts, self.base, self.ids.tobytes()
        parts, used = _host.wire(
            *memory, address, room, notes, flags | plan.mode | _STREAM * large, kernel, large, self.stop
        )
        if used == -errno.EINVAL:
            raise FormatError(f"the sizes of a packed piece do not fit its boxes, or its {room:,} bytes")
        if used == -errno.ECANCELED:
            raise TransferCancelledError("the copy was stopped")
        if used < 0:
            raise MemoryError(os.strerror(-used))
        return np.frombuffer(parts, np.uint64), used
