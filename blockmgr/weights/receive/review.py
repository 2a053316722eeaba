"""Before anything is written, the ranks of an engine check their plans together."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from blockmgr.errors import RefitError
from blockmgr.weights.agreement import RankAgreement
from blockmgr.weights.receive.coverage import check_taken, short_hash
from blockmgr.weights.receive.installer import PlanningLoader
from blockmgr.weights.receive.live import LiveWeights
from blockmgr.weights.receive.planner import RefitPlan


class Review(NamedTuple):
    """What a plan does. `variant` tells engines apart that make different weights of one version.

    `is_partial` and `has_hooks` are about the whole engine, and the lists of names are about this rank.
    """

    plan: RefitPlan
    variant: str
    is_partial: bool
    has_hooks: bool
    written: tuple[str, ...]
    left: tuple[str, ...]
    skipped: tuple[str, ...]


def review(
    plan: RefitPlan,
    maker: LiveWeights | PlanningLoader | str,
    skip: Collection[str],
    unused: Collection[str],
    ranks: RankAgreement,
) -> Review:
    """Refuse plans that leave a published tensor untaken, unless it is in `skip` or a checkpoint's `unused`.

    `maker` is what turns the pieces into weights. A plain loader is given by its name.
    """
    written, left, has_hooks = tuple(sorted(plan.names)), tuple[str, ...](), False
    if isinstance(maker, PlanningLoader):
        return Review(plan, f"~{maker.review(plan, ranks)}", False, False, written, left, tuple(skip))
    marks = dict.fromkeys(plan.untaken.keys() & skip, "skipped")
    if isinstance(live := maker, str):
        marks[""] = live
    else:
        memories = {live.memory(name) for name in plan.names}
        written = tuple(name for name in live.entries if live.memory(name) in memories)
        left = tuple(name for name in live.entries if live.memory(name) not in memories)
        marks |= {name: how + marks.get(name, "") for name, how in plan.conversions(live).items()}
        has_hooks = any(recipe.hook is not None and name in plan.names for name, recipe in live.recipes.items())
    untaken = {name: taken for name, taken in plan.untaken.items() if name not in skip and name not in unused}

    def judge(votes: list[Any]) -> tuple[str, bool, bool]:
        untaken_by_rank, marks_by_rank, writes, leaves, hooks = zip(*votes, strict=True)
        if not any(writes):
            raise RefitError(
                f"the partial update sets no tensor: it has names like {plan.catalog.names[0]!r}"
                + (f", and this receiver names like {left[0]!r}; pass mapping= to rename them" if left else "")
            )
        check_taken(plan.catalog, untaken_by_rank)
        # Ranks that make a tensor alike count once, so that the name does not depend on how many there are.
        names = sorted(set().union(*marks_by_rank))
        made = [(name, *dict.fromkeys(each[name] for each in marks_by_rank if name in each)) for name in names]
        return f"~{short_hash(made)}" if made else "", any(leaves), any(hooks)

    vote = [untaken, marks, bool(written), bool(left), has_hooks]
    variant, is_partial, has_hooks = ranks.agree("prepare, after planning,", lambda: vote, judge)
    skipped = tuple(name for name, taken in plan.untaken.items() if not taken)
    return Review(plan, variant, is_partial, has_hooks, written, left, skipped)
