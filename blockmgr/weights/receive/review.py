"""Before anything is written, the ranks of an engine check their plans together."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from blockmgr.errors import RefitError
from blockmgr.weights.agreement import RankAgreement
from blockmgr.weights.receive.coverage import check_taken, short_hash
from blockmgr.weights.receive.live import LiveWeights
from blockmgr.weights.receive.planner import RefitPlan


class Review(NamedTuple):
    """What a plan does. `variant` tells engines apart that make different weights of one version.

    `is_partial` is about the whole engine, and the lists of names are about this rank.
    """

    plan: RefitPlan
    variant: str
    is_partial: bool
    written: tuple[str, ...]
    left: tuple[str, ...]
    skipped: tuple[str, ...]


def review(
    plan: RefitPlan, live: LiveWeights | None, skip: Collection[str], unused: Collection[str], ranks: RankAgreement
) -> Review:
    """Refuse plans that leave a published tensor untaken, unless it is in `skip` or a checkpoint's `unused`."""
    written, left, marks = tuple(sorted(plan.names)), tuple[str, ...](), plan.untaken.keys() & skip
    if live is not None:
        memories = {live.memory(name) for name in plan.names}
        written = tuple(name for name in live.entries if live.memory(name) in memories)
        left = tuple(name for name in live.entries if live.memory(name) not in memories)
        marks |= plan.conversions(live)
    untaken = {name: taken for name, taken in plan.untaken.items() if name not in skip and name not in unused}

    def judge(votes: list[Any]) -> tuple[str, bool]:
        untaken_by_rank, marks_by_rank, writes, leaves = zip(*votes, strict=True)
        if not any(writes):
            raise RefitError(
                f"the partial update sets no tensor: it has names like {plan.catalog.names[0]!r}"
                + (f", and this receiver names like {left[0]!r}; pass mapping= to rename them" if left else "")
            )
        check_taken(plan.catalog, untaken_by_rank)
        all_marks = sorted(set().union(*marks_by_rank))
        return f"~{short_hash(all_marks)}" if all_marks else "", any(leaves)

    vote = [untaken, sorted(marks), bool(written), bool(left)]
    variant, is_partial = ranks.agree("prepare, after planning,", lambda: vote, judge)
    skipped = tuple(name for name, taken in plan.untaken.items() if not taken)
    return Review(plan, variant, is_partial, written, left, skipped)
