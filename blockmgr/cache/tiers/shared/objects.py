"""The bytes of an object: a header, and a slot for each block. docs/formats.md defines them.

A slot holds its block head by head, and each head layer by layer. Every such part is packed and sealed by itself, so a
rank reads and checks the parts that it holds, whichever rank wrote them.
"""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from blockmgr.cache.keys import KEY_BYTES, unpack_keys
from blockmgr.cache.tiers.shared.client import Bytes, StoreClient, path_of
from blockmgr.cache.tiers.shared.names import RUN_BLOCKS, ObjectName, chain_hash
from blockmgr.errors import FormatError, TransferCancelledError
from blockmgr.layouts.config import LayoutConfig, decode_config, encode_config
from blockmgr.layouts.file import ALIGNMENT, SEAL_BYTES, round_up
from blockmgr.layouts.framing import HEADER_BYTES, frame, unframe
from blockmgr.layouts.geometry import Geometry
from blockmgr.transfer.kernels import _host
from blockmgr.transfer.kernels.host import HostKernel, flags_for
from blockmgr.transfer.native import as_struct
from blockmgr.transfer.packing import Packing, body_bytes, least_notes_bytes
from blockmgr.transfer.plan import BOX, Mode, Parts, Plan, plan_blocks
from blockmgr.transfer.region import Region
from blockmgr.transfer.seal import salts, seal
from blockmgr.transfer.sides import Image

MAGIC, VERSION = b"blockmgr-object\n", 1
LINE = 64

_KEYS_BYTES = RUN_BLOCKS * KEY_BYTES
_NOTES_SHARE = 128  # The room for exponents that have no code, as a part of the block.
_GAP_BYTES = 32 << 10  # Reading so much for nothing is cheaper than another request.
_MAX_TEXT = 200


class ObjectHeader(NamedTuple):
    """The run's keys up to the object's end, the shape of what it holds, and whose blocks those are, in words."""

    keys: list[bytes]
    config: LayoutConfig
    model: str
    weights: str

    def encode(self, path: str) -> bytes:
        words = {"model": ascii(self.model)[1:-1][:_MAX_TEXT], "weights": ascii(self.weights)[1:-1][:_MAX_TEXT]}
        fields = {"path": path, "config": encode_config(self.config), **words}
        return frame(MAGIC, VERSION, b"".join(self.keys).ljust(_KEYS_BYTES, b"\0") + json.dumps(fields).encode())


def read_header(client: StoreClient, run: str, name: ObjectName) -> ObjectHeader | None:
    """None if the object is gone. A damaged header, or another object's, raises FormatError."""
    path, data = path_of(run, str(name)), np.empty(HEADER_BYTES, np.uint8)
    if not client.read(path, [(0, HEADER_BYTES)], data):
        return None
    body = unframe(data.tobytes(), MAGIC, VERSION, path) or b""
    try:
        fields, keys = json.loads(body[_KEYS_BYTES:]), unpack_keys(body[: name.end * KEY_BYTES])
        header = ObjectHeader(keys, decode_config(fields["config"]), str(fields["model"]), str(fields["weights"]))
        if (fields["path"], chain_hash(keys), Region.of(header.config)) == (path, name.chain, name.region):
            return header
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise FormatError(f"the header of {path} is damaged, or is another object's")


class SlotSource(NamedTuple):
    """Slots lie at `address`, or are read from `offset` in `fd`, as many at a time as fit the `room` there.

    `touching` is the address of an int64, which counts the threads that are writing to the destination.
    """

    address: int
    fd: int = -1
    offset: int = 0
    room: int = 0
    touching: int = 0


class ObjectSlots(NamedTuple):
    """For kernels/object.h, after a `SlotSource`.

    `notes` is 0 in plain slots. They hold so many `layers` and `heads`, and the copy begins at the last two.
    """

    slot_bytes: int
    part_bytes: int
    seals: int
    notes: int
    layers: int
    heads: int
    first_layer: int
    first_head: int


@dataclass(frozen=True, eq=False)
class SlotFormat:
    """Where the bytes of one block lie in its slot. It never changes, so any thread may use it.

    `geometry` is that of plain slots, `size` bytes apart. A packed format's is that of one layer once it is unpacked.
    """

    config: LayoutConfig
    packed: bool
    part: int
    seals: slice
    size: int
    geometry: Geometry

    def object_bytes(self, blocks: int) -> int:
        return HEADER_BYTES + round_up(blocks * self.size, ALIGNMENT)

    def ranges(self, blocks: range, region: Region) -> list[tuple[int, int]]:
        """The aligned ranges of an object that hold a region of some of its blocks, with their seals and notes."""
        start = HEADER_BYTES + blocks.start * self.size
        if region == Region.of(self.config):
            return [(start - start % ALIGNMENT, round_up(start + len(blocks) * self.size, ALIGNMENT))]
        layers, heads = region.within(Region.of(self.config))
        firsts = [head * self.config.num_layers + layers.start for head in range(heads.start, heads.stop)]
        spans = [(first * self.part, (first + len(region.layers)) * self.part) for first in firsts]
        found: list[tuple[int, int]] = []
        for slot in range(start, start + len(blocks) * self.size, self.size):
            for begin, end in (*spans, (self.seals.start, self.size)):
                begin = (slot + begin) // ALIGNMENT * ALIGNMENT
                if found and begin <= found[-1][1] + _GAP_BYTES:
                    begin = found.pop()[0]
                found.append((begin, round_up(slot + end, ALIGNMENT)))
        return found

    def finish(self, data: Bytes, parts: Parts, keys: Sequence[bytes]) -> None:
        """Seal the slots of a whole object, and clear what lies between them."""
        region, end = Region.of(self.config), HEADER_BYTES + len(keys) * self.size
        slots = data[HEADER_BYTES:end].reshape(len(keys), self.size)
        slots[:, region.parts * self.part : self.seals.start] = data[end:] = 0
        if not self.packed:
            slots[:, self.seals.stop :] = 0
        if keys:
            seals = seal(parts, np.frombuffer(b"".join(keys), np.uint64).reshape(-1, 2), self.config, region)
            slots[:, self.seals] = seals.reshape(len(keys), -1).view(np.uint8)

    def pack(self, kernel: HostKernel, plain: int, packed: int, blocks: int) -> bool:
        """From plain slots at one address to these at another. False if the notes of a block do not fit."""
        rows = np.arange(blocks)
        plan, parts = _pack_plan(self.config), Region.of(self.config).parts
        packing = Packing(self.config.part_bytes, parts, self.size, 0, self.seals.stop, self.size - self.seals.stop)
        _, ends = kernel.recode(plan, rows, rows, packed, packing, pack=True, other_base=plain, threads=1)
        return bool((ends >= 0).all())

    def copy_out(
        self,
        kernel: HostKernel,
        source: SlotSource,
        keys: Sequence[bytes],
        into: Image,
        region: Region,
        stop: bytearray,
        nbytes: int = 0,
    ) -> tuple[Parts, bytearray]:
        """Copy a region of some slots to host memory, as part of a copy of `nbytes`.

        Gives the digests [block, layer, head, 2], and which blocks differ from their seals.
        """
        config, bad, (layers, heads) = self.config, bytearray(len(keys)), region.within(Region.of(self.config))
        form = self.size, config.part_bytes, self.seals.start, self.seals.stop * self.packed
        slots = ObjectSlots(*form, config.num_layers, config.num_heads, layers.start, heads.start)
        plan = plan_blocks(self.geometry, into.geometry, region, Mode.COPY_AND_DIGEST)
        target = plan.packed, plan.num_parts, into.base, into.ids.tobytes()
        tags, salted, flags = b"".join(keys), salts(config, region).tobytes(), flags_for(plan.mode, nbytes, False)
        origin = as_struct(source + slots)
        parts, error = _host.read_object(*target, origin, tags, salted, bad, flags, kernel.number, stop)
        if error == errno.ECANCELED:
            raise TransferCancelledError("the copy was stopped")
        if error:
            raise (
                FormatError("the object is too short") if error == errno.ENODATA else OSError(error, os.strerror(error))
            )
        return np.frombuffer(parts, np.uint64).reshape(len(keys), len(region.layers), len(region.heads), 2), bad


@lru_cache(maxsize=1024)
def slot_format(model: LayoutConfig, region: Region, packed: bool) -> SlotFormat:
    """For a region of the model that some config is a part of."""
    layers, heads = region
    config = replace(
        model,
        num_blocks=1,
        first_layer=layers.start,
        num_layers=len(layers),
        total_layers=model.model_layers,
        first_head=heads.start,
        num_heads=len(heads),
        total_heads=model.model_heads,
        inner_dim=len(heads) * model.head_dim,
    )
    one = replace(config, num_layers=1, num_heads=1, inner_dim=config.head_dim)
    part = body_bytes(one) if packed else config.part_bytes
    start = round_up(region.parts * part, SEAL_BYTES)
    seals = slice(start, start + region.parts * SEAL_BYTES)
    notes = region.parts * least_notes_bytes(one) + config.block_bytes // _NOTES_SHARE if packed else 0
    size = round_up(seals.stop + notes, LINE)
    geometry = by_head(config, 0, size)
    if packed:
        geometry.starts[:], geometry.strides[:, 3] = 0, config.part_bytes
    return SlotFormat(config, packed, part, seals, size, geometry)


def by_head(config: LayoutConfig, start: int, block_stride: int) -> Geometry:
    """Blocks whose elements lie in the order [head, layer, outer, page, dim]."""
    size, part = config.dtype.itemsize, config.part_bytes
    strides = block_stride, part // config.outer_dim, config.head_dim * size, config.num_layers * part, size
    starts = start + np.arange(config.num_layers, dtype=np.int64) * part
    return Geometry(config, starts, np.tile(np.array(strides, np.int64), (config.num_layers, 1)))


@lru_cache(maxsize=1024)
def _pack_plan(config: LayoutConfig) -> Plan:
    """To the kernel's codec, each part is a layer."""
    region = Region.of(config)
    boxes = np.zeros(region.parts, BOX)
    boxes["src"] = np.arange(region.parts) * config.part_bytes
    boxes["src_step"], boxes["run"] = slot_format(config, region, False).size, config.part_bytes
    boxes["axes"]["count"] = 1
    return Plan(boxes, 0, Mode.COPY)
