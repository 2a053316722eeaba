"""`load` against the real `from_pretrained`."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from blockmgr import RefitError
from tests.tiny_models import tiny_model
from tests.weights import assert_same, blank, groups, parts, together

CAUSAL, BASE = transformers.AutoModelForCausalLM, transformers.AutoModel
EXPERTS = {"num_local_experts": 11, "num_experts_per_tok": 2, "intermediate_size": 16}


def assert_loads(job, folder, auto=CAUSAL):
    fresh = auto.from_pretrained(folder)
    module, loose = auto.from_config(fresh.config, dtype=fresh.dtype), blank(fresh.state_dict())
    for tensors in (module, loose):
        job.receiver(tensors).load(folder)
    for state in (module.state_dict(), loose):
        assert_same(state, fresh.state_dict())


def rewrite(file, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file, {"format": "pt"})


def stale_index(folder):
    tiny_model(seed=1).save_pretrained(folder, max_shard_size="400KB")
    tiny_model(seed=2).save_pretrained(folder)


def other_files(folder):
    tiny_model(seed=1).save_pretrained(folder, variant="fp16", max_shard_size="400KB")
    tiny_model(seed=2).save_pretrained(folder, max_shard_size="400KB")
    save_file({"lm_head.weight": torch.ones(1)}, folder / "consolidated.safetensors")


def named_in_the_config(folder):
    tiny_model(seed=1).save_pretrained(folder, variant="best")
    tiny_model(seed=2).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "model.best.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))


def in_two_shards(folder):
    tiny_model().save_pretrained(folder, max_shard_size="400KB")
    for at, file in enumerate(folder.glob("*.safetensors")):
        rewrite(file, lambda tensors, at=at: tensors | {"model.norm.weight": torch.ones(128) * at})


def hub_cache(folder):
    tiny_model().save_pretrained(folder, max_shard_size="400KB")
    (blobs := folder.with_name("blobs")).mkdir()
    for at, file in enumerate(list(folder.iterdir())):
        shutil.move(file, blobs / str(at))
        file.symlink_to(f"../blobs/{at}")


def tied(folder):
    tiny_model(tie_word_embeddings=True).save_pretrained(folder)


def tied_under_the_heads_name(folder):
    tied(folder)
    rewrite(
        folder / "model.safetensors", lambda t: {k.replace("model.embed_tokens", "lm_head"): v for k, v in t.items()}
    )


def old_buffers(folder):
    tiny_model().save_pretrained(folder)
    rewrite(folder / "model.safetensors", lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})


@pytest.mark.parametrize(
    "save",
    [
        stale_index,
        other_files,
        named_in_the_config,
        in_two_shards,
        hub_cache,
        tied,
        tied_under_the_heads_name,
        old_buffers,
    ],
)
def test_a_folder_loads_as_from_pretrained_reads_it(job, tmp_path, save):
    save(tmp_path / "model")
    assert_loads(job, tmp_path / "model")


def test_the_base_models_prefix_is_added_or_removed(job, tmp_path):
    tiny_model().save_pretrained(tmp_path / "whole")
    assert_loads(job, tmp_path / "whole", BASE)
    tiny_model(seed=1, tie_word_embeddings=True).model.save_pretrained(tmp_path / "base")
    served = tiny_model(tie_word_embeddings=True)
    job.receiver(served.state_dict()).load(tmp_path / "base")
    assert_same(served.state_dict(), CAUSAL.from_pretrained(tmp_path / "base").state_dict())


def test_legacy_names_are_understood(job, tmp_path):
    config = transformers.BertConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    BASE.from_config(config).save_pretrained(tmp_path)
    rewrite(
        tmp_path / "model.safetensors",
        lambda t: {
            k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v + 1 for k, v in t.items()
        },
    )
    assert_loads(job, tmp_path, BASE)


SWEPT = [
    "qwen2_moe",
    "qwen3_moe",
    "olmoe",
    "phimoe",
    "granitemoe",
    "gpt_oss",
    "gpt2",
    "gpt_neox",
    "gemma3_text",
    "jamba",
]


@pytest.mark.parametrize("kind", ["mixtral", *(pytest.param(kind, marks=pytest.mark.sweep) for kind in SWEPT)])
def test_experts_and_other_converted_tensors_load_as_from_pretrained_makes_them(job, tmp_path, kind):
    sizes = {"num_experts": 11, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    tiny_model(kind, **EXPERTS | (sizes if kind != "mixtral" else {})).save_pretrained(tmp_path, max_shard_size="300KB")
    assert_loads(job, tmp_path)


def test_ranks_take_slices_of_converted_tensors_or_keep_the_stored_names(job, tmp_path):
    (model := tiny_model("mixtral", **EXPERTS)).save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored.keys() != model.state_dict().keys()
    for wanted in (model.state_dict(), stored):
        lives = [parts(blank(wanted), 1, rank, 2) for rank in range(2)]
        receivers = [job.receiver(live, group=group) for live, group in zip(lives, groups(2), strict=True)]
        together(lambda _, receiver: receiver.load(tmp_path), receivers)
        assert_same(lives[1], parts(wanted, 1, 1, 2))


@pytest.mark.parametrize(
    ("saved", "served", "name"),
    [
        ({"attention_bias": True}, {}, "proj.bias"),
        ({"num_hidden_layers": 3}, {}, "layers.2"),
        ({}, {"tie_word_embeddings": True}, "lm_head"),
    ],
)
def test_another_models_folder_is_refused(job, tmp_path, saved, served, name):
    tiny_model(seed=1, **saved).save_pretrained(tmp_path)
    with pytest.raises(RefitError, match=name):
        job.receiver(model := tiny_model(**served)).load(tmp_path)
    assert_same(model.state_dict(), tiny_model(**served).state_dict())
