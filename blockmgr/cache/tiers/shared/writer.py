"""Stores into the store: blocks are pulled into staging, and packed, sealed and sent from there by a worker."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from blockmgr.cache.groups import LayerGroup
from blockmgr.cache.labels import Labels
from blockmgr.cache.tasks import Steps, Task
from blockmgr.cache.tiers.base import Blocks, Copy, Source
from blockmgr.cache.tiers.shared.client import STALL_SECONDS, StoreClient, path_of
from blockmgr.cache.tiers.shared.names import RUN_BLOCKS, ObjectName, chain_hash, short_hash
from blockmgr.cache.tiers.shared.objects import LINE, ObjectHeader, by_head, slot_format
from blockmgr.cache.tiers.shared.placement import NewObject
from blockmgr.errors import ConfigError, StorageError
from blockmgr.layouts.framing import HEADER_BYTES
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.layouts.storage import Kind, MemoryStorage
from blockmgr.runtime.forks import cached_property
from blockmgr.runtime.handle import Completion, TransferHandle, completion_of
from blockmgr.runtime.threads import WorkerPool
from blockmgr.transfer.packing import packs
from blockmgr.transfer.plan import Parts
from blockmgr.transfer.region import Region
from blockmgr.transfer.resources import Resources
from blockmgr.transfer.staging import Buffer

_WRITERS = 8
_OBJECT_BYTES, _LEAST_OBJECT_BYTES = 16 << 20, 64 << 10
_STAGING_SHARE = 2  # Writes take half at most, so a store that hangs leaves the other tiers theirs.
_POLL_SECONDS = 0.02
# How long a store keeps the engine's blocks while it waits for staging, beyond the time that its bytes may take.
_ENGINE_BYTES_A_SECOND = 50e6


class ObjectShapes:
    """Owns the formats in which one layer group is written, and its view of staging. Any thread may use it."""

    def __init__(self, group: LayerGroup, resources: Resources, most_bytes: int) -> None:
        config, self._staging = group.layout.config, resources.staging
        self.region = Region.of(config)
        self.plain, packed = (slot_format(config, self.region, form) for form in (False, True))
        if (least := self.plain.object_bytes(1)) > self._staging.nbytes // _STAGING_SHARE:
            raise ConfigError(
                f"a block needs {least:,} bytes of staging on its way to the shared store; pass an engine with "
                f"staging_bytes={_STAGING_SHARE * least} or more"
            )
        gains = packs(config, group.dtype) and packed.size < self.plain.size
        self.packed = packed if gains and 2 * least <= self._staging.nbytes // _STAGING_SHARE else None
        self.slot_bytes = (self.packed or self.plain).size
        size = min(_OBJECT_BYTES, max(most_bytes, _LEAST_OBJECT_BYTES), self._staging.nbytes // (2 * _WRITERS))
        self.most = min(1 << max(size // config.block_bytes, 1).bit_length() - 1, RUN_BLOCKS)

    def room(self, blocks: int) -> list[int]:
        """The sizes of an object's buffers: one for its plain slots, and one for packed ones."""
        return [slots.object_bytes(blocks) for slots in (self.plain, self.packed) if slots]

    def slots(self, buffer: Buffer, blocks: int) -> tuple[PhysicalLayout, list[int]]:
        """The plain slots of a buffer, as the destination of a copy."""
        first, step = (buffer.address + HEADER_BYTES - self._staging.memory.address) // LINE, self.plain.size // LINE
        return self._layout, list(range(first, first + blocks * step, step))

    @cached_property
    def _layout(self) -> PhysicalLayout:
        """A block starts at every line of staging, so one layout, with its plans, serves for any buffer."""
        memory, config = self._staging.memory, replace(self.plain.config, num_blocks=self._staging.nbytes // LINE)
        storage = MemoryStorage(Kind.SYSTEM, "staging", (memory.tensor,))
        return PhysicalLayout(by_head(config, memory.address, LINE), storage)


class Owner(NamedTuple):
    """The model and the weights whose blocks an object holds."""

    model: str
    weights: str


class ObjectWriter:
    """Owns the threads that write to a store, and the staging that they hold. Tasks call it, under the cache's lock.

    `sent` hears, on a worker, of each object that has been written, with its bytes, and `failed` of the others.
    """

    def __init__(
        self,
        client: StoreClient,
        resources: Resources,
        sent: Callable[[ObjectName, int], object],
        failed: Callable[[Exception], object],
    ) -> None:
        self.workers = WorkerPool("shared-write", _WRITERS)
        self.uploads: dict[TransferHandle[bool], None] = {}  # Those in progress.
        self._client, self._resources, self._sent, self._failed = client, resources, sent, failed
        self._staged, self._lock = 0, threading.Lock()
        self._freed: Completion[None] = Completion()

    def write(
        self,
        task: Task[Any],
        shapes: ObjectShapes,
        placements: Sequence[NewObject],
        source: Source,
        labels: Labels,
        owner: Owner,
    ) -> Steps[list[TransferHandle[TransferHandle[bool] | None]]]:
        """Pull each object's blocks as staging comes free. A pull's result is its upload, if its blocks arrived."""
        pulls: list[TransferHandle[TransferHandle[bool] | None]] = []
        began, nbytes = time.monotonic(), 0
        for placement in placements:
            while not (buffers := self._take(shapes.room(len(placement.places)))):
                late = time.monotonic() > began + STALL_SECONDS + nbytes / _ENGINE_BYTES_A_SECOND
                if task.stopped or (late and task.options.offload):
                    return pulls
                if self._client.stalled:
                    raise StorageError(f"the shared store {self._client.url!r} does not answer")
                yield from task.wait([TransferHandle(self._freed)], _POLL_SECONDS)
            nbytes += len(placement.places) * shapes.plain.size
            pulls.append(task.spawn(partial(self._pull, shapes, placement, buffers, source, labels, owner)))
        return pulls

    def _pull(
        self,
        shapes: ObjectShapes,
        placement: NewObject,
        buffers: list[Buffer],
        source: Source,
        labels: Labels,
        owner: Owner,
        task: Task[TransferHandle[bool] | None],
    ) -> Steps[TransferHandle[bool] | None]:
        held, copies, (run, places, _), rows = buffers.copy(), list[Copy](), placement, placement.rows
        task.on_release(partial(self._give_back, held))
        layout, ids = shapes.slots(buffers[0], len(rows))
        if rows and len((yield from source(rows, Blocks(layout, ids, on_copy=copies.append)))) < len(rows):
            return None
        parts = np.zeros((len(ids), *map(len, shapes.region), 2), np.uint64)
        for into, region, copy in copies:
            if (result := completion_of(copy).result) is None:
                return None
            parts[(list(map(ids.index, into)), *region.within(shapes.region))] = result.digests._parts
        own = labels[rows.start : rows.stop] if rows else labels
        name = ObjectName(
            places.start,
            places.stop,
            chain_hash(run.keys[: places.stop]),
            shapes.region,
            False,
            short_hash(owner.model),
            short_hash(owner.weights),
            own["tenant"].item(0),
            float(own["expires"].min() if rows else own["expires"].max()),
            run.parent,
        )
        completion: Completion[bool] = Completion()
        self.workers.submit(partial(self._upload, completion, shapes, placement, buffers, name, parts, owner))
        held.clear()
        self.uploads[upload := TransferHandle(completion)] = None
        upload.add_done_callback(self.uploads.pop)
        return upload

    def _upload(
        self,
        completion: Completion[bool],
        shapes: ObjectShapes,
        placement: NewObject,
        buffers: list[Buffer],
        name: ObjectName,
        parts: Parts,
        owner: Owner,
    ) -> None:
        run, slots, count = placement.run, shapes.plain, name.blocks
        try:
            try:
                addresses = buffers[0].address + HEADER_BYTES, buffers[-1].address + HEADER_BYTES
                if shapes.packed and count and shapes.packed.pack(self._resources.host, *addresses, count):
                    slots, name = shapes.packed, name._replace(packed=True)
                    buffers.reverse()
                self._free(buffers, keep=1)
                [data] = buffers
                path, keys = path_of(run.name, str(name)), run.keys[: name.end]
                header = ObjectHeader(keys, slots.config, *owner).encode(path)
                data.array[:HEADER_BYTES] = np.frombuffer(header, np.uint8)
                slots.finish(data.array, parts, keys[name.first :])
                self._client.put(path, data.array)
            finally:
                self._free(buffers)
            stale = [old for old in placement.replaced() if old.region == name.region and old.expires < name.expires]
            self._client.delete([path_of(run.name, str(old)) for old in stale])
            self._sent(name, slots.object_bytes(count))
        except Exception as error:
            self._failed(error)
            completion.end(False)
        else:
            completion.end(True)

    def _take(self, sizes: list[int]) -> list[Buffer]:
        """All of the buffers, or none."""
        staging = self._resources.staging
        with self._lock:
            if self._staged + sum(sizes) > staging.nbytes // _STAGING_SHARE:
                return []
            buffers = list(filter(None, map(staging.try_take, sizes)))
            self._staged += sum(len(buffer.array) for buffer in buffers)
        if len(buffers) < len(sizes):
            self._give_back(buffers)
        return buffers

    def _give_back(self, buffers: list[Buffer], keep: int = 0) -> None:
        with self._lock:
            while len(buffers) > keep:
                self._staged -= len(buffers[-1].array)
                self._resources.staging.give_back(buffers.pop())

    def _free(self, buffers: list[Buffer], keep: int = 0) -> None:
        """Outside the cache's lock, so the stores that wait for staging can go on."""
        self._give_back(buffers, keep)
        freed, self._freed = self._freed, Completion()
        freed.end()
