"""Looking at a shared store from outside: what it holds, and whether its objects are sound. Engines may be using it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from blockmgr.cache.tiers.shared.client import StoreClient, StoredFile
from blockmgr.cache.tiers.shared.names import ObjectName, parse_name
from blockmgr.cache.tiers.shared.objects import ObjectHeader, SlotSource, read_header, slot_format
from blockmgr.errors import FormatError
from blockmgr.layouts.framing import HEADER_BYTES
from blockmgr.layouts.memory import allocate_host
from blockmgr.transfer.kernels.host import NEVER, HostKernel
from blockmgr.transfer.region import Region
from blockmgr.transfer.sides import Image

MAX_OBJECT_BYTES = 1 << 32


@dataclass
class Share:
    """What a store holds of one region of one model's blocks, under one set of weights. One thread fills it in.

    `header` is that of one of the objects. `corrupt` counts the blocks of the `damaged` ones.
    """

    region: Region
    header: ObjectHeader | None = None
    objects: int = 0
    blocks: int = 0
    packed_blocks: int = 0
    expired_blocks: int = 0
    nbytes: int = 0
    corrupt: int = 0
    tenants: set[int] = field(default_factory=set)
    damaged: list[str] = field(default_factory=list)


def survey_store(client: StoreClient, *, verify: bool = False, repair: bool = False) -> list[Share]:
    """It reads one header of each share, or to `verify` all of every object. `repair` deletes the damaged ones."""
    shares: dict[tuple[str, str, Region], Share] = {}
    kernel, now = HostKernel(1), time.time()
    for file, name in _objects(client):
        share = shares.setdefault((name.model, name.weights, name.region), Share(name.region))
        try:
            if verify or share.header is None:
                if (header := read_header(client, file.run, name)) is None:
                    continue
                share.header = header
                if verify:
                    _check(client, kernel, file, name, header)
        except FormatError:
            share.damaged.append(file.path)
            share.corrupt += name.blocks
            client.delete([file.path] if repair else [])
        share.objects += 1
        share.nbytes += file.size
        share.blocks += name.blocks
        share.packed_blocks += name.blocks * name.packed
        share.expired_blocks += name.blocks * (name.expires <= now)
        share.tenants.add(name.tenant)
    return [shares[key] for key in sorted(shares, key=str) if shares[key].objects]


def _objects(client: StoreClient) -> Iterator[tuple[StoredFile, ObjectName]]:
    for files in client.scan():
        for file in files:
            if isinstance(name := parse_name(file.name), ObjectName) and not name.partial:
                yield file, name


def _check(client: StoreClient, kernel: HostKernel, file: StoredFile, name: ObjectName, header: ObjectHeader) -> None:
    slots, plain = (slot_format(header.config, name.region, packed) for packed in (name.packed, False))
    if not slots.object_bytes(name.blocks) == file.size <= MAX_OBJECT_BYTES:
        raise FormatError("the object has the wrong size")
    if name.blocks:
        data, rows = allocate_host(file.size + plain.size), np.zeros(name.blocks, np.int64)
        if client.read(file.path, [(0, file.size)], data.array):
            source = SlotSource(data.address + HEADER_BYTES)
            scratch = Image(plain.geometry, rows, data.address + file.size)
            if 1 in slots.copy_out(kernel, source, header.keys[name.first :], scratch, name.region, NEVER)[1]:
                raise FormatError("a block differs from its seals")
