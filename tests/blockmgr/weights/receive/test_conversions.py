"""The checkpoint's form of a model's tensors, against what the real `save_pretrained` writes."""

import pytest
import torch
from safetensors.torch import load_file

from blockmgr import RefitError
from blockmgr.weights.receive.conversions import checkpoint_sources, skeleton
from tests.architectures import CACHED, UNCACHED
from tests.tiny_models import save_llava, tiny_model
from tests.weights import assert_same, blank

KINDS = CACHED | UNCACHED


def shapes(tensors):
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in ("llama", "mixtral") else pytest.mark.sweep) for kind in KINDS]
)
def test_a_model_in_memory_arrives_as_it_would_be_saved(job, tmp_path, kind):
    model = tiny_model(kind, **KINDS[kind])
    model.save_pretrained(tmp_path)
    saved, config = load_file(tmp_path / "model.safetensors"), model.config.to_dict()
    job.publisher().publish(model, version=1)

    mapping, live = checkpoint_sources(config, shapes(model.state_dict())), blank(saved)
    job.receiver(live, mapping=mapping).update()

    assert_same(live, saved)
    assert checkpoint_sources(config, shapes(saved)) == {name: name for name in saved}


def test_tensors_that_the_model_lacks_and_models_that_transformers_lacks_keep_their_names():
    model = tiny_model("mixtral", **KINDS["mixtral"])
    published = shapes(model.state_dict()) | {"value_head.weight": (1, 128)}
    assert checkpoint_sources(model.config.to_dict(), published)["value_head.weight"] == "value_head.weight"
    assert checkpoint_sources({"model_type": "our-own"}, published) == {name: name for name in published}


def test_a_vision_tower_gets_the_prefix_that_its_checkpoints_have(tmp_path):
    model, names = save_llava(tmp_path)
    assert checkpoint_sources(model.config.to_dict(), shapes(model.state_dict())).keys() == names


def test_the_default_dtype_stays_as_it_is_for_the_threads_that_serve(monkeypatch):
    seen, config = set(), tiny_model().config.to_dict() | {"dtype": "bfloat16"}
    monkeypatch.setattr(torch, "set_default_dtype", seen.add)
    assert skeleton(config) is not None
    assert seen <= {torch.get_default_dtype()}


@pytest.mark.parametrize(("operation", "fault"), [("Transpose", "same name and shape"), ("Interleave", "reorders")])
def test_a_conversion_that_cannot_be_told_or_described_is_refused(monkeypatch, operation, fault):
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    if not hasattr(loading, operation):
        pytest.skip(f"this transformers has no {operation}")
    model = tiny_model()
    rule = loading.WeightConverter("q_proj.weight", "q_proj.weight", [getattr(loading, operation)()])
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda *_, **__: [rule])
    with pytest.raises(RefitError, match=fault), torch.no_grad():
        checkpoint_sources(model.config.to_dict(), shapes(model.state_dict()))
