"""A model that looks at images. vLLM keeps what it has encoded, and that must not outlive the encoder's weights."""

import functools
import json
import sys
from unittest import mock

import numpy as np
import pytest
import tokenizers
import transformers
from PIL import Image

from blockmgr import RefitError
from blockmgr.bench.suites.engines.server import blockmgr_flags
from tests.engines.refitting import engine_process
from tests.tiny_models import VOCABULARY, save_llava, tokens

# vLLM's LLaVA imports this for another vision tower than ours, and it needs torchvision.
sys.modules.setdefault("transformers.models.pixtral.image_processing_pixtral", mock.Mock())

IMAGE = VOCABULARY - 1
UNUSED = ["model.vision_tower.encoder.layers.1.*", "model.vision_tower.post_layernorm.*"]
OPTIONS = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1}}


def llava(folder, seed):
    model, _ = save_llava(folder, seed)
    words = tokenizers.models.WordLevel({f"w{at}": at for at in range(IMAGE)} | {"<image>": IMAGE}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    transformers.LlavaProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1).save_pretrained(folder)
    return model


@functools.cache
def prompt():
    pixels = np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)
    return {"prompt_token_ids": [IMAGE, *tokens(40, 1)], "multi_modal_data": {"image": Image.fromarray(pixels)}}


def look(engine):
    with mock.patch.object(engine.llm, "reset_prefix_cache"):
        return engine.answer(prompt())


def look_after_a_refit(engine, tensors, busy):
    from vllm import SamplingParams

    before, steps = look(engine), engine.llm.llm_engine
    with pytest.raises(RefitError, match=r"name model\.vision_tower\.encoder\.layers\.1\.\S+ in skip"):
        engine.refit(tensors, skip=UNUSED[1:])
    look(engine)
    if busy:
        steps.add_request("running", prompt(), SamplingParams(max_tokens=6, ignore_eos=True))
        steps.step()
    engine.refit(tensors, skip=UNUSED)
    while steps.has_unfinished_requests():
        steps.step()
    return before, look(engine)


@pytest.mark.parametrize("connector", [False, True])
def test_an_image_is_encoded_again_after_a_refit(tmp_path, connector):
    states = [llava(tmp_path / str(seed), seed).state_dict() for seed in (0, 1)]
    with engine_process(tmp_path / "1", **OPTIONS) as run:
        expected = run(look)
    options = {"kv_transfer_config": json.loads(blockmgr_flags(host_bytes="4MiB")[1])} if connector else {}
    with engine_process(tmp_path / "0", **OPTIONS, **options) as run:
        first, second = run(look_after_a_refit, states[1], False)
        third = run(look_after_a_refit, states[0], True)[1]
    assert first != expected
    np.testing.assert_allclose([second, third], [expected, first], atol=1e-3)
