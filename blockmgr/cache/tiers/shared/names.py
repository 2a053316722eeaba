"""What the names of a run's files say. docs/formats.md defines them.

A run is up to 64 blocks that follow each other in a request, and is named by the first key. Its objects each hold some
of those blocks. A listing tells all that a lookup or a collector needs, so neither opens an object as a rule.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from blockmgr.layouts.config import MAX_HEADS, MAX_LAYERS
from blockmgr.transfer.region import Region

RUN_BLOCKS = 64

_OBJECT = re.compile(
    r"(\d\d)-(\d\d)_([0-9a-f]{16})_l(\d{1,4})-(\d{1,4})_h(\d{1,4})-(\d{1,4})_(packed|plain)_([0-9a-f]{16})_"
    r"([0-9a-f]{16})_([0-9a-f]{8})_(\d{1,16})_([0-9a-f]{16})-(\d\d)-(\d{1,9})\.kv(\.[0-9a-f]{16})?",
    re.ASCII,
)
_MARK = re.compile(r"(used|kept)-(\d\d)", re.ASCII)
_LATEST_MS = 10**16 - 1


def short_hash(data: bytes | str) -> str:
    return blake2b(data if isinstance(data, bytes) else ascii(data).encode(), digest_size=8).hexdigest()


def chain_hash(keys: Sequence[bytes]) -> str:
    return short_hash(b"".join(keys))


class Parent(NamedTuple):
    """The start of the name of the `run` before some run, whose first `lead` blocks lead to it.

    `depth` is how many blocks of the request come before it in all.
    """

    run: str
    lead: int
    depth: int


NO_PARENT = Parent("0" * 16, 0, 0)


class ObjectName(NamedTuple):
    """An object that holds a `region` of its run's blocks from `first` up to `end`. It may hold none, to link runs.

    `chain` is a hash of the run's keys up to `end`. `partial` ends the name of a file that is still being written.
    """

    first: int
    end: int
    chain: str
    region: Region
    packed: bool
    model: str
    weights: str
    tenant: int
    expires: float
    parent: Parent
    partial: str = ""

    @property
    def blocks(self) -> int:
        return self.end - self.first

    def __str__(self) -> str:
        layers, heads = self.region
        expires = 0 if self.expires == math.inf else min(max(round(self.expires * 1000), 1), _LATEST_MS)
        return (
            f"{self.first:02}-{self.end:02}_{self.chain}_l{layers.start}-{layers.stop}_h{heads.start}-{heads.stop}_"
            f"{'packed' if self.packed else 'plain'}_{self.model}_{self.weights}_{self.tenant:08x}_{expires}_"
            f"{self.parent.run}-{self.parent.lead:02}-{self.parent.depth}.kv{self.partial}"
        )


class Mark(NamedTuple):
    """An empty file, whose time says when a run's blocks up to `end` were last used. They may be `kept` too."""

    end: int
    kept: bool = False

    def __str__(self) -> str:
        return f"{'kept' if self.kept else 'used'}-{self.end:02}"


@lru_cache(maxsize=4096)
def parse_name(text: str) -> ObjectName | Mark | None:
    """None for a file that is not ours, which nothing reads, counts or deletes."""
    if match := _MARK.fullmatch(text):
        return Mark(int(match[2]), match[1] == "kept")
    if not (match := _OBJECT.fullmatch(text)):
        return None
    first, end, chain, *edges, form, model, weights, tenant, expires, run, lead, depth, partial = match.groups("")
    layers, heads = range(int(edges[0]), int(edges[1])), range(int(edges[2]), int(edges[3]))
    name = ObjectName(
        int(first),
        int(end),
        chain,
        Region(layers, heads),
        form == "packed",
        model,
        weights,
        int(tenant, 16),
        int(expires) / 1000 or math.inf,
        Parent(run, int(lead), int(depth)),
        partial,
    )
    fits = layers and heads and layers.stop <= MAX_LAYERS and heads.stop <= MAX_HEADS
    return name if fits and 0 < name.end <= RUN_BLOCKS and name.blocks >= 0 else None
