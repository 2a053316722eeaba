"""A refit of SGLang, through its custom weight loader."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from blockmgr.errors import BlockmgrError, RefitError
from blockmgr.registry.url import absolute
from blockmgr.runtime.handle import seconds
from blockmgr.weights import Receiver
from blockmgr.weights.discovery import checked_version
from blockmgr.weights.receive.conversions import as_checkpoint, saved_form, skeleton

_LOADER = "blockmgr.integrations.sglang.load_weights"
_BUSY = "it cannot empty its cache while requests or copies of pages are under way; let them end, or abort them"
_BUSY_SECONDS = 10.0  # For the copies that follow the last request.


def refit(
    engine: Any,
    registry: str | os.PathLike[str],
    *,
    model: str,
    version: int | str,
    staging: Literal["host", "in_place"] = "host",
    timeout: float = 600,
) -> None:
    """Make an SGLang `Engine` load `version` of `model`. After a RefitError it has its old weights,
    unless the error says otherwise.

    With "host" `staging` each rank holds the whole version during the refit. "in_place" holds a few tensors, but
    reads the version twice, and the engine stops if the trainer dies during the second read.
    """
    if _LOADER not in (engine.server_args.custom_weight_loader or ()):
        raise RefitError(f"the engine does not have our loader; make it with custom_weight_loader=[{_LOADER!r}]")
    if engine.server_args.speculative_algorithm:
        raise RefitError("SGLang would give these weights to its drafter too; start it without speculative decoding")
    request = [absolute(registry), model, checked_version(version), staging, seconds(timeout)]
    # A loader is given only named tensors. A name reaches every machine, and a tensor's memory would not.
    tensors = [(json.dumps(request), torch.empty(0))]
    _check(engine.begin_weight_update())
    try:
        deadline = time.monotonic() + min(seconds(timeout), _BUSY_SECONDS)
        while _BUSY in (reply := engine.update_weights_from_tensor(tensors, load_format=_LOADER))[1]:
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        _check(reply)
    finally:
        ended = engine.end_weight_update()
    if not ended[0]:
        raise RefitError(f"SGLang has the new weights, but could not finish loading them; restart it: {ended[1]}")


def flush_first(update: Callable[[Any, Any], Any], handlers: Any, request: Any) -> Any:
    """Around the scheduler's handler, which would flush after the weights are written, and fail there if it is busy.

    Nothing is computed between this flush and the update.
    """
    from sglang.srt.distributed import communication_op
    from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqOutput

    if request.load_format == _LOADER:
        flushed = handlers.flush_cache(empty_cache=request.torch_empty_cache)
        if hasattr(communication_op, "control_request_all_gather_object"):
            ranks = communication_op.control_request_all_gather_object(flushed)
        else:  # SGLang 0.5
            ranks = [None] * torch.distributed.get_world_size(handlers.tp_cpu_group)
            torch.distributed.all_gather_object(ranks, flushed, handlers.tp_cpu_group)
        if not all(ranks):
            return UpdateWeightsFromTensorReqOutput(success=False, message=_BUSY)
        request.flush_cache = False
    return update(handlers, request)


def load_weights(model: Any, named_tensors: Sequence[tuple[str, Tensor]]) -> None:
    """The function to name in SGLang's `custom_weight_loader`. SGLang calls it on each rank, for `refit`."""
    try:
        ((request, _),) = named_tensors
        registry, name, version, staging, timeout = json.loads(request)
    except (ValueError, TypeError):
        raise RefitError("this loader takes no tensors; call blockmgr.integrations.sglang.refit") from None
    if getattr(model, "quant_config", None) is not None:
        raise RefitError("a quantised SGLang engine cannot be refitted; restart it on the new weights")
    if (reference := skeleton(model.config.to_dict())) is None:
        raise RefitError(f"transformers has no {model.config.model_type!r} to check the weights by; restart the engine")
    has_written = False

    def load(tensors: Iterable[tuple[str, Tensor]]) -> None:
        nonlocal has_written
        shapes = _checked_shapes(reference, tensors)
        has_written = True
        model.load_weights(as_checkpoint(reference, shapes, tensors))

    try:
        with Receiver(registry, model=name, loader=load, staging=staging, timeout=timeout) as receiver:
            receiver.update(version=version)
    except BlockmgrError as error:
        if has_written:  # SGLang stops at any error that is not ours, and so serves nothing from these weights.
            raise RuntimeError(f"the weights are half written: {error}") from error
        raise


def _checked_shapes(reference: Any, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, tuple[int, ...]]:
    """SGLang's loaders pass over unknown, missing and oversized tensors, so compare with transformers' own model."""
    held = {name: tuple(tensor.shape) for name, tensor in reference.state_dict().items()}
    tied = dict(reference.all_tied_weights_keys)
    shapes, kept = {}, {}
    for name, tensor in tensors:
        if tensor.itemsize == 1 and tensor.dtype != torch.bool:
            raise RefitError(f"{name!r} is {tensor.dtype}; publish unquantised weights")
        shapes[name] = tuple(tensor.shape)
        if name in tied or name in tied.values():
            kept[name] = tensor
    for name, original in tied.items():
        if name in kept and original in kept and not torch.equal(kept[name], kept[original]):
            raise RefitError(f"the engine ties {name!r} to {original!r}, but they were published with different values")
    saved = {name: tuple(tensor.shape) for name, tensor in saved_form(reference, held).items()}
    wanted = min(held, saved, key=lambda form: len(form.keys() ^ shapes.keys()))
    for name in sorted(wanted.keys() | shapes.keys()):
        if shapes.get(name) != wanted.get(name) and (name in shapes or name not in tied):
            found, needed = shapes.get(name, "nothing"), wanted.get(name, "nothing")
            raise RefitError(f"as {name!r}, {found} was published and the engine has {needed}; publish the same model")
    return shapes


def _check(reply: Sequence[Any]) -> None:
    if not reply[0]:
        raise RefitError(f"SGLang refused the weights: {reply[1]}")
