"""Run a plan on host memory with the C kernel."""

from __future__ import annotations

import numpy as np

from blockmgr import env
from blockmgr.errors import ConfigError, TransferCancelledError
from blockmgr.layouts.geometry import Ints
from blockmgr.runtime.limits import cores
from blockmgr.transfer.kernels import _host
from blockmgr.transfer.packing import Packing
from blockmgr.transfer.plan import Mode, Parts, Plan

KERNELS = _host.kernels()
ONE_PAIR: Ints = np.zeros(1, np.int64)

_STREAM, _BACKGROUND, _PACK, _UNPACK = 4, 8, 16, 32
_STREAM_BYTES = 2 << 20  # Below this, the destination is better left in the cache.
_THREAD_BYTES = 1 << 20  # What a thread must copy to pay for starting it.
_GIL_BYTES = 1 << 20  # A smaller copy ends long before the GIL would come back from a busy thread.
_MAX_THREADS = 8  # More do not add bandwidth, and the cores are the engine's.
NEVER = bytearray(1)


def flags_for(mode: int, nbytes: int, background: bool) -> int:
    return mode | _STREAM * (nbytes >= _STREAM_BYTES and mode != Mode.DIGEST) | _BACKGROUND * bool(background)


class HostKernel:
    """The fastest kernel that this CPU runs, on up to `threads` threads. It keeps no state between calls."""

    def __init__(self, threads: int | None = None) -> None:
        self.name = (env.HOST_KERNEL.text() or KERNELS[0]).lower()
        if self.name not in KERNELS:
            raise ConfigError(f"{env.HOST_KERNEL.name} is {self.name!r}; this CPU runs {', '.join(KERNELS)}")
        self.number = KERNELS.index(self.name)
        self.threads = threads or min(cores(), _MAX_THREADS)

    def threads_for(self, nbytes: int, most: int | None = None) -> int:
        return min(most or self.threads, nbytes // _THREAD_BYTES)

    def run(
        self,
        plan: Plan,
        src_ids: Ints = ONE_PAIR,
        dst_ids: Ints = ONE_PAIR,
        *,
        src_base: int = 0,
        dst_base: int = 0,
        threads: int | None = None,
        background: bool = False,
        stop: bytearray = NEVER,
    ) -> Parts:
        """Returns the digest parts, flat and read-only: [pair, part, 2]. There are none in `Mode.COPY`.

        The bases are added to the plan's addresses. The caller keeps the memory alive; setting `stop[0]` cancels.
        """
        return self._call(plan, src_ids, dst_ids, src_base, dst_base, plan.mode, threads, background, stop)

    def recode(
        self,
        plan: Plan,
        src_ids: Ints,
        dst_ids: Ints,
        base: int,
        packing: Packing,
        *,
        pack: bool,
        other_base: int = 0,
        threads: int | None = None,
        background: bool = False,
        stop: bytearray = NEVER,
    ) -> tuple[Parts, Ints]:
        """As `run`, into or out of packed blocks at `base`. That side of the plan is the config's `logical_block`.

        Packing takes whole blocks. Also returns where each block's notes end. That is -1 if they had no room or are
        malformed, and such a block's bytes and digests are undefined.
        """
        if packing.notes_bytes < 4 * packing.layers or (pack and plan.nbytes != packing.layers * packing.layer_bytes):
            raise ValueError(f"{packing} does not fit the plan")
        bases, flags = ((other_base, base), plan.mode | _PACK) if pack else ((base, other_base), plan.mode | _UNPACK)
        form = np.array(packing, np.int64).tobytes()
        both = self._call(plan, src_ids, dst_ids, *bases, flags, threads, background, stop, form)
        parts, ends = np.split(both, [len(both) - len(src_ids)])
        return parts, ends.view(np.int64)

    def _call(
        self,
        plan: Plan,
        src_ids: Ints,
        dst_ids: Ints,
        src_base: int,
        dst_base: int,
        flags: int,
        threads: int | None,
        background: bool,
        stop: bytearray,
        *packing: bytes,
    ) -> Parts:
        nbytes = plan.nbytes * len(src_ids)
        parts = _host.run(
            plan.packed,
            plan.num_parts,
            src_base,
            src_ids.tobytes(),
            dst_base,
            dst_ids.tobytes(),
            flags_for(flags, nbytes, background),
            self.threads_for(nbytes, threads),
            self.number,
            background or nbytes > _GIL_BYTES,
            stop,
            *packing,
        )
        if parts is None:
            raise TransferCancelledError("the copy was stopped")
        return np.frombuffer(parts, np.uint64)
