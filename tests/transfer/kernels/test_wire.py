"""Streams, against an encoder written from docs/formats.md."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr.errors import FormatError
from blockmgr.transfer.kernels.wire import WireCopy
from blockmgr.transfer.plan import BOX, Mode, Plan
from tests.oracle import packed_block
from tests.transfer.kernels.test_packing import kernel  # noqa: F401
from tests.transfer.kernels.values import KINDS, values


def boxes_of(kinds_and_sizes):
    return [values(kind, (2, 1, size // 4 + 1)).view(torch.uint8).ravel()[:size] for kind, size in kinds_and_sizes]


def end_to_end(boxes, mode):
    rows, sizes = np.zeros(len(boxes), BOX), np.array([len(box) for box in boxes])
    rows["src"] = rows["dst"] = rows["pos"] = np.cumsum(sizes) - sizes
    rows["run"], rows["part"], rows["axes"]["count"] = sizes, range(len(boxes)), 1
    return Plan(rows, len(boxes), mode)


def stream_of(boxes):
    stream, sizes, skip = b"", [], 0
    for box in boxes:
        body = len(box) // 256 * 192 + len(box) % 256
        packed = packed_block(box[None])
        notes = packed[body + 4 :]
        if skip <= 0 and len(box) >= 1024 and len(notes) <= len(box) // 32:
            stream += packed[:body] + notes + bytes(-(body + len(notes)) % 64)
            sizes.append(len(notes))
        else:
            skip = 16 * len(box) if skip <= 0 and len(box) >= 1024 else skip - len(box)
            stream += box.numpy().tobytes()
            sizes.append(0)
    return stream, np.array(sizes, "<u4").tobytes()


@given(st.lists(st.tuples(st.sampled_from(KINDS), st.sampled_from([1, 999, 1024, 4099, 20480])), min_size=1))
def test_any_bytes_make_the_defined_stream_and_come_back_within_the_same_memory(kernel, wanted):  # noqa: F811
    boxes = boxes_of(wanted)
    memory = torch.cat(boxes)
    copy = WireCopy(kernel, end_to_end(boxes, Mode.COPY), base=memory.data_ptr())
    _, nbytes, notes = copy.encode(memory.data_ptr(), len(memory))
    assert (memory[:nbytes].numpy().tobytes(), notes) == stream_of(boxes)
    memory[-nbytes:] = memory[:nbytes].clone()
    copy.decode(memory.data_ptr() + len(memory) - nbytes, nbytes, notes)
    assert torch.equal(memory, torch.cat(boxes))


def test_sizes_that_do_not_fit_the_stream_are_refused(kernel):  # noqa: F811
    boxes = boxes_of([("normal", 4096)] * 2)
    (stream, notes), back = stream_of(boxes), torch.zeros(8192, dtype=torch.uint8)
    copy, address = (
        WireCopy(kernel, end_to_end(boxes, Mode.COPY), base=back.data_ptr()),
        np.frombuffer(stream).ctypes.data,
    )
    for nbytes, sizes in (
        (len(stream) - 1, notes),
        (len(stream), notes[:4]),
        (len(stream), bytes(8)),
        (8192, b"\xff" * 8),
    ):
        with pytest.raises(FormatError, match="do not fit"):
            copy.decode(address, nbytes, sizes)
    assert not back.any()
