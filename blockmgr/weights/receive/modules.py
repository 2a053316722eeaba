"""Tell which tensors a torch module computes with now. A state dict only says which it used when the dict was made."""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import chain, compress, repeat, starmap, tee
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from blockmgr.errors import RefitError
from blockmgr.weights.state import LocalTensor, StateDict, bare_state

_MARK = 17  # More writes than another thread makes to a tensor in one step.
# On a storage: a weak reference to the module that has put another in its place.
_REPLACED_IN = "_blockmgr_replaced_in"


def state_of(tensors: StateDict | Module) -> StateDict:
    """A module's parameters and persistent buffers, or else the state dict itself."""
    if not isinstance(tensors, Module):
        return tensors
    state = bare_state(tensors)
    used = set(map(_storage, chain(tensors.parameters(), tensors.buffers())))
    for name, value in state.items():
        if isinstance(value, Tensor) and value.numel() and _storage(value) not in used:
            raise RefitError(
                f"the module's state_dict() gives a copy of {name!r}, so writing it would not change the module; "
                "pass loader=lambda tensors: module.load_state_dict(dict(tensors))"
            )
    return state


class ModuleWatch:
    """Notices when a module stops using a tensor of a state dict, as after `.to()` or `load_state_dict(assign=True)`.

    It owns weak references to the modules that used the tensors when it was made. The Receiver's caller calls it.
    """

    def __init__(self, entries: Mapping[str, LocalTensor], is_from_a_module: bool) -> None:
        replaced = {name for name, entry in entries.items() if _was_replaced(entry.tensor)}
        names = {
            _storage(entry.tensor): name
            for name, entry in entries.items()
            if entry.tensor.numel() and (is_from_a_module or _may_be_in_a_module(entry.tensor) or name in replaced)
        }
        modules = _all_modules() if names else []
        parents = {id(child): (module, key) for module in modules for key, child in _members(module, "_modules")}
        self._uses: list[tuple[str, int, weakref.ref[Module], list[str]]] = []
        others: dict[tuple[str, tuple[int, ...]], list[Tensor]] = defaultdict(list)
        unused = dict(names)
        for module in modules:
            for key, tensor in _members(module, "_parameters", "_buffers"):
                if (storage := _storage(tensor)) in names:
                    root, path, seen = module, [key], set()
                    while id(root) in parents and id(root) not in seen:
                        seen.add(id(root))
                        root, step = parents[id(root)]
                        path.insert(0, step)
                    self._uses.append((names[storage], storage, weakref.ref(root), path))
                    unused.pop(storage, None)
                elif storage:
                    others[key, tuple(tensor.shape)].append(tensor)
        # The tensors of a module that has gone are only tensors. Those of one that lives on without them are stale.
        for name in unused.values():
            alike = others[name.rpartition(".")[2], entries[name].full_shape] if is_from_a_module else []
            if name in replaced or (alike and (self._uses or _was_detached_from(entries[name].tensor, alike))):
                raise RefitError(
                    f"no module uses the tensor that was given as {name!r} any more; pass the module itself as "
                    "tensors=, or its new state dict"
                )

    def check(self) -> None:
        for name, storage, reference, path in self._uses:
            if (root := reference()) is None:
                continue
            found: Any = root
            for step in path:
                found = getattr(found, step, None)
            if _storage(found) != storage:
                raise RefitError(
                    f"the {type(root).__name__} no longer uses the tensor that was given as {name!r}; pass the module "
                    "itself as tensors=, or call rebind() with its new state dict"
                )


def _storage(tensor: object) -> int:
    """The address of its storage, or 0 if it has none."""
    if isinstance(tensor, Tensor):
        with suppress(RuntimeError, ValueError):  # Sparse, fake and uninitialised tensors.
            return int(getattr(tensor, "_local_tensor", tensor).untyped_storage().data_ptr())
    return 0


@register_module_parameter_registration_hook
def _note_replacement(module: Module, name: str, _: object) -> None:
    """`load_state_dict(assign=True)` leaves no other trace, so its old tensors would pass for a dropped module's."""
    if (old := module._parameters.get(name)) is not None and not torch.compiler.is_compiling() and _storage(old):
        setattr(getattr(old, "_local_tensor", old).untyped_storage(), _REPLACED_IN, weakref.ref(module))


def _was_replaced(tensor: Tensor) -> bool:
    return getattr(tensor.untyped_storage(), _REPLACED_IN, lambda: None)() is not None


def _may_be_in_a_module(tensor: Tensor) -> bool:
    # The tensor is one user of its storage, and the Python object made here is another.
    storage = tensor.untyped_storage()
    return isinstance(tensor, Parameter) or torch._C._storage_Use_Count(storage._cdata) > 2


def _was_detached_from(tensor: Tensor, parameters: list[Tensor]) -> bool:
    """A state dict's tensor counts its writes with its parameter, even once `.to()` has given that other memory."""
    counted = [each for each in parameters if not each.is_inference()]
    before = [each._version for each in counted]
    torch.autograd.graph.increment_version([tensor] * _MARK)
    return any(each._version == old + _MARK for each, old in zip(counted, before, strict=True))


def _all_modules() -> list[Module]:
    # Iterators written in C make and drop the list of all objects with no other thread running in between. Such a
    # thread would fail to finish a tuple that the list refers to.
    def everything() -> Iterator[Any]:
        return chain.from_iterable(starmap(gc.get_objects, [()]))

    with ExitStack() as stack:
        if gc.get_freeze_count() and id(Module) not in map(id, everything()):  # Engines freeze their heap at start.
            gc.collect()  # Or the garbage made since then would be frozen too.
            gc.unfreeze()
            stack.callback(gc.freeze)
        objects, again = tee(everything())
        return list(compress(objects, map(issubclass, map(type, again), repeat(Module))))


def _members(module: Module, *kinds: str) -> Iterator[tuple[str, Any]]:
    for kind in kinds:
        yield from list(vars(module).get(kind, {}).items())
