"""Where pieces are put, and what can supply them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.plan import Moves, Parts


@dataclass(frozen=True, eq=False)
class Destination:
    """The pieces `rows` of a plan, bound to memory: `moves.dst` are addresses on `devices`, which `keep` keeps alive.

    A feed may leave its planned work in `compiled`, to use again for the next version.
    """

    rows: Ints
    moves: Moves
    devices: Ints
    keep: list[Tensor]
    compiled: dict[str, Any] = field(default_factory=dict)


class Feed(Protocol):
    """A trainer's ranks, a checkpoint, or a landing buffer that was filled from one of them."""

    def pull(self, destination: Destination) -> Parts:
        """Copy the pieces, check them as far as possible, and return their digests. No write follows its end."""
