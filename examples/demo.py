"""Prefill a long prompt, offload its KV blocks to disk, restore them in a new process, and catch a corrupted block."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

from blockmgr import BlockmgrError
from blockmgr.integrations.transformers import PrefixCache
from blockmgr.sizes import format_size

NEW_TOKENS = 16
GOODS = ("copper", "salt", "timber", "wool", "tea", "glass", "barley")
PORTS = ("Bergen", "Lisbon", "Osaka", "Tunis", "Lima")


class Run(NamedTuple):
    first_token_seconds: float
    tokens: list[int]
    text: str


class Stopwatch(transformers.StoppingCriteria):
    """`generate` consults it after each token."""

    def __init__(self):
        self.start, self.first_token = time.perf_counter(), None

    def __call__(self, input_ids, scores, **kwargs):
        self.first_token = self.first_token or time.perf_counter() - self.start
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


class Worker:
    """A process with the model and the prompt."""

    def __init__(self, args, directory):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        # In bfloat16, a prompt that is run in two parts rounds otherwise than in one, and a close call can flip.
        self.model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        config = self.model.config.get_text_config()
        length = min(args.tokens, getattr(config, "max_position_embeddings", sys.maxsize) - NEW_TOKENS)
        self.prompt = torch.tensor([harbour_log(self.tokenizer, length)], device=self.model.device)
        kv = self.model.generate(self.prompt[:, :16], max_new_tokens=1, return_dict_in_generate=True)  # warms up
        kv = next(value for value in kv.values() if isinstance(value, transformers.Cache))
        token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in kv.layers) // 16
        self.disk = {"disk_dir": directory, "disk_bytes": 2 * token_bytes * (length + NEW_TOKENS) + (1 << 20)}

    def cache(self):
        # These weights never change. Unnamed, they would be digested at each call.
        return PrefixCache(self.model, weight_version="demo", **self.disk)

    def run(self, generator):
        watch, mask = Stopwatch(), torch.ones_like(self.prompt)
        output = generator.generate(
            self.prompt, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False, stopping_criteria=[watch]
        )
        tokens = output[0, self.prompt.shape[1] :].tolist()
        return Run(watch.first_token, tokens, self.tokenizer.decode(tokens))


def harbour_log(tokenizer, length):
    """A prompt of `length` tokens."""
    tokens = []
    for day in range(1, length):
        line = f"Day {day}: a ship from {PORTS[day % len(PORTS)]} brought {day * 7 % 90 + 2} crates of "
        tokens += tokenizer(f"{line}{GOODS[day % len(GOODS)]}.\n", add_special_tokens=False).input_ids
        if len(tokens) >= length:
            break
    return tokens[:length]


def say(text):
    print(text, flush=True)


def show(run):
    say(f"   first token after {run.first_token_seconds:.2f} s: {run.text!r}")
    return run


def prefill(args, directory):
    worker = Worker(args, directory)
    say(f"1. Process {os.getpid()} runs a prompt of {worker.prompt.shape[1]:,} tokens without a cache.")
    plain = show(worker.run(worker.model))
    say("2. It runs the prompt with an empty cache, and exits.")
    with worker.cache() as cache:
        cold = show(worker.run(cache))
        stats = cache.manager.stats()
    say(f"   {stats['disk_stored_blocks']:.0f} blocks, {format_size(int(stats['disk_stored_bytes']))}, went to disk")
    return plain, cold


def restore(args, directory):
    worker = Worker(args, directory)
    say(f"3. Process {os.getpid()} runs the prompt from the blocks on disk.")
    with worker.cache() as cache:
        warm = show(worker.run(cache))
        restored = cache.cached_tokens[0]
    say(f"   {restored:,} tokens were restored, every byte verified")
    say(f"4. One bit is flipped in {flip_a_bit(directory).relative_to(directory)}, and it runs the prompt again.")
    with worker.cache() as cache:
        damaged = show(worker.run(cache))
        caught = int(cache.manager.stats()["disk_corrupt_blocks"])
    say(f"   {caught} corrupt block was caught: the {cache.cached_tokens[0]:,} tokens before it were restored")
    return warm, damaged, restored, caught


def flip_a_bit(directory):
    """Three quarters of the way through what was written to the largest file."""
    path = max((path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    words = np.memmap(path, np.uint64, "r+")
    written = np.flatnonzero(words)
    words[written[len(written) * 3 // 4]] ^= np.uint64(1)
    words.flush()
    return path


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=4000, help="the prompt's length (default: %(default)s)")
    parser.add_argument("--dir", default=".", help="where the blocks go while it runs (default: here)")
    args = parser.parse_args()
    if args.tokens < 128:
        parser.error(f"--tokens is {args.tokens}; it takes 128 or more to show a hit")
    say(f"Loading {args.model}")
    try:
        with tempfile.TemporaryDirectory(prefix="blockmgr-demo-", dir=args.dir) as directory:
            plain, cold = in_new_process(prefill, args, Path(directory))
            warm, damaged, restored, caught = in_new_process(restore, args, Path(directory))
    except (BlockmgrError, OSError, ValueError) as error:
        sys.exit(f"demo: {error}")
    if any(run.tokens != plain.tokens for run in (cold, warm, damaged)):
        sys.exit("FAILED: the runs generated different tokens")
    if not restored or not caught:
        sys.exit("FAILED: no block was restored, or the flipped bit was not caught")
    without, with_cache = plain.first_token_seconds, warm.first_token_seconds
    say("\nAll four runs generated the same tokens.")
    say(f"Time to first token: {without:.2f} s without the cache, {with_cache:.2f} s with it.")


if __name__ == "__main__":
    main()
