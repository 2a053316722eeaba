"""The tensors that an engine serves from, and a record of what was written to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from blockmgr.errors import ConfigError, IntegrityError, RefitError
from blockmgr.layouts import device as gpus
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.plan import Moves, Parts
from blockmgr.weights import slices
from blockmgr.weights.passes import Destination, devices_of, differing, digests_at, moves_of
from blockmgr.weights.receive.coverage import short_hash
from blockmgr.weights.receive.mapping import Recipe, Source, recipe_of
from blockmgr.weights.receive.modules import ModuleWatch, state_of
from blockmgr.weights.slices import select
from blockmgr.weights.state import LocalTensor, StateDict, read_state_dict, ties
from blockmgr.weights.table import HOST

NameMapping: TypeAlias = Mapping[str, Source | str] | Callable[[str], Source | str | None]


class _Record(NamedTuple):
    """Slices of the tensors `tensor`, with `moves.dst` counted from each one's start, and their right digests."""

    tensor: Ints
    moves: Moves
    digests: Parts


class LiveWeights:
    """Owns references to the engine's tensors, and the digests of what was written to them. The Receiver locks it.

    `layout` changes when plans for it become void, and `addresses` is replaced when its tensors move.
    """

    def __init__(self, tensors: StateDict | Module, mapping: NameMapping | None) -> None:
        self._mapping, self.layout = mapping, 0
        self.entries: dict[str, LocalTensor]
        self.devices: Ints
        self._places: dict[str, tuple[Any, ...]]
        self._records: list[_Record]
        self._start_over(tensors, read_state_dict(state_of(tensors)))

    @property
    def module(self) -> Module | None:
        return self._source if isinstance(self._source, Module) else None

    @property
    def has_shards(self) -> bool:
        is_cut = any(recipe.cuts for recipe in self.recipes.values())
        return is_cut or any(entry.tensor.shape != entry.full_shape for entry in self.entries.values())

    def memory(self, name: str) -> str:
        """The first name of this tensor's memory, which tied tensors share."""
        return self.ties.get(name, name)

    def sources(self, name: str) -> tuple[str, ...]:
        """The published tensors that this one is made of."""
        return self.recipes[name].names if name in self.recipes else (name,)

    def rebind(self, tensors: StateDict | Module) -> None:
        entries = read_state_dict(state_of(tensors))
        if (change := self._change(entries)) is not None:
            raise RefitError(f"rebind takes the same tensors, but {change}; make a new Receiver")
        self._adopt(tensors, {name: entries[name] for name in self.entries})

    def follow(self) -> bool:
        """Look a module's tensors up again. Returns whether they are others than before."""
        if (module := self.module) is None:
            return False
        entries = read_state_dict(state_of(module))
        if {name: entry.place for name, entry in entries.items()} == self._places:
            self.entries = {name: entries[name] for name in self.entries}
            return False
        if self._change(entries) is None and [entries[name].device for name in self.entries] == self.devices.tolist():
            self._adopt(module, {name: entries[name] for name in self.entries})
        else:
            self._start_over(module, entries)
        return True

    def check_unmoved(self) -> None:
        for name, entry in self.entries.items():
            if not entry.is_at(self._places[name]):
                raise RefitError(f"the storage of {name!r} moved or was freed; call rebind() with the engine's tensors")
        if isinstance(self._source, ModuleWatch):
            self._source.check()

    def fingerprint(self, names: Sequence[str]) -> str:
        """A hash of what these tensors hold now."""
        self.check_unmoved()
        entries = [self.entries[name] for name in names]
        digests = digests_at(moves_of(entries), devices_of(entries))
        return short_hash((names, [entry.tensor.dtype for entry in entries], digests.tobytes()))

    def destination(self, rows: Ints, tensor: Ints, moves: Moves) -> Destination:
        """For moves whose `dst` counts from the start of the tensors with these numbers."""
        return Destination(
            rows, moves._replace(dst=moves.dst + self.addresses[tensor]), self.devices[tensor], self._keep
        )

    def forget(self, tensor: Ints) -> None:
        """These tensors are about to be written."""
        kept = ((record, np.flatnonzero(~np.isin(record.tensor, tensor))) for record in self._records)
        self._records = [
            _Record(record.tensor[rows], select(record.moves, rows), record.digests[rows])
            for record, rows in kept
            if len(rows)
        ]

    def record(self, tensor: Ints, moves: Moves, digests: Parts) -> None:
        self._records.append(_Record(tensor, moves, digests))

    def digests_of(self, values: Mapping[str, Tensor]) -> Parts:
        """The digests that these tensors will have once they hold these values."""
        sources = [
            source._replace(offset=self.entries[name].offset, full_shape=self.entries[name].full_shape)
            for name, source in read_state_dict(values).items()
        ]
        return digests_at(moves_of(sources), devices_of(sources))

    def assign(self, values: Mapping[str, Tensor], digests: Parts) -> None:
        """Write tensors that were computed here, and check that they arrived."""
        entries = [self.entries[name] for name in values]
        with torch.inference_mode():
            for entry, value in zip(entries, values.values(), strict=True):
                entry.tensor.copy_(value)
        moves = moves_of(entries)
        record = _Record(self.numbers(values), moves._replace(dst=0 * moves.dst), digests)
        if damaged := self._damaged([record]):
            raise IntegrityError(f"{damaged[0]!r} differs from the value that was just copied to it; update again")
        self._records.append(record)

    def numbers(self, names: Iterable[str]) -> Ints:
        """Tied tensors have one number."""
        return np.array([self.number[self.memory(name)] for name in names], np.int64)

    def damaged(self) -> list[str]:
        """The tensors that differ from what was last written to them."""
        self.check_unmoved()
        return self._damaged(self._records)

    def synchronize(self) -> None:
        """Wait for the engine's queued work, which may still read the old weights."""
        for device in set(self.devices.tolist()) - {HOST}:
            gpus.synchronize(device)

    def _damaged(self, records: list[_Record]) -> list[str]:
        names, found = list(self.entries), set[int]()
        for tensor, moves, digests in records:
            placed = self.destination(tensor, tensor, moves)
            found.update(tensor[differing(digests_at(placed.moves, placed.devices), digests)].tolist())
        return [names[at] for at in sorted(found)]

    def _change(self, entries: Mapping[str, LocalTensor]) -> str | None:
        if odd := entries.keys() ^ self.entries.keys():
            return f"{min(odd)!r} is new or missing"
        tied = ties({name: entries[name] for name in self.entries})
        for name, place in self._places.items():
            if entries[name].place[2:] != place[2:] or tied.get(name) != self.ties.get(name):
                return f"the shape, strides, dtype or ties of {name!r} changed"
        return None

    def _start_over(self, tensors: StateDict | Module, entries: dict[str, LocalTensor]) -> None:
        recipes = _recipes(entries, self._mapping)
        self._adopt(tensors, entries)
        self.recipes, self.number = recipes, {name: at for at, name in enumerate(entries)}
        self._records = []
        self.layout += 1

    def _adopt(self, tensors: StateDict | Module, entries: dict[str, LocalTensor]) -> None:
        tied = ties(entries)
        _check_writable({name: entry for name, entry in entries.items() if name not in tied and entry.tensor.numel()})
        self._source = tensors if isinstance(tensors, Module) else ModuleWatch(entries, hasattr(tensors, "_metadata"))
        self.entries, self.ties = entries, tied
        self.devices = devices_of(list(entries.values()))
        self._places = {name: entry.place for name, entry in entries.items()}
        self.addresses = np.array([place[0] for place in self._places.values()], np.int64)
        self._keep = [entry.tensor.detach() for entry in entries.values()]


def _check_writable(entries: Mapping[str, LocalTensor]) -> None:
    """Refuse tensors of which one element is also another, since the last write would win."""
    names, moves, devices = list(entries), moves_of(list(entries.values())), devices_of(list(entries.values()))
    for at in np.flatnonzero(((moves.shape > 1) & (moves.dst_strides == 0)).any(axis=1))[:1]:
        raise RefitError(f"{names[at]!r} is an expanded view, which cannot be written; give it memory of its own")
    spans = slices.spans(moves.shape, moves.itemsize, moves.dst_strides)
    is_dense = spans == slices.nbytes_of(moves.shape, moves.itemsize)
    order = np.lexsort((-spans, moves.dst, devices))
    one, other = order[:-1], order[1:]
    overlap = is_dense[one] & (devices[one] == devices[other]) & (moves.dst[other] < (moves.dst + spans)[one])
    for at in np.flatnonzero(overlap)[:1]:
        raise RefitError(
            f"{names[one[at]]!r} and {names[other[at]]!r} overlap in memory without being the same tensor; "
            "leave one out of tensors="
        )


def _recipes(entries: Mapping[str, object], mapping: NameMapping | None) -> dict[str, Recipe]:
    if mapping is None:
        return {}
    if not isinstance(mapping, Mapping):
        if not callable(mapping):
            raise ConfigError(f"mapping is a {type(mapping).__name__}; pass a dict, or a function of a tensor's name")
        mapping = {name: source for name in entries if (source := mapping(name)) is not None}
    recipes = {name: recipe_of(source) for name, source in mapping.items()}
    extras = [name for recipe in recipes.values() for name in recipe.also]
    for name in (*recipes, *extras):
        if name not in entries:
            raise ConfigError(
                f"mapping names {name!r}, which is not in tensors=; its keys are this receiver's own names"
            )
    if len(set(extras)) != len(extras) or any(recipes[name].also for name in extras if name in recipes):
        raise ConfigError("a tensor is set by two hooks; name it in the `also` of one only")
    return recipes
