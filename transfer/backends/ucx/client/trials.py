"""Whether hardware can read between a peer's memory and ours, where either is a GPU's. Only a real READ can tell.

UCX is not allowed to emulate one, so it fails without CUDA IPC or GPUDirect, as for memory that sleep mode remaps.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import weakref

import numpy as np

from blockmgr import driver
from blockmgr.errors import BlockmgrError
from blockmgr.transfer.backends.ucx.client.scope import CancelScope
from blockmgr.transfer.backends.ucx.transport.agent import UcxConnection, UcxRequest, UcxTransport
from blockmgr.transfer.backends.ucx.transport.registration import BlockRuns, HeldMemory, RegisteredMemory
from blockmgr.transfer.plan import Runs

_log = logging.getLogger(__name__)
_NBYTES = 4096
_HOST = np.empty(_NBYTES, np.uint8)
_on_gpus: weakref.WeakKeyDictionary[driver.Gpu, int] = weakref.WeakKeyDictionary()


class ReadTrials:
    """Owns one connection's verdicts, one for each of the peer's registrations. It belongs to the loop's thread.

    A trial lands in memory that nothing reads, so a peer that freezes while the endpoint opens holds up no block.
    """

    def __init__(self, transport: UcxTransport, connection: UcxConnection) -> None:
        self._transport, self._connection = transport, connection
        self._verdicts: dict[tuple[int, int | None], asyncio.Task[bool]] = {}

    async def passes(self, scope: CancelScope, theirs: RegisteredMemory, runs: BlockRuns, device: int | None) -> bool:
        """It reads a little of these runs, into the memory of our GPU `device` or of the host."""
        if (key := (theirs.serial, device)) not in self._verdicts:
            self._verdicts[key] = self._transport.loop.spawn(self._try(theirs, runs, device))
        with scope.waiting():
            return await asyncio.shield(self._verdicts[key])

    async def _try(self, theirs: RegisteredMemory, runs: BlockRuns, device: int | None) -> bool:
        try:
            owner, address = _landing(device)
            held = HeldMemory(owner, lambda: (np.array([address]), np.array([address + _NBYTES])), device)
            if (ours := await self._transport.registrations.of(held)) is None:
                return False
            at = runs.first.nbytes.argmax()
            start = runs.first.src[at] + runs.src_steps[at] * runs.src_ids[0]
            little = BlockRuns.once(Runs(*np.array([[start], [address], [min(runs.first.nbytes[at], _NBYTES)]])))
            request = UcxRequest(theirs, ours, lambda _: little, is_trial=True)
            await self._transport.run(self._connection, request, contextlib.nullcontext())
        except BlockmgrError as error:
            way = "there is neither CUDA IPC nor GPUDirect to %s, so this memory goes through the host: %s"
            _log.warning(way, self._connection.who, error)
            return False
        return True


def _landing(device: int | None) -> tuple[object, int]:
    """An object that lives as long as the memory, and its address."""
    if device is None:
        return ReadTrials, _HOST.ctypes.data
    if (gpu := driver.active().gpu(device)) not in _on_gpus:
        _on_gpus[gpu] = int(gpu.call("cuMemAlloc", _NBYTES))
    return gpu, _on_gpus[gpu]
