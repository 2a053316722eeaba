"""The size and the time of a delta after real AdamW steps: float32 master weights, published as bfloat16."""

from __future__ import annotations

import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import torch

from blockmgr.bench.harness import Bench
from blockmgr.bench.results import Measurement
from blockmgr.errors import IntegrityError
from blockmgr.transfer.engine import TransferEngine
from blockmgr.weights import Publisher, Receiver

_PAYLOADS: tuple[Literal["delta", "full"], ...] = ("delta", "full")
_TEXTS = (
    "A train leaves at nine and covers 180 kilometres at 60 kilometres an hour, so it is there at noon.",
    "To reverse a linked list, walk it once and point each node at the one before it. The tail becomes the head.",
    "Bread rises because yeast turns sugar into carbon dioxide, which the gluten traps in thousands of bubbles.",
    "The sum of the first n odd numbers is n squared, since each odd number wraps one more layer around the square.",
)


def run(bench: Bench, model: Path) -> None:
    import transformers

    batches: list[Any] = [list(text.encode()) for text in _TEXTS]
    if not bench.quick:
        batches = transformers.AutoTokenizer.from_pretrained(model)(list(_TEXTS))["input_ids"]
    for rate in (1e-6, 1e-5):
        trained = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        figures = _train(bench, trained, rate, batches[: 2 if bench.quick else None])
        for what, unit in (("size", "MB"), ("publish until ready", "ms"), ("prepare", "ms")):
            rows = [Measurement(f"payload={name}", "other", tuple(figures[name, what])) for name in _PAYLOADS]
            bench.record(f"after an AdamW step at {rate:g}: {what}", rows, unit=unit)


def _train(bench: Bench, model: Any, rate: float, batches: list[list[int]]) -> dict[tuple[str, str], list[float]]:
    optimizer, state = torch.optim.AdamW(model.parameters(), lr=rate, fused=True), model.state_dict()
    served = {name: tensor.bfloat16() for name, tensor in model.named_parameters()}
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        url, ends = bench.directory / "registry", []
        trainer, server = (stack.enter_context(TransferEngine()) for _ in range(2))
        for payload in _PAYLOADS:
            publisher = Publisher(
                url, model=f"{payload} payload", payload=payload, dtype=torch.bfloat16, engine=trainer
            )
            receiver = Receiver(url, model=f"{payload} payload", tensors=served, engine=server)
            ends.append((payload, stack.enter_context(publisher), stack.enter_context(receiver)))
            publisher.publish(state, version=0)
            receiver.update()
        for step, batch in enumerate(batches, 1):
            bench.progress(f"AdamW steps at {rate:g}", (step - 1) / len(batches))
            tokens = torch.tensor([batch])
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            for payload, publisher, receiver in ends:
                start = time.perf_counter()
                publisher.publish(state, version=step).ready.wait()
                ready = time.perf_counter()
                update = receiver.prepare()
                figures[payload, "prepare"].append(1e3 * (time.perf_counter() - ready))
                figures[payload, "publish until ready"].append(1e3 * (ready - start))
                figures[payload, "size"].append(update.nbytes / 1e6)
                receiver.commit()
                if not all(torch.equal(tensor, state[name].bfloat16()) for name, tensor in served.items()):
                    raise IntegrityError(f"after a {payload} payload, the receiver does not hold the trainer's weights")
    return figures
