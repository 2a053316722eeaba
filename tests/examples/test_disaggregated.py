import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from blockmgr.bench import namespaces
from blockmgr.errors import UnavailableError

EXAMPLE = Path(__file__).parents[2] / "examples" / "disaggregated.py"


@pytest.fixture
def machines():
    """torchrun's store listens on every interface, so it runs only where those lead nowhere."""
    with contextlib.ExitStack() as stack:
        try:
            yield stack.enter_context(namespaces.joined_namespaces())
        except UnavailableError as error:
            pytest.skip(str(error))


@pytest.mark.parametrize(
    "count", [1, pytest.param(2, marks=pytest.mark.sweep)], ids=["one machine", "two machines and a registry"]
)
def test_under_torchrun_the_decoder_gives_the_same_tokens_from_the_fetched_blocks(machines, count, tmp_path):
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    del environment["GLOO_SOCKET_IFNAME"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={count}", f"--nproc-per-node={2 // count}"]
    example = [str(EXAMPLE), f"--model={model}", "--tokens=12"]
    if count == 2:
        environment["UCX_TLS"] = "tcp"
        example += [f"--net-device={namespaces.DEVICE}", f"--registry={(tmp_path / 'registry').as_uri()}"]
    master = f"--master-addr={namespaces.ADDRESSES[0] if count == 2 else '127.0.0.1'}"
    with contextlib.ExitStack() as stack, open(tmp_path / "output", "a") as log:
        nodes = []
        for rank, name in enumerate(machines[:count]):
            command = ["ip", "netns", "exec", name, *torchrun, f"--node-rank={rank}", master, *example]
            nodes.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log)))
            stack.callback(nodes[-1].terminate)
        codes = [node.wait(240) for node in nodes]
    output = (tmp_path / "output").read_text()
    assert codes == [0] * count, output[-4000:]
    assert "verified: True" in output and "the lease ended: released" in output
    assert ("over TCP" if count == 2 else "over shared memory") in output
    assert "the same 12 tokens as one process gives alone" in output
