import importlib.util
import itertools

import pytest
import torch
from safetensors.torch import save_file

from blockmgr import IntegrityError, Publisher, Receiver, TransferEngine
from blockmgr.transfer.testing.sleep import CudaSleep
from blockmgr.weights import LocalShard, Source
from tests.gpus import gpu, standin  # noqa: F401
from tests.weights import assert_same, blank, weights

STAGINGS = ["in_place", "device", "host"]
PAYLOAD = "delta" if importlib.util.find_spec("zstandard") else "full"  # gpu-check installs nothing.


def on(gpus, tensors):
    """All but one, since a state dict can mix devices."""
    return {name: t if name == "steps" else gpus.tensor(t) for name, t in tensors.items()}


def back(tensors):
    return {name: getattr(tensor, "tensor", tensor).cpu() for name, tensor in tensors.items()}


def test_gpu_weights_are_refitted_through_every_staging(gpu, tmp_path):  # noqa: F811
    def cut(tensors):
        return {**tensors, "embed": tensors["embed"][:, 4:], "proj": tensors["proj"].T, "norm": tensors["norm"].float()}

    with TransferEngine() as ours, TransferEngine() as theirs:
        for sending, buffer in itertools.product(STAGINGS, STAGINGS):
            tensors, live = on(gpu, weights()), on(gpu, blank(cut(weights())))
            live["embed"] = LocalShard(live["embed"], (0, 4), (50, 16))
            options = {"tensors": live, "mapping": {"proj": Source("proj").transpose()}, "staging": buffer}
            with (
                Publisher(tmp_path, model="m", staging=sending, payload=PAYLOAD, engine=ours) as publisher,
                Receiver(tmp_path, model="m", engine=theirs, **options) as receiver,
            ):
                for version in range(2):
                    tensors["embed"][version, 5] += 1
                    shard = publisher.publish(tensors, version=version).table.tensors[0].shards[0]
                    origin = receiver.update().origin
                    assert_same(back(live), cut(back(tensors)))
                assert shard.device_id == (-1 if sending == "host" else 0)
                assert origin == ("trainer" if buffer == "in_place" or PAYLOAD == "full" else "delta")
                save_file(weights(3), tmp_path / "model.safetensors")
                receiver.load(tmp_path)
                assert_same(back(live), cut(weights(3)))
                live["proj"][0, 0] += 1
                with pytest.raises(IntegrityError, match="'proj'"):
                    receiver.verify()


@pytest.mark.parametrize(("staging", "dtype"), [("in_place", None), ("host", None), ("device", torch.bfloat16)])
def test_publish_and_commit_wait_for_queued_work(gpu, tmp_path, staging, dtype):  # noqa: F811
    trained, live, read = (gpu.tensor(torch.zeros(64, 64, dtype=each)) for each in (None, dtype, dtype))
    with (
        Publisher(tmp_path, model="m", staging=staging, dtype=dtype) as publisher,
        Receiver(tmp_path, model="m", tensors={"w": live}) as receiver,
    ):
        publisher.bind({"w": trained})
        CudaSleep().launch(0.2)
        gpu.enqueue(None, lambda: trained.fill_(1))
        publisher.publish({"w": trained}, version=1)
        receiver.prepare()
        CudaSleep().launch(0.2)
        gpu.enqueue(None, lambda: read.copy_(live))
        receiver.commit()
    assert (live.cpu() == 1).all()
    assert (read.cpu() == 0).all()
