"""The digest of any tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from blockmgr.errors import LayoutError
from blockmgr.layouts.config import MAX_BYTES
from blockmgr.layouts.device import device_of
from blockmgr.layouts.order import check_dense
from blockmgr.runtime.entry import entry_point
from blockmgr.transfer.digests import Digest
from blockmgr.transfer.kernels.host import HostKernel
from blockmgr.transfer.plan import Mode, Moves, logical_strides, plan_tensors


@entry_point
def digest(tensor: Tensor, *, offset: Sequence[int] | None = None, full_shape: Sequence[int] | None = None) -> Digest:
    """The digest of the tensor's bytes in logical order, whatever its strides or device.

    With `offset` and `full_shape`, the tensor is that box of a larger one whose other elements count as zero.
    """
    check_dense(tensor, "the tensor")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    device, size = device_of(tensor), tensor.element_size()
    origin = (0,) * tensor.dim() if offset is None else offset
    whole, start, _ = checked_slice(tensor.shape if full_shape is None else full_shape, origin, tensor.shape)
    positions = logical_strides(whole, size)
    strides = [stride * size for stride in tensor.stride()]
    first = sum(map(operator.mul, start, positions))
    fields = (tensor.shape, size, tensor.data_ptr(), strides, tensor.data_ptr(), strides, first, positions)
    plan = plan_tensors(Moves(*(np.array([field], np.int64) for field in fields)), Mode.DIGEST)
    if device is None:
        parts = HostKernel().run(plan)
    else:
        from blockmgr.transfer.backends.cuda import run_now

        parts = run_now(plan, device)
    return Digest(*plan.totals(parts)[0])


def checked_slice(full_shape: Sequence[int], offset: Sequence[int], size: Sequence[int]) -> list[tuple[int, ...]]:
    """The three as tuples, or LayoutError if they are not a slice of a tensor."""
    try:
        whole, start, shape = (tuple(map(operator.index, each)) for each in (full_shape, offset, size))
    except TypeError:
        raise LayoutError(
            f"shape {size!r}, offset {offset!r} and full_shape {full_shape!r} must be lists of whole numbers"
        ) from None
    if not len(shape) == len(start) == len(whole):
        raise LayoutError(f"rank mismatch: shape {shape}, offset {start} and full_shape {whole} need the same length")
    if any(not 0 <= at <= at + count <= limit for at, count, limit in zip(start, shape, whole, strict=True)):
        raise LayoutError(f"a box of shape {shape} at offset {start} does not fit in full_shape {whole}")
    if math.prod(whole) > MAX_BYTES:
        raise LayoutError(f"full_shape {whole} has more than {MAX_BYTES} elements")
    return [whole, start, shape]
