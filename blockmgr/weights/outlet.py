"""Serve one rank's staged shards: lend a version to readers, and take it back before its memory is written again."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

from blockmgr.errors import BlockmgrError, IntegrityError, TransferTimeoutError
from blockmgr.runtime import rpc
from blockmgr.transfer.backends.ucx import Lease, PeerService
from blockmgr.transfer.plan import Parts
from blockmgr.weights.binding import Local
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.messages import CloseVersion, OpenedVersion, OpenVersion, service
from blockmgr.weights.orders import OrderKind, Orders
from blockmgr.weights.staging import CHANGED, Stage

log = logging.getLogger(__name__)

_DAMAGED = "was damaged in the staging buffer; publish again"
_MOVED = 'was moved or freed after it was published in place; use staging="host"'
_IDLE_VERSIONS = 8  # An order that nobody opened for this many versions is dropped.


class Outlet:
    def __init__(self, peers: PeerService, stage: Stage, run: str, slot: str, *, deltas: bool) -> None:
        self.stage, self.table = stage, stage.table(peers.name)
        self.moved_on = False  # The trainer has waited for its readers, and may now change weights in place.
        self._peers, self._slot, self._deltas = peers, slot, deltas
        self._in_place = stage.staging == "in_place"
        self._exports = {device: peers.share_tensors(tensors) for device, tensors in stage.buffers.items()}
        self._orders = Orders(Catalog([self.table], [slot]), peers)
        self._key: str | None = None
        self._digests: Parts | None = None
        self._leases: dict[int, tuple[Lease, str]] = {}  # Each with its reader's name.
        self._lock = threading.RLock()
        self._working = threading.Lock()  # Held while a thread of ours reads the stage.
        self._service = service(run, slot)
        peers.serve(OpenVersion, self._open, self._service)
        peers.serve(CloseVersion, self._close, self._service, inline=True)

    def renew(self, key: str, entries: Mapping[str, Local], with_digests: bool, timeout: float) -> bytes | None:
        """Take the last version back, stage these values and offer them. Returns the shards' digests."""
        self.withdraw(timeout)
        digests = self.stage.fill(entries, with_digests)
        with self._working, self._lock:
            self._orders.drop_idle(_IDLE_VERSIONS)
            self._key, self._digests, self.moved_on = key, digests, False
        return None if digests is None else digests.tobytes()

    def warm(self) -> threading.Event:
        """Work out the digests and deltas that known receivers will ask for. The event is set when that is done."""
        ready = threading.Event()

        def work() -> None:
            try:
                with self._working:
                    if (key := self._key) is not None:
                        self._orders.refresh(key, self._digests)
            except BlockmgrError:
                log.exception("boxes could not be digested ahead; the first reader will try again")
            finally:
                ready.set()

        if self._in_place:  # A thread could still be reading tensors that the caller then frees.
            work()
        else:
            threading.Thread(target=work, name="blockmgr-weights-digests").start()
        return ready

    def withdraw(self, timeout: float) -> None:
        """Admit no more readers, and wait for those that are reading. One that outstays this is told so."""
        deadline = time.monotonic() + timeout
        with self._lock:
            self._key = None
        for lease, reader in self._leases.copy().values():
            with suppress(TransferTimeoutError):
                lease.ended.wait(max(deadline - time.monotonic(), 0))
            if lease.end("revoked"):
                log.warning("%s stops waiting for receiver %s, which is frozen or slow", self._slot, reader)
        with self._working:
            pass

    def close(self) -> None:
        self.withdraw(0)
        self._peers.withdraw(self._service)
        self._orders.drop_idle(-1)
        for export in self._exports.values():
            export.revoke()
        for export in self._exports.values() if self._in_place else ():  # The caller may free its tensors next.
            export.ended.wait_released()  # At most one piece that is being packed.

    def _open(self, message: OpenVersion, caller: rpc.Connection) -> OpenedVersion | Literal["gone", "unknown"]:
        with self._working:
            return self._lend(message, caller) if message.key == self._key else "gone"

    def _lend(self, message: OpenVersion, caller: rpc.Connection) -> OpenedVersion | Literal["gone", "unknown"]:
        if (moved := self.stage.moved()) is not None:
            return self._refuse(moved, _MOVED)
        snapshot = self.stage.snapshot if self._peers.shares_memory(caller) else None
        kind: OrderKind = "plain" if self._in_place or snapshot else "packed"
        order = self._orders.find(
            message.order, "delta" if self._deltas and message.keeps_base else kind, message.boxes
        )
        if order is None:
            return "unknown"
        if order.key != message.key and (name := self._orders.refresh(message.key, self._digests)):
            return self._refuse(name, CHANGED if self._in_place else _DAMAGED)
        with self._lock:
            if message.key != self._key:
                return "gone"
            lease = self._peers.promise(seconds=message.seconds, holder=caller)
            self._leases[lease.id] = lease, message.reader
        lease.ended.add_done_callback(lambda _: self._leases.pop(lease.id))
        shared = None if order.export is None else (order.export.id, order.shared.data_ptr())
        delta_bytes = order.delta_bytes if order.base == message.base else None
        return OpenedVersion(
            lease=lease.id,
            in_place=self._in_place,
            exports=[(device, export.id) for device, export in self._exports.items()],
            snapshot=None if snapshot is None else snapshot.ticket,
            digests=None if order.digests is None else order.digests.tobytes(),
            packed=shared if order.kind == "packed" else None,
            delta=None if shared is None or delta_bytes is None else (*shared, delta_bytes),
        )

    def _refuse(self, name: str, fault: str) -> Literal["gone"]:
        if self._in_place and self.moved_on:
            return "gone"
        raise IntegrityError(f"{name!r} on {self._slot} {fault}")

    def _close(self, message: CloseVersion, caller: rpc.Connection) -> bool:
        held = self._leases.get(message.lease)
        untouched = (held is not None and held[0].end("released")) or message.key == self._key
        return untouched and not (self._in_place and self.moved_on)
