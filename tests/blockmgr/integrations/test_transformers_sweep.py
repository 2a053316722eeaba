"""`PrefixCache.generate` against `generate`, over many architectures and adapters, with calls interleaved."""

import copy

import peft
import pytest
import torch
import transformers

from blockmgr.integrations.transformers import PrefixCache
from tests.architectures import ADAPTERS, CACHED, LONG, LORA, UNCACHED
from tests.tiny_models import tiny_model, tokens

RUN = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
QUICK = {"glm4_moe", "lfm2", "qwen2_5_vl", "lora", "prompt tuning"}


def sweep(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.sweep) for name in names]


def hits(cache, model, *prompts, **more):
    """Asserts that the call gives what `generate` gives."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    outputs = []
    for runner in (cache, model):  # In this order, so that the cache meets what the call before left in the model.
        torch.manual_seed(0)
        outputs.append(runner.generate(input_ids=ids, attention_mask=(ids != 0).long(), **RUN | more))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, atol=2e-3, rtol=1e-3)
    return cache.cached_tokens


def interleave(cache, model, cached, between=lambda: None):
    first, second = tokens(60, 0), tokens(37, 1)
    calls = [
        ([first], {}, [0]),
        ([second, first[:40] + tokens(30, 2)], {}, [0, 32]),
        ([first], {"do_sample": True}, [48]),
        ([second], {"num_beams": 2} if cached else {}, [32]),
        ([tokens(9, 3), first, second + tokens(40, 4)], {}, [0, 48, 32]),
    ]
    for prompts, options, expected in calls:
        assert hits(cache, model, *prompts, **options) == (expected if cached else [0] * len(prompts))
        between()


@pytest.mark.parametrize("kind", sweep(CACHED | UNCACHED))
def test_architectures(kind):
    model = tiny_model(kind, **(CACHED | UNCACHED)[kind])
    with PrefixCache(model, host_bytes="16MiB") as cache:
        interleave(cache, model, kind in CACHED)
        for name, tensor in model.state_dict().items():
            if name.endswith("e_score_correction_bias"):
                tensor.normal_(std=0.3)
                assert hits(cache, model, tokens(60, 0)) == [0]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 64}),
        ("llama", {"rope_parameters": LONG | {"original_max_position_embeddings": 64}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 64}),
        ("llama4_text", CACHED["llama4_text"] | {"floor_scale": 64, "no_rope_layers": [0, 1]}),
    ],
)
def test_models_that_change_with_the_length(kind, changes):
    model, prompt = tiny_model(kind, **changes), tokens(100, 0)
    # Dynamic frequencies stay as the last call left them, so the cache gets a model of its own.
    with PrefixCache(copy.deepcopy(model), host_bytes="16MiB") as cache:
        for length in (40, 100, 40, 62, 100, 62, 63, 64, 65):
            hits(cache, model, prompt[:length], prompt[:20])
        assert hits(cache, model, prompt[:40]) == [32]


@pytest.mark.sweep
def test_a_model_with_an_encoder():
    config = transformers.T5Config(vocab_size=512, d_model=32, d_ff=32, num_layers=1, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    with PrefixCache(model) as cache:
        interleave(cache, model, False)


def vision_model(kind):
    """The model, a prompt with an image, and the image."""
    torch.manual_seed(0)
    tower = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 2}
    if kind.startswith("qwen"):
        text = tiny_model("qwen2").config.to_dict() | {"model_type": f"{kind}_text"}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
        tower |= {"depth": 1, "num_heads": 2, "out_hidden_size": 128, "temporal_patch_size": 1, "window_size": 8}
        tower |= {"embed_dim": 32, "hidden_size": 128} if kind == "qwen2_vl" else {"deepstack_visual_indexes": [0]}
        more = {"vision_start_token_id": 520, "vision_end_token_id": 521, "video_token_id": 523}
        image = {"pixel_values": torch.randn(64, 12), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    else:
        text = tiny_model("gemma3_text" if kind == "gemma3" else "llama").config.to_dict()
        tower |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
        more, image = {"mm_tokens_per_image": 16}, {"pixel_values": torch.randn(1, 3, 8, 8)}
    text["vocab_size"] = 528
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **more)
    config.image_token_id = 522
    prompt = [5, 520, *[522] * 16, 521, 6, 7]
    if kind.startswith("qwen"):
        image["mm_token_type_ids"] = (torch.tensor([prompt]) == 522).int()
    return transformers.AutoModelForImageTextToText.from_config(config).eval(), prompt, image


@pytest.mark.parametrize("kind", sweep(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava", "gemma3"]))
def test_text_between_images(kind):
    model, prompt, image = vision_model(kind)
    with PrefixCache(model, host_bytes="16MiB") as cache:

        def look():
            assert hits(cache, model, prompt, **image) == [0]

        interleave(cache, model, True, look)


@pytest.mark.parametrize("name", sweep(ADAPTERS))
def test_adapters(name):
    kind, fields, cached = ADAPTERS[name]
    config, prompt = kind(task_type="CAUSAL_LM", **fields), tokens(60, 0)
    model = peft.get_peft_model(tiny_model(), copy.deepcopy(config)).eval()
    with model.disable_adapter():  # Some layers gain an attribute the first time.
        pass
    # With named weights, only the adapters' own state tells these apart.
    with PrefixCache(model, host_bytes="16MiB", weight_version="base") as cache:

        def without_it():
            with model.disable_adapter():
                seen.append(hits(cache, model, prompt))

        seen = []
        interleave(cache, model, cached, without_it)
        assert seen[0] == [0] and seen[-1] == [48 if cached else 0]
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        assert hits(cache, model, prompt) == [0]
        if name not in ("lora", "dora", "loha", "ia3"):
            return

        def scale():
            for layer in model.modules():
                if hasattr(layer, "scale_layer"):
                    layer.scale_layer(0.5)

        model.add_adapter("other", copy.deepcopy(config))
        model.eval()
        changes = [lambda: model.set_adapter("other"), lambda: model.set_adapter("default"), model.merge_adapter]
        for change in changes if name == "ia3" else [scale, *changes]:
            change()
            hits(cache, model, prompt)
            assert hits(cache, model, prompt) == [48]


@pytest.mark.sweep
def test_adapters_that_transformers_itself_manages():
    model, prompt = tiny_model(), tokens(60, 0)
    with PrefixCache(model, host_bytes="16MiB") as cache:
        steps = [lambda name=name: model.add_adapter(peft.LoraConfig(**LORA), name) for name in ("a", "b")]
        for step in (int, *steps, lambda: model.set_adapter("a"), model.disable_adapters, model.enable_adapters):
            step()
            model.eval()
            hits(cache, model, prompt)
            assert hits(cache, model, prompt) == [48]
