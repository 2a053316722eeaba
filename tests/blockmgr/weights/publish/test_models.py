"""`publish(model)` through torch's wrappers and PEFT, judged by what a bare model then computes."""

import copy
import datetime
import json
import warnings
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from blockmgr import Publisher, Receiver, RefitError, TransferEngine
from blockmgr.weights import state
from tests.architectures import ADAPTERS, CACHED, LORA
from tests.processes import Child
from tests.tiny_models import tiny_model, tokens
from tests.weights import assert_same

PROMPT = torch.tensor([tokens(12, 0)])
EVERYWHERE = {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "init_lora_weights": False}
CONFIGS = {name: (kind, options) for name, (kind, options, merges) in ADAPTERS.items() if merges} | {
    "lora everywhere": (peft.LoraConfig, EVERYWHERE | {"use_rslora": True, "rank_pattern": {"down_proj": 4}}),
    "lora with tokens": (peft.LoraConfig, LORA | {"trainable_token_indices": PROMPT[0, :3].tolist()}),
}


def adapted(name, model=None):
    kind, options = CONFIGS[name]
    model = peft.get_peft_model(model or tiny_model(), kind(**copy.deepcopy(options))).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    return model


@torch.no_grad()
def assert_computes(served, trained):
    torch.testing.assert_close(served(PROMPT).logits, trained(PROMPT).logits, atol=2e-3, rtol=1e-3)


def received(job):
    tensors = {}
    job.receiver(loader=tensors.update).update()
    return tensors


def checkpointed(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("DecoderLayer"))
    return model


def compiled(model):
    for owner in [module for module in model.modules() if hasattr(module, "_modules") and "mlp" in module._modules]:
        owner.mlp = torch.compile(owner.mlp, backend="eager")
    return torch.compile(model, backend="eager")


def test_wrappers_on_either_side_leave_the_names_alone(job):
    trained, served = tiny_model(seed=1), tiny_model(seed=2)
    expected = copy.deepcopy(trained.state_dict())
    job.publisher().publish(torch.nn.DataParallel(compiled(checkpointed(trained))), version=1)
    assert_same(received(job), expected)
    job.receiver(torch.compile(served, backend="eager")).update()
    assert_same(served.state_dict(), expected)


def test_a_child_that_is_only_called_module_keeps_its_name(job):
    model = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)})
    job.publisher().publish(model, version=1)
    assert_same(received(job), model.state_dict())


@pytest.mark.parametrize("as_state", [False, True])
def test_router_biases_stay_in_float32(job, as_state):
    model = tiny_model("deepseek_v3", **CACHED["deepseek_v3"])
    biases = {name: t.normal_() for name, t in model.state_dict().items() if name.endswith("e_score_correction_bias")}
    job.publisher(dtype=torch.bfloat16).publish(model.state_dict() if as_state else model, version=1)
    tensors = received(job)
    assert biases and tensors["lm_head.weight"].dtype == torch.bfloat16
    assert_same({name: tensors[name] for name in biases}, biases)


@pytest.mark.parametrize(("dtype", "kept"), [(torch.bfloat16, {"norm"}), (torch.float16, {"norm", "lm_head"})])
def test_what_the_model_keeps_in_float32_stays_so(job, dtype, kept):
    model = tiny_model()
    model._keep_in_fp32_modules_strict, model._keep_in_fp32_modules = {"model.norm"}, {"lm_head"}
    job.publisher(dtype=dtype).publish(model, version=1)
    assert {name.split(".")[-2] for name, tensor in received(job).items() if tensor.dtype != dtype} == kept


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name.startswith(("lora", "dora")) else pytest.mark.sweep) for name in CONFIGS],
)
def test_adapters_are_merged_and_the_trainer_is_left_as_it_was(job, name):
    trained, served, publisher = adapted(name), tiny_model(seed=1), job.publisher()
    before, receiver = copy.deepcopy(trained.state_dict()), job.receiver(served)
    publisher.publish(trained, version=1)
    receiver.update()
    assert_same(trained.state_dict(), before)
    assert_computes(served, trained)

    with trained.disable_adapter():
        publisher.publish(trained, version=2)
    receiver.update()
    assert_computes(served, tiny_model())


def test_adapters_that_are_merged_already_or_inactive_count_as_in_the_forward_pass(job):
    trained, served, publisher = adapted("lora"), tiny_model(seed=1), job.publisher()
    trained.add_adapter("other", peft.LoraConfig(**EVERYWHERE))
    receiver = job.receiver(served)
    for version, change in enumerate([int, partial(trained.set_adapter, "other"), trained.merge_adapter]):
        change()
        publisher.publish(trained.eval(), version=version)
        receiver.update()
        assert_computes(served, trained)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "lora_bias": True}),
    ],
)
def test_adapters_of_stacked_experts_and_of_transposed_layers(job, kind, options):
    trained = peft.get_peft_model(tiny_model(kind, **CACHED[kind]), peft.LoraConfig(init_lora_weights=False, **options))
    served = tiny_model(kind, 1, **CACHED[kind])
    job.publisher().publish(trained.eval(), version=1)
    job.receiver(served).update()
    assert_computes(served, trained)


def test_an_adapter_on_one_of_two_tied_tensors_parts_them(job):
    trained = adapted("lora everywhere", tiny_model(tie_word_embeddings=True))
    job.publisher().publish(trained, version=1)
    with pytest.raises(RefitError, match="tied"):
        job.receiver(tiny_model(seed=1, tie_word_embeddings=True)).update()
    job.receiver(served := tiny_model(seed=1)).update()
    assert_computes(served, trained)


def test_an_adapter_alone_is_what_peft_saves(job, tmp_path):
    (trained := adapted("lora with saved modules")).save_pretrained(tmp_path / "saved")
    job.publisher(adapter=True).publish(torch.compile(trained, backend="eager"), version=1)
    tensors = received(job)
    (tmp_path / "adapter_config.json").write_bytes(text := tensors.pop("adapter_config.json").numpy().tobytes())
    assert_same(tensors, load_file(tmp_path / "saved" / "adapter_model.safetensors"))
    assert json.loads(text)["lora_alpha"] == 8
    assert peft.PeftConfig.from_pretrained(tmp_path) == trained.peft_config["default"]


def quantised():
    model = adapted("lora")
    base = model.base_model.model.model.layers[0].self_attn.q_proj.base_layer
    base.weight = torch.nn.Parameter(base.weight.to(torch.int8), requires_grad=False)
    return model


def with_adapter(name):
    kind, options, _ = ADAPTERS[name]
    return peft.get_peft_model(tiny_model(), kind(task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize(
    ("make", "options", "fault"),
    [
        (tiny_model, {"adapter": True}, "needs a PeftModel"),
        (lambda: adapted("lora").state_dict(), {"adapter": True}, "the PEFT model itself"),
        (partial(adapted, "lora"), {"staging": "in_place"}, "adapter to merge"),
        (quantised, {}, "quantised.*adapter=True"),
        (partial(with_adapter, "prompt tuning"), {}, "learned prompt"),
        (partial(with_adapter, "activated lora"), {}, "cannot merge"),
    ],
)
def test_what_cannot_be_published_is_refused(job, make, options, fault):
    with pytest.raises(RefitError, match=fault):
        job.publisher(**options).publish(make(), version=1)


@pytest.mark.filterwarnings("ignore:Please use DTensor")
def test_a_rank_with_no_rows_of_an_adapter_joins_the_gather_on_the_others_device():
    """NCCL refuses a tensor on the host. The meta device stands for the GPU."""
    from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    try:
        sharded = _create_chunk_sharded_tensor(torch.ones(4, 16), 5, 8, 8, dist.group.WORLD, torch.device("meta"))
        tensor = state._from_sharded_tensor("lora_A.weight", sharded).tensor
    finally:
        dist.destroy_process_group()
    assert (tensor.numel(), tensor.device.type) == (0, "meta")


class Rank:
    def __init__(self, rank, folder):
        warnings.simplefilter("ignore")
        dist.init_process_group("gloo", (folder / "store").as_uri(), datetime.timedelta(seconds=120), 3, rank)
        self.url, self.engine = folder / "registry", TransferEngine()

    def train_and_refit(self, wrapper, name):
        """One real step in the wrapper, and the same step on a bare copy."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

        def make():
            model = tiny_model("mixtral", vocab_size=512 + 1, num_local_experts=2, num_experts_per_tok=2)
            return model if name is None else adapted(name, model)

        bare, model = make(), checkpointed(make())
        if wrapper == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        elif wrapper == "fsdp2":
            for module in [each for each in model.modules() if type(each).__name__ == "CheckpointWrapper"] + [model]:
                fully_shard(module, mesh=init_device_mesh("cpu", (3,)))
        else:

            def policy(module, recurse, nonwrapped_numel):  # As PEFT's own: trained leaves are units by themselves.
                weight = None if list(module.children()) else getattr(module, "weight", None)
                return recurse or (name and getattr(weight, "requires_grad", False)) or hasattr(module, "mlp")

            mesh = init_device_mesh("cpu", (3,)) if wrapper == "fsdp1 on a mesh" else None
            options = {"auto_wrap_policy": policy, "device_mesh": mesh, "use_orig_params": mesh is not None}
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
        for each in (bare, model):
            each(PROMPT, labels=PROMPT, use_cache=False).loss.backward()
            torch.optim.SGD(each.parameters(), lr=0.01, foreach=False).step()
        served = tiny_model("mixtral", 1, vocab_size=512 + 1, num_local_experts=2, num_experts_per_tok=2)
        options = {"model": f"{wrapper}-{name}", "engine": self.engine}
        with Publisher(self.url, **options) as publisher, Receiver(self.url, tensors=served, **options) as receiver:
            nbytes = publisher.publish(torch.compile(model, backend="eager"), version=1).manifest.nbytes
            receiver.update()
            dist.barrier()
        assert_computes(served, bare)
        assert_computes(model, bare)
        return nbytes / sum(tensor.nbytes for tensor in served.state_dict().values())

    def close(self):
        self.engine.close()
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    ranks = [Child(Rank, rank, folder, env={"GLOO_SOCKET_IFNAME": "lo"}) for rank in range(3)]
    yield ranks
    for rank in ranks:
        rank.kill()


@pytest.mark.sweep
@pytest.mark.parametrize("name", [None, "lora with saved modules", "dora"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp1 on a mesh", "fsdp2"])
def test_a_distributed_trainer_publishes_its_own_shards(ranks, wrapper, name):
    if (wrapper, name) == ("fsdp1 on a mesh", "dora"):
        pytest.skip("PEFT's own forward pass fails there")
    calls = [rank.start("train_and_refit", wrapper, name) for rank in ranks]
    assert sum(call.result() for call in calls) == pytest.approx(3 if wrapper == "ddp" else 1)
