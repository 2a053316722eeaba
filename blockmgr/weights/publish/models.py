"""The tensors of a trainer's model, whatever it is wrapped in, under the names that the bare model gives them."""

from __future__ import annotations

import re
import sys
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import Module

from blockmgr.errors import RefitError
from blockmgr.weights.publish import adapters
from blockmgr.weights.state import LocalTensor, StateDict, bare_state, read_state_dict, unwrapped

# A router compares these with scores that lie close together, so rounding one sends tokens to other experts.
_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")


def read_weights(weights: StateDict | Module, dtype: torch.dtype | None, *, adapter: bool) -> dict[str, LocalTensor]:
    """What this rank publishes. Tensors that must not be cast to `dtype` are marked."""
    exact: list[str] = list(_ROUTER_BIASES)
    if not isinstance(weights, Module):
        if adapter:
            raise RefitError("adapter=True needs the adapter's config; publish the PEFT model itself, not a state dict")
        entries = read_state_dict(weights)
    else:
        model, state = unwrapped(weights), _sharded_state(weights)
        entries = adapters.alone(model, state) if adapter else adapters.merged(model, state)
        for module in model.modules():
            exact += vars(module).get("_keep_in_fp32_modules_strict") or ()
            exact += (dtype == torch.float16 and vars(module).get("_keep_in_fp32_modules")) or ()
    # transformers looks for each of its patterns anywhere in a name.
    pattern = re.compile("|".join(each.replace("*", ".*") for each in set(exact)))
    return entries | {
        name: entry._replace(exact=True)
        for name, entry in entries.items()
        if entry.tensor.dtype == torch.float32 and pattern.search(name)
    }


def _sharded_state(model: Module) -> dict[str, Any]:
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise RefitError("DeepSpeed's ZeRO-3 keeps the parameters outside the model; publish a gathered state dict")
    with ExitStack() as stack:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp is not None and (kind := fsdp.FullyShardedDataParallel).fsdp_modules(model):
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", FutureWarning)  # Of calls that the user did not make.
            stack.enter_context(kind.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT))
        return bare_state(model)
