"""What two requests, or two engines, must have in common to share a block."""

import shutil
from unittest.mock import Mock

import pytest
import torch
import vllm
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)

from blockmgr.integrations.vllm import identity
from blockmgr.integrations.vllm.startup import before_loading
from tests.engines.driver import Engine, vllm_config
from tests.engines.layers import DENSE, HOST, PROMPT, disk
from tests.tiny_models import tiny_model


def image(identifier, pixel, offset=0):
    data = None
    if pixel is not None:
        data = MultiModalKwargsItem({"pixels": MultiModalFieldElem(torch.full((3,), pixel), MultiModalBatchedField())})
    return {"mm_features": [MultiModalFeatureSpec(data, "image", identifier, PlaceholderRange(offset, 8))]}


def seeing(model, **config):
    """This model has no encoder for the scheduler to budget for."""
    engine = Engine(model, DENSE, **config)
    engine.scheduler._try_schedule_encoder_inputs = lambda *given, **_: ([], *given[2:4], [], [])
    return engine


def test_the_salt_the_adapter_and_media_are_in_the_key(llama):
    variants = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"lora_request": LoRARequest("one", 1, "/adapters/one")},
        {"lora_request": LoRARequest("one", 2, "/adapters/two")},
        image("cat", 1),
        image("dog", 2),
    ]
    with seeing(llama, extra=HOST) as engine:
        for fields in variants:
            assert engine.run(PROMPT, **fields) == 0
        for fields in variants:
            engine.scheduler.kv_cache_manager.reset_prefix_cache()
            assert engine.run(PROMPT, **fields) == 128


def test_a_clients_uuid_does_not_stand_for_another_image(llama, tmp_path):
    for pixel, hit in [(1, 0), (2, 32), (1, 128), (None, 32), (None, 32)]:
        with seeing(llama, extra=disk(tmp_path)) as engine:
            assert engine.run(PROMPT, **image("uuid", pixel, 40)) == hit


def test_an_image_that_vllm_may_have_taken_for_another_is_not_stored(llama, tmp_path):
    with seeing(llama, extra=disk(tmp_path)) as engine:
        engine.run(PROMPT, **image("uuid", 1, 40))
        engine.forget()
        assert engine.run(PROMPT, **image("uuid", 2, 40)) == 32
    with seeing(llama, extra=disk(tmp_path)) as engine:
        assert engine.run(PROMPT, **image("uuid", 2, 40)) == 32


def test_an_image_that_the_old_weights_may_have_encoded_is_not_stored(llama):
    with seeing(llama, extra=HOST) as engine:
        engine.run(PROMPT, **image("cat", 1, 40))
        engine.admit(PROMPT[:5], 5)
        engine.core.pause_scheduler("keep", clear_cache=False)  # The request goes on, so the encoder cache stays.
        engine.write_weights()
        engine.core.resume_scheduler()
        assert engine.run(PROMPT, **image("cat", 1, 40)) == 0
        engine.forget()
        assert engine.run(PROMPT, **image("cat", 1, 40)) == 32


def test_an_update_without_a_pause_empties_the_encoder_cache_and_images_are_stored_again(llama, monkeypatch):
    with seeing(llama, extra=HOST) as engine:
        engine.run(PROMPT, **image("cat", 1, 40))
        engine.admit(PROMPT[:5], 5)
        monkeypatch.setattr(type(engine.config.model_config), "is_multimodal_model", True)
        engine.core.model_executor.reset_encoder_cache = reset = Mock()
        engine.core.collective_rpc(lambda _: engine.write_weights())
        assert engine.run(PROMPT, **image("cat", 1, 40)) == 0
        reset.assert_called_once()
        engine.forget()
        assert engine.run(PROMPT, **image("cat", 1, 40)) == 128


def test_an_adapter_that_was_trained_further_between_two_starts_misses(llama, tmp_path):
    weights = tmp_path / "adapter" / "adapter_model.safetensors"
    weights.parent.mkdir()
    for saved, hit in [(b"first", 0), (None, 128), (b"second", 0)]:
        if saved:
            weights.write_bytes(saved)
        with Engine(llama, DENSE, extra=disk(tmp_path / "kv")) as engine:
            assert engine.run(PROMPT, lora_request=LoRARequest("one", 1, str(weights.parent))) == hit


@pytest.mark.parametrize("again", [{"lora_int_id": 2}, {"lora_int_id": 1, "load_inplace": True}])
def test_an_adapter_that_is_saved_and_loaded_again_misses_in_vllms_own_cache_too(llama, again, tmp_path):
    weights = tmp_path / "adapter_model.safetensors"
    with Engine(llama, DENSE, extra=HOST) as engine:
        weights.write_bytes(b"first")
        engine.run(PROMPT, lora_request=LoRARequest("one", 1, str(tmp_path)))
        weights.write_bytes(b"second")
        lora = LoRARequest("one", lora_path=str(tmp_path), **again)
        assert [engine.run(PROMPT, lora_request=lora) for _ in range(2)] == [0, 128]


def test_files_that_change_after_their_adapter_was_loaded_do_not_name_its_blocks(llama, tmp_path):
    weights, lora = tmp_path / "a" / "adapter_model.safetensors", LoRARequest("one", 1, str(tmp_path / "a"))
    weights.parent.mkdir()
    with Engine(llama, DENSE, extra=disk(tmp_path / "kv")) as engine:
        weights.write_bytes(b"first")
        engine.core.add_lora(lora)
        weights.write_bytes(b"second")
        engine.run(PROMPT, lora_request=lora)
        engine.forget()
        assert engine.run(PROMPT, lora_request=lora) == 0
        engine.core.remove_lora(1)
        engine.core.add_lora(lora)
        assert engine.run(PROMPT, lora_request=lora) == 0
        engine.forget()
        assert engine.run(PROMPT, lora_request=lora) == 128


def test_an_adapter_from_memory_is_cached_until_it_may_have_been_replaced(llama):
    lora = LoRARequest("one", 1, "in a trainer's memory")
    with Engine(llama, DENSE, extra=HOST) as engine:
        assert [engine.run(PROMPT, lora_request=lora) for _ in range(2)] == [0, 128]
        engine.core.collective_rpc("add_lora")
        assert engine.run(PROMPT, lora_request=lora) == 0


def test_a_copied_folder_shares_blocks_and_other_weights_do_not(llama, tmp_path):
    copy, other = shutil.copytree(llama, tmp_path / "copy", copy_function=shutil.copyfile), tmp_path / "other"
    tiny_model(seed=1).save_pretrained(other)
    for model, hit in [(llama, 0), (copy, 128), (other, 0)]:
        with Engine(str(model), DENSE, extra=disk(tmp_path / "kv")) as engine:
            assert engine.run(PROMPT) == hit


def test_a_checkpoint_that_is_replaced_while_it_loads_gives_no_name(tmp_path):
    model, options = str(tmp_path / "model"), disk(tmp_path / "kv")
    tiny_model().save_pretrained(model)
    before_loading(vllm_config(model, extra=options), 0)
    tiny_model(seed=1).save_pretrained(model)
    with Engine(model, DENSE, extra=options) as engine:
        engine.run(PROMPT)
    before_loading(vllm_config(model, extra=options), 0)
    with Engine(model, DENSE, extra=options) as engine:
        assert engine.run(PROMPT) == 0


@pytest.mark.parametrize(
    ("load_format", "named", "hit"),
    [("dummy", {"weight_version": 1}, 0), ("tensorizer", {}, 0), ("pt", {}, 0), ("safetensors", {}, 128)],
)
def test_weights_that_may_not_be_the_checkpoints_never_store_under_its_name(llama, load_format, named, hit, tmp_path):
    with Engine(llama, DENSE, extra=disk(tmp_path) | named, load_format=load_format) as engine:
        engine.run(PROMPT)
    with Engine(llama, DENSE, extra=disk(tmp_path) | named) as engine:
        assert engine.run(PROMPT) == hit


@pytest.mark.skipif(vllm.__version__ != "0.32.0", reason="the version is part of the name")
def test_the_name_that_release_0_1_stored_blocks_under_is_kept(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_cpu_packing", lambda: ["X86", False])
    with Engine(llama, DENSE, ranks=2, blocks=80, extra=disk(tmp_path) | {"weight_version": "v1"}) as engine:
        versions = engine.workers[0]._worker._versions
    versions.by_split = True
    assert versions.first == "2c4ea54103e2175a3111e2bf8c4125d2ec3c930e1638e8d62a0c9e9fc53856ad"
