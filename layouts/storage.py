"""What holds a layout's bytes."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from torch import Tensor


class Kind(str, Enum):
    """Where a layout's blocks are. Each equals its name in lower case."""

    SYSTEM = "system"
    PINNED = "pinned"
    DEVICE = "device"
    DISK = "disk"
    REMOTE = "remote"

    __str__ = str.__str__


class Storage(Protocol):
    """What a layout knows of the place of its bytes."""

    @property
    def backend(self) -> str:
        """The name under which the backend that reaches it is registered."""

    @property
    def kind(self) -> Kind: ...

    @property
    def note(self) -> str:
        """Where the bytes are, in words, with anything that is less than was asked for."""


@dataclass(frozen=True, eq=False)
class MemoryStorage:
    """Host or device memory, as one view [block, outer, page, head, dim] a layer."""

    kind: Kind
    note: str
    views: tuple[Tensor, ...]
    device: int | None = None
    page_locked: bool = False

    @property
    def backend(self) -> str:
        return "cpu" if self.device is None else "cuda"
