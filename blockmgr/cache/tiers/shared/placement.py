"""Which objects a store must write, so that a walk will find its blocks. It does no I/O."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from blockmgr.cache.tiers.shared.names import NO_PARENT, RUN_BLOCKS, ObjectName
from blockmgr.cache.tiers.shared.runs import BlockRun, Walk

_RENEWAL = 4  # An object is written again if a store would give it more than a quarter of its time to live.


class NewObject(NamedTuple):
    """An object for some `places` of a run, whose first is at the `row` of a request. With none, it only links runs."""

    run: BlockRun
    places: range
    row: int

    @property
    def rows(self) -> range:
        return range(self.row, self.row + len(self.places))

    def replaced(self) -> Iterator[ObjectName]:
        """The objects that hold nothing but blocks of this one."""
        for extent in self.run.extents:
            for name in extent.objects:
                if self.places.start <= name.first and name.end == extent.end <= self.places.stop:
                    yield name


def lasting_rows(walk: Walk, expires: float) -> set[int]:
    """The rows that the store holds for about as long as they are wanted."""
    now = time.time()
    enough = now + (expires - now) * (1 - 1 / _RENEWAL)
    return {row for rows, _, extent in walk.held() if extent.expires >= enough for row in rows}


def place(walk: Walk, rows: Iterable[int], most: int) -> tuple[list[BlockRun], list[NewObject]]:
    """The request's runs once these rising rows are stored, and the objects for them, of `most` blocks at most."""
    wanted = [row + walk.lead for row in rows]
    runs = _extended(walk, wanted[-1] + 1)
    placements: list[NewObject] = []
    for start, run, linked in runs:
        mine = [row - start for row in wanted[: len(run.keys)] if start <= row < start + len(run.keys)]
        wanted, first = wanted[len(mine) :], 0
        for at in range(1, len(mine) + 1):
            if at == len(mine) or mine[at] != mine[at - 1] + 1 or at - first == most:
                placements.append(NewObject(run, range(mine[first], mine[at - 1] + 1), start + mine[first] - walk.lead))
                first = at
        if max(linked, mine[-1] + 1 if mine else 0) < len(run.keys):
            placements.append(NewObject(run, range(len(run.keys), len(run.keys)), 0))
    return [run for _, run, _ in runs], placements


def _extended(walk: Walk, length: int) -> list[tuple[int, BlockRun, int]]:
    """Runs that cover the first `length` keys: each with its row, and how many of its keys the store knows already."""
    runs = [(row, run, len(run.keys)) for row, run in walk.runs.copy()]
    if walk.lead > max(row + known for row, _, known in runs if row < max(walk.lead, 1)) and len(runs) > 1:
        runs = [each for each in runs if each[0] >= walk.lead]  # Only those who start here too will find these.
    start, last, known = max(runs, key=lambda each: each[0] + each[2])
    if start + known >= length:
        return runs
    if not last.branched or not known:
        runs.remove((start, last, known))
        last = replace(last, keys=walk.keys[start : max(min(start + last.room, length), start + known)])
        runs.append((start, last, known))
    while (row := start + len(last.keys)) < length:
        room = (last.room - len(last.keys)) % RUN_BLOCKS or RUN_BLOCKS
        parent = last.after(len(last.keys)) if last.keys else NO_PARENT
        start, last = row, BlockRun(walk.keys[row].hex(), room, parent, walk.keys[row : min(row + room, length)])
        runs.append((start, last, 0))
    return sorted(runs, key=lambda each: each[0])
