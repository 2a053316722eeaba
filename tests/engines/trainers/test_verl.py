"""The checkpoint engine, made by verl's registry and called as its manager and workers call it, in real processes."""

import asyncio
import datetime
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from blockmgr import ConfigError, RefitError
from tests.processes import _CONTEXT, Child
from tests.weights import assert_same, weights

_CONTEXT.set_forkserver_preload(["verl.checkpoint_engine", "pytest"])


def registry():
    from verl.checkpoint_engine import CheckpointEngineRegistry
    from verl.utils.import_utils import import_external_libs

    import_external_libs("blockmgr.integrations.verl")
    return CheckpointEngineRegistry


class Worker:
    def __init__(self, folder, world, rank, size, **options):
        dist.init_process_group("gloo", (folder / world).as_uri(), datetime.timedelta(seconds=120), size, rank)
        self.engine = registry().new("blockmgr", bucket_size=1 << 20, registry=str(folder / "job"), **options)

    def execute(self, method, **kwargs):
        return getattr(self.engine, method)(**kwargs)

    def send(self, seed):
        asyncio.run(self.engine.send_weights(iter(weights(seed).items()), global_steps=None))

    def receive(self, seed, stops=False):
        from verl.checkpoint_engine import CheckpointEngineWorker

        async def update_weights(pairs, global_steps, wire_format):
            assert wire_format == "named_tensors"
            got = {}
            async for name, tensor in pairs:
                if stops:
                    raise RefitError("the server is gone")
                got[name] = tensor
            assert_same(got, weights(seed))

        worker = SimpleNamespace(
            checkpoint_engine=self.engine, server_adapter=SimpleNamespace(update_weights=update_weights)
        )
        asyncio.run(CheckpointEngineWorker.update_weights(worker, global_steps=None))


def begin(actors, rollouts):
    metadata = [worker.execute("prepare") for worker in actors + rollouts]
    topology = registry().get("blockmgr").build_topology(len(actors), len(rollouts), metadata)
    for workers, columns in zip((actors, rollouts), topology, strict=True):
        for at, worker in enumerate(workers):
            worker.execute("init_process_group", **{key: values[at] for key, values in columns.items()})


def test_each_round_reaches_every_rollout_worker_as_they_come_and_go(tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    actors = [Child(Worker, tmp_path, "actors", rank, 2, is_master=not rank, env=env) for rank in range(2)]
    rollouts = [Child(Worker, tmp_path, "rollouts", rank, 2, env=env) for rank in range(2)]
    try:
        for seed, (present, stops) in enumerate(
            [(rollouts[:1], False), (rollouts, False), (rollouts[1:], True), (rollouts, False)]
        ):
            begin(actors, present)
            calls = [worker.start("receive", seed, stops) for worker in present]
            for call in [worker.start("send", seed) for worker in actors]:
                call.result()
            for call in calls:
                if stops:
                    with pytest.raises(RefitError, match="server is gone"):
                        call.result()
                else:
                    call.result()
            for worker in actors + present:
                worker.execute("finalize")
    finally:
        for worker in actors + rollouts:
            worker.kill()


def test_tensors_arrive_on_the_workers_accelerator(tmp_path, monkeypatch):
    """As from verl's own engines. The meta device stands for the GPU."""
    actor, rollout = (registry().new("blockmgr", bucket_size=1, registry=str(tmp_path)) for _ in range(2))
    monkeypatch.setattr("blockmgr.integrations.verl.get_device_name", lambda: "meta")
    monkeypatch.setattr("blockmgr.integrations.verl.get_torch_device", lambda: torch.cpu)

    async def devices():
        await actor.send_weights(iter(weights().items()))
        return {tensor.device.type async for _, tensor in rollout.receive_weights()}

    for engine in (actor, rollout):
        engine.init_process_group(model="m", version="1")
    found = asyncio.run(devices())
    rollout._receiver.close()
    actor._publisher.close()
    assert found == {"meta"}


@pytest.mark.parametrize(("options", "fault"), [({}, "registry"), ({"registri": "/x"}, "did you mean 'registry'")])
def test_wrong_options_are_named(options, fault):
    with pytest.raises(ConfigError, match=fault):
        registry().new("blockmgr", bucket_size=1, **options)
