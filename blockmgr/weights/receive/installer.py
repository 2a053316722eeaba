"""Carry a plan's pieces from a source into the live tensors, through hooks, or to an engine's own loader."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from blockmgr.errors import RefitError
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.signals import interruptible
from blockmgr.transfer.plan import Parts
from blockmgr.weights.passes import Destination, SliceSource
from blockmgr.weights.receive.coverage import short_hash
from blockmgr.weights.receive.live import LiveWeights
from blockmgr.weights.receive.planner import Assembly, RefitPlan
from blockmgr.weights.slices import select
from blockmgr.weights.table import HOST

Loader: TypeAlias = Callable[[Iterable[tuple[str, Tensor]]], object]
Values: TypeAlias = tuple[Mapping[str, Tensor], Parts]  # With their digests.

SCRATCH_BYTES = 32 << 20  # Tensors for hooks and loaders are put together this much at a time, or one at a time.


class _Tensors:
    """What a loader gets. Each `iter` starts again, as for a rehearsal, and `_taken` counts the last pass."""

    def __init__(self, start: Callable[[], Iterator[tuple[str, Tensor]]]) -> None:
        self._start, self._taken = start, 0

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        self._taken = 0
        for pair in self._start():
            self._taken += 1
            yield pair


class Installer:
    """Owns the way from a plan's pieces to their targets, worked out once. The Receiver's caller calls it."""

    def __init__(self, plan: RefitPlan, into: LiveWeights | Loader) -> None:
        self._plan, self._into = plan, into
        self._batches: list[dict[int, Assembly]] = []
        room = 0
        for number, target in enumerate(plan.targets):
            if isinstance(target, Assembly):
                if not self._batches or target.nbytes > room:
                    self._batches.append({})
                    room = SCRATCH_BYTES
                self._batches[-1][number] = target
                room -= target.nbytes
        self._by_target = np.argsort(plan.target, kind="stable")
        self._starts = np.searchsorted(plan.target[self._by_target], np.arange(len(plan.targets) + 1))
        if isinstance(live := into, LiveWeights):
            is_direct = np.array([isinstance(target, str) for target in plan.targets], np.bool_)
            tensors = live.numbers(target if isinstance(target, str) else target.names[0] for target in plan.targets)
            self._rows = rows = np.flatnonzero(is_direct[plan.target])
            self._tensors, self._moves = tensors[plan.target[rows]], select(plan.moves, rows)
            self._direct: tuple[object, Destination] | None = None
            self._written = live.numbers(plan.names)

    def ready(self, source: SliceSource, *, eager: bool) -> tuple[Callable[[], None], str]:
        """The call that installs, and a name for what the hooks give, which is unique if they have yet to run.

        They run now if `eager`, so that one that fails leaves the weights whole.
        """
        if not isinstance(self._into, LiveWeights):
            return partial(self._hand_over, source, self._into), ""
        install, computed = partial(self._install, source, self._into), self._compute(source, self._into)
        if not eager:
            return partial(install, computed), secrets.token_hex(16)
        results = list(computed)
        return partial(install, results), short_hash([digests.tobytes() for _, digests in results])

    def _compute(self, source: SliceSource, live: LiveWeights) -> Iterator[Values]:
        """Run the hooks and casts, a batch at a time."""
        for batch in self._batches:
            values: dict[str, Tensor] = {}
            for assembly, tensor in self._assemble(batch, source):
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
        assemble = entry_point(self._assemble)  # Ctrl-C ends the loader at once, but not in the middle of a read.

        def assembled() -> Iterator[tuple[str, Tensor]]:
            for batch in self._batches:
                for assembly, tensor in assemble(batch, source):
                    yield assembly.names[0], tensor

        tensors = _Tensors(assembled)
        interruptible(loader, tensors)
        if left := len(self._plan.targets) - tensors._taken:
            raise RefitError(f"the loader returned with {left} tensors still to take; it must go through all of them")

    def _assemble(self, batch: dict[int, Assembly], source: SliceSource) -> list[tuple[Assembly, Tensor]]:
        tensors = [torch.empty(assembly.shape, dtype=assembly.dtype, device="cpu") for assembly in batch.values()]
        groups = [self._by_target[self._starts[number] : self._starts[number + 1]] for number in batch]
        rows = np.concatenate(groups)
        moves = select(self._plan.moves, rows)
        bases = np.repeat([tensor.data_ptr() for tensor in tensors], list(map(len, groups)))
        source.pull(Destination(rows, moves._replace(dst=moves.dst + bases), np.full(len(rows), HOST), tensors))
        return list(zip(batch.values(), tensors, strict=True))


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
