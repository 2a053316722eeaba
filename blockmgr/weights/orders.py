"""The boxes that receivers have asked one rank for, with their digests and deltas for the current version."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import FormatError
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.plan import Mode, Parts
from blockmgr.weights import boxes, delta
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.passes import Pass, allocate, differing, select
from blockmgr.weights.table import HOST

if TYPE_CHECKING:
    from blockmgr.transfer.peers import Peers

_DELTA_SHARE = 4  # A delta over a quarter of the full size is not worth its decoding.
_MIN_DELTA_ROOM = 4096


def pack_boxes(shard: Ints, offset: Ints, shape: Ints) -> bytes:
    return np.concatenate([shard[:, None], offset, shape], axis=1).tobytes()


class Order:
    """One receiver's boxes. Receivers that ask for the same ones share it."""

    def __init__(self, catalog: Catalog, packed: bytes, peers: Peers | None) -> None:
        """With `peers`, it also keeps the boxes of the last version, and offers them a delta against those."""
        self.shard, offset, shape = _unpack_boxes(catalog, packed)
        moves, devices = catalog.moves(self.shard, offset, shape), catalog.device[self.shard]
        self.cut = np.flatnonzero((shape != catalog.shape[self.shard]).any(axis=1))
        self.key: str | None = None  # The version that `digests` belongs to.
        self.digests: Parts | None = None
        self.idle = 0
        self.base: str | None = None
        self.delta_bytes: int | None = None
        self.export = None
        if peers is None:
            self._pass = Pass(select(moves, self.cut), devices[self.cut], Mode.DIGEST)
            return
        starts = boxes.end_to_end(boxes.nbytes_of(shape, moves.itemsize))
        packing = moves._replace(dst=starts[:-1], dst_strides=boxes.dense_strides(shape, moves.itemsize))
        self._pass = Pass(packing, devices, Mode.COPY_AND_DIGEST)
        size = int(starts[-1])
        self._old, self._new = (allocate(size, HOST, for_gpu=int(devices.max())) for _ in range(2))
        self.delta = allocate(max(size // _DELTA_SHARE, _MIN_DELTA_ROOM), HOST)
        self.export = peers.share_tensors([self.delta])

    def refresh(self, key: str, published: Parts | None) -> None:
        base, self.key, self.delta_bytes = self.key, None, None
        if self.export is not None:
            self._old, self._new = self._new, self._old
            self.digests = self._pass.run(dst_base=self._new.data_ptr())
            if base is not None:
                self.base = base
                self.delta_bytes = delta.encode(self._old.numpy(), self._new.numpy(), self.delta.numpy())
        elif published is None:
            self.digests = None
        else:
            self.digests = published[self.shard]
            self.digests[self.cut] = self._pass.run()
        self.key = key


class Orders:
    """Not thread-safe."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.orders: dict[str, Order] = {}
        self._recheck: tuple[bytes, Pass] | None = None

    def drop_idle(self, versions: int) -> None:
        """Count one more version, and drop the orders that nobody opened for more than so many."""
        for name, order in list(self.orders.items()):
            order.idle += 1
            if order.idle > versions:
                del self.orders[name]
                if order.export is not None:
                    order.export.revoke()

    def refresh(self, key: str, published: Parts | None) -> str | None:
        """Bring every order to this version. Returns the name of a tensor that no longer is as it was published."""
        stale = [order for order in self.orders.values() if order.key != key]
        for order in stale:
            order.refresh(key, published)
        if published is None or not stale:
            return None
        # A box's digest is taken later than its shard's, and must be shown to be of the same bytes. Where the boxes
        # tile the shard, their sum shows it for nothing. Any other shard is digested again.
        sums, touched = np.zeros_like(published), np.zeros(len(published), np.bool_)
        for order in self.orders.values():
            assert order.digests is not None
            np.add.at(sums, order.shard[order.cut], order.digests[order.cut])
        for order in stale:
            touched[order.shard[order.cut]] = True
        doubted = np.flatnonzero(touched & (sums != published).any(axis=1))
        changed = doubted[differing(self._digest(doubted), published[doubted])]
        if not len(changed):
            return None
        for order in stale:
            order.key = None
        return self.catalog.names[int(self.catalog.tensor[changed[0]])]

    def _digest(self, shards: Ints) -> Parts:
        catalog = self.catalog
        if self._recheck is None or self._recheck[0] != shards.tobytes():
            moves = catalog.moves(shards, catalog.offset[shards], catalog.shape[shards])
            self._recheck = (shards.tobytes(), Pass(moves, catalog.device[shards], Mode.DIGEST))
        return self._recheck[1].run()


def _unpack_boxes(catalog: Catalog, packed: bytes) -> tuple[Ints, Ints, Ints]:
    width = 1 + 2 * catalog.axes
    if not packed or len(packed) % (8 * width):
        raise FormatError(f"an order of {len(packed)} bytes is not a list of boxes with {catalog.axes} axes")
    rows: NDArray[np.int64] = np.frombuffer(packed, np.int64).reshape(-1, width)
    shard, offset, shape = rows[:, 0], rows[:, 1 : 1 + catalog.axes], rows[:, 1 + catalog.axes :]
    if rows.min() >= 0 and shard.max() < len(catalog.addr):
        inside = offset - catalog.offset[shard]
        if inside.min() >= 0 and shape.min() > 0 and (shape <= catalog.shape[shard] - inside).all():
            return shard, offset, shape
    raise FormatError("an order has a box outside this rank's shards")
