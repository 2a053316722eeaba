"""Tiers, and moves between them, as the bookkeeping sees them. No lock, thread or I/O."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from blockmgr.cache.events import CacheEvent, EventQueue
from blockmgr.cache.eviction import BlockIndex
from blockmgr.cache.groups import Chain
from blockmgr.cache.metrics import Tally
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.runtime.handle import Completion, TransferHandle
from blockmgr.transfer.job import TransferResult
from blockmgr.transfer.plan import Parts

HOST, DISK, PEERS = "host", "disk", "peers"

FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 60.0


@dataclass(eq=False)
class Tier:
    """A tier's figures and health. Each peer is a tier of its own, and all of them share one tally."""

    name: str
    tally: Tally = field(default_factory=Tally)
    strikes: int = 0
    retry_at: float = 0.0

    @property
    def usable(self) -> bool:
        return not self.strikes or time.monotonic() >= self.retry_at

    def fail(self) -> float | None:
        """Set the tier aside, for twice as long as last time. Returns the seconds, unless it is aside already."""
        self.tally.counts["failures"] += 1
        if not self.usable:
            return None
        if self.strikes and time.monotonic() > self.retry_at + 10 * LONGEST_PAUSE_SECONDS:
            self.strikes = 0
        pause = min(FIRST_PAUSE_SECONDS * (1 << min(self.strikes, 16)), LONGEST_PAUSE_SECONDS)
        self.strikes += 1
        self.retry_at = time.monotonic() + pause
        return pause


@dataclass(eq=False)
class Shelf:
    """One layer group's blocks in a local tier.

    In memory, `digests` [slot, layer, head, 2] checks them. On disk they are sealed under their keys, and `journal`
    has what the index file must still be told: slots with their keys, or with None once they are empty.
    """

    tier: Tier
    group: int
    layout: PhysicalLayout
    index: BlockIndex
    events: EventQueue | None
    digests: Parts | None = None
    journal: deque[tuple[list[int], Chain | None]] | None = None
    arriving: dict[bytes, Move] = field(default_factory=dict)

    @property
    def slots(self) -> Mapping[bytes, int]:
        return self.index.slots

    def expect(self, slots: list[int]) -> Parts | None:
        return None if self.digests is None else self.digests.take(slots, axis=0)

    def held(self, keys: Chain) -> list[int]:
        return [slot for slot in map(self.slots.get, keys) if slot is not None]

    def reserve(self, count: int) -> list[int]:
        slots, evicted = self.index.reserve(count)
        self.tier.tally.counts["evicted_blocks"] += len(evicted)
        self._note_gone(evicted)
        return slots

    def insert(self, chain: Chain, rows: Sequence[int], slots: list[int]) -> None:
        """Record a stored chain, whose blocks at `rows` have landed in `slots`."""
        offered: Sequence[int | None] = slots
        if len(rows) < len(chain):
            offered = list(map(dict(zip(rows, slots, strict=True)).get, range(len(chain))))
        self.index.insert(chain, offered)
        self._note_used(chain)
        if self.events is not None:
            for _, neighbours in groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
                run = [row for _, row in neighbours]
                parent = chain[run[0] - 1] or None if run[0] else None
                keys = tuple(chain[run[0] : run[-1] + 1])
                self.events.add(CacheEvent("stored", self.tier.name, keys, parent, self.group))

    def touch(self, keys: Chain) -> None:
        self.index.touch(keys)
        self._note_used(keys)

    def remove(self, keys: Chain, *, announce: bool = True) -> None:
        self._note_gone(self.index.remove(keys), announce)

    def _note_used(self, chain: Chain) -> None:
        if self.journal is not None:
            # The tail comes first, so that after a restart it is evicted before the blocks that it depends on.
            keys = chain[::-1]
            if len(slots := self.held(keys)) < len(keys):
                keys = list(filter(self.slots.__contains__, keys))
            if keys:
                self.journal.append((slots, keys))

    def _note_gone(self, gone: list[tuple[bytes, int]], announce: bool = True) -> None:
        if gone and self.journal is not None:
            self.journal.append(([slot for _, slot in gone], None))
        if gone and announce and self.events is not None:
            self.events.add(CacheEvent("removed", self.tier.name, tuple(key for key, _ in gone), None, self.group))


@dataclass(eq=False)
class Loan:
    """Blocks that the peer `lender` keeps in place for us in its tier `home`. `digests` is in the order of `slots`."""

    tier: Tier
    group: int
    layout: PhysicalLayout
    slots: Mapping[bytes, int]
    digests: Parts | None
    lender: str
    home: str
    corrupt: Chain = field(default_factory=list)

    def expect(self, slots: list[int]) -> Parts | None:
        if self.digests is None:
            return None
        rows = {slot: row for row, slot in enumerate(self.slots.values())}
        return self.digests[[rows[slot] for slot in slots]]

    def remove(self, keys: Chain) -> None:
        gone = set(keys)
        self.corrupt += keys
        kept = [key not in gone for key in self.slots]
        self.slots = {key: slot for key, slot in self.slots.items() if key not in gone}
        self.digests = None if self.digests is None else self.digests[np.array(kept, np.bool_)]


@dataclass(eq=False)
class Move:
    """One copy of the blocks at `rows` of a chain. An end that is None is the engine's blocks.

    `state` ends when the outcome is booked, with the rows that arrived, and is released when the copy lets go.
    """

    group: int
    chain: Chain
    rows: Sequence[int]
    keys: Chain
    source: Shelf | Loan | None
    source_ids: list[int]
    target: Shelf | None
    target_ids: list[int]
    nbytes: int
    epoch: int
    background: bool
    began: float = field(default_factory=time.perf_counter)
    state: Completion[Sequence[int]] = field(default_factory=Completion)
    handle: TransferHandle[TransferResult] | None = None
    started: bool = False
    stopped: bool = False

    @property
    def tier(self) -> Tier:
        """The slower end, which answers for a failure."""
        ends = [end.tier for end in (self.source, self.target) if end is not None]
        return ends[-1] if ends[0].name == HOST else ends[0]
