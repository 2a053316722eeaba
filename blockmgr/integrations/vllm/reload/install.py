"""The real load, after a dry run has shown which layers it writes, and when."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader import weight_utils
from vllm.utils.torch_utils import set_default_torch_dtype

from blockmgr.integrations.vllm.reload.layers import Weight, model_layers
from blockmgr.integrations.vllm.reload.trace import Span


def install(
    model: Any,
    published: Iterable[tuple[str, Tensor]],
    model_config: Any,
    device: torch.device,
    spans: Mapping[str, Span],
) -> None:
    """Load and process each layer in `spans`. A layer needs extra memory only within its span, and only if its kernel
    has another layout than its checkpoint."""
    tensors: dict[Weight, Tensor] = {}
    unfilled: set[Weight] = set()

    def in_place(weight: Weight) -> Tensor | None:
        served = weight.in_place()
        return served if served is not None and served.device.type == device.type else None

    def data_of(weight: Weight) -> Tensor:
        unfilled.add(weight)
        if (served := in_place(weight)) is not None:
            return served.data
        return torch.zeros((), dtype=weight.template.dtype, device=device).expand(weight.template.shape)

    def advance(asked: float) -> None:
        while starting and spans[starting[0].name].first <= asked:
            for weight in unfilled.intersection(starting.popleft().weights.values()):
                unfilled.remove(weight)
                if in_place(weight) is None:
                    tensors[weight].data = weight.initialize(weight.allocate(device))
                elif weight.required:
                    weight.initialize(tensors[weight].data)
        while ending and spans[ending[0].name].last < asked:
            ending.popleft().process(device)

    def stream() -> Iterator[tuple[str, Tensor]]:
        asked = 0
        for asked, pair in enumerate(published, 1):
            advance(asked)
            yield pair
        advance(asked + 1)

    with model_layers(model) as layers, set_default_torch_dtype(model_config.dtype), torch.no_grad():
        written = [layer for layer in layers if layer.name in spans]
        for layer in written:
            layer.open(data_of, tensors)
        starting = deque(sorted(written, key=lambda layer: spans[layer.name].first))
        ending = deque(sorted(written, key=lambda layer: spans[layer.name].last))
        advance(0)
        model.load_weights(rest := stream())
        deque(rest, maxlen=0)
        advance(float("inf"))
        _derive(model, model_config.dtype)


def _derive(model: Any, dtype: torch.dtype) -> None:
    """What modules compute from each other's weights at the end of a load, such as MLA's absorbed projections."""
    if hasattr(weight_utils, "finalize_model_weights"):
        weight_utils.finalize_model_weights(model)
        return
    for module in model.modules():  # vLLM 0.32
        if is_deferred_attention_layer(module):
            module.process_weights_after_loading(dtype)
    if hasattr(model, "process_weights_after_loading"):
        model.process_weights_after_loading()
