"""A receiver's one-time planning for a trainer with 100,000 shards."""

from __future__ import annotations

import torch

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Target
from blockmgr.errors import IntegrityError
from blockmgr.weights import LocalShard, Rendezvous, Shard, ShardedTensor, ShardTable
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.receive.live import LiveWeights
from blockmgr.weights.receive.planner import RefitPlan, plan_refit

_ROWS, _COLUMNS, _SERVERS = 4, 64, 8


def run(bench: Bench) -> None:
    ranks, tensors = (10, 20) if bench.quick else (250, 400)
    names, full_shape = (
        [f"model.layers.{at // 8}.proj_{at % 8}.weight" for at in range(tensors)],
        (ranks * _ROWS, _COLUMNS),
    )

    def blob(rank: int) -> bytes:
        def entry(at: int, name: str) -> ShardedTensor:
            shard = Shard(f"blockmgr-{rank:032x}", 0, (1 << 46) + (at << 20), (rank * _ROWS, 0), (_ROWS, _COLUMNS))
            return ShardedTensor(name, "torch.bfloat16", 2, full_shape, (shard,))

        return Rendezvous("agent", b"", "", ShardTable(tuple(map(entry, range(tensors), names)))).encode()

    # The receiver cuts the other axis, so that it takes a piece of every shard.
    shape = (full_shape[0], _COLUMNS // _SERVERS)
    state = {name: LocalShard(torch.empty(shape, dtype=torch.bfloat16), (0, shape[1]), full_shape) for name in names}
    blobs, plans = list(map(blob, range(ranks))), list[RefitPlan]()

    def plan() -> None:
        catalog = Catalog((Rendezvous.decode(each).table for each in blobs), list(map(str, range(ranks))))
        catalog.check_cover()
        live = LiveWeights(state, None)
        plans[:] = [plan_refit(catalog, live, False)]

    def check() -> None:
        if len(plans[0].sizes) != ranks * tensors or plans[0].sizes.sum() != sum(
            t.tensor.nbytes for t in state.values()
        ):
            raise IntegrityError("the plan does not fill the receiver's tensors")

    contender = Contender("blockmgr, from JSON to pieces", "ours", plan, check=check)
    bench.compare(f"planning {ranks * tensors:,} shards", [contender], unit="s", target=Target(1, None), repeats=3)
