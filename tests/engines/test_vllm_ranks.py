"""Engines of two ranks: each rank reads and keeps its own share, and together they answer as a fresh engine does."""

import functools
import tempfile
from collections import defaultdict
from types import SimpleNamespace

import pytest
import vllm

from blockmgr import Publisher, RefitError
from tests.engines.refitting import (
    NOT_ON_0_32,
    engine_process,
    fresh_answer,
    random_model,
    save_fp8,
    save_int8,
    tensors_of,
)

TP = {"tensor_parallel_size": 2, "dtype": "bfloat16"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}


def holdings(worker):
    """The bytes that the rank has read and those that it keeps, and its share by the shapes of its own layers."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    receiver = worker.weight_transfer_engine._receiver
    records = (get_layerwise_info(module).restore_metadata[0] for module in worker.get_model().modules())
    share = sum(tensor.nbytes for record in records for tensor in record.values())
    return receiver._installed.nbytes, receiver._fetcher._subscription.buffer.memory.nbytes, share


def both_plans(worker, shapes):
    """For each tensor, the slices that this rank takes and their places: by our plan, and by vLLM's."""
    from vllm.model_executor.model_loader.reload.direct import begin_direct_reload, record_checkpoint_layout
    from vllm.model_executor.model_loader.reload.plan import plan_loads

    from blockmgr.integrations.vllm.reload.layers import layers_of
    from blockmgr.integrations.vllm.reload.trace import LoadTracer

    plan, ours, theirs = worker.weight_transfer_engine._receiver._review.plan, defaultdict(set), defaultdict(set)
    for piece, (offset, shape) in enumerate(zip(plan.offset.tolist(), plan.moves.shape.tolist(), strict=True)):
        name = plan.name_of(piece)
        box = tuple((start, start + size) for start, size, _ in zip(offset, shape, shapes[name][0], strict=False))
        ours[name].add((box, plan.targets[plan.target[piece]], plan.moves.dst[piece] // plan.moves.itemsize[piece]))
    layers = layers_of(worker.get_model())
    empty = {weight.name: weight.allocate("cpu") for layer in layers for weight in layer.weights.values()}
    unloaded = LoadTracer(worker.get_model(), layers, empty)._model
    record_checkpoint_layout(unloaded)
    begin_direct_reload(unloaded)
    metadata = [SimpleNamespace(name=name, shape=shape, dtype=dtype) for name, (shape, dtype) in shapes.items()]
    for name, entry in plan_loads(unloaded, metadata).entries.items():
        for write in entry.writes:
            theirs[name].add((write.src, f"{write.module}.{write.tensor}", write.dst.offset))
    return ours, theirs


def refit_and_look(engine, tensors, look, *args):
    with tempfile.TemporaryDirectory() as registry, Publisher(registry, model="policy") as publisher:
        publisher.publish(tensors, version=1)
        engine.update(registry)
        seen = engine.llm.collective_rpc(look, args=args)
        engine.llm.collective_rpc("shutdown_weight_transfer_engine")
        return engine.answer(), seen


def refusal(engine, tensors):
    with pytest.raises(RefitError) as refused:
        engine.refit(tensors)
    return str(refused.value), engine.answer()


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        pytest.param("qwen2", {"vocab_size": 530}, TP, id="tensor"),
        pytest.param("qwen3_moe", EXPERTS, TP | {"enable_expert_parallel": True}, id="expert", marks=NOT_ON_0_32),
        pytest.param("llama", {}, {"pipeline_parallel_size": 2, "dtype": "bfloat16"}, id="pipeline", marks=NOT_ON_0_32),
    ],
)
def test_a_rank_takes_only_its_share_of_float32_masters(kind, changes, options, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    random_model(kind, 0, **changes).save_pretrained(old)
    (model := random_model(kind, 1, **changes)).save_pretrained(new)
    expected, tensors = fresh_answer(new, **options), tensors_of(new)
    with engine_process(old, **options) as run:
        answer, ranks = run(refit_and_look, model.state_dict(), holdings)
        assert answer == expected
        for read, kept, share in ranks:
            assert share < 0.6 * sum(tensor.numel() * 2 for tensor in tensors.values())
            assert 0.8 * share < read <= kept < 1.1 * share
        last = max(name for name in tensors if name.endswith("down_proj.weight"))  # One rank may not need it.
        told, answer = run(refusal, {name: -tensor for name, tensor in tensors.items() if name != last})
        assert "model.layers.1.mlp" in told
        assert answer == expected
        if vllm.__version_tuple__ >= (0, 35):
            shapes = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
            for ours, theirs in run(refit_and_look, tensors, both_plans, shapes)[1]:
                assert ours == theirs
                assert len(ours) > 8


@pytest.mark.parametrize(
    "save",
    [save_int8, pytest.param(functools.partial(save_fp8, strategy="block"), marks=NOT_ON_0_32)],
    ids=["int8, a scale for each row", "fp8 blocks"],
)
def test_scales_do_not_depend_on_how_the_ranks_cut_a_matrix(save, tmp_path):
    save(random_model(seed=0, **WIDE), tmp_path / "old")
    save(model := random_model(seed=1, **WIDE), tmp_path / "new")
    with engine_process(tmp_path / "old", **TP) as run:
        answer, _ = run(refit_and_look, model.state_dict(), holdings)
    assert answer == fresh_answer(tmp_path / "new", **TP)
