"""The ranks of an engine read a checkpoint, each perhaps from a copy of its own, and agree on what it holds."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from blockmgr.errors import RefitError
from blockmgr.transfer.plan import Parts
from blockmgr.weights.agreement import RankAgreement
from blockmgr.weights.discovery import Version
from blockmgr.weights.receive.checkpoint import Checkpoint
from blockmgr.weights.receive.coverage import Reads, compare_reads, short_hash
from blockmgr.weights.receive.fetcher import Fetched, Fetcher
from blockmgr.weights.receive.live import LiveWeights
from blockmgr.weights.receive.planner import RefitPlan
from blockmgr.weights.receive.pretrained import Translation, translations


def load_together(
    url: str | os.PathLike[str],
    version: Version | None,
    partial: bool,
    live: LiveWeights | None,
    fetcher: Fetcher,
    agreement: RankAgreement,
) -> tuple[Fetched, frozenset[str]]:
    """This rank's share, under a key that follows from what all ranks read; and the tensors that nobody need take."""
    checkpoint: Checkpoint
    choices: list[Translation]
    fetched: Fetched
    name: Version

    def agree(step: str, work: Callable[[], Any], judge: Callable[[list[Any]], Any]) -> Any:
        return agreement.agree(f"prepare, after {step},", work, judge)

    def look() -> list[Any]:
        nonlocal checkpoint, choices, name
        checkpoint = Checkpoint(url)
        name, stored = checkpoint.path.as_uri() if version is None else version, checkpoint.outline()
        if live is None:
            choices, wanted = [Translation({each: each for each in stored})], set()
        else:
            wanted = {source for each in live.entries for source in live.sources(each)}
            choices = translations(checkpoint.folder, stored, wanted, live.module, partial)
        return [str(name), checkpoint.key, [choice.score(wanted) for choice in choices]]

    def choose(votes: list[Any]) -> tuple[int, list[str]]:
        """The names that suit most tensors, and the last such."""
        names, keys, scores = zip(*votes, strict=True)
        agreement.same(names, "the checkpoint")
        return max((sum(each), at) for at, each in enumerate(zip(*scores, strict=False)))[1], sorted(set(keys))

    def read() -> Reads:
        nonlocal fetched
        checkpoint.translate(choices[choice])
        fetched, digests = fetcher.from_checkpoint(checkpoint, name, partial)
        return _reads(fetched.plan, digests)

    def compare(totals: list[dict[str, Any]]) -> None:
        for each in overlapping:
            if len({tuple(rank[each]) for rank in totals}) > 1:
                raise RefitError(f"ranks disagree on the contents of the checkpoint: their copies of {each!r} differ")

    choice, copies = agree("opening the checkpoint", look, choose)
    key, is_whole, overlapping = agree(
        "reading", read, lambda reads: compare_reads(checkpoint.catalog, reads, agreement.slots, checkpoint.unused)
    )
    if len(copies) > 1:
        agree(
            "sampling", lambda: checkpoint.sample(), lambda each: agreement.same(each, "the contents of the checkpoint")
        )
        agree("comparing", lambda: {each: checkpoint.total(each)[0].tolist() for each in overlapping}, compare)
    # What nobody here read, such as an earlier stage of a pipeline, still shapes this engine's KV.
    return fetched._replace(key=key if is_whole else short_hash((key, copies))), checkpoint.unused


def _reads(plan: RefitPlan, digests: Parts) -> Reads:
    reads, catalog = defaultdict(list), plan.catalog
    columns = catalog.tensor[plan.shard], plan.offset, plan.moves.shape, digests
    for tensor, offset, shape, digest in zip(*(column.tolist() for column in columns), strict=True):
        axes = len(catalog.kinds[tensor][1])
        reads[catalog.names[tensor]].append((offset[:axes], shape[:axes], digest))
    return dict(reads)
