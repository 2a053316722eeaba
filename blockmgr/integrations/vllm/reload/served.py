"""A served vLLM model, as the loader of a Receiver."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from blockmgr.integrations.vllm.reload import adapter, support
from blockmgr.integrations.vllm.reload.install import RankInstaller, gpu_of, run_loader
from blockmgr.integrations.vllm.reload.plan import RankPlan, plan_rank
from blockmgr.integrations.vllm.reload.sources import checkpoint_views
from blockmgr.integrations.vllm.reload.verdict import DryRunReport, Ties, check_ties, judge
from blockmgr.weights.agreement import RankAgreement
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.passes import SliceSource
from blockmgr.weights.receive.coverage import short_hash
from blockmgr.weights.receive.installer import Assembler, DigestOf, PlanningLoader
from blockmgr.weights.receive.mapping import Source, View, recipe_of
from blockmgr.weights.receive.planner import RefitPlan, plan_everything


class ServedModel(PlanningLoader):
    """Owns this rank's plan for the trainer's present run. The Receiver's caller calls it.

    Only what `ready` returns writes to the model, so all else may run beside the engine's thread.
    """

    def __init__(
        self, model: Any, vllm_config: Any, device: torch.device, name: str, mapping: Mapping[str, Source], staging: str
    ) -> None:
        self._model, self._config, self._device, self._mapping = model, vllm_config, device, mapping
        self._staging = device if staging == "device" else torch.device("cpu")
        self._adapter = adapter.AdapterFiles(vllm_config, name)
        self.gpu = gpu_of(device)
        self.writing = False
        """Set before the first write of an install. The caller clears it."""
        self.adapter_path: str | None = None
        """Where the files go, if the run publishes an adapter alone."""
        self._rank: tuple[RankPlan, RankInstaller] | None = None
        self._views: dict[str, View] = {}
        self._skipped: list[str] = []
        self._ties: Ties = []
        self._digest_of: DigestOf = None

    def plan(self, catalog: Catalog, skipped: Collection[str], partial: bool) -> RefitPlan:
        if adapter.CONFIG in catalog.index:
            self._adapter.check(catalog, [name for name in catalog.names if name not in skipped])
            self._rank, self._skipped, self.adapter_path = None, sorted(skipped), str(self._adapter.path)
            return plan_everything(catalog, skipped)
        views = checkpoint_views(catalog, skipped, self._mapping, self._config.model_config.hf_config.to_dict())
        rank = plan_rank(self._model, self._config, catalog, views, partial)
        self._rank, self._views, self._ties = (rank, RankInstaller(rank, self._device)), views, []
        self._skipped, self.adapter_path = sorted(skipped), None
        return rank.pieces

    def review(self, plan: RefitPlan, ranks: RankAgreement) -> str:
        if self._rank is None:
            return short_hash(self._skipped)

        def together(votes: list[Any]) -> tuple[Ties, list[list[float]]]:
            reports = list(map(DryRunReport._make, votes))
            kept = [list(each) for each in dict.fromkeys(tuple(report.calibrated) for report in reports)]
            return judge(reports, self._views, plan.catalog.names, self._config.model_config.get_vocab_size()), kept

        # Each rank takes only its own layers, experts and slices, so none can judge the publication alone.
        report = self._rank[0].report
        self._ties, kept = ranks.agree("prepare, after the dry run,", lambda: report, together)
        self._check_ties(plan.catalog)
        mapping = [(name, recipe_of(source).calls) for name, source in self._mapping.items()]
        return short_hash((mapping, self._skipped, [scale for scales in kept for scale in scales]))

    def ready(
        self, plan: RefitPlan, source: SliceSource, streamed: SliceSource | None, digest_of: DigestOf
    ) -> Callable[[], None]:
        if self._rank is None:
            self._adapter.stage(dict(Assembler(plan).tensors(source)))
            return self._adapter.install
        (rank, installer), self._digest_of = self._rank, digest_of
        self._check_ties(plan.catalog)
        support.check_server(self._config)
        output = run_loader(self._model, rank, source, streamed, self._staging)
        write = functools.partial(installer.install, self._model, self._config.model_config.dtype, source, output)
        return functools.partial(self._install, write)

    def _install(self, write: Callable[[], None]) -> None:
        support.check_server(self._config)
        self._synchronize()
        self.writing = True
        write()
        self._synchronize()

    def _synchronize(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)

    def _check_ties(self, catalog: Catalog) -> None:
        def content(name: str) -> object:
            def whole(tensor: int) -> object:
                published = catalog.names[tensor]
                known = (
                    catalog.originals[published] if self._digest_of is None else self._digest_of(published).tobytes()
                )
                return catalog.kinds[tensor], known

            return [(whole(leaf.tensor), *leaf[1:]) for leaf in self._views[name].leaves]

        check_ties(self._ties, content)
