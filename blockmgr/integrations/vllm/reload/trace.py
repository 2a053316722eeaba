"""The model's own loader, run on a shadow of the model with every tensor operation watched."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from blockmgr.errors import BlockmgrError, RefitError
from blockmgr.integrations.vllm.reload.layers import ModelLayer, Weight, shadow_of
from blockmgr.transfer.plan import logical_strides
from blockmgr.weights.casts import check_casts, is_wide_float

_aten = torch.ops.aten


class WeightRegion(NamedTuple):
    """Elements of a weight, as `as_strided` takes them."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    def meets(self, other: WeightRegion) -> bool:
        return self.start <= other._last and other.start <= self._last

    @property
    def _last(self) -> int:
        return self.start + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))


class SliceCopy(NamedTuple):
    """The slice at `offset` of a checkpoint's tensor goes to `region`, which has the slice's shape."""

    name: str
    offset: tuple[int, ...]
    region: WeightRegion


@dataclass
class Use:
    """What the loader did with one tensor's memory."""

    size: int = 0
    given: tuple[str, tuple[int, ...], torch.dtype] | None = None
    """The name, shape and dtype, if it is a tensor that the loader was given."""
    weight: Weight | None = None
    sources: set[str] = field(default_factory=set)
    """The given tensors that its values came from."""
    read: dict[str, int] = field(default_factory=dict)
    written: dict[str, int] = field(default_factory=dict)
    copies: list[SliceCopy] = field(default_factory=list)
    fills: list[tuple[WeightRegion, float]] = field(default_factory=list)
    computed: bool = False
    """Whether it was written in a way that `fills`, and then `copies`, do not repeat."""


class LoadTracer(TorchDispatchMode):
    """Owns a shadow of the model and the record of what its loader did there. One thread calls it, beside serving.

    It follows memory, not names, so it needs to know nothing of how a model renames, fuses, shards or stacks. The
    shadow has the tensors in `staged`, and placeholders for all other weights.
    """

    def __init__(self, model: Any, layers: list[ModelLayer], staged: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.uses: dict[str, Use] = {}  # By the weight's name.
        self.unquantised: dict[str, Weight] = {}
        """The tensors of wide floats that were copied to a weight of single bytes."""
        self.consumed: set[str] = set()
        """The tensors whose values the loader looked at, changed, or put where no weight is."""
        self.deferred: list[tuple[Any, Any, dict[str, Any]]] = []
        """The writes to tensors of the served model that are not weights. They were not made."""
        self._by_storage: Any = WeakIdKeyDictionary()
        self._values: list[Use] = []  # The given tensors, and those computed from them.
        self._current, self._saw_value = "the publication", False

        def placeholder(weight: Weight) -> Tensor:
            if weight.name in staged:
                return staged[weight.name]
            return weight.initialize(weight.allocate("cpu")) if weight.small else weight.allocate("meta")

        self._model, self._twins = shadow_of(model)
        made: dict[Weight, Tensor] = {}
        for layer in layers:
            layer.on(self._twins[layer.module]).open(placeholder, made)
        self.tensors = {weight.name: tensor.data for weight, tensor in made.items()}
        for weight, tensor in made.items():
            self._by_storage[tensor.untyped_storage()] = self.uses[weight.name] = Use(weight=weight)
        self._before = {module: vars(twin) | twin._buffers for module, twin in self._twins.items()}

    def run(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        stream = self._stream(iter(tensors))
        try:
            with torch.no_grad(), self:
                self._model.load_weights(stream)
        except BlockmgrError:
            raise
        except Exception as error:
            if self._current is _FETCHING:
                raise
            why = f"{type(error).__name__}: {error}".partition(". ")[0]  # It may go on to list every parameter.
            raise RefitError(
                f"vLLM cannot load {self._current} ({why:.300}); "
                "publish the names and shapes that the server's checkpoint has, or pass a mapping"
            ) from error

    def attributes(self) -> list[tuple[Any, str, Any]]:
        """The numbers and tensors that the loader has set on modules, each with the served module and its name."""
        return [
            (module, key, value)
            for module, twin in self._twins.items()
            for key, value in (vars(twin) | twin._buffers).items()
            if isinstance(value, Tensor | int | float) and value is not self._before[module].get(key)
            if not (isinstance(value, Tensor) and (use := self._use(value)) and use.weight)
        ]

    def reads(self) -> list[tuple[str, int, int, dict[str, int]]]:
        """For each given tensor that was read, and each computed from one: the name, a serial number, the size, and the
        size of each distinct view that was read."""
        serials: Counter[str] = Counter()
        found = []
        for value in self._values:
            name = min(value.sources)
            if value.read:
                found.append((name, serials[name], value.size, value.read))
            serials[name] += 1
        return found

    def _stream(self, tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        while True:
            last, self._current = self._current, _FETCHING
            with _disable_current_modes():
                if (pair := next(tensors, None)) is None:
                    self._current = last
                    return
                name, tensor = pair
                self._current, self._saw_value = f"{name} of shape {tuple(tensor.shape)}", False
                self._follow(tensor, {name}).given = name, tuple(tensor.shape), tensor.dtype
            yield name, tensor

    def _follow(self, tensor: Tensor, sources: set[str]) -> Use:
        self._by_storage[tensor.untyped_storage()] = use = Use(tensor.nbytes, sources=set(sources))
        if sources:
            self._values.append(use)
        return use

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor) or result.untyped_storage() is args[0].untyped_storage():
                if func is _aten.lift_fresh.default:  # What `torch.tensor` makes is seen here first.
                    self._follow(result, set())
                return result
        inputs = _tensors([*args, *kwargs.values()])
        if func._schema.is_mutable:
            return self._write(func, args, kwargs, inputs)
        if any(tensor.is_meta for tensor in inputs):
            if func is _aten._to_copy.default:
                if kwargs.get("dtype") in (None, args[0].dtype):  # To another device, which changes no value.
                    return args[0].detach()
                kwargs = kwargs | {"device": args[0].device}
            result = func(*tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)
        else:
            result = func(*args, **kwargs)
        storages, outputs = [tensor.untyped_storage() for tensor in inputs], _tensors([result])
        new = [tensor for tensor in outputs if not any(tensor.untyped_storage() is each for each in storages)]
        if new or not outputs:  # Otherwise it only made views.
            sources = self._read(inputs)
            for tensor in new:
                self._follow(tensor, sources)
            if not outputs:
                self.consumed |= sources
                self._saw_value = True
            elif func is _aten._to_copy.default and sources:
                _check_range(args[0], result.dtype, min(sources))
        return result

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        target = kwargs["out"] if "out" in kwargs else args[0]
        sources = self._read([tensor for tensor in inputs if tensor is not target])
        copies, use = func is _aten.copy_.default, self._use(target)
        if copies and sources:
            _check_shapes(args[1], target, min(sources))
            if use and use.weight and target.itemsize == 1 and is_wide_float(args[1].dtype):
                self.unquantised[min(sources)] = use.weight
            else:
                _check_dtypes(args[1], target, min(sources))
        if use is None:  # The served model's own.
            self.consumed |= sources
            self.deferred.append((func, args, kwargs))
            return target
        if use.given:
            self.consumed.add(use.given[0])
        if target.numel():
            use.sources |= sources
            use.written.update(_view(target))
            if use.weight is not None:
                use.computed |= not self._record(use, func, args)
        return target if any(tensor.is_meta for tensor in inputs) else func(*args, **kwargs)

    def _record(self, use: Use, func: Any, args: Any) -> bool:
        """Whether the write is a copy of a slice, or padding."""
        target = args[0]
        if use.weight is None or not isinstance(target, Tensor) or target.dtype != use.weight.template.dtype:
            return False
        if func in (_aten.zero_.default, _aten.fill_.Scalar):
            region = WeightRegion(tuple(target.shape), target.stride(), int(target.storage_offset()))
            use.fills.append((region, args[1] if len(args) > 1 else 0))
            return not self._saw_value and not any(region.meets(copy.region) for copy in use.copies)
        source = self._use(args[1]) if func is _aten.copy_.default else None
        if source is None or source.given is None or args[1].dtype != source.given[2]:
            return False
        if (copy := _slice_copy(args[1], target, *source.given[:2])) is not None:
            use.copies.append(copy)
        same_kind = args[1].dtype == target.dtype or (is_wide_float(args[1].dtype) and is_wide_float(target.dtype))
        return copy is not None and same_kind

    def _read(self, tensors: list[Tensor]) -> set[str]:
        sources: set[str] = set()
        for tensor in tensors:
            if (use := self._use(tensor)) and tensor.numel():
                use.read.update(_view(tensor))
                sources |= use.sources
        return sources

    def _use(self, tensor: Tensor) -> Use | None:
        return self._by_storage.get(tensor.untyped_storage())  # type: ignore[no-any-return]


_FETCHING = "the next tensor"


def wrong_dtype(name: str, given: torch.dtype, served: torch.dtype) -> RefitError:
    return RefitError(
        f"{name} is {given}, and the server has it as {served}; publish it as the server's checkpoint holds it"
    )


def _tensors(values: list[Any]) -> list[Tensor]:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
    return [each for each in flat if isinstance(each, Tensor)]


def _view(tensor: Tensor) -> dict[str, int]:
    """A name for the bytes that the tensor covers in its storage, whatever the order of its axes, and their number."""
    item = tensor.element_size()
    axes = sorted((step * item, size) for step, size in zip(tensor.stride(), tensor.shape, strict=True) if step)
    axes = [(step, size) for step, size in axes if size != 1]
    return {f"{tensor.storage_offset() * item} {axes}": prod(size for _, size in axes) * item}


def _slice_copy(source: Tensor, target: Tensor, name: str, shape: tuple[int, ...]) -> SliceCopy | None:
    """`source` is a view of a tensor of `shape`. None unless each of its axes runs along one of that tensor's."""

    def long_axes(tensor: Tensor) -> list[tuple[int, int]]:
        return [(size, step) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]

    steps = logical_strides(shape, 1)
    offset = tuple(int(source.storage_offset()) // step % size for step, size in zip(steps, shape, strict=True))
    free = {step: axis for axis, step in enumerate(steps) if shape[axis] > 1}
    extent, strides = [1] * len(shape), [0] * len(shape)
    for (size, step), (_, stride) in zip(long_axes(source), long_axes(target), strict=True):
        if (axis := free.pop(step, None)) is None or offset[axis] + size > shape[axis]:
            return None
        extent[axis], strides[axis] = size, stride
    return SliceCopy(name, offset, WeightRegion(tuple(extent), tuple(strides), int(target.storage_offset())))


def _check_shapes(source: Tensor, target: Tensor, name: str) -> None:
    """`copy_` would broadcast."""
    if [size for size in source.shape if size != 1] != [size for size in target.shape if size != 1]:
        raise RefitError(f"{name} gives shape {tuple(source.shape)} where the server has {tuple(target.shape)}")


def _check_dtypes(source: Tensor, target: Tensor, name: str) -> None:
    """`copy_` would convert any dtype."""
    if source.dtype == target.dtype:
        return
    if is_wide_float(source.dtype) and is_wide_float(target.dtype):
        _check_range(source, target.dtype, name)
    elif source.is_floating_point() or target.is_floating_point() or not _same_integers(source, target.dtype):
        raise wrong_dtype(name, source.dtype, target.dtype)


def _same_integers(source: Tensor, dtype: torch.dtype) -> bool:
    return source.is_meta or torch.equal(source.to(dtype).long(), source.long())


def _check_range(source: Tensor, dtype: torch.dtype, name: str) -> None:
    if is_wide_float(source.dtype) and dtype.is_floating_point and not source.is_meta:
        check_casts({name: source}, dtype)
