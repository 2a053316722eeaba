"""What a worker's weights are now, in a form that shows any later change."""

from __future__ import annotations

import weakref
from typing import Any

from blockmgr.errors import BlockmgrError
from blockmgr.weights.fingerprint import tensors_name


def weights_snapshot(model: Any) -> object:
    """Equal to an earlier one only if the weights are. It digests them where they lie."""
    tensors, packed = [], []
    for prefix, module in model.named_modules():
        # Buffers that no checkpoint holds, such as rotary tables, are derived, and some are cast at their first use.
        held = {**module._parameters, **module._buffers}
        for name in sorted(held.keys() - module._non_persistent_buffers_set):
            if held[name] is not None:
                tensors.append((f"{prefix}.{name}", held[name]))
        packed += _packed_weights(module)
    try:
        return tensors_name(tensors), packed
    except BlockmgrError:  # They are half loaded, or cannot be read. Then they count as changed at each check.
        return object()


def _packed_weights(module: Any) -> list[object]:
    """A CPU's linear kernels keep the only copy of a weight where it cannot be read. A load makes a new kernel."""
    kernels = [getattr(getattr(module, owner, None), "kernel", None) for owner in ("scheme", "quant_method")]
    holders = [getattr(module, "cpu_linear", None), *(getattr(kernel, "dnnl_handler", None) for kernel in kernels)]
    return [weakref.ref(holder) for holder in holders if holder is not None]
