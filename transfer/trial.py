"""The probe's child process: move real bytes through each named device or backend, and report on a line of JSON."""

from __future__ import annotations

import json
import os
import sys
from contextlib import ExitStack
from dataclasses import replace

import torch

from blockmgr.layouts import LayoutConfig, PhysicalLayout
from blockmgr.transfer.backends.nixl import variable
from blockmgr.transfer.backends.registry import BACKENDS
from blockmgr.transfer.capabilities import probe

_NBYTES, _LONG_RUN = 1 << 16, 4 << 20
_CONFIG = LayoutConfig(num_blocks=2, num_layers=1, outer_dim=1, page_size=1, inner_dim=_NBYTES, dtype=torch.uint8)


def _there_and_back(name: str) -> None:
    """The engine's own copies, so that a row is runnable only if they are."""
    # Imported here, so that a C kernel that does not load is a finding.
    from blockmgr.transfer.engine import TransferEngine, resources_of

    kind, _, device = name.partition(":")
    registration, pattern = BACKENDS[kind], (torch.arange(_NBYTES) % 251).to(torch.uint8)
    with TransferEngine(staging_bytes=1 << 20) as engine:
        backend = resources_of(engine).backend(registration.backend)
        here, there = backend.probe(PhysicalLayout.builder(_CONFIG).fully_contiguous(), int(device or 0))
        here.view(0)[0] = pattern.view(here.view(0)[0].shape)
        out = engine.copy(here, [0], there, [0]).wait()
        back = engine.copy(there, [0], here, [1], expect=out.digests).wait()
    for hop, route in zip(registration.hops, (back.route, out.route), strict=True):
        if hop not in route.hops:
            raise RuntimeError(route.why.partition(";")[0].removeprefix(f"{name} is not runnable: "))
    if not torch.equal(here.view(0)[1].cpu().flatten(), pattern):
        raise RuntimeError("the bytes that arrived differ from those sent")


def _through_an_adapter(name: str) -> None:
    """Two engines, which are left no other way. UCX refuses to read a GPU's memory unless the adapter itself can."""
    from blockmgr.transfer.engine import TransferEngine

    kind, _, index = name.partition(":")
    shaped = PhysicalLayout.builder(replace(_CONFIG, inner_dim=_LONG_RUN)).fully_contiguous()
    if on_gpu := kind == "GPUDirect":
        (port,) = (device.adapter for device in probe(trials=False).devices if device.name == f"cuda:{index}")
        theirs, ours = (shaped.allocate_device(int(index)).build() for _ in range(2))
    else:
        port, theirs, ours = name, shaped.allocate_system().build(), shaped.allocate_system().build()
    pattern = (torch.arange(_LONG_RUN) % 251).to(torch.uint8)
    theirs.view(0)[0] = pattern.view(theirs.view(0)[0].shape)
    theirs.view(0).cpu()  # It waits for the GPU.
    with variable("UCX_TLS", "^sm,cuda_ipc"), ExitStack() as stack:
        owner, reader = (stack.enter_context(TransferEngine(net_device=f"{port},lo")) for _ in range(2))
        route = reader.copy(reader.attach(owner.export(theirs)), [0], ours, [0]).wait().route
    if ("RDMA, read in place" if on_gpu else "RDMA") not in route.why:
        raise RuntimeError(f"the adapter cannot reach the memory, so the bytes went by {route}")
    if not torch.equal(ours.view(0)[0].cpu().flatten(), pattern):
        raise RuntimeError("the bytes that arrived differ from those sent")


def attempt(name: str) -> dict[str, str | None]:
    try:
        (_there_and_back if name.partition(":")[0] in BACKENDS else _through_an_adapter)(name)
        if name.startswith("cuda:"):
            return {"failure": None, "uuid": f"GPU-{torch.cuda.get_device_properties(name).uuid}"}
    except Exception as error:  # Whatever went wrong is the finding.
        summary = str(error).strip().partition("\n")[0].removeprefix("its trial failed: ")
        return {"failure": f"its trial failed: {summary or type(error).__name__}"}
    return {"failure": None}


def main(names: list[str]) -> None:
    # NIXL and UCX log to stdout, so the reports keep it to themselves.
    with os.fdopen(os.dup(1), "w", buffering=1) as reports:
        os.dup2(2, 1)
        reports.write("ready\n")
        for name in names:
            reports.write(json.dumps(attempt(name)) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
