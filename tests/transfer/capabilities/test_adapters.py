"""Which adapter each GPU gets on described machines, and what the probe then says."""

import io
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from blockmgr.cli.probe import show
from blockmgr.transfer.capabilities import Limits
from blockmgr.transfer.capabilities.read import read_machine
from blockmgr.transfer.capabilities.rules import judge
from tests.nodes import Node


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Node(tmp_path)


def probed(node, **facts):
    return judge(replace(read_machine(node.root), **{"torch_build": "cuda", "limits": Limits(), **facts}))


def adapters(node):
    return [device.adapter for device in probed(node).devices if device.name.startswith("cuda:")]


def test_each_gpu_gets_an_adapter_of_its_own_on_its_switch_whichever_gpus_a_process_sees(node, monkeypatch):
    own = list(node.eight_gpus().values())
    assert adapters(node) == own
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,1")
    assert adapters(node) == [own[5], own[1]]


def test_a_nearer_adapter_that_is_slow_down_or_outside_the_container_is_passed_over(node):
    switch = "pci0000:00/0000:00:01.0/0000:01:00.0"
    node.gpu(f"{switch}/0000:02:00.0")
    for n, flaw in enumerate([{"gbps": 100}, {"state": "1: DOWN"}, {"node": False}]):
        node.adapter(f"mlx5_{n}", f"{switch}/0000:0{n + 3}:00.0", **flaw)
    node.adapter("mlx5_3", "pci0000:80/0000:81:00.0", numa=1)
    near = node.adapter("mlx5_4", "pci0000:40/0000:41:00.0")
    assert adapters(node) == [near]
    assert "/dev/infiniband" in probed(node).why_not("mlx5_2:1")


def test_a_virtual_machine_with_one_flat_bus_goes_by_numa_node(node):
    for n in range(4):
        node.gpu(f"pci0000:00/0000:00:1{n}.0", numa=n // 2)
        node.adapter(f"mlx5_{n}", f"pci0000:00/0000:00:2{n}.0", numa=n % 2)
    assert adapters(node) == ["mlx5_0:1", "mlx5_2:1", "mlx5_1:1", "mlx5_3:1"]


def test_the_probe_shows_adapters_trials_and_limits(node):
    node.eight_gpus()
    found = probed(node, trials={"GPUDirect:0": None, "GPUDirect:1": "its trial failed: no way"})
    rows = {row.name: row for row in found.rdma}
    assert (rows["GPUDirect:0"].tried, rows["GPUDirect:0"].route) == (True, "cuda:0 ↔ mlx5_0:1")
    assert "nvidia-peermem" in found.why_not("GPUDirect:1") and not rows["GPUDirect:2"].tried
    tight = probed(node, limits=Limits(cores=3, locked_bytes=8 << 20))
    assert "ulimit -l" in tight.why_not("mlx5_0:1") and "ulimit -l" in tight.why_not("GPUDirect:0")
    assert tight.to_dict()["limits"]["locked_bytes"] == 8 << 20
    show(tight, Console(file=(printed := io.StringIO()), width=200))
    assert any("cuda:7" in line and "mlx5_7:1" in line for line in printed.getvalue().splitlines())
    assert "8 MiB" in printed.getvalue().rpartition("Limits")[2]


def test_the_rdma_suite_takes_only_an_adapter_that_its_container_can_open(node):
    own_adapter = runpy.run_path(str(Path(__file__).parents[3] / "scripts/with-rdma"))["own_adapter"]
    node.adapter("mlx5_0", None, node=False)
    node.adapter("mlx5_1", None, state="1: DOWN")
    assert own_adapter(node.root) is None
    assert node.adapter("mlx5_2", None) == own_adapter(node.root)
