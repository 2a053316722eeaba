"""Carry a plan's pieces from a source into the live tensors, through hooks, or to an engine's own loader."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from blockmgr.errors import RefitError
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.signals import interruptible
from blockmgr.transfer.plan import Parts
from blockmgr.weights.agreement import RankAgreement
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.passes import Destination, SliceSource
from blockmgr.weights.receive.coverage import short_hash
from blockmgr.weights.receive.live import LiveWeights
from blockmgr.weights.receive.planner import Assembly, RefitPlan
from blockmgr.weights.slices import select
from blockmgr.weights.table import HOST

Loader: TypeAlias = Callable[[Iterable[tuple[str, Tensor]]], object]
DigestOf: TypeAlias = Callable[[str], Parts] | None  # Of a whole published tensor, where there are digests.
Values: TypeAlias = tuple[Mapping[str, Tensor], Parts]  # With their digests.

SCRATCH_BYTES = 32 << 20  # Tensors for hooks and loaders are put together this much at a time, or one at a time.


class PlanningLoader(ABC):
    """An engine's loader that knows which slices its rank needs. The Receiver's caller calls it."""

    gpu: int
    """The GPU that its weights are on, or HOST."""

    @abstractmethod
    def plan(self, catalog: Catalog, skipped: Collection[str], partial: bool) -> RefitPlan:
        """What this rank takes of a run's versions."""

    @abstractmethod
    def review(self, plan: RefitPlan, ranks: RankAgreement) -> str:
        """With the other ranks, refuse what does not fit. Returns a name for how the weights are made."""

    @abstractmethod
    def ready(
        self, plan: RefitPlan, source: SliceSource, streamed: SliceSource | None, digest_of: DigestOf
    ) -> Callable[[], None]:
        """Do all that can be refused, and return the call that installs. `streamed` can be read only until then."""


class _Tensors:
    """What a loader gets. Each `iter` starts again, as for a rehearsal, and `_taken` counts the last pass."""

    def __init__(self, start: Callable[[], Iterator[tuple[str, Tensor]]]) -> None:
        self._start, self._taken = start, 0

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        self._taken = 0
        for pair in self._start():
            self._taken += 1
            yield pair


class Assembler:
    """Owns the order in which a plan's assemblies are put together, a bounded batch at a time. One thread calls it."""

    def __init__(self, plan: RefitPlan) -> None:
        self._plan = plan
        self.batches: list[dict[int, Assembly]] = []
        room = 0
        for number, target in enumerate(plan.targets):
            if isinstance(target, Assembly):
                if not self.batches or target.nbytes > room:
                    self.batches.append({})
                    room = SCRATCH_BYTES
                self.batches[-1][number] = target
                room -= target.nbytes
        self._by_target = np.argsort(plan.target, kind="stable")
        self._starts = np.searchsorted(plan.target[self._by_target], np.arange(len(plan.targets) + 1))

    def tensors(self, source: SliceSource) -> Iterator[tuple[str, Tensor]]:
        assemble = entry_point(self.assemble)  # Ctrl-C ends a loader at once, but not in the middle of a read.
        for batch in self.batches:
            for assembly, tensor in assemble(batch, source):
                yield assembly.names[0], tensor

    def assemble(self, batch: dict[int, Assembly], source: SliceSource) -> list[tuple[Assembly, Tensor]]:
        tensors = [torch.empty(assembly.shape, dtype=assembly.dtype, device="cpu") for assembly in batch.values()]
        groups = [self._by_target[self._starts[number] : self._starts[number + 1]] for number in batch]
        rows = np.concatenate(groups)
        moves = select(self._plan.moves, rows)
        bases = np.repeat([tensor.data_ptr() for tensor in tensors], list(map(len, groups)))
        source.pull(Destination(rows, moves._replace(dst=moves.dst + bases), np.full(len(rows), HOST), tensors))
        return list(zip(batch.values(), tensors, strict=True))


class Installer:
    """Owns the way from a plan's pieces to their targets, worked out once. The Receiver's caller calls it."""

    def __init__(self, plan: RefitPlan, into: LiveWeights | Loader | PlanningLoader) -> None:
        self._plan, self._into, self._assembler = plan, into, Assembler(plan)
        if isinstance(live := into, LiveWeights):
            is_direct = np.array([isinstance(target, str) for target in plan.targets], np.bool_)
            tensors = live.numbers(target if isinstance(target, str) else target.names[0] for target in plan.targets)
            self._rows = rows = np.flatnonzero(is_direct[plan.target])
            self._tensors, self._moves = tensors[plan.target[rows]], select(plan.moves, rows)
            self._direct: tuple[object, Destination] | None = None
            self._written = live.numbers(plan.names)

    def ready(
        self, source: SliceSource, *, eager: bool, streamed: SliceSource | None = None, digest_of: DigestOf = None
    ) -> tuple[Callable[[], None], str]:
        """The call that installs, and a name for what the hooks give, which is unique if they have yet to run.

        They run now if `eager`, so that one that fails leaves the weights whole.
        """
        if isinstance(self._into, PlanningLoader):
            return self._into.ready(self._plan, source, streamed, digest_of), ""
        if not isinstance(self._into, LiveWeights):
            return partial(self._hand_over, source, self._into), ""
        install, computed = partial(self._install, source, self._into), self._compute(source, self._into)
        if not eager:
            return partial(install, computed), secrets.token_hex(16)
        results = list(computed)
        return partial(install, results), short_hash([digests.tobytes() for _, digests in results])

    def _compute(self, source: SliceSource, live: LiveWeights) -> Iterator[Values]:
        """Run the hooks and casts, a batch at a time."""
        for batch in self._assembler.batches:
            values: dict[str, Tensor] = {}
            for assembly, tensor in self._assembler.assemble(batch, source):
                values.update(_through_hook(assembly, tensor, live))
            yield values, live.digests_of(values)

    def _install(self, source: SliceSource, live: LiveWeights, computed: Iterable[Values]) -> None:
        if self._direct is None or self._direct[0] is not live.addresses:
            self._direct = live.addresses, live.destination(self._rows, self._tensors, self._moves)
        live.synchronize()
        live.forget(self._written)
        live.record(self._tensors, self._moves, source.pull(self._direct[1]))
        for values, digests in computed:
            live.assign(values, digests)

    def _hand_over(self, source: SliceSource, loader: Loader) -> None:
        tensors = _Tensors(partial(self._assembler.tensors, source))
        interruptible(loader, tensors)
        if left := len(self._plan.targets) - tensors._taken:
            raise RefitError(f"the loader returned with {left} tensors still to take; it must go through all of them")


def _through_hook(assembly: Assembly, tensor: Tensor, live: LiveWeights) -> Iterator[tuple[str, Tensor]]:
    assert assembly.hook is not None
    names = assembly.names
    with torch.no_grad():
        result = interruptible(assembly.hook, tensor)
    values = list(result) if isinstance(result, tuple | list) else [result]
    if len(values) != len(names):
        raise RefitError(f"the hook of {names[0]!r} returned {len(values)} values; return one for each of {names}")
    for name, value in zip(names, values, strict=True):
        old = live.entries[name].tensor
        if not isinstance(value, Tensor) or (value.dtype, value.shape) != (old.dtype, old.shape):
            gave = f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise RefitError(f"a hook returned {gave} for {name!r}, which is {old.dtype} {tuple(old.shape)}")
        yield name, value
