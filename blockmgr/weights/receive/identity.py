"""Name an engine's weights, so that KV is shared only between engines that compute alike."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

import torch

from blockmgr.cache.manager import BlockManager
from blockmgr.weights.agreement import RankAgreement
from blockmgr.weights.receive.coverage import short_hash

_REACH = 3


class Identity(NamedTuple):
    """`own` names the tensors that an update from `run` writes, and `whole` the weights that result.

    A partial update lies on weights that this rank calls `base`.
    """

    run: str
    own: str
    whole: str
    base: str | None = None


def loader_name(loader: Callable[..., object]) -> str:
    """Differs between loaders with other code or other settings, and is the same in each process that runs one.

    A loader keeps its results to itself. So it is known by its code, and by the functions and plain values that the
    code reaches: in its closure, defaults, globals and bound arguments, and in the attributes of objects there.
    """
    seen: dict[int, object] = {}  # Holds each value, so that its id is not used again.

    def describe(value: object, reach: int) -> object:
        """`reach` counts the containers and objects that are still looked into."""
        if isinstance(value, int | float | str | bytes | torch.dtype | None):
            return value
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, [describe(each, _REACH) for each in value.co_consts]
        if isinstance(value, frozenset | set):
            return sorted(repr(describe(each, reach - 1)) for each in value)
        kind = getattr(value, "__qualname__", None) or type(value).__qualname__
        if id(value) in seen or reach <= 0 or isinstance(value, type | ModuleType | torch.Tensor):
            return kind
        seen[id(value)] = value
        if isinstance(value, partial):
            return [describe(each, reach) for each in (value.func, value.args, value.keywords)]
        if isinstance(value, MethodType):
            return describe(value.__func__, reach), describe(value.__self__, reach)
        if isinstance(value, FunctionType):
            named = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
            reached = (*named, *cells, value.__defaults__, value.__kwdefaults__)
            return describe(value.__code__, reach), [describe(each, reach - 1) for each in reached]
        if isinstance(value, list | tuple):
            return [describe(each, reach - 1) for each in value]
        if isinstance(value, dict):
            return [(describe(key, 0), describe(each, reach - 1)) for key, each in value.items()]
        call = type(value).__call__ if callable(value) else None
        return kind, describe(call, reach - 1), describe(getattr(value, "__dict__", None), reach)

    return short_hash(describe(loader, _REACH))


def _names(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))
    return [*code.co_names, *inner]


class IdentityTracker:
    """Owns the identity of the live weights, and passes each new one to a cache. The Receiver locks it."""

    def __init__(self, ranks: RankAgreement, manager: BlockManager | None) -> None:
        self._ranks, self._manager = ranks, manager
        self._present: Identity | None = None

    def forget(self) -> None:
        """The live weights may no longer be those that were installed."""
        self._present = None

    def partial(self, run: str, own: str, describe_base: Callable[[], str]) -> Identity:
        """The identity after a partial update. `describe_base` names weights that this receiver did not install."""

        @cache
        def base() -> str:
            if (replaced := self._replaced(run)) is not None:
                return str(replaced.base)
            return describe_base() if self._present is None else self._present.whole

        bases = self._ranks.agree(
            "prepare, after naming the base,", base, lambda all_: short_hash([*dict.fromkeys(all_)])
        )
        return Identity(run, own, f"{own}+{bases}", base())

    def install(self, identity: Identity) -> None:
        replaced, self._present = self._replaced(identity.run), identity
        if self._manager is not None and identity.base is None:
            self._manager.set_weight_version(identity.own)
        elif self._manager is not None:
            self._manager.set_weight_version(identity.own, partial=True, replaces=replaced.own if replaced else None)

    def _replaced(self, run: str) -> Identity | None:
        """A run publishes the same tensors every time, so each of its partial updates overwrites the last."""
        present = self._present
        return present if present is not None and present.run == run and present.base is not None else None
