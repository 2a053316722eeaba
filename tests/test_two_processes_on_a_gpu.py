"""KV and weights between two processes that share one GPU."""

import threading

import pytest
import torch

from blockmgr import BlockManager, LayoutConfig, PhysicalLayout, Publisher, Receiver, TransferEngine
from blockmgr.layouts.device import synchronize
from blockmgr.transfer.testing import CudaSleep
from tests.gpus import gpu, gpus_of_a_child, standin  # noqa: F401
from tests.processes import Child

pytest.importorskip("nixl")

DIM = 4096 if torch.version.cuda else 64  # On a GPU a layer is 2 MiB, the driver's own unit.
CONFIG = LayoutConfig(4, 3, 2, 16, 2 * DIM, torch.bfloat16, 2)
TOKENS, IDS = list(range(64)), [0, 1, 2, 3]


def values(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(3, 4, 2, 16, 2, DIM, generator=generator).bfloat16()


def layers(gpus, seed, touching):
    return gpus.neighbours(values(seed)) if touching else [gpus.tensor(layer) for layer in values(seed)]


def layout(tensors):
    return PhysicalLayout.builder(CONFIG).layer_separate().wrap(tensors).build()


def manager(tensors, directory):
    return BlockManager(layout(tensors), model="m", weight_version="1", host_bytes="16MiB", registry=directory.as_uri())


def named(tensors):
    return {f"layer{number}": tensor for number, tensor in enumerate(tensors)}


def equal(tensors, wanted):
    return torch.equal(torch.stack([tensor.cpu() for tensor in tensors]), wanted)


class Other:
    def __init__(self, touching=False):
        self.gpus = gpus_of_a_child()
        self.tensors, self.idle = layers(self.gpus, 1, touching), threading.Event()

    def export(self):
        self.opened = TransferEngine()
        self.kv = layout(self.tensors)
        return self.opened.export(self.kv)

    def store(self, directory):
        self.opened = manager(self.tensors, directory)
        return self.opened.store(self.opened.keys(TOKENS), IDS).wait()

    def start_publishing(self, directory, staging):
        self.opened = Publisher(directory, model="m", staging=staging)

    def publish(self, version):
        for tensor, trained in zip(self.tensors, values(version), strict=True):
            tensor.copy_(trained)
        self.opened.publish(named(self.tensors), version=version)

    def train(self):
        CudaSleep().launch(100)
        threading.Thread(target=lambda: (synchronize(0), self.idle.set()), daemon=True).start()

    def still_trains(self):
        return not self.idle.is_set()

    def close(self):
        self.opened.close()


@pytest.mark.parametrize("touching", [False, True], ids=["apart", "touching"])
def test_blocks_are_read_from_another_processs_gpu_memory(gpu, touching):  # noqa: F811
    tensors = layers(gpu, 2, touching)
    with Child(Other, touching) as other, TransferEngine() as engine:
        result = engine.copy(engine.attach(other.export()), IDS[::-1], layout(tensors), IDS).wait()
    print(f"route between two processes: {result.route}")
    assert result.verified
    assert equal(tensors, values(1).flip(1))


def test_a_cache_loads_what_another_process_stored(gpu, tmp_path):  # noqa: F811
    tensors = layers(gpu, 2, False)
    with Child(Other) as other, manager(tensors, tmp_path) as cache:
        assert other.store(tmp_path) == cache.load(cache.keys(TOKENS), IDS).wait() == 4
    assert equal(tensors, values(1))


@pytest.mark.parametrize(("staging", "touching"), [("device", False), ("in_place", True)])
def test_a_trainer_whose_stream_is_busy_serves_a_refit(gpu, tmp_path, staging, touching):  # noqa: F811
    tensors = layers(gpu, 0, touching)
    with (
        Child(Other, touching) as trainer,
        Receiver(tmp_path, model="m", tensors=named(tensors), staging="device") as receiver,
    ):
        trainer.start_publishing(tmp_path, staging)
        trainer.publish(1)
        receiver.update()
        assert equal(tensors, values(1))
        trainer.publish(2)
        trainer.train()
        receiver.update(timeout=30)
        assert trainer.still_trains()
        assert equal(tensors, values(2))
        trainer.kill()
