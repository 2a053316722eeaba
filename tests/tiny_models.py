"""Small random models whose output depends on every token of the prompt."""

import random

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 512
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_SHARED | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def save_llava(folder, seed=0):
    """With the vision tower's names that published checkpoints have. The last token stands for an image."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=32, patch_size=8, **sizes)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny_model().config, image_token_index=VOCABULARY - 1, image_seq_length=16
    )
    torch.manual_seed(seed)
    (model := transformers.LlavaForConditionalGeneration(config)).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    saved = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone() for name, tensor in saved.items()
    }
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
    return model, set(saved)


def tokens(count, seed):
    return random.Random(seed).choices(range(3, VOCABULARY), k=count)
