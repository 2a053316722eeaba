"""Whether a publication and a model fit each other, from what the dry runs of all ranks saw."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from blockmgr.errors import RefitError

# Old checkpoints have these, and no model reads them.
_DERIVED_FROM_CONFIG = (".inv_freq", ".cos_cached", ".sin_cached")


@dataclass
class DryRunReport:
    """What one rank's dry run saw. The ranks of an engine exchange these."""

    refusal: str = ""
    """Why this rank cannot load the publication, whatever the others find."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    """Of every published tensor."""
    taken: list[str] = field(default_factory=list)
    """The published tensors that reach a weight of this rank."""
    reads: list[tuple[str, int, int, dict[str, int]]] = field(default_factory=list)
    """For each published tensor, and each that the loader computed from one: the published name, a serial number,
    the size, and the size of each distinct view that was read."""
    digests: dict[str, str] = field(default_factory=dict)
    """Of the published tensors that have a row for each token."""

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()


def judge(encoded: Sequence[bytes]) -> None:
    """Raise RefitError, the same on every rank, unless the ranks between them take every published byte."""
    reports = [DryRunReport(**json.loads(each)) for each in encoded]
    for report in reports:
        if report.refusal:
            raise RefitError(report.refusal)
    shapes, digests = reports[0].shapes, reports[0].digests
    taken = {name for report in reports for name in report.taken}
    embeddings = {digests[name] for name in taken & digests.keys()}
    for name in shapes:
        # A tied head is published beside the embedding, and the loader takes only one of them.
        if name in taken or digests.get(name) in embeddings or name.endswith(_DERIVED_FROM_CONFIG):
            continue
        if name in digests:
            raise RefitError(
                f"the server's head is tied to its embedding, and {name} is not equal to a published embedding; "
                "tie them in the trainer too, or start the server with tie_word_embeddings false"
            )
        raise RefitError(
            f"nothing in the server's model takes {name}; start the server with the trainer's configuration, "
            "or leave that tensor out"
        )
    views: dict[tuple[str, int, int], dict[str, int]] = defaultdict(dict)
    for report in reports:
        for name, serial, size, read in report.reads:
            views[name, serial, size].update(read)
    for (name, _, size), read in views.items():
        if 0 < (share := sum(read.values())) < size:
            raise RefitError(
                f"{name} has shape {tuple(shapes[name])}, and the server has room for {share / size:.0%} of it; "
                "start the server with the trainer's configuration"
            )
