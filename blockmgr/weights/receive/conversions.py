"""A checkpoint's tensors, as slices of those that transformers keeps in memory. The rules are transformers' own.

transformers stacks a layer's experts and renames other tensors as it loads them, and undoes that as it saves. Engines'
loaders expect what is saved. Undoing it here, where only descriptions are cut, spares the trainer a gather.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, repeat
from typing import Any, TypeAlias

import torch
from torch import Tensor

from blockmgr.errors import RefitError
from blockmgr.runtime.entry import shortage
from blockmgr.weights.receive.mapping import Source, recipe_of

log = logging.getLogger(__name__)

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

_WAY_OUT = "publish the tensors as save_pretrained writes them"


def checkpoint_sources(config: Mapping[str, Any], published: Shapes) -> dict[str, str | Source]:
    """For each name that a checkpoint of these tensors would have, the published name or how to make it.

    `config` is the model's config.json. Tensors that are in a checkpoint's form already keep their names.
    """
    return _sources(skeleton(config), published)


def as_checkpoint(model: Any, shapes: Shapes, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The same for whole tensors as they arrive. Each is held only until those that it is joined with have come."""
    from transformers.core_model_loading import revert_weight_conversion

    renamed, groups, waiting = {}, dict[str, set[str]](), {}
    for name, source in _sources(model, shapes).items():
        if isinstance(source, str):
            renamed[source] = name
        else:
            group = set(names := recipe_of(source).names).union(*(groups.get(each, ()) for each in names))
            groups.update(dict.fromkeys(group, group))
    for name, tensor in tensors:
        if name in renamed:
            yield renamed[name], tensor
            continue
        waiting[name] = tensor
        if groups[name] <= waiting.keys():
            yield from revert_weight_conversion(model, {each: waiting.pop(each) for each in groups[name]}).items()


def _sources(model: Any, published: Shapes) -> dict[str, str | Source]:
    unchanged: dict[str, str | Source] = {name: name for name in published}
    if model is None:
        return unchanged
    held = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    _keep_vision_prefix(model)
    saved = saved_form(model, {name: shape for name, shape in published.items() if name in held})
    changed = {name: tensor for name, tensor in saved.items() if not _is_name(tensor.source, name)}
    if any(held.get(name) != published[name] for name in changed if name in published):
        return unchanged
    for name, tensor in changed.items():
        if tensor.source is None:
            raise RefitError(f"transformers reorders the elements of {name!r} when it saves this model; {_WAY_OUT}")
    if changed and all(held.get(name) == tensor.shape for name, tensor in changed.items()):
        raise RefitError(
            f"transformers saves {min(changed)!r} in another order under the same name and shape, so it is not known "
            "which was published; pass a mapping"
        )
    others = {name: name for name in published if name not in held}
    return others | {name: tensor.source for name, tensor in saved.items() if tensor.source is not None}


def _keep_vision_prefix(model: Any) -> None:
    """transformers restores only prefixes that a load removed. Checkpoints of CLIP and SigLIP all have this one."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model, add_legacy=False)
    rules = [rule for rule in rules if getattr(rule, "prefix_to_remove", "vision_model") == "vision_model"]
    if any(hasattr(rule, "prefix_to_remove") for rule in rules):
        model._weight_conversions = rules


def skeleton(config: Mapping[str, Any]) -> Any:
    """The model of this config with no memory, or None if transformers itself has no such model."""
    import transformers

    try:
        parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_without_dtypes(config))
        with torch.device("meta"):
            return build(parsed)
    except Exception as error:  # Any model's constructor runs here. Tensors that then do not fit are refused.
        if shortage(error) is not None:
            raise
        log.info("transformers does not know the model %r: %s", config.get("model_type"), error)
        return None


def _without_dtypes(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers would make a config's dtype the default of the whole process for a while, as the engine serves."""
    return {
        key: _without_dtypes(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in ("quantization_config", "dtype", "torch_dtype")
    }


def build(config: Any) -> Any:
    """The class that the config names, or else its causal language model."""
    import transformers

    kind = getattr(transformers, (config.architectures or [""])[0], None)
    return transformers.AutoModelForCausalLM.from_config(config) if kind is None else kind(config)


def saved_form(model: Any, shapes: Shapes) -> dict[str, Traced]:
    """What `save_pretrained` makes of the model's tensors of these names."""
    from transformers.core_model_loading import revert_weight_conversion

    state = {name: _traced(torch.empty(shape, device="meta"), name) for name, shape in shapes.items()}
    try:
        saved = revert_weight_conversion(model, dict(state))
    except (ValueError, RuntimeError, LookupError, AttributeError) as error:
        raise RefitError(f"transformers cannot convert the published tensors ({error!s:.300}); {_WAY_OUT}") from error
    return {name: tensor if isinstance(tensor, Traced) else _traced(tensor, None) for name, tensor in saved.items()}


class Traced(Tensor):
    """A tensor with no memory, and the `source` that describes it. That is None after a step that no Source has."""

    source: str | Source | None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            parts = [result] if isinstance(result, Tensor) else result if type(result) in (tuple, list) else []
            if not parts or not isinstance(parts[0], Tensor):
                return result
            sources = _follow(func.__name__, parts, *args, **(kwargs or {}))
            traced = tuple(map(_traced, parts, sources or repeat(None)))
        return traced[0] if isinstance(result, Tensor) else traced


def _traced(tensor: Tensor, source: str | Source | None) -> Traced:
    traced = tensor.as_subclass(Traced)
    traced.source = source
    return traced


def _follow(step: str, results: Sequence[Tensor], given: Any, *args: Any, **kwargs: Any) -> list[str | Source] | None:
    def argument(position: int, name: str) -> Any:
        return args[position] if position < len(args) else kwargs.get(name, 0)

    origins: list[Any] = [getattr(each, "source", None) for each in (given if step in ("cat", "stack") else [given])]
    if None in origins:
        return None
    if step in ("cat", "stack"):
        return [getattr(Source, step)(origins, argument(0, "dim"))]
    if step in ("contiguous", "clone", "detach") or (step == "squeeze" and results[0].ndim == given.ndim):
        return origins
    whole = origins[0] if isinstance(origins[0], Source) else Source(origins[0])
    if step == "squeeze":
        ones = [axis for axis, size in enumerate(given.shape) if size == 1]
        for axis in [argument(0, "dim")] if args or kwargs else reversed(ones):
            whole = whole.select(axis, 0)
        return [whole]
    if step == "transpose":
        return [whole.transpose(argument(0, "dim0"), argument(1, "dim1"))]
    if step in ("chunk", "split"):
        dim = argument(1, "dim")
        sizes = [part.shape[dim] for part in results]
        return [whole.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    return None


def _is_name(source: str | Source | None, name: str) -> bool:
    return isinstance(source, str) and source == name
