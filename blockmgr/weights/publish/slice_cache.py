"""The slices that receivers have asked one rank for, with their digests and deltas for the current version."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from blockmgr.driver import NO_STREAM
from blockmgr.errors import FormatError, RefitError
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.backends.ucx import PeerService
from blockmgr.transfer.plan import Mode, Moves, Parts
from blockmgr.weights import delta, slices
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.passes import Pass, allocate, differing, digests_at
from blockmgr.weights.publish.cast_slices import CastSlices
from blockmgr.weights.slices import CASTS, select
from blockmgr.weights.table import HOST

SliceKind = Literal["plain", "packed", "delta"]

_DELTA_SHARE = 4  # A delta over a quarter of the full size is not worth its decoding.
_MIN_DELTA_ROOM = 4096
_MAX_REPEATS = 16  # A mapping may take a slice several times, but each costs the trainer memory or time.
_FREE_BYTES = 256 << 20


class SliceSet:
    """One receiver's slices. Receivers that ask for the same ones share it.

    The pass that digests them can copy them too. For "packed", it puts the strided ones end to end in `shared`, so that
    they travel as one run. For "delta", it keeps them all, and `shared` gets their delta against the version before.
    It owns those copies and their export. Its SliceCache calls it.
    """

    def __init__(self, catalog: Catalog, asked: bytes, peers: PeerService, kind: SliceKind, casts: bytes) -> None:
        self.kind = kind
        self.shard, offset, shape = _unpack_slices(catalog, asked)
        moves, devices = catalog.moves(self.shard, offset, shape), catalog.device[self.shard]
        _check_size(catalog, moves)
        cast = np.frombuffer(casts or bytes(len(shape)), np.uint8).astype(np.int64)
        if len(cast) != len(shape) or cast.max() >= len(CASTS):
            raise FormatError("a request does not name a known dtype for each of its slices")
        self.cut = np.flatnonzero((shape != catalog.shape[self.shard]).any(axis=1) | (cast > 0))
        self._casts = CastSlices(catalog, self.shard, moves, cast) if cast.any() else None
        self.cast_export, self.cast_place, self.overflow = None, None, ""
        if self._casts is not None:
            moves, devices = self._casts.moves, np.where(cast, HOST, devices)
            self.cast_export = peers.share_tensors([self._casts.buffer])
            self.cast_place = self.cast_export.id, self._casts.buffer.data_ptr()
        self.key: str | None = None  # The version that `digests` belongs to.
        self.digests: Parts | None = None
        self.idle = 0
        self.base: str | None = None
        self.delta_bytes: int | None = None
        self._copied = {"plain": self.cut[:0], "packed": slices.strided(moves), "delta": np.arange(len(shape))}[kind]
        self._rest = np.setdiff1d(self.cut, self._copied)
        copies, starts = slices.packed(select(moves, self._copied))
        size = int(starts[-1])
        self._copy = Pass(copies, devices[self._copied], Mode.COPY_AND_DIGEST)
        self._digest = Pass(select(moves, self._rest), devices[self._rest], Mode.DIGEST)
        self._old, self._new = (
            allocate(size * used, HOST, for_gpu=int(devices.max())) for used in (kind == "delta", 1)
        )
        self.shared = allocate(max(size // _DELTA_SHARE, _MIN_DELTA_ROOM), HOST) if kind == "delta" else self._new
        self.export = peers.share_tensors([self.shared]) if size else None

    def refresh(self, key: str, published: Parts | None) -> None:
        self.base, self.key, self.delta_bytes = self.key, None, None
        if self.kind == "delta":
            self._old, self._new = self._new, self._old
        digests = np.zeros((len(self.shard), 2), np.uint64) if published is None else published[self.shard]
        sources, self.overflow = None, ""
        try:
            sources = None if self._casts is None else self._casts.refresh()
        except RefitError as error:  # Other receivers may take this version in another dtype.
            self.overflow = str(error)
        digests[self._copied] = self._copy.run(dst_base=self._new.data_ptr(), stream=NO_STREAM)
        if published is not None:
            digests[self._rest] = self._digest.run(stream=NO_STREAM)
        self.sources = digests.copy()  # The digests of the slices as they were published.
        if self._casts is not None and sources is not None:
            self.sources[self._casts.rows] = sources
        if self.kind == "delta" and self.base is not None:
            self.delta_bytes = delta.encode(self._old.numpy(), self._new.numpy(), self.shared.numpy())
        self.digests = digests if published is not None or self.kind == "delta" else None
        self.key = key


class SliceCache:
    """Owns a SliceSet for each distinct request. The ShardServer locks it.

    Staging has waited for the trainer's stream, once for the version, so nothing here does.
    """

    def __init__(self, catalog: Catalog, peers: PeerService) -> None:
        self._catalog, self._peers = catalog, peers
        self._sets: dict[tuple[bytes, SliceKind, bytes], SliceSet] = {}

    def find(self, asked: bytes, kind: SliceKind, casts: bytes = b"") -> SliceSet:
        if (wanted := self._sets.get((asked, kind, casts))) is None:
            wanted = self._sets[asked, kind, casts] = SliceSet(self._catalog, asked, self._peers, kind, casts)
        wanted.idle = 0
        return wanted

    def drop_idle(self, versions: int) -> None:
        """Count one more version, and drop the sets that nobody opened for more than so many."""
        for name, wanted in list(self._sets.items()):
            wanted.idle += 1
            if wanted.idle > versions:
                del self._sets[name]
                for export in filter(None, (wanted.export, wanted.cast_export)):
                    export.revoke()

    def refresh(self, key: str, published: Parts | None) -> str | None:
        """Bring every set to this version. Returns the name of a tensor that no longer is as it was published."""
        stale = [wanted for wanted in self._sets.values() if wanted.key != key]
        for wanted in stale:
            wanted.refresh(key, published)
        if published is None or not stale:
            return None
        # A slice's digest is taken later than its shard's, and must be shown to be of the same bytes. Where the slices
        # tile the shard, their sum shows it for nothing. Any other shard is digested again.
        sums, touched = np.zeros_like(published), np.zeros(len(published), np.bool_)
        for wanted in self._sets.values():
            np.add.at(sums, wanted.shard[wanted.cut], wanted.sources[wanted.cut])
        for wanted in stale:
            touched[wanted.shard[wanted.cut]] = True
        doubted = np.flatnonzero(touched & (sums != published).any(axis=1))
        catalog = self._catalog
        found = digests_at(catalog.whole(doubted), catalog.device[doubted], NO_STREAM)
        changed = doubted[differing(found, published[doubted])]
        if not len(changed):
            return None
        for wanted in stale:
            wanted.key = None
        return catalog.names[int(catalog.tensor[changed[0]])]


def _check_size(catalog: Catalog, moves: Moves) -> None:
    held = int(slices.nbytes_of(catalog.shape, catalog.itemsize[catalog.tensor]).sum())
    asked = slices.nbytes_of(moves.shape, moves.itemsize).sum(dtype=np.float64)
    if asked > max(_MAX_REPEATS * held, _FREE_BYTES):
        raise RefitError(
            f"a receiver asks for {asked:,.0f} bytes of {catalog.owners[0]}, over {_MAX_REPEATS} times the {held:,} "
            "that it holds; have the mapping take each tensor once, and repeat it in a hook"
        )


def _unpack_slices(catalog: Catalog, packed: bytes) -> tuple[Ints, Ints, Ints]:
    width = 1 + 2 * catalog.axes
    if not packed or len(packed) % (8 * width):
        raise FormatError(f"a request of {len(packed)} bytes is not a list of slices with {catalog.axes} axes")
    rows: NDArray[np.int64] = np.frombuffer(packed, np.int64).reshape(-1, width)
    shard, offset, shape = rows[:, 0], rows[:, 1 : 1 + catalog.axes], rows[:, 1 + catalog.axes :]
    if rows.min() >= 0 and shard.max() < len(catalog.addr):
        inside = offset - catalog.offset[shard]
        if inside.min() >= 0 and shape.min() > 0 and (shape <= catalog.shape[shard] - inside).all():
            return shard, offset, shape
    raise FormatError("a request has a slice outside this rank's shards")
