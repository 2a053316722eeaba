import itertools

import pytest

import tests.engines.forks  # noqa: F401
from blockmgr.bench.suites.engines.server import VllmServer
from tests.tiny_models import tiny_model

# Few blocks and a small batch, so that vLLM evicts, preempts and cuts prompts into chunks.
SMALL = {
    "--dtype": "float32",
    "--block-size": "32",
    "--max-model-len": "512",
    "--max-num-batched-tokens": "160",
    "--max-num-seqs": "8",
    "--num-gpu-blocks-override": "40",
}


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    tiny_model().save_pretrained(path)
    return str(path)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Starts servers without waiting for them, and stops what is left at the end. Forked ones start sooner."""
    logs, numbers, servers = tmp_path_factory.mktemp("logs"), itertools.count(), []

    def launch(model, *flags, env=None, forked=True):
        small = [*itertools.chain(*SMALL.items()), "--enable-prompt-tokens-details"]
        servers.append(VllmServer(str(model), [*small, *flags], logs / f"{next(numbers)}.log", env, forked))
        return servers[-1]

    yield launch
    for server in servers:
        server.stop()
