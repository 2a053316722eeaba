"""Serve one rank's staged shards: lend a version to readers, and take it back before its memory is written again."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Literal

from blockmgr.errors import CapacityError, IntegrityError, RefitError, TransferTimeoutError
from blockmgr.runtime import rpc
from blockmgr.runtime.signals import locked, shielded
from blockmgr.runtime.threads import start_thread
from blockmgr.transfer.backends.ucx import Lease, PeerService
from blockmgr.transfer.plan import Parts
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.messages import CHANGED, CheckVersion, CloseVersion, OpenedVersion, OpenVersion, service
from blockmgr.weights.publish.slice_cache import SliceCache, SliceKind
from blockmgr.weights.publish.staging import StagedShards
from blockmgr.weights.state import LocalTensor

log = logging.getLogger(__name__)

_DAMAGED = "was damaged in the staging buffer; publish again"
_MOVED = 'was moved or freed after it was published in place; use staging="host"'
_IDLE_VERSIONS = 8  # A set of slices that nobody opened for this many versions is dropped.


class ShardServer:
    """Owns the exports of a rank's shards, the leases on its version, and a SliceCache.

    The Publisher calls the public methods. Receivers' requests arrive on the peer service's threads.
    """

    def __init__(self, peers: PeerService, stage: StagedShards, run: str, slot: str, *, deltas: bool) -> None:
        self.stage, self.table = stage, stage.table(peers.name)
        self.moved_on = False  # The trainer has waited for its readers, and may now change weights in place.
        self._peers, self._slot, self._deltas = peers, slot, deltas
        self._in_place = stage.staging == "in_place"
        self._exports: dict[int, Lease] = {}
        self._slices = SliceCache(Catalog([self.table], [slot]), peers)
        self._key: str | None = None
        self._digests: Parts | None = None
        self._leases: dict[int, tuple[Lease, str]] = {}  # Each with its reader's name.
        self._lock = threading.RLock()
        self._working = threading.Lock()  # Held while a thread of ours reads the stage.
        self._service = service(run, slot)
        with ExitStack() as undo:
            undo.callback(self.close)
            for device, tensors in stage.buffers.items():
                self._exports[device] = peers.share_tensors(tensors)
            peers.serve(OpenVersion, self._open, self._service)
            peers.serve(CloseVersion, self._close, self._service, inline=True)
            peers.serve(CheckVersion, self._check, self._service, inline=True)
            undo.pop_all()

    def renew(self, key: str, entries: Mapping[str, LocalTensor], with_digests: bool, timeout: float) -> bytes | None:
        """Take the last version back, stage these values and offer them. Returns the shards' digests."""
        self.withdraw(timeout)
        digests = self.stage.fill(entries, with_digests)
        with locked(self._working), self._lock:
            self._slices.drop_idle(_IDLE_VERSIONS)
            self._key, self._digests, self.moved_on = key, digests, False
        return None if digests is None else digests.tobytes()

    def warm(self) -> threading.Event:
        """Work out the digests and deltas that known receivers will ask for. The event is set when that is done."""
        ready = threading.Event()

        def work() -> None:
            try:
                with self._working:
                    if (key := self._key) is not None:
                        self._slices.refresh(key, self._digests)
            except Exception:
                log.exception("slices could not be digested ahead; the first reader will try again")
            finally:
                ready.set()

        if not self._in_place:  # In place, a thread could still be reading tensors that the caller then frees.
            with suppress(CapacityError):
                start_thread("weights-digests", work, daemon=False)
                return ready
        work()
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
        with locked(self._working):
            pass

    @shielded()
    def close(self) -> None:
        self.withdraw(0)
        self._peers.withdraw(self._service)
        self._slices.drop_idle(-1)
        for export in self._exports.values():
            export.revoke()
        for export in self._exports.values() if self._in_place else ():  # The caller may free its tensors next.
            export.ended.wait_released()  # At most one piece that is being packed.

    def _open(self, message: OpenVersion, caller: rpc.Connection) -> OpenedVersion | Literal["gone"]:
        with self._working:
            return self._lend(message, caller) if message.key == self._key else "gone"

    def _lend(self, message: OpenVersion, caller: rpc.Connection) -> OpenedVersion | Literal["gone"]:
        if (moved := self.stage.moved()) is not None:
            return self._refuse(moved, _MOVED)
        mapped = self.stage.shared if self._peers.shares_memory(caller) else None
        kind: SliceKind = "plain" if self._in_place or mapped else "packed"
        kind = "delta" if self._deltas and message.keeps_base else kind
        wanted = self._slices.find(message.slices, kind, message.casts)
        if wanted.key != message.key and (name := self._slices.refresh(message.key, self._digests)):
            return self._refuse(name, CHANGED if self._in_place else _DAMAGED)
        if wanted.overflow:
            raise RefitError(wanted.overflow)
        with self._lock:
            if message.key != self._key:
                return "gone"
            lease = self._peers.promise(seconds=message.seconds, holder=caller)
            self._leases[lease.id] = lease, message.reader
        lease.ended.add_done_callback(lambda _: self._leases.pop(lease.id))
        shared = None if wanted.export is None else (wanted.export.id, wanted.shared.data_ptr())
        delta_bytes = wanted.delta_bytes if wanted.base == message.base else None
        return OpenedVersion(
            lease=lease.id,
            in_place=self._in_place,
            exports=[(device, export.id) for device, export in self._exports.items()],
            ticket=None if mapped is None else mapped.ticket,
            digests=None if wanted.digests is None else wanted.digests.tobytes(),
            packed=shared if wanted.kind == "packed" else None,
            delta=None if shared is None or delta_bytes is None else (*shared, delta_bytes),
            cast=wanted.cast_place,
        )

    def _refuse(self, name: str, fault: str) -> Literal["gone"]:
        if self._in_place and self.moved_on:
            return "gone"
        raise IntegrityError(f"{name!r} on {self._slot} {fault}")

    def _check(self, message: CheckVersion, caller: rpc.Connection) -> bool:
        return message.lease in self._leases or message.key == self._key

    def _close(self, message: CloseVersion, caller: rpc.Connection) -> bool:
        held = self._leases.get(message.lease)
        untouched = (held is not None and held[0].end("released")) or message.key == self._key
        return untouched and not (self._in_place and self.moved_on)
