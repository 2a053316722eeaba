"""A whole backend, to show what one takes: it keeps blocks compressed in memory."""

import contextlib
import threading
import zlib

import numpy as np

from blockmgr import Kind, PhysicalLayout
from blockmgr.layouts.file import ALIGNMENT, round_up
from blockmgr.layouts.geometry import Geometry
from blockmgr.transfer.backends.registry import Registration
from blockmgr.transfer.pipeline import StagedBackend
from blockmgr.transfer.region import Region
from blockmgr.transfer.sides import Image

REGISTRATION = Registration(
    f"{__name__}:ZlibBackend", ("inflate", "deflate"), fix="reinstall Python", connects="host memory ↔ less of it"
)


class ZlibStorage:
    kind, backend, note = Kind.DISK, "ZLIB", "compressed memory"

    def __init__(self, config):
        self.blocks = [zlib.compress(bytes(config.block_bytes))] * config.num_blocks
        self.digests = np.ones((config.num_blocks, config.num_layers, config.num_heads, 2), np.uint64)
        self.rewriting = threading.Lock()


class ZlibSide:
    needs_digests = True

    def __init__(self, layout, ids):
        self._config, self._storage, self._ids = layout.config, layout._storage, ids

    def room(self, region):
        return round_up(self._config.block_bytes, ALIGNMENT)

    def read(self, chunk, buffer):
        for block, staged in self._staged(chunk, buffer):
            staged[:] = np.frombuffer(zlib.decompress(self._storage.blocks[block]), np.uint8)
        geometry = Geometry.packed(self._config, block_stride=self.room(chunk.region))
        return Image(geometry, np.arange(chunk.blocks), buffer.address)

    def check(self, chunk, buffer, parts):
        return (self._storage.digests[self._index(chunk)] != chunk.shaped(parts)).any(axis=(1, 2, 3))

    @contextlib.contextmanager
    def open(self, chunk, buffer):
        with self._storage.rewriting:
            yield self.read(chunk, buffer)

    def write(self, job, chunk, buffer, parts, bad):
        for block, staged in self._staged(chunk, buffer):
            self._storage.blocks[block] = zlib.compress(staged, 1)
        self._storage.digests[self._index(chunk)] = chunk.shaped(parts) + bad[:, None, None, None]

    def _index(self, chunk):
        return self._ids[chunk.rows], *chunk.region.within(Region.of(self._config))

    def _staged(self, chunk, buffer):
        slots = buffer.array[: chunk.blocks * self.room(chunk.region)].reshape(chunk.blocks, -1)
        return zip(self._ids[chunk.rows], slots[:, : self._config.block_bytes], strict=True)


class ZlibBackend(StagedBackend):
    def probe(self, shaped, device):
        here = shaped.allocate_system().build()
        return here, PhysicalLayout(Geometry.packed(here.config), ZlibStorage(here.config))

    @staticmethod
    def side(layout, ids, tags):
        return ZlibSide(layout, ids)
