"""The tensors that transformers' `from_pretrained` makes of a checkpoint's. The rules are transformers' own."""

from __future__ import annotations

import copy
import logging
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from blockmgr.errors import RefitError
from blockmgr.runtime.entry import shortage
from blockmgr.weights.receive.conversions import build

log = logging.getLogger(__name__)


class Conversion(NamedTuple):
    """Makes tensors from stored ones, which it gets by name, as when it stacks a layer's experts."""

    run: Callable[[Callable[[str], Tensor]], dict[str, Tensor]]
    results: dict[str, Tensor]  # On the meta device.


@dataclass
class Translation:
    """One way to name a checkpoint's tensors. `stored` maps a name to a stored one, and `converted` to its maker.

    `dropped` has the names that the checkpoint's own model has no use for.
    """

    stored: dict[str, str] = field(default_factory=dict)
    converted: dict[str, tuple[Conversion, str]] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)

    def score(self, wanted: Collection[str]) -> int:
        return sum(name in self.stored or name in self.converted for name in wanted)


def translations(
    folder: Path, stored: Mapping[str, Tensor], wanted: Collection[str], module: Module | None, partial: bool
) -> list[Translation]:
    """The names as stored; then, for a transformers model, its names as they are, with its prefix and without.

    `stored` has the checkpoint's tensors on the meta device.
    """
    plain = Translation({name: name for name in stored})
    if "transformers" not in sys.modules and stored.keys() == set(wanted):
        return [plain]
    if (model := _skeleton(folder, module)) is None:
        return [plain]
    try:
        own = _translate(model, stored)
    except (ValueError, RuntimeError, LookupError, AttributeError) as error:
        raise RefitError(f"transformers cannot convert the tensors of {folder}: {error!s:.300}") from error
    prefix = f"{model.base_model_prefix}."

    def spelt(rename: Callable[[str], str], head: Collection[str] = ()) -> Translation:
        # An adapter's tensors are unknown to the base model, and without a config nothing says what is of no use.
        dropped = [] if partial or model is module else [*own.dropped, *head]
        return Translation(
            {name: name for name in own.dropped} | {rename(name): source for name, source in own.stored.items()},
            {rename(name): maker for name, maker in own.converted.items()},
            dropped,
        )

    head = [name for name in (*own.stored, *own.converted) if not name.startswith(prefix)]
    return [plain, spelt(lambda name: prefix + name), spelt(lambda name: name.removeprefix(prefix), head), spelt(str)]


def _skeleton(folder: Path, module: Module | None) -> Any:
    """The model that `from_pretrained` would fill, with no memory. Code that comes with a checkpoint is never run."""
    is_pretrained = hasattr(module, "all_tied_weights_keys")
    if (folder / "config.json").is_file():
        try:
            import transformers

            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            with torch.device("meta"):
                kind: Any = type(module)
                return kind(config) if is_pretrained else build(config)
        except Exception as error:  # Any model's constructor runs here. Tensors that then do not fit are refused.
            if shortage(error) is not None:
                raise
            log.info("transformers does not know the model in %s: %s", folder, error)
    return module if is_pretrained else None


def _translate(model: Any, stored: Mapping[str, Tensor]) -> Translation:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    state, prefix, result = model.state_dict(), model.base_model_prefix, Translation()
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    groups: dict[str, list[tuple[str, str]]] = {}
    for name in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = loading.rename_source_key(name, [], [], prefix, state)
        # The skeleton lacks the scales that a quantiser would add, and those must not be dropped.
        if target not in state and not hasattr(model.config, "quantization_config"):
            result.dropped.append(name)
        elif pattern is None:
            result.stored.setdefault(target, name)
        else:
            groups.setdefault(target, []).append((name, pattern))
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for target, sources in groups.items():
        run = _converter(model, by_pattern[sources[0][1]], target, sources)
        conversion = Conversion(run, run(stored.__getitem__))
        result.converted.update({name: (conversion, name) for name in conversion.results})
    # Whichever of two tied tensors was saved stands for both.
    pairs = list(model.all_tied_weights_keys.items())
    for name, twin in [*((source, target) for target, source in pairs), *pairs]:
        if twin in result.stored and name not in result.converted:
            result.stored.setdefault(name, result.stored[twin])
    return result


def _converter(
    model: Any, template: Any, target: str, sources: list[tuple[str, str]]
) -> Callable[[Callable[[str], Tensor]], dict[str, Tensor]]:
    def run(read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(template)
        for name, pattern in sources:
            converter.add_tensor(target, name, pattern, read(name))
        made = converter.convert(target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    return run
