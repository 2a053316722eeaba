"""What a worker's weights are now, in a form that shows any later change."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from vllm.model_executor.offloader import get_offloader

from blockmgr.errors import BlockmgrError
from blockmgr.weights.fingerprint import tensors_name


def weights_snapshot(worker: Any) -> object:
    """Equal to an earlier one only if the model's and the drafter's weights are. It digests them where they lie."""
    held, packed = [], []
    for model in (worker.get_model(), worker.get_draft_model()):
        for module in model.modules() if model is not None else ():
            # Buffers that no checkpoint holds, such as rotary tables, are derived. Some are cast at their first use.
            own = {**module._parameters, **module._buffers}
            held += [(name, own[name]) for name in sorted(own.keys() - module._non_persistent_buffers_set)]
            packed += _packed_weights(module)
    # With --offload-group-size, a parameter is a buffer that several layers take turns in.
    for layer in getattr(get_offloader(), "module_offloaders", ()):
        held += [(name, offloaded._cpu_storage) for name, offloaded in layer._param_offloaders.items()]
    try:
        return tensors_name((name, part) for name, tensor in held for part in _plain_parts(tensor)), packed
    except BlockmgrError:  # They are half loaded, or cannot be read. Then they count as changed at each check.
        return object()


def _plain_parts(tensor: Any) -> Iterator[Tensor]:
    """TorchAO's tensors and vLLM's shared parameters keep their bytes in other tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(tensor, name))
    elif tensor is not None:
        yield from tensor.partitions.values() if hasattr(tensor, "partitions") else [tensor]


def _packed_weights(module: Any) -> list[object]:
    """A CPU's linear kernels keep the only copy of a weight where it cannot be read. A load makes a new kernel."""
    kernels = [getattr(getattr(module, owner, None), "kernel", None) for owner in ("scheme", "quant_method")]
    holders = [getattr(module, "cpu_linear", None), *(getattr(kernel, "dnnl_handler", None) for kernel in kernels)]
    return [weakref.ref(holder) for holder in holders if holder is not None]
