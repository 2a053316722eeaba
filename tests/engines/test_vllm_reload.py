"""What a real engine refuses, and that it then answers as before. Each `work` function runs in the engine's process."""

import functools
import signal
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from blockmgr import Publisher, RefitError
from blockmgr.integrations.vllm import tickets
from blockmgr.registry import Registry
from blockmgr.weights import Source
from blockmgr.weights.receive.mapping import encode_mapping
from tests.engines.forks import FORKS
from tests.engines.refitting import ONLY_ON_0_32, engine_process, fresh_answer, random_model, save_int8, tensors_of
from tests.tiny_models import tokens

EMBEDDING, HEAD, DOWN = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.down_proj.weight"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def saved(folder, kind="llama", seed=1, **changes):
    random_model(kind, seed, **changes).save_pretrained(folder)
    return tensors_of(folder)


def without(tensors, part):
    return {name: tensor for name, tensor in tensors.items() if part not in name}


def refused(engine, tensors, told, partial=False):
    before = engine.answer()
    with pytest.raises(RefitError, match=told) as refusal:
        engine.refit(tensors, partial=partial)
    assert tickets.HALF_WRITTEN not in str(refusal.value)
    assert not any(engine.llm.collective_rpc(lambda worker: getattr(worker, "has_incomplete_weight_update", bool)()))
    assert engine.answer() == before


def refitted(engine, tensors, partial=False):
    engine.refit(tensors, partial=partial)
    return engine.answer()


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """A tied model in float16, two checkpoints of it, and what a fresh engine answers on the second."""
    old, new = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("new")
    tensors = [saved(folder, seed=seed, tie_word_embeddings=True) for seed, folder in enumerate((old, new))]
    expected = fresh_answer(new, dtype="float16")
    with engine_process(old, dtype="float16") as run:
        yield SimpleNamespace(run=run, old=tensors[0], new=tensors[1], expected=expected)


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"intermediate_size": 192}, r"mlp.*proj.weight has shape .*192.* room for 67%"),
        ({"intermediate_size": 64}, r"mlp.*proj.weight of shape .*64"),
        ({"num_key_value_heads": 4}, r"[kv]_proj.weight has shape \(128, 128\).* room for 50%"),
        ({"attention_bias": True}, r"proj.bias"),
        ({"num_hidden_layers": 3}, r"model.layers.2\."),
        ({"num_hidden_layers": 1}, r"nobody published model.layers.1\."),
        ({"vocab_size": 600}, EMBEDDING),
        ({"tie_word_embeddings": False}, f"tied.* {HEAD} is not equal"),
    ],
    ids=str,
)
def test_another_model_is_refused(tied, changes, told, tmp_path):
    tied.run(refused, saved(tmp_path, **{"tie_word_embeddings": True} | changes), told)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda new: without(new, "1.self_attn.k"), "only part of model.layers.1.self_attn.qkv_proj.weight"),
        (lambda new: without(new, EMBEDDING) | {HEAD: new[EMBEDDING]}, EMBEDDING),
        (lambda new: new | {"value_head.weight": torch.ones(1, 128)}, "value_head.weight"),
        (lambda new: new | {"model.norm.weight": torch.ones(1)}, "model.norm.weight"),
        (lambda new: new | {DOWN: new[DOWN] * 1e6}, f"{DOWN}.* overflows torch.float16"),
        (lambda new: new | {DOWN: new[DOWN].to(torch.int8)}, f"{DOWN} is torch.int8"),
        (lambda new: new | {DOWN: new[DOWN].to(torch.float8_e4m3fn)}, f"{DOWN} is torch.float8"),
    ],
)
def test_a_publication_that_does_not_fit_is_refused(tied, change, told):
    tied.run(refused, change(tied.new), told)


def test_a_tied_head_may_be_published_or_left_out(tied):
    unread = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    for extra in ({}, {HEAD: tied.new[EMBEDDING].clone()}, unread):
        assert tied.run(refitted, tied.old) != tied.expected
        assert tied.run(refitted, tied.new | extra) == tied.expected


def test_a_partial_refit_replaces_whole_layers_and_keeps_the_rest(tied):
    late = {name: tensor for name, tensor in tied.new.items() if "layers.1." in name or name == EMBEDDING}
    assert tied.run(refitted, tied.new | {name: tied.old[name] for name in late}) != tied.expected
    tied.run(refused, without(late, "up_proj"), "only part of model.layers.1.mlp.gate_up_proj", True)
    assert tied.run(refitted, late, True) == tied.expected


def fail_while_writing(engine, new):
    connector = mock.Mock(**{"set_weights.side_effect": MemoryError("no name")})
    fails = mock.patch("blockmgr.integrations.vllm.receiver.LIVE", [connector])
    with fails, pytest.raises(RefitError, match=r"half written.*no name"):
        engine.refit(new)
    engine.refit(new)
    fails = mock.patch("blockmgr.integrations.vllm.reload.install._derive", side_effect=MemoryError("no room"))
    with fails, pytest.raises(RefitError, match="half written"):
        engine.refit(new)
    with pytest.raises(RefitError, match=f"{tickets.HALF_WRITTEN}.*nobody published"):
        engine.refit(without(new, DOWN))
    with pytest.raises(RefitError, match=f"{tickets.HALF_WRITTEN}.*cannot mend"):
        engine.refit(new, partial=True)
    core = engine.llm.llm_engine.engine_core.engine_core
    with pytest.raises(RefitError, match="stays paused"):
        core.resume_scheduler()
    assert core.is_scheduler_paused()
    engine.refit(new)
    core.resume_scheduler()
    return engine.answer()


def test_half_written_weights_are_reported_and_never_run_until_a_refit_succeeds(tied):
    tied.run(refitted, tied.old)
    assert tied.run(fail_while_writing, tied.new) == tied.expected


def fetch(engine, registry, ticket, **info):
    info |= {"registry": registry, "model": ticket, "ticket": ticket, "timeout": 60}
    engine.llm.collective_rpc("init_weight_transfer_engine", args=(info,))
    with Registry(registry) as entries:
        tickets.fetched(entries, ticket, 300)


def install(engine, ticket):
    engine.llm.collective_rpc("start_weight_update")
    engine.llm.collective_rpc("update_weights", args=({"ticket": ticket},))
    engine.llm.collective_rpc("finish_weight_update")


def refit_twice_at_once(engine, old, new, registry):
    before = refitted(engine, old)
    with Publisher(registry, model="first") as first, Publisher(registry, model="second") as second:
        first.publish(old, version=1), second.publish(new, version=2)
        fetch(engine, registry, "first"), fetch(engine, registry, "second")
        with pytest.raises(RefitError, match=tickets.REPLACED):
            install(engine, "first")
        assert engine.answer() == before
        install(engine, "second")
    return engine.answer()


def test_a_refit_does_not_install_what_a_later_one_has_fetched(tied, tmp_path):
    assert tied.run(refit_twice_at_once, tied.old, tied.new, str(tmp_path)) == tied.expected


def publish_until_killed(registry, tensors):
    with Publisher(registry, model="lost") as publisher:
        publisher.publish(tensors, version=1)
        signal.pause()


def fail_to_install(engine, ticket):
    with pytest.raises(RefitError, match="cannot be reached") as refusal:
        install(engine, ticket)
    assert tickets.HALF_WRITTEN not in str(refusal.value)
    return engine.answer()


def test_a_trainer_that_dies_before_a_read_in_place_leaves_the_old_weights_serving(tied, tmp_path):
    before = tied.run(refitted, tied.old)
    (trainer := FORKS.Process(target=publish_until_killed, args=(str(tmp_path), tied.new))).start()
    try:
        tied.run(functools.partial(fetch, staging="in_place"), str(tmp_path), "lost")
    finally:
        trainer.kill()
        trainer.join()
    assert tied.run(fail_to_install, "lost") == before


def refit_without_a_pause(engine, old, new):
    """A request is running, over a prefix that vLLM has cached."""
    from vllm import SamplingParams

    refitted(engine, old)
    steps, prompt = engine.llm.llm_engine, {"prompt_token_ids": tokens(50, 0)}
    steps.add_request("running", prompt, SamplingParams(max_tokens=6, ignore_eos=True, detokenize=False))
    steps.step()
    engine.refit(new)
    while steps.has_unfinished_requests():
        steps.step()
    with mock.patch.object(engine.llm, "reset_prefix_cache"):
        return engine.answer()


def test_a_client_that_does_not_pause_is_not_served_the_old_kv(tied):
    answer = tied.run(refit_without_a_pause, tied.old, tied.new)
    assert [token for token, _ in answer] == [token for token, _ in tied.expected]
    assert [value for _, value in answer] == pytest.approx([value for _, value in tied.expected], abs=0.02)


def most_tensors_held(engine, new, staging):
    """With a loader that computes each weight, so that the plan can place nothing."""
    from blockmgr.weights.receive.buffer import ReceiveBuffer

    load, seen, held = type(engine.model).load_weights, [], []

    def watched(weights):
        for name, tensor in weights:
            if not tensor.is_meta and tensor.ndim == 2:
                seen.append(weakref.ref(tensor))
                held.append(sum(each() is not None for each in seen))
            yield name, tensor * 1

    with (
        mock.patch.object(type(engine.model), "load_weights", lambda model, weights: load(model, watched(weights))),
        mock.patch("blockmgr.weights.receive.installer.SCRATCH_BYTES", 1),
        mock.patch("blockmgr.integrations.vllm.reload.plan.KEPT_BYTES", 1000),
        mock.patch.object(ReceiveBuffer, "__init__", autospec=True, side_effect=ReceiveBuffer.__init__) as buffer,
    ):
        engine.refit(new, staging=staging)
    assert all(call.args[1].nbytes <= 1000 for call in buffer.call_args_list)
    return len(held), max(held), engine.answer()


@pytest.mark.parametrize("staging", ["host", "in_place"])
def test_tensors_without_a_place_go_to_the_loader_a_few_at_a_time(tied, staging):
    tied.run(refitted, tied.old)
    count, most, answer = tied.run(most_tensors_held, tied.new, staging)
    assert most <= 6 < count
    assert answer == tied.expected


def refit_by_a_mapping(engine, new):
    qkv = [f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkv"]
    published = {f"policy.{name}": tensor for name, tensor in new.items() if name not in (*qkv, DOWN)}
    published |= {"qkv": torch.cat([new[name] for name in qkv]), "down": new[DOWN].T.contiguous()}
    published["value_head.weight"] = torch.ones(1, 128)
    cuts = zip(qkv, (0, 128, 192), (128, 64, 64), strict=True)
    mapping = {name: Source("qkv").narrow(0, start, size) for name, start, size in cuts}
    mapping |= {DOWN: Source("down").transpose(), "*": "policy.*"}
    for wrong, told in [({DOWN: "dwon"}, "nobody published dwon"), ({"*": "actor.*"}, "no published name is like")]:
        with pytest.raises(RefitError, match=told):
            engine.refit(published, mapping=encode_mapping(mapping | wrong), skip=["value_head.*"])
    engine.refit(published, mapping=encode_mapping(mapping), skip=["value_head.*"])
    return engine.answer()


def test_a_mapping_renames_cuts_and_transposes(tied):
    tied.run(refitted, tied.old)
    assert tied.run(refit_by_a_mapping, tied.new) == tied.expected


def refuse_unknown_setups(engine, new):
    from vllm.device_allocator import AllocationData
    from vllm.device_allocator.cumem import CuMemAllocator

    layer = engine.model.model.layers[1].mlp.down_proj
    novel = type("NovelMethod", (type(layer.quant_method),), {})()
    with mock.patch.object(layer, "quant_method", novel):
        refused(engine, new, "layers.1.mlp.down_proj uses NovelMethod")
    norm = engine.model.model.norm
    with mock.patch.dict(norm._buffers, packed=norm.weight.clone()):
        norm._non_persistent_buffers_set.add("packed")
        refused(engine, new, "model.norm.packed is a copy of a weight")
    parallel = engine.llm.llm_engine.vllm_config.parallel_config
    with mock.patch.object(parallel, "enable_eplb", True), pytest.raises(RefitError, match="eplb"):
        engine.refit(new)
    sleeping = SimpleNamespace(pointer_to_data={0: AllocationData(None, "weights", is_asleep=True)})
    with mock.patch.object(CuMemAllocator, "instance", sleeping):
        refused(engine, new, "asleep")


def test_a_setup_that_is_not_known_to_reload_is_refused(tied):
    tied.run(refuse_unknown_setups, tied.new)


def refit_as_on_a_gpu(engine, old, new):
    """One layer gets a kernel that transposes its weight, and reads it by an address that it took at the start."""
    from blockmgr.integrations.vllm.reload.layers import ModelLayer

    layer, process = engine.model.model.layers[1].mlp.down_proj, ModelLayer.process

    def pack(module):
        module.weight = torch.nn.Parameter(module.weight.T.contiguous().view(-1), requires_grad=False)

    def addresses():
        return {name: parameter.data_ptr() for name, parameter in engine.model.named_parameters()}

    with (
        mock.patch.dict(layer._parameters, weight=torch.nn.Parameter(old[DOWN].half().flatten(), requires_grad=False)),
        mock.patch.object(layer.quant_method, "process_weights_after_loading", pack),
        mock.patch.object(ModelLayer, "process", lambda self, _: process(self, torch.device("cuda"))),
    ):
        captured, before = layer.weight.data, addresses()
        engine.refit(new)
        assert addresses() == before
        assert torch.equal(captured, new[DOWN].half().T.flatten())
    engine.refit(new)


def test_addresses_that_a_cuda_graph_would_hold_stay_and_get_the_new_values(tied):
    tied.run(refit_as_on_a_gpu, tied.old, tied.new)


def test_an_int8_engine_needs_int8_weights_and_every_scale(tmp_path):
    for seed in (0, 1):
        save_int8(random_model(seed=seed), tmp_path / str(seed))
    new = tensors_of(tmp_path / "1")
    with engine_process(tmp_path / "0", dtype="bfloat16") as run:
        run(refused, without(new, f"{DOWN}_scale"), f"nobody published {DOWN}_scale")
        run(refused, without(new, "1.self_attn.v_proj.weight_scale"), "only part of .*qkv_proj.weight_scale")
        run(refused, {DOWN: new[DOWN]}, f"nobody published {DOWN}_scale", True)
        run(refused, new | {DOWN: new[DOWN].bfloat16()}, f"{DOWN} is torch.bfloat16")
        run(refused, new | {DOWN: new[DOWN].int() * 2}, f"{DOWN} is torch.int32")
        run(refused, new | {DOWN: new[DOWN][:5]}, DOWN)
        run(refused, without(new, DOWN) | {DOWN: new[DOWN] / 0}, f"{DOWN} holds a value that is not finite")


def kv_scales_around_a_refit(engine, tensors):
    def scales():
        return [float(module._k_scale) for module in engine.model.modules() if hasattr(module, "_k_scale")]

    def cache_in_fp8(worker):  # A CPU has no kernel for it, so nothing is run.
        worker.vllm_config.cache_config.cache_dtype = "fp8"

    before = scales()
    engine.llm.collective_rpc(cache_in_fp8)
    engine.refit(tensors)
    return before, scales()


def test_a_server_that_quantises_only_its_kv_keeps_those_scales(tmp_path):
    save_int8(model := random_model(), tmp_path, static=True)
    scales = {name: scale for name, scale in tensors_of(tmp_path).items() if name.endswith((".k_scale", ".v_scale"))}
    save_file(model.state_dict() | scales, tmp_path / "model.safetensors")
    model.config.quantization_config["config_groups"] = {}
    model.config.save_pretrained(tmp_path)
    with engine_process(tmp_path, dtype="bfloat16", kv_cache_dtype="bfloat16") as run:
        before, after = run(kv_scales_around_a_refit, random_model(seed=1).state_dict())
    assert before == after and 0 < max(before) < 1


def test_experts_must_all_be_there_and_have_their_shapes(tmp_path):
    saved(tmp_path / "old", "qwen3_moe", 0, **EXPERTS)
    new = saved(tmp_path / "new", "qwen3_moe", **EXPERTS)
    with engine_process(tmp_path / "old") as run:
        run(refused, without(new, "layers.1.mlp.experts.3.up"), "only part of model.layers.1.mlp.experts.*w13")
        extra = "model.layers.0.mlp.experts.4.up_proj.weight"
        run(refused, new | {extra: torch.ones(128, 128)}, extra)
        for size in (64, 192):
            other = random_model("qwen3_moe", 1, **EXPERTS | {"moe_intermediate_size": size})
            other.save_pretrained(tmp_path / "other")
            for tensors in (tensors_of(tmp_path / "other"), other.state_dict()):
                run(refused, tensors, "mlp.experts")


def answers_with_and_without(engine, adapter):
    from vllm.lora.request import LoRARequest

    return engine.answer(), engine.answer(lora_request=LoRARequest("adapter", 1, str(adapter)))


def test_adapters_apply_to_the_new_weights(tmp_path):
    adapter, options = tmp_path / "adapter", {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text('{"r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}')
    stem = "base_model.model." + DOWN.removesuffix("weight")
    halves = {f"{stem}lora_A.weight": torch.randn(8, 128) / 4, f"{stem}lora_B.weight": torch.randn(128, 8) / 4}
    save_file(halves, adapter / "adapter_model.safetensors")
    saved(tmp_path / "old", seed=0, tie_word_embeddings=True)
    new = saved(tmp_path / "new", tie_word_embeddings=True)
    with engine_process(tmp_path / "new", **options) as run:
        expected = run(answers_with_and_without, adapter)
    with engine_process(tmp_path / "old", **options) as run:
        before = run(answers_with_and_without, adapter)
        run(refused, without(new, DOWN), f"nobody published {DOWN}")
        assert run(answers_with_and_without, adapter) == before
        run(refitted, new)
        assert run(answers_with_and_without, adapter) == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize("int8", [False, True])
def test_an_engine_that_started_on_dummy_weights_gets_real_ones(tmp_path, int8):
    if int8:
        save_int8(random_model(), tmp_path)
    else:
        saved(tmp_path, "qwen3_moe", **EXPERTS)
    expected = fresh_answer(tmp_path, dtype="bfloat16")
    with engine_process(tmp_path, load_format="dummy", dtype="bfloat16") as run:
        assert run(refitted, tensors_of(tmp_path)) == expected


@ONLY_ON_0_32
def test_a_drafter_keeps_its_weights_and_the_answer_is_the_new_models(tmp_path):
    saved(tmp_path / "old", seed=0)
    new = saved(tmp_path / "new")
    options = {
        "speculative_config": {"method": "draft_model", "model": str(tmp_path / "old"), "num_speculative_tokens": 2}
    }
    expected = fresh_answer(tmp_path / "new")
    with engine_process(tmp_path / "old", **options) as run:
        assert [token for token, _ in run(refitted, new)] == [token for token, _ in expected]
