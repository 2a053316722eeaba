"""The child of `trials.py`: move real bytes through each named device or backend, and report on a line of JSON."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

import torch

from blockmgr.layouts import LayoutConfig, PhysicalLayout
from blockmgr.transfer.backends.nixl import Agent, bindings
from blockmgr.transfer.capabilities import probe

_NBYTES = 1 << 16
_PATH = "trial.bin"


def _pattern(device: str = "cpu") -> torch.Tensor:
    return (torch.arange(_NBYTES) % 251).to(torch.uint8).to(device)


def _compare(arrived: torch.Tensor) -> None:
    if not torch.equal(arrived.cpu(), _pattern()):
        raise RuntimeError("the bytes that arrived differ from those sent")


def _cpu() -> None:
    # Imported here, so that a C kernel that does not load fails this row and no other.
    from blockmgr.transfer.engine import TransferEngine

    config = LayoutConfig(num_blocks=2, num_layers=1, outer_dim=1, page_size=1, inner_dim=_NBYTES, dtype=torch.uint8)
    layout = PhysicalLayout.builder(config).fully_contiguous().allocate_system().build()
    blocks = layout.view(0).view(2, _NBYTES)
    blocks[0] = _pattern()
    with TransferEngine(capabilities=probe(mask="", trials=False)) as engine:
        engine.copy(layout, [0], layout, [1]).wait()
    _compare(blocks[1])


def _cuda(name: str) -> str:
    # The flips make the GPU run a kernel, which fails where torch was not built for this architecture.
    _compare(_pattern(name).flip(0).flip(0))
    return f"GPU-{torch.cuda.get_device_properties(name).uuid}"


def _register(agent: Agent, kind: Any, address: int, owner: int) -> Any:
    nixl = bindings()
    agent.raw.registerMem(nixl.nixlRegDList(kind, [(address, _NBYTES, owner, "")]), list(agent.backends.values()))
    return nixl.nixlXferDList(kind, [(address, _NBYTES, owner)])


def _register_tensor(agent: Agent, tensor: torch.Tensor) -> Any:
    return _register(agent, bindings().VRAM_SEG if tensor.is_cuda else bindings().DRAM_SEG, tensor.data_ptr(), 0)


def _transfer(agent: Agent, operation: Any, local: Any, remote: Any, peer: str) -> None:
    request = agent.raw.createXferReq(operation, local, remote, peer, "", list(agent.backends.values()))
    status = agent.raw.postXferReq(request)
    while status == bindings().NIXL_IN_PROG:  # The parent holds the deadline.
        status = agent.raw.getXferStatus(request)
    agent.raw.releaseXferReq(request)


def _file(backend: str, device: str) -> None:
    nixl, agent = bindings(), Agent([backend], require=[backend])
    sent = _pattern(device)
    arrived = torch.zeros_like(sent)
    if sent.is_cuda:
        torch.cuda.synchronize()
    file = _register(agent, nixl.FILE_SEG, 0, os.open(_PATH, os.O_RDWR | os.O_CREAT | os.O_TRUNC))
    _transfer(agent, nixl.NIXL_WRITE, _register_tensor(agent, sent), file, agent.name)
    _transfer(agent, nixl.NIXL_READ, _register_tensor(agent, arrived), file, agent.name)
    _compare(arrived)


def _ucx() -> None:
    sender, receiver = Agent(["UCX"], require=["UCX"]), Agent(["UCX"], require=["UCX"])
    sent, arrived = _pattern(), torch.zeros(_NBYTES, dtype=torch.uint8)
    local, remote = _register_tensor(sender, sent), _register_tensor(receiver, arrived)
    sender.raw.loadRemoteMD(receiver.raw.getLocalMD())
    _transfer(sender, bindings().NIXL_WRITE, local, remote, receiver.name)
    _compare(arrived)


def _attempt(name: str) -> dict[str, str | None]:
    try:
        if name.startswith("cuda:"):
            return {"failure": None, "uuid": _cuda(name)}
        if name == "cpu":
            _cpu()
        elif name == "UCX":
            _ucx()
        else:
            _file(name, "cuda:0" if name == "GDS" else "cpu")
    except Exception as error:  # Whatever went wrong is the finding.
        summary = str(error).strip().partition("\n")[0]
        return {"failure": f"its trial failed: {summary or type(error).__name__}"}
    return {"failure": None}


def main(names: list[str]) -> None:
    # NIXL and UCX log to stdout, so the reports keep it to themselves.
    with os.fdopen(os.dup(1), "w", buffering=1) as reports:
        os.dup2(2, 1)
        reports.write("ready\n")
        for name in names:
            reports.write(json.dumps(_attempt(name)) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
