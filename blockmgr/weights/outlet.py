"""Serve one rank's staged shards: lend a version to readers, and take it back before its memory is written again."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from blockmgr.errors import BlockmgrError, IntegrityError
from blockmgr.transfer.plan import Parts
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.orders import Order, OrderKind, Orders
from blockmgr.weights.staging import Stage

if TYPE_CHECKING:
    from blockmgr.transfer.peers import Peers

log = logging.getLogger(__name__)

CHANGED = "was changed after it was published in place; call wait_for_readers() before the optimizer step"
_DAMAGED = "was damaged in the staging buffer; publish again"
_LOOK_SECONDS = 0.5
_IDLE_VERSIONS = 8  # An order that nobody opened for this many versions is dropped.


def topic(verb: str, run: str, slot: str) -> str:
    return f"weights.{verb}/{run}/{slot}"


class Outlet:
    def __init__(self, peers: Peers, stage: Stage, run: str, slot: str, *, deltas: bool) -> None:
        self.table = stage.table(peers.name)
        self.moved_on = False  # The trainer has waited for its readers, and may now change weights in place.
        self._peers, self._slot, self._deltas = peers, slot, deltas
        self._stage, self._in_place = stage, stage.staging == "in_place"
        self._exports = {device: peers.share_tensors(tensors) for device, tensors in stage.buffers.items()}
        self._orders = Orders(Catalog([self.table], [slot]))
        self._key: str | None = None
        self._digests: Parts | None = None
        self._leases: dict[tuple[str, int], float] = {}
        self._lock = threading.RLock()  # Taken directly: Ctrl-C inside a Condition's __enter__ would leave it held.
        self._changed = threading.Condition(self._lock)
        self._working = threading.Lock()  # Held while a thread of ours reads the stage.
        self._topics = [topic(verb, run, slot) for verb in ("open", "close")]
        for name, handler in zip(self._topics, (self._open, self._close), strict=True):
            peers.serve(name, handler)

    def offer(self, key: str, digests: Parts | None) -> None:
        with self._working, self._lock:
            self._orders.drop_idle(_IDLE_VERSIONS)
            self._key, self._digests, self.moved_on = key, digests, False

    def warm(self, key: str, ready: threading.Event) -> None:
        """Work out the digests and deltas that known receivers will ask for."""
        try:
            with self._working:
                if self._key == key:
                    self._orders.refresh(key, self._digests)
        except BlockmgrError:
            log.exception("boxes could not be digested ahead; the first reader will try again")
        finally:
            ready.set()

    def withdraw(self, timeout: float, alive: Callable[[str], bool]) -> None:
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
                if now >= min(expiry, deadline) or not alive(lease[0]):
                    log.warning("%s stops waiting for receiver %s, which is dead or slow", self._slot, lease[0])
                    with self._lock:
                        self._leases.pop(lease, None)
        with self._working:
            pass

    def close(self) -> None:
        self.withdraw(0, lambda _: False)
        for name in self._topics:
            self._peers.serve(name, None)
        for export in self._exports.values():
            export.revoke()
        self._orders.drop_idle(-1)

    def _open(self, message: dict[str, Any], caller: object) -> dict[str, Any]:
        key, lease = message["key"], (message["reader"], message["lease"])
        with self._working:
            if key != self._key:
                return {"state": "gone"}
            if (moved := self._stage.moved()) is not None:
                return self._refuse(moved, 'was moved or freed after it was published in place; use staging="host"')
            orders = self._orders.orders
            if message["order"] not in orders:
                if message["boxes"] is None:
                    return {"state": "unknown"}
                kind: OrderKind = (
                    "delta" if self._deltas and message["keeps_base"] else "plain" if self._in_place else "packed"
                )
                orders[message["order"]] = Order(self._orders.catalog, message["boxes"], self._peers, kind)
            order = orders[message["order"]]
            order.idle = 0
            if order.key != key and (name := self._orders.refresh(key, self._digests)):
                return self._refuse(name, CHANGED if self._in_place else _DAMAGED)
            with self._lock:
                if key != self._key:
                    return {"state": "gone"}
                self._leases[lease] = time.monotonic() + message["seconds"]
            reply = {
                "state": "open",
                "in_place": self._in_place,
                "exports": [[device, export.id] for device, export in self._exports.items()],
                "digests": None if order.digests is None else order.digests.tobytes(),
                "packed": None,
                "delta": None,
            }
            if order.export is not None and order.kind == "packed":
                reply["packed"] = [order.export.id, order.shared.data_ptr()]
            if order.export is not None and order.delta_bytes is not None and order.base == message["base"]:
                reply["delta"] = [order.export.id, order.shared.data_ptr(), order.delta_bytes]
            return reply

    def _refuse(self, name: str, fault: str) -> dict[str, Any]:
        if self._in_place and self.moved_on:
            return {"state": "gone"}
        raise IntegrityError(f"{name!r} on {self._slot} {fault}")

    def _close(self, message: dict[str, Any], caller: object) -> bool:
        """Whether the trainer had promised to leave the bytes alone until now."""
        with self._lock:
            held = self._leases.pop((message["reader"], message["lease"]), None) is not None
            self._changed.notify_all()
            return held and not (self._in_place and self.moved_on)
