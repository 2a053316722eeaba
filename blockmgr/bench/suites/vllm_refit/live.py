"""A trainer's new weights into a live server at TP=2: by `refit`, and by saving a checkpoint that vLLM reloads."""

from __future__ import annotations

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Measurement, Target
from blockmgr.bench.suites.engines.server import VllmServer
from blockmgr.errors import IntegrityError
from blockmgr.integrations.vllm import trainer
from blockmgr.weights import Publisher

_QWEN_0_5B = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151936}
_QWEN_0_5B |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
_TINY = {"intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 512}
_FLAGS = [
    *("--tensor-parallel-size", "2", "--dtype", "bfloat16", "--max-model-len", "128", "--max-num-seqs", "1"),
    *("--max-num-batched-tokens", "128", "--num-gpu-blocks-override", "8"),
    *("--weight-transfer-config", '{"backend": "blockmgr"}'),
    *("--worker-extension-cls", f"{__package__}.extension.RankFigures"),
]
_OURS, _RELOAD, _COPY = "blockmgr, verified", "save a checkpoint, reload_weights", "one copy of a rank's share"


class _Pauses(logging.Handler):
    """How long `refit` has held the server each time, from the record that it logs."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def emit(self, record: Any) -> None:
        self.seconds.append(record.args["seconds"])


class _Training:
    """Owns random weights that go back and forth between two values, and the server's answer for each."""

    def __init__(self, folder: Path, quick: bool) -> None:
        config = transformers.AutoConfig.for_model("qwen2", **_QWEN_0_5B | (_TINY if quick else {}))
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
        noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).div(20).bfloat16()
        self.state = {
            name: noise.roll(at).repeat(-(-each.numel() // len(noise)))[: each.numel()].view(each.shape).clone()
            for at, (name, each) in enumerate(model.named_parameters())
        }
        self.folder, self._turned, self._answers = folder, False, dict[bool, object]()
        self.save()

    def step(self) -> None:
        self._turned = not self._turned
        for tensor in self.state.values():
            tensor.copy_(tensor.flip(0))

    def save(self) -> None:
        save_file(self.state, self.folder / "model.safetensors", {"format": "pt"})

    def check(self, server: VllmServer) -> None:
        reply = server.complete([5, 6, 7], 1, logprobs=0, return_tokens_as_token_ids=True)
        answer = reply["choices"][0]["logprobs"]["token_logprobs"]
        if self._answers.setdefault(self._turned, answer) != answer or self._answers.get(not self._turned) == answer:
            raise IntegrityError("after a refit, the server does not answer as it did on the same weights")


def run(bench: Bench) -> None:
    bench.progress("starting vLLM", 0)
    training, registry = _Training(bench.directory / "model", bench.quick), bench.directory / "job"
    versions, ours, others = itertools.count(), _Pauses(), defaultdict[str, list[float]](list)
    with ExitStack() as stack:
        server = VllmServer(str(training.folder), _FLAGS, bench.directory / "server.log", {"OMP_NUM_THREADS": "1"})
        stack.callback(server.stop)
        publisher = stack.enter_context(Publisher(registry, model="policy"))
        stack.callback(trainer.log.setLevel, trainer.log.level)
        stack.callback(trainer.log.removeHandler, ours)
        trainer.log.setLevel(logging.INFO)
        trainer.log.addHandler(ours)
        server.wait_ready()
        training.check(server)

        def ranks(method: str, **kwargs: str) -> Any:
            results = server.post("/collective_rpc", method=method, kwargs=kwargs)["results"]
            return [float(each) if isinstance(each, str) else each for each in results]  # vLLM sends a number as text.

        def refit() -> None:
            publisher.publish(training.state, version=(version := next(versions)))
            trainer.refit(server.url, registry, model="policy", version=version)

        def reload() -> None:
            training.save()
            start = time.perf_counter()
            server.open("/sleep?level=0&mode=wait").close()
            ranks("reload_weights", weights_path=str(training.folder))
            server.reset()
            server.open("/wake_up?tags=scheduling").close()
            others[_RELOAD].append(time.perf_counter() - start)

        def contender(name: str, way: Callable[[], None]) -> Contender:
            def before() -> None:
                training.check(server)
                others[_COPY].append(max(ranks("copy_seconds")))
                training.step()
                server.wait_idle()

            return Contender(name, "ours" if name == _OURS else "peer", way, before)

        resident = ranks("resident_bytes")
        training.step()
        refit()
        grown = [after - before for before, after in zip(resident, ranks("resident_bytes"), strict=True)]
        shares, read, kept = zip(*ranks("refit_bytes"), strict=True)
        ways = [contender(_OURS, refit), contender(_RELOAD, reload)]
        bench.compare("a live server at TP=2: the whole refit", ways, target=Target(1 / 3))
        training.check(server)

    def ms(seconds: list[float]) -> tuple[float, ...]:
        return tuple(1e3 * each for each in seconds[-bench.repeats :])

    pause = Measurement(_OURS, "ours", ms(ours.seconds))
    reloading, copying = (
        Measurement(_RELOAD, "peer", ms(others[_RELOAD])),
        Measurement(_COPY, "limit", ms(others[_COPY])),
    )
    bench.record("a live server at TP=2: the pause", [pause, reloading], unit="ms", target=Target(1 / 5))
    bench.record("the pause, beside a copy", [pause, copying], unit="ms", target=Target(2, "limit"))
    sizes = [
        Measurement("read", "ours", (max(read) / 1e6,)),
        Measurement("kept between refits", "ours", (max(kept) / 1e6,)),
        Measurement("growth of its process, with libraries", "other", (max(grown) / 1e6,)),
        Measurement("its share", "limit", (max(shares) / 1e6,)),
    ]
    bench.record("a live server at TP=2: a rank's bytes", sizes, unit="MB", target=Target(1.1, "limit"))
