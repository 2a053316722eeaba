"""Whether a publication and a model fit each other, from what the dry runs of all ranks saw."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from blockmgr.errors import RefitError
from blockmgr.weights.receive.mapping import View

# Old checkpoints have these, and no model reads them.
_DERIVED_FROM_CONFIG = (".inv_freq", ".cos_cached", ".sin_cached")


class DryRunReport(NamedTuple):
    """What one rank's dry run saw. The ranks of an engine exchange these."""

    taken: list[str]
    """The tensors that reach a weight of this rank."""
    reads: list[tuple[str, int, int, dict[str, int]]]
    """As `LoadTracer.reads` gives them."""
    tied: list[list[str]]
    """Tensors that go to one embedding."""
    calibrated: list[float]
    """The scales that the rank keeps from before."""


Ties = list[tuple[str, list[str]]]
"""Tensors that must each be equal to one of some others."""


def judge(
    reports: Sequence[DryRunReport], views: Mapping[str, View], published: Sequence[str], vocabulary: int
) -> Ties:
    """Raise RefitError unless the ranks between them take every byte, but for those that must equal other bytes."""
    taken = {name for report in reports for name in report.taken}
    by_token = [name for name, view in views.items() if len(view.shape) == 2 and view.shape[0] == vocabulary]
    ties = [(name, names[:1]) for report in reports for names in report.tied for name in names[1:]]
    for name in views:
        if name in taken or name.endswith(_DERIVED_FROM_CONFIG):
            continue
        if name not in by_token:
            source = next((published[leaf.tensor] for leaf in views[name].leaves), name)
            raise RefitError(
                f"nothing in the server's model takes {name}; start the server with the trainer's configuration, "
                f"rename the tensor with a mapping, or name {source} in skip"
            )
        # A tied head is published beside the embedding, and the loader takes only one of them.
        ties.append((name, [other for other in by_token if other in taken]))
    seen: dict[tuple[str, int, int], dict[str, int]] = defaultdict(dict)
    for report in reports:
        for name, serial, size, read in report.reads:
            seen[name, serial, size].update(read)
    for (name, _, size), read in seen.items():
        if (share := sum(read.values())) < size:
            raise RefitError(
                f"{name} has shape {views[name].shape}, and the server has room for {share / size:.0%} of it; "
                "start the server with the trainer's configuration"
            )
    return ties


def check_ties(ties: Ties, content: Callable[[str], object]) -> None:
    """`content` is equal for tensors that are known to be equal in this version."""
    for name, others in ties:
        if content(name) not in map(content, others):
            raise RefitError(
                f"the server's head is tied to its embedding, and {name} is not equal to a published embedding; "
                "tie them in the trainer too, or start the server with tie_word_embeddings false"
            )
