"""Serve one rank's staged shards: lend a version to readers, and take it back before its memory is written again."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from blockmgr.errors import BlockmgrError, IntegrityError
from blockmgr.transfer.plan import Parts
from blockmgr.weights.binding import Local
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.discovery import Board, topic
from blockmgr.weights.orders import OrderKind, Orders
from blockmgr.weights.staging import CHANGED, Stage

if TYPE_CHECKING:
    from blockmgr.transfer.backends.ucx.hub import Hub
    from blockmgr.transfer.backends.ucx.owner import Caller

log = logging.getLogger(__name__)

_DAMAGED = "was damaged in the staging buffer; publish again"
_MOVED = 'was moved or freed after it was published in place; use staging="host"'
_LOOK_SECONDS = 0.5
_IDLE_VERSIONS = 8  # An order that nobody opened for this many versions is dropped.


class Outlet:
    def __init__(self, board: Board, peers: Hub, stage: Stage, run: str, slot: str, *, deltas: bool) -> None:
        self.stage, self.table = stage, stage.table(peers.name)
        self.moved_on = False  # The trainer has waited for its readers, and may now change weights in place.
        self._board, self._peers, self._slot, self._deltas = board, peers, slot, deltas
        self._in_place = stage.staging == "in_place"
        self._exports = {device: peers.share_tensors(tensors) for device, tensors in stage.buffers.items()}
        self._orders = Orders(Catalog([self.table], [slot]), peers)
        self._key: str | None = None
        self._digests: Parts | None = None
        self._leases: dict[tuple[str, int], float] = {}
        self._returned: dict[str, int] = {}  # A reader that gives up can overtake its own request.
        self._lock = threading.RLock()  # Taken directly: Ctrl-C inside a Condition's __enter__ would leave it held.
        self._changed = threading.Condition(self._lock)
        self._working = threading.Lock()  # Held while a thread of ours reads the stage.
        self._topics = [topic(verb, run, slot) for verb in ("open", "close")]
        for name, handler in zip(self._topics, (self._open, self._close), strict=True):
            peers.serve(name, handler)

    def renew(self, key: str, entries: Mapping[str, Local], with_digests: bool, timeout: float) -> bytes | None:
        """Take the last version back, stage these values and offer them. Returns the shards' digests."""
        self.withdraw(timeout)
        digests = self.stage.fill(entries, with_digests)
        with self._working, self._lock:
            self._orders.drop_idle(_IDLE_VERSIONS)
            self._returned.clear()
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
        while True:
            with self._lock:
                if self._changed.wait_for(lambda: not self._leases, min(_LOOK_SECONDS, deadline - time.monotonic())):
                    break
                held = dict(self._leases)
            now = time.monotonic()
            for lease, expiry in held.items():
                if now >= min(expiry, deadline) or not self._board.is_open(lease[0]):
                    log.warning("%s stops waiting for receiver %s, which is dead or slow", self._slot, lease[0])
                    with self._lock:
                        self._leases.pop(lease, None)
        with self._working:
            pass

    def close(self) -> None:
        self.withdraw(0)
        for name in self._topics:
            self._peers.serve(name, None)
        self._orders.drop_idle(-1)
        for export in self._exports.values():
            export.revoke()
        for export in self._exports.values() if self._in_place else ():  # The caller may free its tensors next.
            export.ended.wait_released()  # At most one piece that is being packed.

    def _open(self, message: dict[str, Any], caller: Caller) -> dict[str, Any]:
        with self._working:
            return self._lend(message, caller) if message["key"] == self._key else {"state": "gone"}

    def _lend(self, message: dict[str, Any], caller: Caller) -> dict[str, Any]:
        key, reader, lease = message["key"], message["reader"], message["lease"]
        if (moved := self.stage.moved()) is not None:
            return self._refuse(moved, _MOVED)
        snapshot = self.stage.snapshot if caller.shares_memory else None
        kind: OrderKind = "plain" if self._in_place or snapshot else "packed"
        order = self._orders.find(
            message["order"], "delta" if self._deltas and message["keeps_base"] else kind, message["boxes"]
        )
        if order is None:
            return {"state": "unknown"}
        if order.key != key and (name := self._orders.refresh(key, self._digests)):
            return self._refuse(name, CHANGED if self._in_place else _DAMAGED)
        with self._lock:
            if key != self._key or lease <= self._returned.get(reader, -1):
                return {"state": "gone"}
            self._leases[reader, lease] = time.monotonic() + message["seconds"]
        shared = None if order.export is None else [order.export.id, order.shared.data_ptr()]
        has_delta = order.delta_bytes is not None and order.base == message["base"]
        return {
            "state": "open",
            "in_place": self._in_place,
            "exports": [[device, export.id] for device, export in self._exports.items()],
            "snapshot": snapshot and snapshot.ticket,
            "digests": None if order.digests is None else order.digests.tobytes(),
            "packed": shared if order.kind == "packed" else None,
            "delta": [*shared, order.delta_bytes] if shared and has_delta else None,
        }

    def _refuse(self, name: str, fault: str) -> dict[str, Any]:
        if self._in_place and self.moved_on:
            return {"state": "gone"}
        raise IntegrityError(f"{name!r} on {self._slot} {fault}")

    def _close(self, message: dict[str, Any], caller: Caller) -> bool:
        """Whether the trainer had promised to leave the bytes alone until now."""
        reader, lease = message["reader"], message["lease"]
        with self._lock:
            self._returned[reader] = max(lease, self._returned.get(reader, -1))
            held = self._leases.pop((reader, lease), None) is not None
            self._changed.notify_all()
            return held and not (self._in_place and self.moved_on)
