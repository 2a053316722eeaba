"""The weight loader, under SGLang's own updater and models. Their kernels do not run here, so weights are compared."""

import dataclasses
import inspect
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file

import blockmgr.integrations.sglang as integration
from blockmgr import Publisher, RefitError
from tests.engines.sglang_parts import srt
from tests.tiny_models import tiny_model
from tests.weights import assert_same

LOADER = "blockmgr.integrations.sglang.load_weights"
SETTINGS = {"llama": {}, "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2}}
updaters, hooks = srt("model_executor.model_runner_components.weight_updater"), srt("plugins.hook_registry")
handlers, messages = srt("managers.scheduler_components.weight_updater"), srt("managers.io_struct")


@pytest.fixture(scope="module")
def build(tmp_path_factory, llama):
    """Makes SGLang's model and loads a checkpoint into it, as a start does."""
    parallel, folder = srt("distributed.parallel_state"), tmp_path_factory.mktemp("sglang")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("model_overrides", "pipeline"):  # They import packages that this environment lacks.
            patch.setitem(sys.modules, f"sglang.srt.arg_groups.{name}", MagicMock())
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        context = srt("runtime_context")
        ranks = {
            f"{kind}_rank": 0 for kind in ("tp", "pp", "attn_tp", "attn_dp", "attn_cp", "moe_tp", "moe_ep", "moe_dp")
        }
        settings = context.get_context().override_server_args(model_path=llama, device="cpu", boundary_reduction="ar")
        with settings, context.get_parallel().override(**ranks):
            parallel.init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, "gloo")
            parallel.initialize_model_parallel(backend="gloo")

            def build(trained):
                trained.save_pretrained(folder / "saved")
                model = getattr(srt(f"models.{trained.config.model_type}"), type(trained).__name__)(trained.config)
                model.load_weights(load_file(folder / "saved" / "model.safetensors").items())
                return model

            yield build
            parallel.destroy_model_parallel()
            parallel.destroy_distributed_environment()


@pytest.fixture
def engine_of(monkeypatch):
    """An Engine needs a GPU. This makes its three calls on the real updaters, with our plugin's hooks applied."""
    registered = {}
    monkeypatch.setattr(hooks.HookRegistry, "register", lambda path, *hook: registered.update({path: hook}))
    integration._register()
    for kind in (updaters.WeightUpdater, handlers.SchedulerWeightUpdaterManager):
        hook = registered[f"{kind.__module__}.{kind.__name__}.update_weights_from_tensor"]
        # An earlier test may have applied the plugin for good.
        bare = inspect.unwrap(kind.update_weights_from_tensor, stop=lambda f: f.__code__.co_filename != hooks.__file__)
        monkeypatch.setattr(kind, "update_weights_from_tensor", hooks._wrap_fn(bare, *hook))
    monkeypatch.setattr(updaters, "monkey_patch_torch_reductions", MagicMock())
    serializer = srt("utils").MultiprocessingSerializer

    def made(kind, **given):
        needed = [each.name for each in dataclasses.fields(kind) if each.init and each.default is each.default_factory]
        return kind(**dict.fromkeys(needed, MagicMock()) | given)

    def engine_of(model, flush=lambda **_: True, **settings):
        given = {"tp_rank": 0, "device": "cpu", "get_model": lambda: model, "custom_weight_loaders": [LOADER]}
        worker = MagicMock(deserialize_own_rank=lambda payloads: serializer.deserialize(payloads[0]))
        worker.model_runner.device = "cpu"
        runner = SimpleNamespace(weight_updater=made(updaters.WeightUpdater, **given))
        worker.weight_update_runners.return_value = [("target", runner)]
        given = {"tp_worker": worker, "draft_worker": None, "scheduler": MagicMock()}
        scheduler = made(handlers.SchedulerWeightUpdaterManager, flush_cache=flush, **given)

        def call(name, request):
            reply = getattr(scheduler, name)(request)
            return reply.success, reply.message

        return SimpleNamespace(
            server_args=SimpleNamespace(**{"custom_weight_loader": [LOADER], "speculative_algorithm": None} | settings),
            begin_weight_update=lambda: call("begin_weight_update", messages.BeginWeightUpdateReqInput()),
            end_weight_update=lambda: call("end_weight_update", messages.EndWeightUpdateReqInput()),
            update_weights_from_tensor=lambda tensors, load_format: call(
                "update_weights_from_tensor",
                messages.UpdateWeightsFromTensorReqInput(
                    serialized_named_tensors=[serializer.serialize(tensors)], load_format=load_format
                ),
            ),
        )

    return engine_of


def refit(engine, weights, folder, **options):
    with Publisher(folder, model="policy") as publisher:
        publisher.publish(weights, version=1)
        integration.refit(engine, folder, model="policy", version=1, timeout=60, **options)


@pytest.mark.parametrize(("kind", "staging"), [("llama", "host"), ("mixtral", "in_place")])
def test_a_refitted_model_has_the_weights_of_a_fresh_one(build, engine_of, tmp_path, kind, staging):
    served, trained = build(tiny_model(kind, **SETTINGS[kind])), tiny_model(kind, 1, **SETTINGS[kind])
    refit(engine_of(served), trained, tmp_path, staging=staging)
    assert_same(served.state_dict(), build(trained).state_dict())


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda state: state.pop("model.norm.weight"), "'model.norm.weight', nothing was published"),
        (lambda state: state.update(value_head=torch.ones(3)), "'value_head'.*the engine has nothing"),
        (lambda state: state.update(tiny_model(intermediate_size=256).state_dict()), r"down_proj.weight', \(128, 256"),
        (lambda state: state.update({"lm_head.weight": state["lm_head.weight"] + 1}), "ties 'lm_head.weight'"),
        (lambda state: state.update({"model.norm.weight": torch.ones(128, dtype=torch.int8)}), "unquantised"),
    ],
)
def test_weights_that_do_not_fit_are_refused_and_the_old_ones_stay(build, engine_of, tmp_path, change, fault):
    served, state = (
        build(tiny_model(tie_word_embeddings=True)),
        tiny_model(seed=1, tie_word_embeddings=True).state_dict(),
    )
    before = {name: tensor.clone() for name, tensor in served.state_dict().items()}
    change(state)
    state.update({"lm_head.weight": state["model.embed_tokens.weight"]} if "ties" not in fault else {})
    with pytest.raises(RefitError, match=fault):
        refit(engine_of(served), state, tmp_path)
    assert_same(served.state_dict(), before)


def test_an_engine_that_cannot_flush_keeps_its_weights_until_it_can(build, engine_of, tmp_path, monkeypatch):
    served, trained = build(tiny_model()), tiny_model(seed=1)
    with monkeypatch.context() as patch, pytest.raises(RefitError, match="cannot empty its cache"):
        patch.setattr("blockmgr.integrations.sglang.weights._BUSY_SECONDS", 0)
        refit(engine_of(served, lambda **_: False), trained, tmp_path)
    assert_same(served.state_dict(), build(tiny_model()).state_dict())
    refit(engine_of(served, flush := MagicMock(side_effect=[False, True])), trained, tmp_path)
    assert flush.call_count == 2
    assert_same(served.state_dict(), build(trained).state_dict())


@pytest.mark.parametrize(
    ("settings", "fault"),
    [({"custom_weight_loader": None}, "our loader"), ({"speculative_algorithm": "EAGLE"}, "drafter")],
)
def test_an_engine_that_cannot_be_refitted_is_named(build, engine_of, tmp_path, settings, fault):
    with pytest.raises(RefitError, match=fault):
        integration.refit(engine_of(None, **settings), tmp_path, model="policy", version=1)
