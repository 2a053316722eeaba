"""Real GRPO steps against a live vLLM, whose log-probabilities must be the trainer's after each."""

import itertools

import pytest
import torch
import transformers

from tests.engines.client import ask
from tests.tiny_models import VOCABULARY, tiny_model, tokens

PROMPT = tokens(40, 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tokenizers

    folder = tmp_path_factory.mktemp("policy")
    tiny_model("mixtral", num_local_experts=4, num_experts_per_tok=2).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(launch, folder):
    server = launch(
        folder, "--weight-transfer-config", '{"backend": "blockmgr"}', "--no-skip-tokenizer-init", forked=False
    )
    server.wait_ready()
    return server


@torch.no_grad()
def check(server, model):
    answer = ask(server, PROMPT, 6)
    logits = model(torch.tensor([PROMPT + answer.tokens])).logits[0, len(PROMPT) - 1 : -1]
    assert answer.logprobs == pytest.approx(logits.log_softmax(-1)[range(6), answer.tokens].tolist(), abs=2e-3)
    return answer.logprobs


def make_trainer(folder, tmp_path, reward, peft_config=None, **settings):
    import datasets
    import trl

    from blockmgr.integrations.trl import GRPOTrainer

    quiet = {"report_to": [], "save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True}
    small = {"max_steps": 3, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6}
    return GRPOTrainer(
        model=str(folder),
        reward_funcs=reward,
        args=trl.GRPOConfig(output_dir=str(tmp_path / "out"), learning_rate=3e-3, **quiet, **small, **settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": [f"w{at} w9 w{at * 2}" for at in range(5, 13)]}),
        peft_config=peft_config,
        registry=tmp_path / "job",
    )


@pytest.mark.parametrize("lora", [False, True])
def test_the_server_follows_each_step_of_grpo(server, folder, tmp_path, lora):
    import peft

    seen = []

    def reward(completion_ids, **_):  # TRL calls this after each sync, and before the step.
        seen.append(check(server, trainer.model))
        return [float(sum(token % 2 for token in ids)) for ids in completion_ids]

    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=128) if lora else None
    trainer = make_trainer(
        folder, tmp_path, reward, config, use_vllm=True, vllm_mode="server", vllm_server_base_url=server.url
    )
    trainer.train()
    seen.append(check(server, trainer.model))

    assert len(seen) == 4
    for before, after in itertools.pairwise(seen):
        assert after != pytest.approx(before, abs=2e-2)


def test_a_trainer_with_no_server_is_refused(folder, tmp_path):
    from blockmgr import ConfigError

    with pytest.raises(ConfigError, match="use_vllm=True"):
        make_trainer(folder, tmp_path, lambda completions, **_: [0.0] * len(completions))


def test_an_adapter_that_trl_would_never_ask_for_is_refused(tmp_path):
    from blockmgr import ConfigError
    from blockmgr.integrations.trl import GRPOTrainer

    with pytest.raises(ConfigError, match="leave out adapter"):
        GRPOTrainer(registry=tmp_path, publisher={"adapter": True})
