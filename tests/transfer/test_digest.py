import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import ConfigError, Digest, LayoutError, digest
from blockmgr.transfer.kernels.host import KERNELS
from blockmgr.transfer.testing.strategies import DTYPES
from tests.oracle import as_bytes, digest_of


def noise(*shape, dtype=torch.bfloat16, seed=0):
    size = (*shape, dtype.itemsize)
    raw = torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return raw.view(dtype).squeeze(-1)


@st.composite
def views(draw):
    """Tensors of rank 0 to 7, sliced, stepped and permuted."""
    rank = draw(st.integers(0, 7))
    shape = draw(
        st.lists(st.integers(0 if rank < 3 else 1, [1, 9000, 200, 30, 9, 5, 4, 3][rank]), min_size=rank, max_size=rank)
    )
    tensor = noise(*shape, dtype=draw(st.sampled_from(DTYPES)))
    cuts = tuple(slice(draw(st.integers(0, size // 2)), None, draw(st.integers(1, 2))) for size in shape)
    return tensor[cuts].permute(draw(st.permutations(range(rank))))


@pytest.fixture(params=KERNELS)
def every_kernel(request, monkeypatch):
    monkeypatch.setenv("BLOCKMGR_HOST_KERNEL", request.param)


@given(views())
def test_any_view_digests_like_the_definition_says_of_its_copy(every_kernel, view):
    assert digest(view).hex() == digest_of(view)


@pytest.mark.parametrize("offset", [17, 1409])
def test_bf16_views_at_odd_offsets_digest_like_their_copies(every_kernel, offset):
    view = noise(20_000)[offset:]
    assert digest(view) == digest(view.clone())
    assert digest(view).hex() == digest_of(view)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.complex128])
def test_a_transpose_with_long_columns_digests_like_its_copy(every_kernel, dtype):
    view = noise(9000, 3, dtype=dtype).T
    assert digest(view).hex() == digest_of(view)


def test_tensors_that_are_cut_for_threads_digest_whole():
    tensor = noise(3, 1100, 1001)
    for view in (tensor, tensor.transpose(1, 2), tensor[:, 1:, :-3], tensor[0, 0].expand(700, -1)):
        assert digest(view).hex() == digest_of(view)


@given(views(), st.data())
def test_the_digests_of_any_partition_add_up_to_the_whole(view, data):
    edges = [[0, data.draw(st.integers(0, size)), size] for size in view.shape[:3]]
    total = []
    for box in itertools.product(*(itertools.pairwise(cuts) for cuts in edges)):
        offset = [start for start, _ in box] + [0] * (view.dim() - len(box))
        total.append(digest(view[tuple(slice(*span) for span in box)], offset=offset, full_shape=view.shape))
    assert sum(total) == digest(view)


def test_the_algorithm_is_pinned():
    assert digest(torch.arange(5000, dtype=torch.int16)).hex() == "8f7e45f69daedaf4ae3435e365ebcecc"


def test_each_bit_of_a_ragged_tail_and_of_the_first_words_changes_it():
    tensor = noise(4096 + 67, dtype=torch.uint8)
    seen = {digest(tensor)}
    for at, bit in itertools.product([*range(8), *range(4090, 4163)], range(8)):
        changed = tensor.clone()
        changed[at] ^= 1 << bit
        seen.add(digest(changed))
    assert len(seen) == 1 + 81 * 8


def test_every_swap_of_two_rows_changes_it():
    rows = noise(40, 2048)
    seen = {digest(rows)}
    for one, other in itertools.combinations(range(40), 2):
        order = list(range(40))
        order[one], order[other] = other, one
        seen.add(digest(rows[order]))
    assert len(seen) == 1 + 40 * 39 // 2


def test_the_same_bit_flipped_in_every_page_changes_both_lanes():
    for seed in range(400):
        pages = noise(8, 2048, seed=seed)
        before = digest(pages)
        as_bytes(pages)[:, seed, 1] ^= 0x80
        assert all(old != new for old, new in zip(before._lanes, digest(pages)._lanes, strict=True))


def test_lazy_conjugates_and_parameters_digest_by_value():
    tensor = torch.randn(9, dtype=torch.complex64)
    assert digest(tensor.conj()).hex() == digest_of(tensor.conj().resolve_conj())
    assert digest(torch.nn.Parameter(tensor)) == digest(tensor)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"offset": (0,), "full_shape": (4, 4)}, "rank mismatch"),
        ({"offset": (3, 0), "full_shape": (4, 4)}, "does not fit"),
        ({"offset": (-1, 0), "full_shape": (4, 4)}, "does not fit"),
        ({"offset": (1, 0)}, "does not fit"),
        ({"offset": (0.5, 0)}, "whole numbers"),
        ({"full_shape": (2**40, 2**40)}, "more than"),
    ],
)
def test_a_box_outside_its_tensor_is_refused(place, message):
    with pytest.raises(LayoutError, match=message):
        digest(torch.ones(2, 4), **place)


@pytest.mark.parametrize("value", [[1.0], torch.ones(2, device="meta"), torch.eye(2).to_sparse()])
def test_only_tensors_with_dense_memory_have_a_digest(value):
    with pytest.raises(LayoutError):
        digest(value)


def test_a_digest_survives_text():
    value = digest(noise(100))
    assert Digest.fromhex(value.hex()) == Digest.fromhex(value.hex().upper()) == value
    for text in ("", "0x" + "1" * 30, "1" * 15 + "_" + "1" * 16, None):
        with pytest.raises(ConfigError):
            Digest.fromhex(text)


def test_an_unknown_kernel_names_those_that_run(monkeypatch):
    monkeypatch.setenv("BLOCKMGR_HOST_KERNEL", "sse9")
    with pytest.raises(ConfigError, match="portable"):
        digest(torch.ones(1))


def test_a_tensor_that_reaches_past_its_storage_is_refused():
    tensor = torch.ones(1 << 20)
    tensor.untyped_storage().resize_(16)
    with pytest.raises(LayoutError, match="past its storage"):
        digest(tensor)
