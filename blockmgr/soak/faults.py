"""The schedule of faults, which follows from the seed alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from blockmgr.soak.cast import Role

KINDS = (
    "kill",
    "freeze",
    "interrupt",
    "host flip",
    "disk flip",
    "export flip",
    "weight flip",
    "full disk",
    "store damage",
)

# The longest outlasts leases and the registry's entries. The first rounds, which are all of a short run, do without.
_FREEZES, _LONG_FREEZES = (0.3, 0.8, 1.5, 2.5), (5.0, 18.0)
_BRISK_ROUNDS = 2


class Fault(NamedTuple):
    """It comes `after` so many seconds from the one before, lasts `seconds`, and takes its details from `seed`."""

    kind: str
    target: Role
    after: float
    seconds: float
    seed: int


def schedule(seed: int, cast: Sequence[Role]) -> Iterator[Fault]:
    """Each round has every kind, with a kill and a freeze for every workload."""
    rng = Random(f"{seed} faults")
    deck: dict[tuple[str, str], list[Role]] = {}
    for role in cast:
        for kind in role.suffers:
            deck.setdefault((kind, role.workload if kind in ("kill", "freeze") else ""), []).append(role)
    for number in itertools.count() if deck else ():
        brisk = number < _BRISK_ROUNDS
        for kind, workload in rng.sample(sorted(deck), len(deck)):
            seconds = rng.choice(_FREEZES[1:] if kind == "full disk" or brisk else _FREEZES)
            if kind == "freeze" and not brisk and rng.random() < 0.1:
                seconds = rng.choice(_LONG_FREEZES)
            after = rng.uniform(0.1, 1.0 if brisk else 2.0)
            yield Fault(kind, rng.choice(deck[kind, workload]), after, seconds, rng.getrandbits(32))
