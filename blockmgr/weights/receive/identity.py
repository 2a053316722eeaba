"""Name an engine's weights, so that KV is shared only between engines that compute alike."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from blockmgr.cache.manager import BlockManager
from blockmgr.weights.agreement import RankAgreement
from blockmgr.weights.receive.coverage import short_hash


class Identity(NamedTuple):
    """`own` names the tensors that an update from `run` writes, and `whole` the weights that result.

    A partial update lies on weights that this rank calls `base`.
    """

    run: str
    own: str
    whole: str
    base: str | None = None


class IdentityTracker:
    """Owns the identity of the live weights, and passes each new one to a cache. The Receiver locks it."""

    def __init__(self, ranks: RankAgreement, manager: BlockManager | None) -> None:
        self._ranks, self._manager = ranks, manager
        self._present: Identity | None = None

    def forget(self) -> None:
        """The live weights may no longer be those that were installed."""
        self._present = None

    def partial(self, run: str, own: str, describe_base: Callable[[], str]) -> Identity:
        """The identity after a partial update. `describe_base` names weights that this receiver did not install."""

        @cache
        def base() -> str:
            if (replaced := self._replaced(run)) is not None:
                return str(replaced.base)
            return describe_base() if self._present is None else self._present.whole

        bases = self._ranks.agree(
            "prepare, after naming the base,", base, lambda all_: short_hash([*dict.fromkeys(all_)])
        )
        return Identity(run, own, f"{own}+{bases}", base())

    def install(self, identity: Identity) -> None:
        replaced, self._present = self._replaced(identity.run), identity
        if self._manager is not None and identity.base is None:
            self._manager.set_weight_version(identity.own)
        elif self._manager is not None:
            self._manager.set_weight_version(identity.own, partial=True, replaces=replaced.own if replaced else None)

    def _replaced(self, run: str) -> Identity | None:
        """A run publishes the same tensors every time, so each of its partial updates overwrites the last."""
        present = self._present
        return present if present is not None and present.run == run and present.base is not None else None
