"""Checkpoint-format tensors into a vLLM model, by its own loader: all of them, or none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.meta import CopyCounter
from vllm.model_executor.model_loader.reload.utils import get_layer_size, get_layer_tensors

from blockmgr.errors import RefitError


def reload(model: Any, model_config: Any, published: Iterable[tuple[str, Tensor]], *, partial: bool) -> None:
    tensors = list(published)
    parameters = {name for name, _ in model.named_parameters()}
    initialize_layerwise_reload(model)
    try:
        # vLLM replaces layer after layer, so a name or shape that it refuses would leave half of each version.
        loaded, halves = _rehearse(model, tensors)
        # As in vLLM's own loader: a quantized model has parameters that no checkpoint holds.
        if model_config.quantization is None:
            if halves:
                raise RefitError(
                    f"only part of {halves[0]} was published, so vLLM keeps its weights; "
                    "it fuses several tensors there and needs all of them"
                )
            if not partial and loaded is not None and (missing := sorted(parameters - set(loaded))):
                raise RefitError(
                    f"nobody published {missing[0]} ({len(missing)} parameters in all), so vLLM keeps its weights; "
                    "publish the whole state dict, or set partial"
                )
        model.load_weights(iter(tensors))
    finally:
        finalize_layerwise_reload(model, model_config)


def _rehearse(model: Any, tensors: list[tuple[str, Tensor]]) -> tuple[Iterable[str] | None, list[str]]:
    """The parameters that would be loaded, and the layers that would be only in part.

    During a reload the parameters are on the meta device, where a load checks names and shapes but writes nothing.
    """
    copied: Counter[str] = Counter()

    def dry(layer: str, loader: Any, on_meta: bool) -> Callable[..., object]:
        def load(*args: Any, **kwargs: Any) -> object:
            with CopyCounter() as counter:
                result = loader.__wrapped__(*args, **kwargs) if on_meta else True
            copied[layer] += counter.copied_numel
            return result

        return load

    layers, loaders = dict(model.named_modules()), []
    for name, layer in layers.items():
        for tensor in get_layer_tensors(layer).values():
            if hasattr(loader := getattr(tensor, "weight_loader", None), "__wrapped__"):
                loaders.append((tensor, loader))
                tensor.weight_loader = dry(name, loader, tensor.is_meta)
    try:
        loaded = model.load_weights(iter(tensors))
    except Exception as error:
        raise RefitError(f"vLLM cannot load the published tensors, and keeps its own: {error!r:.500}") from error
    finally:
        for tensor, loader in loaders:
            tensor.weight_loader = loader
    unpadded = (name for name in copied if not isinstance(layers[name], VocabParallelEmbedding))
    return loaded, [name for name in unpadded if 0 < copied[name] < get_layer_size(layers[name])]
