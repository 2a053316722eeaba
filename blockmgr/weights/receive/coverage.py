"""What the ranks of an engine take between them: whether that is everything, and where they take the same bytes."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import RefitError
from blockmgr.weights.catalog import Catalog

Slice: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
"""An offset and a shape."""
Taken: TypeAlias = Mapping[str, Iterable[Sequence[Sequence[int]]]]
Reads: TypeAlias = Mapping[str, Sequence[Sequence[Any]]]
"""For each tensor of a checkpoint, the offset, shape and digest of each slice that one rank has read."""


def short_hash(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def covers(shape: tuple[int, ...], slices: Iterable[Sequence[Sequence[int]]]) -> bool:
    return bool(_depths(shape, _distinct(slices)).all())


def check_taken(catalog: Catalog, ranks: Sequence[Taken]) -> None:
    """Each rank lists the tensors that it does not take whole, with the slices that it does take."""
    lacking = [
        name
        for name in ranks[0]
        if all(name in taken for taken in ranks)
        and not covers(catalog.shape_of(name), (each for taken in ranks for each in taken[name]))
    ]
    if lacking:
        name = lacking[0]
        part = "only part" if any(taken[name] for taken in ranks) else "none"
        others = f" (nor all of {len(lacking) - 1} more, such as {lacking[1]!r})" if len(lacking) > 1 else ""
        raise RefitError(
            f"this engine takes {part} of {name!r}, which was published with shape {catalog.shape_of(name)}{others}. "
            "Rename it with mapping=, pass the group= whose other ranks take the rest, or name it in skip="
        )


def compare_reads(
    catalog: Catalog, ranks: Sequence[Reads], slots: Sequence[str], unused: Collection[str]
) -> tuple[str, bool, list[str]]:
    """Refuse ranks that read different bytes for one slice.

    Returns a hash of what they read, which does not depend on how they split it; whether that was all but the
    `unused` tensors; and the tensors of which they read unequal slices that overlap, which digests cannot compare.
    """
    seen: dict[str, dict[Slice, tuple[list[int], str]]] = defaultdict(dict)
    readers: dict[str, int] = defaultdict(int)
    for slot, reads in zip(slots, ranks, strict=True):
        for name, slices in reads.items():
            original = catalog.originals.get(name, name)
            readers[original] += 1
            for offset, shape, digest in slices:
                known, other = seen[original].setdefault((tuple(offset), tuple(shape)), (digest, slot))
                if known != digest:
                    raise RefitError(
                        f"ranks disagree on the contents of the checkpoint: {other} and {slot} read different values "
                        f"for {name!r}; give every rank a whole copy of the same one"
                    )
    totals, overlapping, whole = [], [], True
    for name in sorted({original for name, original in catalog.originals.items() if name not in unused} | seen.keys()):
        depths = _depths(catalog.shape_of(name), frozenset(seen[name]))
        whole &= bool(depths.all())
        if readers[name] > 1 and depths.max(initial=0) > 1:
            overlapping.append(name)
        total = [sum(digest[lane] for digest, _ in seen[name].values()) % (1 << 64) for lane in (0, 1)]
        totals.append((name, catalog.kinds[catalog.index[name]], total))
    return short_hash(totals), whole, overlapping


def _distinct(slices: Iterable[Sequence[Sequence[int]]]) -> frozenset[Slice]:
    return frozenset((tuple(offset), tuple(shape)) for offset, shape in slices)


@lru_cache(maxsize=1024)
def _depths(shape: tuple[int, ...], slices: frozenset[Slice]) -> NDArray[np.int64]:
    """Cut a tensor at every edge of these slices, and count the slices that hold each cell."""
    edges = [
        sorted({0, size, *(at[axis] + end for at, extent in slices for end in (0, extent[axis]))})
        for axis, size in enumerate(shape)
    ]
    depths = np.zeros([len(each) - 1 for each in edges], np.int64)
    for offset, extent in slices:
        spans = zip(edges, offset, extent, strict=True)
        depths[tuple(slice(cuts.index(at), cuts.index(at + size)) for cuts, at, size in spans)] += 1
    return depths
