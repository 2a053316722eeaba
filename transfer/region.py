"""The part of a block that a transfer moves."""

from __future__ import annotations

from typing import NamedTuple

from blockmgr.layouts.config import LayoutConfig


class Region(NamedTuple):
    """Layers and heads, numbered as in the whole model."""

    layers: range
    heads: range

    @classmethod
    def of(cls, config: LayoutConfig) -> Region:
        return cls(config.layers, config.heads)

    def meet(self, other: Region) -> Region:
        layers, heads = (range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self, other, strict=True))
        return Region(layers, heads)

    def covers(self, other: Region) -> bool:
        return self.meet(other) == other

    def within(self, outer: Region) -> tuple[slice, slice]:
        """This region as an index into an array [layer, head] over `outer`."""
        return within(self.layers, outer.layers), within(self.heads, outer.heads)

    @property
    def parts(self) -> int:
        return len(self.layers) * len(self.heads)

    def __str__(self) -> str:
        layers, heads = self
        return f"layers {layers.start}-{layers.stop - 1} and heads {heads.start}-{heads.stop - 1}"


def within(inner: range, outer: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)
