"""Greedy answers over HTTP, compared as tokens and as log-probabilities."""

import time
from typing import NamedTuple

import pytest

# Saves a process, in servers that only give the right answers.
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached: int

    def agrees_with(self, other):
        return self.tokens == other.tokens and self.logprobs == pytest.approx(other.logprobs, abs=2e-3)


def ask(server, prompt, tokens=8, **body):
    reply = server.complete(prompt, tokens, logprobs=0, return_tokens_as_token_ids=True, **body)
    choice, details = reply["choices"][0], reply["usage"]["prompt_tokens_details"]
    return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"], details["cached_tokens"])


def ready(*servers):
    for server in servers:
        server.wait_ready()
    return servers


def wait_for_disk(server, blocks):
    """Figures travel with the engine's steps, so this keeps it stepping."""
    deadline = time.monotonic() + 60
    while server.metric("blockmgr_stored_blocks_total", tier="disk") < blocks:
        assert time.monotonic() < deadline
        ask(server, [5], 1)
