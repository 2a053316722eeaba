import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import Digest
from blockmgr.errors import ConfigError, IntegrityError, PeerError
from blockmgr.transfer.backends.ucx import service_of
from tests.gpus import gpu, standin  # noqa: F401
from tests.oracle import digest_of
from tests.transfer.backends.ucx.conftest import started
from tests.transfer.backends.ucx.workers import peer_of, read_of


def noise(*shape):
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16)


def hexes(parts):
    return [Digest(*row).hex() for row in parts]


@st.composite
def boxes(draw):
    shape = [draw(st.integers(1, 9)), draw(st.integers(1, 9)), draw(st.sampled_from([1, 7, 64, 1000]))]
    cuts = tuple(slice(draw(st.integers(0, size)), None, draw(st.integers(1, 2))) for size in shape)
    return shape, cuts, draw(st.permutations(range(3)))


@given(st.lists(boxes(), min_size=1, max_size=4))
def test_any_boxes_arrive_with_their_digests(owner, reader, wanted):
    tensors = [noise(*shape) for shape, _, _ in wanted]
    views = [tensor[cuts].permute(order) for tensor, (_, cuts, order) in zip(tensors, wanted, strict=True)]
    frames = [torch.zeros([size + 1 for size in view.shape], dtype=torch.int16) for view in views]
    read = read_of(*((view, frame[1:, 1:, 1:]) for view, frame in zip(views, frames, strict=True)))
    export, peer = service_of(owner.peers).share_tensors(tensors), peer_of(reader, owner)
    digests = [digest_of(view) if view.numel() else Digest().hex() for view in views]
    assert hexes(peer.read(export.id, read).wait()) == digests
    for view, frame in zip(views, frames, strict=True):
        assert torch.equal(frame, torch.nn.functional.pad(view, (1, 0) * 3))
    export.revoke()


def test_large_tensors_are_checked_against_expect_and_stop_at_a_revoke(owner, reader):
    tensors = [noise(3000, 4096), noise(5, 5), noise(2000, 4096)]
    views = [tensors[0], tensors[1], tensors[2][:, 100:600]]
    targets = [torch.zeros(view.shape, dtype=torch.int16) for view in views]
    read = read_of(*zip(views, targets, strict=True))
    export, peer = service_of(owner.peers).share_tensors(tensors), peer_of(reader, owner)
    expect = peer.read(export.id, read).wait()
    for options in ({"expect": expect}, {}):
        for target in targets:
            target.zero_()
        assert len(peer.read(export.id, read, **options).wait()) == 3
        assert all(map(torch.equal, views, targets))
    tensors[0][2999, 17] ^= 1
    tensors[2][3, 100] ^= 1
    with pytest.raises(IntegrityError) as caught:
        peer.read(export.id, read, expect=expect).wait()
    assert caught.value.blocks == [0, 2]
    export.revoke()
    refused = peer.read(export.id, read, expect=expect)
    with pytest.raises(PeerError, match="revoked"):
        refused.wait()
    refused.wait_released(60)


@pytest.mark.parametrize("rows", [4, 4096], ids=["short", "long"])
def test_a_box_outside_the_export_is_refused(owner, reader, rows):
    tensor = noise(rows, 1024)
    export, peer = service_of(owner.peers).share_tensors([tensor[:-1]]), peer_of(reader, owner)
    target = torch.zeros_like(tensor)
    with pytest.raises(ConfigError, match="outside the shared tensors"):
        peer.read(export.id, read_of((tensor, target)), keep=target).wait()


def test_tensors_move_between_gpus_and_the_host(gpu):  # noqa: F811
    values = noise(300, 1000)
    with started("all") as engine:
        peer = peer_of(engine, engine)
        for src, device in ((gpu.tensor(values), None), (values, 0), (gpu.tensor(values), 0)):
            dst = torch.zeros_like(values) if device is None else gpu.tensor(torch.zeros_like(values))
            landed = peer.read(
                service_of(engine.peers).share_tensors([src]).id, read_of((src, dst)), device=device
            ).wait()
            assert torch.equal(dst.cpu(), values) and hexes(landed) == [digest_of(values)]
