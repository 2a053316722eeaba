"""The two ends of a copy, as the kernel between them sees them."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from blockmgr.layouts.geometry import Geometry, Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.plan import Parts
from blockmgr.transfer.region import Region
from blockmgr.transfer.staging import Buffer


class Image(NamedTuple):
    """Blocks in memory that a kernel can address: a layout's own, or staged ones. `base` adds to the geometry."""

    geometry: Geometry
    ids: Ints
    base: int = 0
    device: int | None = None

    @classmethod
    def of(cls, layout: PhysicalLayout, ids: Ints) -> Image:
        return cls(layout._geometry, ids, 0, layout.device)


class Side(Protocol):
    """One end of one copy. A source is `read` and then `check`ed; a destination is `open`ed and then `write`n.

    Several workers call it at once, each for a chunk of its own.
    """

    @property
    def needs_digests(self) -> bool:
        """Whether `write` needs the parts even when the caller does not."""

    def room(self, region: Region) -> int:
        """The staging bytes that one block needs, a multiple of 4 KiB."""

    def read(self, chunk: Chunk, buffer: Buffer) -> Image: ...

    def check(self, chunk: Chunk, buffer: Buffer, parts: Parts) -> NDArray[np.bool_] | None:
        """Which blocks differ from the digests that this side keeps, if it keeps any."""

    def open(self, chunk: Chunk, buffer: Buffer) -> AbstractContextManager[Image]: ...

    def write(self, job: Job, chunk: Chunk, buffer: Buffer, parts: Parts, bad: NDArray[np.bool_]) -> None:
        """The blocks that are `bad` must not pass a later `check`."""


class MemorySide:
    """Host or device memory needs no staging."""

    needs_digests = False

    def __init__(self, layout: PhysicalLayout, ids: Ints) -> None:
        self._layout = layout
        self._ids = ids

    def image(self, chunk: Chunk) -> Image:
        return Image.of(self._layout, self._ids[chunk.rows])

    def room(self, region: Region) -> int:
        return 0

    def read(self, chunk: Chunk, buffer: Buffer) -> Image:
        return self.image(chunk)

    def check(self, chunk: Chunk, buffer: Buffer, parts: Parts) -> None:
        return None

    def open(self, chunk: Chunk, buffer: Buffer) -> AbstractContextManager[Image]:
        return nullcontext(self.image(chunk))

    def write(self, job: Job, chunk: Chunk, buffer: Buffer, parts: Parts, bad: NDArray[np.bool_]) -> None:
        """The kernel wrote the blocks where they belong."""
