"""Say how one of the engine's tensors is made from published ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from blockmgr.errors import ConfigError, RefitError
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.state import chunk_bounds

Hook: TypeAlias = Callable[[Tensor], Tensor | Sequence[Tensor]]
DROPPED = -1


class Leaf(NamedTuple):
    """A slice of a published tensor, placed at `at` in a view. Its axis i is the view's `axes[i]`, or is DROPPED."""

    tensor: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    at: tuple[int, ...]


@dataclass(frozen=True)
class View:
    """A Source, worked out for the shapes that were published. `ceded` is what `shard` left to other ranks."""

    dtype: str
    shape: tuple[int, ...]
    leaves: list[Leaf]
    ceded: tuple[Leaf, ...] = ()

    @staticmethod
    def of(catalog: Catalog | Mapping[str, View], name: str) -> View:
        if not isinstance(catalog, Catalog):
            return catalog[name]
        tensor = catalog.index[name]
        dtype, shape = catalog.kinds[tensor]
        origin = (0,) * len(shape)
        return View(dtype, shape, [Leaf(tensor, origin, shape, tuple(range(len(shape))), origin)])

    def axis(self, dim: int, extra: int = 0) -> int:
        count = len(self.shape) + extra
        if not -count <= dim < count:
            raise RefitError(f"a tensor of shape {self.shape} has no axis {dim}")
        return dim % count

    def narrow(self, dim: int, start: int, end: int) -> View:
        if not 0 <= start <= end <= self.shape[dim]:
            raise RefitError(f"{start}:{end} is outside axis {dim} of shape {self.shape}")
        leaves = []
        for leaf in self.leaves:
            own = leaf.axes.index(dim) if dim in leaf.axes else None
            low, high = max(start, leaf.at[dim]), min(end, leaf.at[dim] + (1 if own is None else leaf.shape[own]))
            if low >= high:
                continue
            if own is not None:
                offset = _put(leaf.offset, own, leaf.offset[own] + low - leaf.at[dim])
                leaf = leaf._replace(offset=offset, shape=_put(leaf.shape, own, high - low))
            leaves.append(leaf._replace(at=_put(leaf.at, dim, low - start)))
        return View(self.dtype, _put(self.shape, dim, end - start), leaves, self.ceded)

    def chunk(self, dim: int, rank: int, ranks: int) -> View:
        start, end = chunk_bounds(self.shape[dim], rank, ranks)
        others = self.narrow(dim, 0, start).leaves + self.narrow(dim, end, self.shape[dim]).leaves
        return replace(self.narrow(dim, start, end), ceded=(*self.ceded, *others))

    def arrange(self, order: Sequence[int | None]) -> View:
        """Axis i becomes the old axis `order[i]`, or a new one of size 1 for None. Axes left out have size 1."""
        moved = {old: new for new, old in enumerate(order)}
        leaves = [
            leaf._replace(
                axes=tuple(moved.get(axis, DROPPED) for axis in leaf.axes),
                at=tuple(0 if old is None else leaf.at[old] for old in order),
            )
            for leaf in self.leaves
        ]
        return View(self.dtype, tuple(1 if old is None else self.shape[old] for old in order), leaves, self.ceded)


class Source:
    """A published tensor, by name. Its methods mirror torch's, but only describe: what is cut away never moves."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise ConfigError(f"a Source takes the name of a published tensor, not {name!r:.80}")
        self._recipe = Recipe((name,), repr(name), lambda catalog: View.of(catalog, name), name)

    @staticmethod
    def cat(parts: Iterable[Source | str], dim: int = 0) -> Source:
        """Tensors end to end, as in a fused QKV or gate/up projection."""
        return _joined(parts, _whole(dim), new_axis=False)

    @staticmethod
    def stack(parts: Iterable[Source | str], dim: int = 0) -> Source:
        """Tensors along a new axis, as for experts."""
        return _joined(parts, _whole(dim), new_axis=True)

    def narrow(self, dim: int, start: int, length: int) -> Source:
        """`length` slices along an axis, from `start`."""
        dim, start, length = map(_whole, (dim, start, length))
        call = ("narrow", dim, start, length)
        return self._then(call, lambda view: view.narrow(view.axis(dim), start, start + length), cuts=True)

    def shard(self, dim: int, rank: int, world_size: int) -> Source:
        """A rank's chunk, cut as torch.chunk and DTensor cut."""
        dim, rank, world_size = map(_whole, (dim, rank, world_size))
        if not 0 <= rank < world_size:
            raise ConfigError(f"rank {rank} is not one of {world_size}; pass shard(dim, rank, world_size)")
        call = ("shard", dim, rank, world_size)
        cut = self._then(call, lambda view: view.chunk(view.axis(dim), rank, world_size), cuts=True)._recipe
        return _source(replace(cut, text=self._recipe.text, chunks=(*cut.chunks, (dim, rank, world_size))))

    def select(self, dim: int, index: int) -> Source:
        """One slice without its axis, such as one expert of a stack."""
        dim, index = _whole(dim), _whole(index)

        def pick(view: View) -> View:
            axis = view.axis(dim)
            at = index + view.shape[axis] if index < 0 else index
            return view.narrow(axis, at, at + 1).arrange([old for old in range(len(view.shape)) if old != axis])

        return self._then(("select", dim, index), pick, cuts=True)

    def transpose(self, dim0: int = -2, dim1: int = -1) -> Source:
        """Two axes swapped, by default the last two."""
        dim0, dim1 = _whole(dim0), _whole(dim1)

        def swap(view: View) -> View:
            one, other = view.axis(dim0), view.axis(dim1)
            return view.arrange([{one: other, other: one}.get(axis, axis) for axis in range(len(view.shape))])

        return self._then(("transpose", dim0, dim1), swap)

    def apply(self, hook: Hook, *, also: Sequence[str] = ()) -> Source:
        """Pass the verified tensor, on the CPU, through `hook`. This comes last.

        The hook returns the value of the engine's tensor or, with `also`, a tuple of that and a value for each of the
        engine's tensors named there, such as an fp8 weight and its scale.
        """
        if not callable(hook) or isinstance(also, str):
            raise ConfigError("apply takes a function, and `also` a list of names")
        return _source(replace(_unhooked(self), cuts=True, hook=hook, also=tuple(also)))

    def _then(self, call: tuple[Any, ...], step: Callable[[View], View], *, cuts: bool = False) -> Source:
        before = _unhooked(self)
        text, calls = f"{before.text}.{call[0]}{call[1:]}", [call[0], before.calls, *call[1:]]
        after = replace(before, text=text, calls=calls, cuts=cuts or before.cuts)
        return _source(replace(after, view=lambda catalog: step(before.view(catalog))))

    def __repr__(self) -> str:
        return f"<Source of {', '.join(self._recipe.names)}>"


@dataclass(frozen=True)
class Recipe:
    names: tuple[str, ...]
    text: str  # Its steps but for `shard`, which changes who holds a value and not what it is.
    view: Callable[[Catalog | Mapping[str, View]], View]
    calls: Any  # A name, or a list of a method of Source, what it was called on, and its numbers.
    cuts: bool = False  # Whether it may leave part of a tensor to another rank.
    chunks: tuple[tuple[int, int, int], ...] = ()  # The arguments of each `shard`.
    hook: Hook | None = None
    also: tuple[str, ...] = ()


def recipe_of(source: Source | str) -> Recipe:
    return (source if isinstance(source, Source) else Source(source))._recipe


def encode_mapping(mapping: Mapping[str, Source | str]) -> dict[str, Any]:
    """As JSON values, for an engine in another process."""
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping):
        raise ConfigError(f"mapping is {mapping!r:.80}; give a dict from the checkpoint's names to names or Sources")
    recipes = {name: recipe_of(source) for name, source in mapping.items()}
    for name, recipe in recipes.items():
        if recipe.hook is not None:
            raise ConfigError(f"the hook of {name!r} cannot be sent to a server; publish the tensor that it computes")
    return {name: recipe.calls for name, recipe in recipes.items()}


def decode_mapping(encoded: object) -> dict[str, Source]:
    def decode(calls: Any) -> Source:
        match calls:
            case str():
                return Source(calls)
            case ["cat" | "stack" as method, list(parts), dim]:
                return _joined(map(decode, parts), _whole(dim), new_axis=method == "stack")
            case ["narrow" | "shard" as method, inner, _, _, _] | ["select" | "transpose" as method, inner, _, _]:
                source: Source = getattr(decode(inner), method)(*calls[2:])
                return source
        raise ConfigError(f"the mapping holds {calls!r:.80}, which is neither a published name nor a Source")

    if not isinstance(encoded, dict):
        raise ConfigError(f"mapping is {encoded!r:.80}; give an object from the checkpoint's names to published ones")
    return {name: decode(calls) for name, calls in encoded.items()}


def _source(recipe: Recipe) -> Source:
    source = Source.__new__(Source)
    source._recipe = recipe
    return source


def _unhooked(source: Source | str) -> Recipe:
    recipe = recipe_of(source)
    if recipe.hook is not None:
        raise ConfigError("apply() comes last in a Source; cut and join first")
    return recipe


def _joined(parts: Iterable[Source | str], dim: int, *, new_axis: bool) -> Source:
    recipes = [] if isinstance(parts, str | Source) else [_unhooked(part) for part in parts]
    if not recipes:
        raise ConfigError("cat and stack take a list of one or more names or Sources")

    def join(catalog: Catalog | Mapping[str, View]) -> View:
        views = [recipe.view(catalog) for recipe in recipes]
        axis = views[0].axis(dim, new_axis)
        if new_axis:
            views = [view.arrange([*range(axis), None, *range(axis, len(view.shape))]) for view in views]
        first, size, leaves = views[0], 0, []
        for view in views:
            same = len(view.shape) == len(first.shape) and _put(view.shape, axis, 0) == _put(first.shape, axis, 0)
            if not same or view.dtype != first.dtype:
                raise RefitError(
                    f"{first.dtype} {first.shape} and {view.dtype} {view.shape} do not join on axis {axis}"
                )
            leaves += [leaf._replace(at=_put(leaf.at, axis, leaf.at[axis] + size)) for leaf in view.leaves]
            size += view.shape[axis]
        ceded = tuple(leaf for view in views for leaf in view.ceded)
        return View(first.dtype, _put(first.shape, axis, size), leaves, ceded)

    names = tuple(name for recipe in recipes for name in recipe.names)
    text = f"{'stack' if new_axis else 'cat'}({', '.join(recipe.text for recipe in recipes)}, {dim})"
    chunks = tuple(chunk for recipe in recipes for chunk in recipe.chunks)
    if len(set(names)) < len(names) and len(set(chunks)) > 1:  # Then `shard` puts one tensor's parts in an order.
        text += repr(chunks)
    calls = ["stack" if new_axis else "cat", [recipe.calls for recipe in recipes], dim]
    return _source(Recipe(names, text, join, calls, any(recipe.cuts for recipe in recipes), chunks))


def _put(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])


def _whole(number: int) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise ConfigError(f"{number!r:.80} is not a whole number, as axes, ranks and sizes must be") from None
