"""Over TCP, pieces go in 12 bits a value if they pack, whatever is at either end."""

import dataclasses
import itertools

import pytest
import torch

from blockmgr import Digest, PhysicalLayout
from blockmgr.errors import FormatError, IntegrityError
from blockmgr.transfer.backends.ucx import packing, service_of
from blockmgr.transfer.backends.ucx.transport.registration import DescriptorLists
from blockmgr.transfer.testing.strategies import LayoutSpec
from tests.gpus import gpu, standin  # noqa: F401
from tests.oracle import contents, digest_of
from tests.transfer.backends.ucx.conftest import started
from tests.transfer.backends.ucx.test_blocks import SMALL, ends, shard
from tests.transfer.backends.ucx.workers import blocks_of, peer_of, read_of
from tests.transfer.kernels.test_packing import filled
from tests.transfer.kernels.values import KINDS, values

pytestmark = pytest.mark.parametrize("transport", ["tcp"], indirect=True)
ORDER = "outer block page head dim"


@pytest.fixture
def sent(monkeypatch):
    """Returns the bytes that NIXL was asked to move since the last call."""

    def counted(self, runs, *ends, lists=DescriptorLists.of):
        sizes.append(runs.nbytes)
        return lists(self, runs, *ends)

    sizes = []
    monkeypatch.setattr(DescriptorLists, "of", counted)
    return lambda: sum(sizes.pop() for _ in sizes[:])


@pytest.mark.parametrize("kind", KINDS)
def test_every_bit_pattern_arrives_and_only_noise_goes_whole(owner, reader, sent, kind):
    src, config = filled(SMALL, ORDER, kind), shard(SMALL, 1, 2)
    for remote in ("src", "dst", "src dst"):
        dst = blocks_of(config, order="block layer outer head page dim")
        one, other = ends(owner, reader, src, dst, remote)
        result = reader.copy(one, [3, 0], other, [1, 2], layers=range(1, 4)).wait()
        assert result.verified and torch.equal(contents(dst)[1:3, 1:], contents(src)[[3, 0], 1:, :, :, 4:])
        assert list(result.digests) == list(owner.copy(src, [3, 0], dst, [1, 2], layers=range(1, 4)).wait().digests)
        share = sent() / result.nbytes / len(remote.split())
        assert share == 1 if kind in ("random bits", "every pattern") else share < 0.77


def test_pages_of_plain_bytes_pack_too(owner, reader, sent):
    config = dataclasses.replace(SMALL, dtype=torch.uint8, inner_dim=2048)
    pages = [values("normal", (2, 4, 16, 8, 128), layer).view(torch.uint8) for layer in config.layers]
    src, dst = PhysicalLayout.builder(config).layer_separate(ORDER).wrap(pages).build(), blocks_of(config)
    result = reader.copy(reader.attach(owner.export(src)), range(4), dst, range(4)).wait()
    assert sent() < 0.76 * result.nbytes and torch.equal(contents(dst), contents(src))


def test_gpus_and_disks_compress_within_the_window(gpu, transport, sent, tmp_path_factory):  # noqa: F811
    truth = filled(SMALL, ORDER, "normal")
    truth.view(3)[2].copy_(values("random bits", truth.view(3)[2].shape))
    with started(transport) as engine:
        pairs = ("device", "system"), ("system", "device"), ("disk", "device"), ("device", "disk")
        for storages, remote in itertools.product(pairs, ("src", "dst")):
            src, dst = (LayoutSpec(SMALL, ORDER, kind).build(tmp_path_factory.mktemp(kind)) for kind in storages)
            engine.copy(truth, range(4), src, range(4)).wait()
            one, other = ends(engine, engine, src, dst, remote)
            result = engine.copy(one, range(4), other, range(4)).wait()
            assert result.verified and sent() < 0.85 * result.nbytes
            engine.copy(dst, range(4), back := blocks_of(SMALL), range(4)).wait()
            assert torch.equal(contents(back), contents(truth))


def test_slices_of_weights_pack_on_the_host_and_on_gpus(gpu, transport, sent):  # noqa: F811
    weight = values("normal", (4, 300, 1000))[0]
    cuts = [(slice(0, 1), slice(0, 7)), (slice(None), slice(13, 700)), (slice(100, 300), slice(None))]
    with started(transport) as engine:
        for on_gpu, device in itertools.product((False, True), (None, 0)):
            src = gpu.tensor(weight) if on_gpu else weight
            targets = [torch.zeros_like(weight[cut]) for cut in cuts]
            targets = targets if device is None else list(map(gpu.tensor, targets))
            read = read_of(*((src[cut], target) for cut, target in zip(cuts, targets, strict=True)))
            export = service_of(engine.peers).share_tensors([src])
            landed = peer_of(engine, engine).read(export.id, read, device=device).wait()
            assert sent() < 0.76 * read.nbytes
            for cut, target, parts in zip(cuts, targets, landed, strict=True):
                assert torch.equal(target.cpu(), weight[cut]) and Digest(*parts).hex() == digest_of(weight[cut])


@pytest.mark.parametrize("remote", ["src", "dst"])
@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (lambda claim: {"notes": claim.notes[:-4]}, FormatError),
        (lambda claim: {"notes": b"\xff" * len(claim.notes)}, FormatError),
        (lambda claim: {"saved": claim.saved + 64}, FormatError),
        (lambda claim: {"notes": claim.notes[:-4] + (1).to_bytes(4, "little")}, IntegrityError),
    ],
)
def test_wrong_sizes_from_a_peer_are_errors(owner, reader, monkeypatch, remote, damage, error):
    def pack_and_damage(*args, pack=packing.pack):
        return (claim := pack(*args))._replace(**damage(claim))

    monkeypatch.setattr(packing, "pack", pack_and_damage)
    one, other = ends(owner, reader, filled(SMALL, ORDER, "normal"), blocks_of(SMALL), remote)
    with pytest.raises(error):
        reader.copy(one, [0, 1], other, [0, 1]).wait()
