"""Real models under FSDP2 and tensor parallelism, in five processes that share one gloo world."""

import datetime
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from blockmgr import ConfigError, Publisher, Receiver, RefitError, TransferEngine, TransferTimeoutError
from blockmgr.weights import Source
from tests.processes import Child
from tests.weights import assert_same, blank, weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def serving_layout(names):
    """As engines lay a Llama out: each own name, with the names that it is made of and the axis that ranks cut."""
    for name in names:
        kind = name.split(".")[-2]
        if fused := [own for own, pieces in FUSED.items() if kind == pieces[0]]:
            yield name.replace(kind, fused[0]), [name.replace(kind, piece) for piece in FUSED[fused[0]]], 0
        elif not any(kind in pieces for pieces in FUSED.values()):
            yield name, [name], None if "norm" in kind else int(kind in ("o_proj", "down_proj"))


def served(full, rank, size):
    return {
        own: torch.cat([full[name] if axis is None else full[name].chunk(size, axis)[rank] for name in names])
        for own, names, axis in serving_layout(full)
    }


class Rank:
    def __init__(self, rank, folder):
        dist.init_process_group("gloo", (folder / "store").as_uri(), datetime.timedelta(seconds=120), 5, rank)
        self.rank, self.url, self.engine = rank, folder / "registry", TransferEngine()
        self.open = ExitStack()

    def mesh(self, ranks, names=None):
        from torch.distributed.device_mesh import DeviceMesh

        mesh = DeviceMesh("cpu", ranks, mesh_dim_names=names)
        return mesh if mesh.get_coordinate() is not None else None

    def start_trainer(self, ranks, names, source, **options):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        self.publisher = None
        if (mesh := self.mesh(ranks, names)) is None:
            return None
        if source is None:
            from tests.tiny_models import tiny_model

            self.model = tiny_model(vocab_size=101, intermediate_size=52, hidden_size=36, head_dim=8)
        else:
            import transformers

            self.model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
        for layer in self.model.model.layers:
            if "tp" in names:
                plan = {f"self_attn.{kind}_proj": ColwiseParallel() for kind in "qkv"}
                plan |= {f"mlp.{kind}_proj": ColwiseParallel() for kind in ("gate", "up")}
                plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
                parallelize_module(layer, mesh["tp"], plan)
        if data_parallel := tuple(name for name in names if name != "tp"):
            fully_shard(self.model, mesh=mesh[data_parallel])
        self.publisher = self.open.enter_context(Publisher(self.url, model="m", engine=self.engine, **options))
        return self.publisher.bind(self.model.state_dict())

    def step(self):
        if self.publisher is not None:
            if self.model.dtype == torch.bfloat16:  # Few CPUs have its arithmetic, so skip the backward pass.
                for parameter in self.model.parameters():
                    parameter.grad = parameter.detach()
            else:
                tokens = torch.arange(3, 11)[None]
                self.model(tokens, labels=tokens).loss.backward()
            torch.optim.SGD(self.model.parameters(), lr=0.1, foreach=False).step()
            self.model.zero_grad()

    def publish(self, version, path):
        """Also saves what torch itself gathers, to compare with."""
        from torch.distributed.tensor.debug import CommDebugMode

        if self.publisher is not None:
            state = self.model.state_dict()
            with CommDebugMode() as traffic:
                manifest = self.publisher.publish(state, version=version).manifest
            assert traffic.get_total_counts() == 0
            full = {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in state.items()}
            if self.rank == 0:
                save_file({name: tensor.contiguous().clone() for name, tensor in full.items()}, path)
            return manifest.nbytes
        return 0

    def start_server(self, ranks, path, dtype=None):
        group, self.receiver = dist.new_group(ranks), None
        if self.rank in ranks:
            self.place, self.dtype, full = (ranks.index(self.rank), len(ranks)), dtype, load_file(path)
            self.live = {name: torch.zeros_like(t, dtype=dtype) for name, t in served(full, *self.place).items()}
            if torch.equal(full["lm_head.weight"], full["model.embed_tokens.weight"]):
                self.live["lm_head.weight"] = self.live["model.embed_tokens.weight"]
            mapping = {
                own: Source.cat(name if axis is None else Source(name).shard(axis, *self.place) for name in names)
                for own, names, axis in serving_layout(full)
            }
            receiver = Receiver(
                self.url, model="m", tensors=self.live, mapping=mapping, group=group, engine=self.engine
            )
            self.receiver = self.open.enter_context(receiver)

    def update(self, version, path):
        if self.receiver is None:
            return 0
        update = self.receiver.update()
        assert (update.version, update.verified, self.receiver.verify()) == (version, True, True)
        assert_same(self.live, {name: t.to(self.dtype) for name, t in served(load_file(path), *self.place).items()})
        return update.nbytes

    def between_meshes(self, sources, targets):
        """DTensors on both sides: a 2-D mesh of four ranks, and three of the ranks in a row."""
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        def spread(tensors, mesh, axes):
            def placements(tensor):
                return [Shard(axis) if axis is not None and axis < tensor.dim() else Replicate() for axis in axes]

            return {name: distribute_tensor(t, mesh, placements(t), src_data_rank=None) for name, t in tensors.items()}

        square, row = self.mesh([[0, 1], [2, 3]]), self.mesh([0, 1, 4])
        full = {**weights(), "row": torch.arange(2.0)[None]}
        if square is not None:
            publisher = self.open.enter_context(Publisher(self.url, model="meshes", engine=self.engine))
            publisher.publish(spread(full, square, sources), version=1)
        if row is not None:
            live = spread(blank(full), row, targets)
            with Receiver(self.url, model="meshes", tensors=live, engine=self.engine) as receiver:
                assert receiver.update().verified
            assert_same(
                *({name: t.to_local() for name, t in side.items()} for side in (live, spread(full, row, targets)))
            )

    def without_group(self):
        """A whole model works alone. Shards in plain tensors do not, and one rank asks for another version."""
        options = {"model": "plain", "tensors": {"w": torch.zeros(2)}, "engine": self.engine}
        if self.rank == 4:
            with Receiver(self.url, **options) as receiver:
                with pytest.raises(ConfigError, match="group="):
                    receiver.update(partial=True)
                with pytest.raises(ConfigError, match=r"a checkpoint cannot show.*group="):
                    receiver.load("rank-4.safetensors")
                with pytest.raises(TransferTimeoutError, match="no newer version"):
                    receiver.update(timeout=0)
        with Receiver(self.url, mapping={"w": Source("w").shard(0, self.rank, 5)}, **options) as receiver:
            with pytest.raises(RefitError) as caught:
                receiver.update(version=self.rank // 4)
            dist.barrier()
        return str(caught.value)

    def refusal(self, fault):
        from torch.distributed.tensor import DTensor, Partial, Shard

        mesh = self.mesh(list(range(5)))
        rows, placement = (3 if self.rank == 3 else 2, Shard(0)) if fault == "overlap" else (10, Partial())
        tensor = DTensor.from_local(torch.ones(rows), mesh, [placement], shape=(10,), stride=(1,))
        with pytest.raises(RefitError) as caught, Publisher(self.url, model="m", engine=self.engine) as publisher:
            publisher.publish({"w": tensor}, version=1)
        self.sharded = {"w": tensor}
        return str(caught.value)

    def without_a_group(self):
        dist.destroy_process_group()
        with pytest.raises(RefitError, match=r"'w' is a DTensor, but there is no distributed process group"):
            Publisher(self.url, model="m", engine=self.engine).bind(self.sharded)

    def finish(self):
        self.open.close()
        self.model = self.live = None

    def close(self):
        self.engine.close()


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    with ExitStack() as stack:
        children = [stack.enter_context(Child(Rank, rank, folder)) for rank in range(5)]

        def everywhere(method, *args, **kwargs):
            return [call.result() for call in [child.start(method, *args, **kwargs) for child in children]]

        yield everywhere
        everywhere("refusal", "partial")
        everywhere("without_a_group")


def refit_twice(world, path, servers, dtype=None):
    sent = world("publish", 0, path)
    world("start_server", servers, path, dtype)
    world("update", 0, path)
    before = load_file(path)["model.layers.0.mlp.down_proj.weight"].clone()
    world("step")
    world("publish", 1, path)
    assert not torch.equal(before, load_file(path)["model.layers.0.mlp.down_proj.weight"])
    taken = world("update", 1, path)
    world("finish")
    path.unlink()
    return sent, taken


@pytest.mark.sweep
def test_the_real_model_goes_from_two_fsdp_ranks_to_three_tensor_parallel_ones(world, tmp_path):
    import huggingface_hub

    try:
        source = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    slots = world("start_trainer", [0, 1], ("dp",), source, staging="in_place")
    assert slots[:2] == ["publisher:global-rank:0", "publisher:global-rank:1"]
    sent, taken = refit_twice(world, tmp_path / "full.safetensors", [2, 3, 4])
    norms = 61 * 576 * 2
    assert sum(sent) == 269_030_016
    assert sum(taken) == sum(sent) + 2 * norms


@pytest.mark.parametrize(
    ("ranks", "names", "servers", "options"),
    [
        ([0, 1, 2], ("dp",), [3, 4], {"dtype": torch.bfloat16, "payload": "delta"}),
        ([[0, 1], [2, 3]], ("dp", "tp"), [0, 3, 4], {"staging": "in_place"}),
        ([[0, 1], [2, 3]], ("replica", "dp"), [4], {"staging": "host"}),
        ([0, 1], ("tp",), [0, 1, 2, 3], {}),
    ],
    ids=["uneven FSDP", "FSDP over TP", "HSDP", "TP"],
)
def test_a_tiny_llama_goes_between_other_splits(world, tmp_path, ranks, names, servers, options):
    world("start_trainer", ranks, names, None, **options)
    refit_twice(world, tmp_path / "full.safetensors", servers, options.get("dtype"))


@pytest.mark.parametrize(("sources", "targets"), [((0, 1), (0,)), ((0, 0), (1,)), ((None, 1), (None,))])
def test_dtensors_with_uneven_and_empty_shards_refit_dtensors(world, sources, targets):
    world("between_meshes", sources, targets)
    world("finish")


def test_the_ranks_of_a_process_group_are_one_engine_unless_they_say_otherwise(world):
    (message,) = set(world("without_group"))
    assert "receiver:global-rank:4 has [1," in message


@pytest.mark.parametrize(
    ("fault", "complaint"), [("overlap", "global-rank:3: the shards of 'w' overlap"), ("partial", "partial sums")]
)
def test_a_dtensor_that_is_no_set_of_boxes_fails_on_every_rank(world, fault, complaint):
    (message,) = set(world("refusal", fault))
    assert complaint in message
