"""Copies between host memory and a block file's slots, as kernels/slots.c runs them."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from blockmgr.layouts.file import BlockFile, FileShape
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.backends.disk import window
from blockmgr.transfer.kernels.host import HostKernel, flags_for
from blockmgr.transfer.native import CopyOptions, FileEnd, NativeCopy, as_struct
from blockmgr.transfer.packing import least_read_width, logical_block
from blockmgr.transfer.pipeline import layer_groups
from blockmgr.transfer.plan import Mode, Parts, plan_blocks
from blockmgr.transfer.region import Region
from blockmgr.transfer.seal import salts
from blockmgr.transfer.sides import Image

_STEP_BYTES, _STEP_BLOCKS = 2 << 20, 64
_RING_BYTES, _MIN_RING, _MAX_RING = 64 << 20, 4, 64
_READ_RING_BYTES = 16 << 20  # For each thread. So little is still in the CPU's cache when it is unpacked.
_LEAST_PART_BYTES = 3 << 19
_BACKGROUND_BYTES = 2 << 20  # All the background work that a load may find ahead of it at the disk.
_THREAD_BYTES, _MAX_THREADS = 2 << 20, 4


class SlotOptions(NamedTuple):
    """A file's `FileShape` and arrays, where the copy's first seal lies among a slot's, and how the copy is paced.

    A step is `step_blocks` blocks of one group of layers. It takes one of `ring` buffers of `step_bytes`, and `depth`
    steps are at the disk at once.
    """

    write: int
    fd: int
    file_bytes: int
    first_slot: int
    slot_bytes: int
    cell_bytes: int
    cells_per_slot: int
    cells: int
    overflowed: int
    layers: int
    heads: int
    layer_bytes: int
    first_seal: int
    step_blocks: int
    step_bytes: int
    ring: int
    depth: int


@lru_cache(maxsize=1024)
def windows(shape: FileShape, region: Region, group_layers: int) -> tuple[bytes, int]:
    """Each group's unpacked and packed `SlotWindow`, for C, and the most staging that one block of a group needs."""
    found = [
        window(shape.config, group.layers, packed_bytes)
        for group in layer_groups(region, group_layers)
        for packed_bytes in (0, shape.packed_bytes)
    ]
    fields = [(each.start, each.head, each.tail, each.room, each.data_end, each.seals.start) for each in found]
    return b"".join(map(as_struct, fields)), max(each.room for each in found)


def read_width(shape: FileShape, region: Region, most: int) -> int:
    """How many layers to read at a time. A large block goes in parts, since the disk idles while a step is unpacked."""
    parts = max(windows(shape, region, most)[1] // _LEAST_PART_BYTES, 1)
    return min(max(-(-most // parts), least_read_width(shape, len(region.layers))), most)


def coding_threads(kernel: HostKernel, nbytes: int) -> int:
    """One core is left to the I/O itself. Interrupts, or a virtual disk's thread, stall while all cores are busy."""
    return max(min(kernel.threads - 1, _MAX_THREADS, nbytes // _THREAD_BYTES), 1)


def slot_copy(
    kernel: HostKernel,
    file: BlockFile,
    slots: Ints,
    tags: Parts | None,
    memory: Image,
    region: Region,
    *,
    write: bool,
    budget: int,
    stop: bytearray,
    group_layers: int = 0,
    verify: bool = True,
    background: bool = False,
    expect: Parts | None = None,
) -> NativeCopy:
    """A write is of whole slots. It takes no more staging than `budget`, unless one block of a group needs more."""
    shape, config, group_layers = file.shape, file.config, group_layers or len(region.layers)
    table, room = windows(shape, region, group_layers)
    step_bytes = min(_BACKGROUND_BYTES // 2 if background else _STEP_BYTES, budget // _MIN_RING)
    step_blocks = max(min(step_bytes // room, _STEP_BLOCKS, len(slots)), 1)
    step_bytes, steps = step_blocks * room, -(-len(slots) // step_blocks) * -(-len(region.layers) // group_layers)
    threads = 1 if background else coding_threads(kernel, steps * step_bytes)
    ring_bytes = _RING_BYTES if write else threads * _READ_RING_BYTES
    ring = _MIN_RING if background else min(max(ring_bytes // step_bytes, _MIN_RING), _MAX_RING)
    depth = max(_BACKGROUND_BYTES // step_bytes, 1) if background else ring
    ring = max(min(ring, steps, budget // step_bytes), 1)
    layers, heads = region.within(Region.of(config))
    descriptor = file.borrow()
    options = SlotOptions(
        *(write, descriptor.number, shape.file_bytes, shape.slot_offset(0), shape.slot_bytes),
        *(shape.cell_bytes, shape.cells_per_slot, file.cells.ctypes.data, file.overflowed.ctypes.data),
        *(config.num_layers, config.num_heads, config.layer_bytes, layers.start * config.num_heads + heads.start),
        *(step_blocks, step_bytes, ring, depth),
    )
    arguments = as_struct(options), table, salts(config, region).tobytes(), b"" if tags is None else tags.tobytes()
    mode = Mode.COPY_AND_DIGEST if verify or write else Mode.COPY
    ends = [(memory.geometry, memory.ids, memory.base), (logical_block(config), slots, 0)]
    (src, src_ids, src_base), (dst, dst_ids, dst_base) = ends if write else ends[::-1]
    plan = plan_blocks(src, dst, region, mode)
    flags, threads = flags_for(mode, plan.nbytes * len(slots), background), min(threads, ring)
    copying = CopyOptions(plan.num_parts, src_base, dst_base, flags, threads, kernel.number, group_layers)
    return NativeCopy(plan, src_ids, dst_ids, copying, stop, expect, FileEnd(file, write, descriptor, arguments))
