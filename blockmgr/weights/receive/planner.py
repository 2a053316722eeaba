"""Work out which slices of which shards make a receiver's tensors. Pure: no I/O and no addresses of the receiver's."""

from __future__ import annotations

import difflib
import hashlib
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from blockmgr.errors import RefitError
from blockmgr.layouts.geometry import Ints
from blockmgr.runtime.forks import cached_property
from blockmgr.transfer.plan import Moves, Parts, logical_strides, repeats
from blockmgr.weights import slices
from blockmgr.weights.casts import check_casts, is_wide_float, scales_of
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.receive.coverage import Slice, covers
from blockmgr.weights.receive.live import LiveWeights
from blockmgr.weights.receive.mapping import DROPPED, Hook, View
from blockmgr.weights.slices import CASTS, after_casts
from blockmgr.weights.table import DTYPES


class Assembly(NamedTuple):
    """A tensor that is put together in scratch memory, for a hook, a cast or a loader, and the `names` that it sets."""

    names: tuple[str, ...]
    dtype: torch.dtype
    shape: tuple[int, ...]
    hook: Hook | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class RefitPlan:
    """Pieces, in the order of their owners. Piece i is the slice at `offset[i]` of the catalog's shard `shard[i]`.

    It goes to `targets[target[i]]`, where `moves.dst` counts from. A target is a tensor's name, or an Assembly.
    `untaken` has the published tensors that it does not take whole, each with the slices that it does take.
    The owner casts piece i to `CASTS[cast[i]]`, and `moves` describe it after that. `streamed` plans what is needed
    besides and is not worth keeping: it is read from the trainer a little at a time.
    """

    catalog: Catalog
    targets: list[str | Assembly]
    ties: list[tuple[str, str]]
    untaken: dict[str, list[Slice]]
    target: Ints
    shard: Ints
    offset: Ints
    moves: Moves
    cast: Ints
    streamed: RefitPlan | None = None

    @cached_property
    def names(self) -> frozenset[str]:
        """Every tensor that the plan sets."""
        return frozenset(name for each in self.targets for name in ((each,) if isinstance(each, str) else each.names))

    @cached_property
    def sizes(self) -> Ints:
        return slices.nbytes_of(self.moves.shape, self.moves.itemsize)

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def _whole(self) -> NDArray[np.bool_]:
        return np.asarray((self.moves.shape == self.catalog.shape[self.shard]).all(axis=1) & (self.cast == 0))

    @cached_property
    def by_owner(self) -> dict[int, slice]:
        starts = np.searchsorted(self.catalog.owner[self.shard], np.arange(len(self.catalog.owners) + 1)).tolist()
        return {owner: slice(*starts[owner : owner + 2]) for owner in np.flatnonzero(np.diff(starts)).tolist()}

    @cached_property
    def key(self) -> str:
        """Equal for receivers that take the same pieces."""
        pieces = slices.encode(self.shard, self.offset, self.moves.shape) + self.cast.tobytes()
        return hashlib.sha256(pieces).hexdigest()[:24]

    def name_of(self, piece: int) -> str:
        """The published tensor that a piece is of."""
        return self.catalog.names[int(self.catalog.tensor[self.shard[piece]])]

    def expect(self, claimed: Parts, published: Parts | None) -> Parts:
        """The digests that a sender claims for the pieces, but the published ones wherever a piece is a whole shard."""
        return claimed if published is None else np.where(self._whole[:, None], published[self.shard], claimed)

    def conversions(self, live: LiveWeights) -> dict[str, str]:
        """How each tensor is made that is not simply the published one of its name."""
        computed = {name for each in self.targets if isinstance(each, Assembly) for name in each.names}
        texts = {name: recipe.text for name, recipe in live.recipes.items() if recipe.text != repr(name)}
        return {
            name: f"{texts.get(name)} as {live.entries[name].tensor.dtype}"
            for name in computed | (self.names & texts.keys())
        }

    def check_ties(self, digest_of: Callable[[str], Parts] | None) -> None:
        """`digest_of` gives the digest of a whole published tensor, where there are digests."""
        kinds, index = self.catalog.kinds, self.catalog.index
        for one, other in self.ties:
            if digest_of is None:
                raise RefitError(
                    f"{one!r} and {other!r} are tied here, and were published apart with no digests to show that they "
                    "are equal; publish only one of them"
                )
            if kinds[index[one]] != kinds[index[other]] or (digest_of(one) != digest_of(other)).any():
                raise RefitError(
                    f"{one!r} and {other!r} were published with different values but are tied here; untie them"
                )


class Placement(NamedTuple):
    """A view, as `dtype` if that is given, from element `start` of a target and `strides` elements apart."""

    target: str | Assembly
    view: View
    start: int = 0
    strides: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None


@dataclass
class _Wants:
    """Slices of published tensors, and where each goes in its target. Destinations count elements.

    `whole` and `parts` are what this rank answers for: with a shard, that includes the other ranks' shards.
    """

    whole: set[str] = field(default_factory=set)
    parts: dict[str, list[Slice]] = field(default_factory=lambda: defaultdict(list))
    ties: list[tuple[str, str]] = field(default_factory=list)
    targets: list[str | Assembly] = field(default_factory=list)
    rows: list[tuple[int, int, tuple[int, ...], tuple[int, ...], int, tuple[int, ...]]] = field(default_factory=list)
    casts: dict[int, int] = field(default_factory=dict)  # By target.

    def add(self, target: str | Assembly, view: View, strides: tuple[int, ...] | None = None, first: int = 0) -> None:
        steps = tuple(logical_strides(view.shape, 1)) if strides is None else strides
        for leaf in view.leaves:
            own = tuple(0 if axis == DROPPED else steps[axis] for axis in leaf.axes)
            start = first + sum(map(operator.mul, leaf.at, steps))
            self.rows.append((len(self.targets), leaf.tensor, leaf.offset, leaf.shape, start, own))
        self.targets.append(target)


def plan_everything(catalog: Catalog, skipped: Collection[str]) -> RefitPlan:
    """Every published tensor, whole."""
    wants = _Wants()
    for name, (dtype, shape) in zip(catalog.names, catalog.kinds, strict=True):
        if name not in skipped:
            wants.whole.add(name)
            wants.add(Assembly((name,), DTYPES[dtype], shape, None), View.of(catalog, name))
    return _intersect(catalog, wants)


def plan_placements(catalog: Catalog, placements: Iterable[Placement]) -> RefitPlan:
    """Placement i becomes target i. Whoever chose them answers for what they leave out."""
    wants = _Wants(whole=set(catalog.names))
    for target, view, start, strides, dtype in placements:
        if dtype is not None and dtype != DTYPES[view.dtype]:
            wants.casts[len(wants.targets)] = CASTS.index(dtype)
        wants.add(target, view, strides, start)
    return _intersect(catalog, wants)


def plan_refit(catalog: Catalog, live: LiveWeights, partial: bool) -> RefitPlan:
    wants, recipes = _Wants(), live.recipes
    by_hooks = {name for recipe in recipes.values() for name in recipe.also}
    planned = {live.memory(name): name for name in by_hooks}  # The name that each memory is written under.
    missing: dict[str, tuple[str, str]] = {}
    for name in live.entries:
        if name in by_hooks:
            continue
        memory, sources = live.memory(name), live.sources(name)
        if absent := [source for source in sources if source not in catalog.index]:
            if not partial or len(absent) < len(sources):
                missing[memory] = (name, absent[0])
        elif memory not in planned:
            planned[memory] = name
            _want(wants, catalog, live, name)
        elif planned[memory] not in by_hooks:
            _tie(wants, catalog, live, planned[memory], name)
    if lacking := [pair for memory, pair in missing.items() if memory not in planned]:
        raise _unpublished(catalog, lacking, partial)
    if partial:
        _check_scales(live, planned)
    return _intersect(catalog, wants)


def _want(wants: _Wants, catalog: Catalog, live: LiveWeights, name: str) -> None:
    local, recipe = live.entries[name], live.recipes.get(name)
    tensor = local.tensor
    if recipe is None and catalog.kinds[number := catalog.index[name]] == (str(tensor.dtype), local.full_shape):
        wants.rows.append((len(wants.targets), number, local.offset, tuple(tensor.shape), 0, tensor.stride()))
        wants.targets.append(name)
        wants.whole.add(name)
        return
    view = _view(catalog, live, name)
    for leaf in (*view.leaves, *view.ceded):
        wants.parts[catalog.names[leaf.tensor]].append((leaf.offset, leaf.shape))
    dtype = DTYPES[view.dtype]
    if recipe is not None and recipe.hook is not None:
        wants.add(Assembly((name, *recipe.also), dtype, view.shape, recipe.hook), view)
        return
    if view.shape != local.full_shape:
        raise RefitError(
            f"{name!r} has shape {local.full_shape} here, but what was published for it has shape {view.shape}; "
            "say which part this rank holds, with mapping=, a DTensor or a LocalShard"
        )
    for axis, (start, size) in enumerate(zip(local.offset, tensor.shape, strict=True)):
        if size != view.shape[axis]:
            view = view.narrow(axis, start, start + size)
    if dtype == tensor.dtype:
        wants.add(name, view, tensor.stride())
    elif is_wide_float(dtype) and is_wide_float(tensor.dtype):
        wants.add(Assembly((name,), dtype, view.shape, partial(_cast, name, tensor.dtype)), view)
    else:
        raise RefitError(
            f"{name!r} is {tensor.dtype} here but was published as {dtype}, and a plain cast would lose its meaning; "
            "convert it with Source.apply"
        )


def _view(catalog: Catalog, live: LiveWeights, name: str) -> View:
    try:
        return live.recipes[name].view(catalog) if name in live.recipes else View.of(catalog, name)
    except RefitError as error:
        raise RefitError(f"the mapping of {name!r} does not fit what was published: {error}") from None


def _cast(name: str, dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    check_casts({name: tensor}, dtype)
    return tensor.to(dtype)


def _tie(wants: _Wants, catalog: Catalog, live: LiveWeights, first: str, twin: str) -> None:
    """Two names of one memory were both published. It is written once, so they must be made alike of equal tensors."""

    def making(name: str) -> object:
        order, recipe = live.sources(name), live.recipes.get(name)
        leaves = [(order.index(catalog.names[leaf.tensor]), *leaf[1:]) for leaf in _view(catalog, live, name).leaves]
        return len(order), leaves, recipe is None or recipe.hook is None

    is_mapped = twin in live.recipes or len(live.sources(first)) > 1
    if is_mapped and making(first) != making(twin):
        raise RefitError(f"{first!r} and {twin!r} are tied here, but the mapping makes them differently; untie them")
    for one, other in zip(live.sources(first), live.sources(twin), strict=True):
        if catalog.originals[one] != catalog.originals[other]:
            wants.ties.append((one, other))
            wants.parts[other] += wants.parts[one]
            if one in wants.whole:
                wants.whole.add(other)


def _check_scales(live: LiveWeights, planned: Collection[str]) -> None:
    for pair in scales_of({name: entry.tensor for name, entry in live.entries.items()}):
        kept, written = sorted(pair, key=lambda name: live.memory(name) in planned)
        # A hook may quantise to a fixed scale, and the scale of a layer's input does not follow from its weight.
        is_free = (written in live.recipes and live.recipes[written].hook) or "input_" in pair[1].rpartition(".")[2]
        if live.memory(written) in planned and live.memory(kept) not in planned and not is_free:
            raise RefitError(
                f"{written!r} was published without {kept!r}; a quantised weight and its scales change together"
            )


def _untaken(catalog: Catalog, wants: _Wants) -> dict[str, list[Slice]]:
    rest = [name for name in catalog.names if name not in wants.whole]
    if not rest:
        return {}
    originals, parts = catalog.originals, defaultdict[str, list[Slice]](list)
    whole = {originals[name] for name in wants.whole}
    for name, taken in wants.parts.items():
        parts[originals[name]] += taken
    return {
        name: parts[originals[name]]
        for name in rest
        if originals[name] not in whole and not covers(catalog.shape_of(name), parts[originals[name]])
    }


def _unpublished(catalog: Catalog, lacking: list[tuple[str, str]], partial: bool) -> RefitError:
    name, source = lacking[0]
    needed = "" if name == source else f", which {name!r} is made from"
    others = f" (nor {len(lacking) - 1} more, such as {lacking[1][1]!r})" if len(lacking) > 1 else ""
    ending = source.rsplit(".", 2)[-2:]
    near = difflib.get_close_matches(source, [each for each in catalog.names if ending[0] in each][:500], n=1)
    hint = f"; the closest published name is {near[0]!r}" if near else ""
    way_out = (
        "Publish all of a fused tensor's parts"
        if partial
        else "Publish it, rename it with mapping=, or pass partial=True"
    )
    return RefitError(f"nobody published {source!r}{needed}{others}{hint}. {way_out}")


def _intersect(catalog: Catalog, wants: _Wants) -> RefitPlan:
    columns = list(zip(*wants.rows, strict=True)) or [()] * 6
    target, tensor, start = (np.array(columns[at], np.int64) for at in (0, 1, 4))
    low, size, steps = (slices.padded(columns[at], catalog.axes, fill) for at, fill in ((2, 0), (3, 1), (5, 0)))

    want, nth = repeats(np.diff(catalog.tensor_starts)[tensor])
    part = catalog.tensor_starts[tensor][want] + nth
    first = catalog.replicas[catalog.slice_starts[part]]
    for axis in range(catalog.axes):  # One axis at a time, so that pairs that do not meet are dropped early.
        at, own = catalog.offset[first, axis], low[want, axis]
        meets = np.maximum(at, own) < np.minimum(at + catalog.shape[first, axis], own + size[want, axis])
        want, part, first = want[meets], part[meets], first[meets]
    offset = np.maximum(catalog.offset[first], low[want])
    shape = np.minimum(catalog.offset[first] + catalog.shape[first], (low + size)[want]) - offset
    itemsize = catalog.itemsize[tensor[want]]

    # Dealing pieces out from the largest down gives every replica about the same number of bytes.
    turn = np.empty(len(want), np.int64)
    turn[np.lexsort((-slices.nbytes_of(shape, itemsize), catalog.owner[first]))] = np.arange(len(want))
    shard = catalog.replicas[catalog.slice_starts[part] + turn % np.diff(catalog.slice_starts)[part]]

    order = np.argsort(shard, kind="stable")
    want, shard, offset, shape = want[order], shard[order], offset[order], shape[order]
    casts = np.zeros(len(wants.targets), np.int64)
    casts[list(wants.casts)] = list(wants.casts.values())
    moves = after_casts(catalog.moves(shard, offset, shape), cast := casts[target[want]], catalog.owner[shard])
    dst_strides = steps[want] * moves.itemsize[:, None]
    dst = start[want] * moves.itemsize + ((offset - low[want]) * dst_strides).sum(axis=1)
    moves, untaken = moves._replace(dst=dst, dst_strides=dst_strides), _untaken(catalog, wants)
    return RefitPlan(catalog, wants.targets, wants.ties, untaken, target[want], shard, offset, moves, cast)
