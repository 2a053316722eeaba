"""Reading a machine from a tree of files laid out as Linux lays them out."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from blockmgr.transfer.capabilities import nvidia
from blockmgr.transfer.capabilities.machine import Machine
from blockmgr.transfer.capabilities.read import read_machine
from blockmgr.transfer.capabilities.rules import judge


class Tree:
    def __init__(self, root):
        self.root = root
        self.write("proc/meminfo", "MemTotal:       16777216 kB\nMemFree:  1 kB\n")
        self.write("proc/cpuinfo", "processor\t: 0\nmodel name\t: Some CPU @ 3 GHz\n")

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def pci(self, address, ids, pci_class, driver=None):
        bound = f"DRIVER={driver}\n" if driver else ""
        self.write(f"sys/bus/pci/devices/{address}/uevent", f"{bound}PCI_CLASS={pci_class}\nPCI_ID={ids}\n")

    def nvidia(self, minor, node=True):
        address = f"0000:{minor + 1:02x}:00.0"
        self.pci(address, "10DE:2330", "30200", "nvidia")
        self.write(
            f"proc/driver/nvidia/gpus/{address}/information",
            f"Model: \t\t H100 {minor}\nGPU UUID: \t GPU-{minor}abc\nDevice Minor: \t {minor}\n",
        )
        if node:
            self.write(f"dev/nvidia{minor}")

    def smi(self, script):
        self.write("bin/nvidia-smi", f"#!/bin/sh\n{script}\n")
        (self.root / "bin/nvidia-smi").chmod(0o755)

    def devices(self, **options):
        return judge(read_machine(self.root, **options)).devices[1:]

    def names(self):
        return {device.name: device.model for device in self.devices()}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Tree(tmp_path)


def test_a_server_without_a_gpu_lists_neither_its_management_chip_nor_a_switch(tree):
    tree.pci("0000:03:00.0", "1A03:2000", "30000", "ast")
    tree.pci("0000:04:00.0", "10DE:22A3", "68000", "nvidia-nvswitch")
    tree.write("sys/bus/pci/devices/0000:05:00.0/uevent", "nonsense")
    machine = read_machine(tree.root)
    assert (machine.cpu_model, machine.memory_bytes, machine.accelerators) == ("Some CPU @ 3 GHz", 16 << 30, ())


def test_a_machine_that_shows_nothing_still_has_a_cpu(tree):
    assert judge(read_machine(tree.root / "nothing")).pools == {"host": None}


def test_integrated_devices_are_told_from_cards(tree):
    tree.pci("0000:00:02.0", "8086:7D55", "30000", "i915")
    tree.pci("0000:00:0b.0", "8086:7D1D", "120000", "intel_vpu")
    tree.pci("0000:03:00.0", "1002:744C", "30000", "amdgpu")
    tree.pci("0000:03:00.1", "1002:AB30", "40300", "snd_hda_intel")
    tree.write("sys/bus/pci/devices/0000:03:00.0/mem_info_vram_total", "25753026560\n")
    tree.pci("0000:c4:00.0", "1002:15BF", "30000", "amdgpu")
    tree.pci("0000:c4:00.2", "1022:15C7", "108000", "ccp")
    tree.write("sys/bus/pci/devices/0000:c4:00.0/mem_info_vram_total", "536870912\n")
    tree.pci("0000:c5:00.1", "1022:1502", "118000")
    mali = tree.root / "sys/bus/platform/drivers/panthor/fb000000.gpu"
    mali.mkdir(parents=True)
    (mali / "driver").symlink_to(mali.parent)
    assert [(d.device_class, d.pool, d.memory_bytes) for d in tree.devices()] == [
        ("gpu_integrated", "host", 0),
        ("npu", "host", 0),
        ("gpu_discrete", "gpu:1", 25753026560),
        ("gpu_integrated", "host", 0),
        ("npu", "host", 0),
        ("gpu_integrated", "host", 0),
    ]


def test_a_container_numbers_only_the_gpus_that_it_was_given(tree):
    tree.nvidia(0, node=False)
    tree.nvidia(1)
    assert tree.names() == {"cuda:0": "H100 1", "nvidia:0": "H100 0"}
    assert "container" in tree.devices()[1].why


@pytest.mark.parametrize(
    ("visible", "order"),
    [("2,0", [2, 0]), ("", []), ("-1", []), ("1,7,0", [1]), ("GPU-2a, GPU-1abc", [2, 1]), ("MIG-f00", [0])],
)
def test_cuda_visible_devices_renumbers_and_hides(tree, monkeypatch, visible, order):
    for minor in range(3):
        tree.nvidia(minor)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices = tree.devices()
    assert [(d.name, d.model) for d in devices[: len(order)]] == [
        (f"cuda:{n}", f"H100 {m}") for n, m in enumerate(order)
    ]
    assert [d.why for d in devices[len(order) :]] == ["the GPU is hidden by CUDA_VISIBLE_DEVICES"] * (3 - len(order))


def test_a_gpu_with_no_driver_is_listed(tree):
    tree.pci("0000:01:00.0", "10DE:2204", "30000")
    [gpu] = tree.devices()
    assert (gpu.status, gpu.fix) == ("missing_runtime", "install the NVIDIA driver")


def test_nvidia_smi_adds_size_and_formats_only_when_asked(tree):
    tree.nvidia(0)
    tree.smi("echo '00000000:01:00.0, GPU-0abc, 24576, 8.6, NVIDIA GeForce RTX 3090'")
    assert tree.devices()[0].memory_bytes is None
    [gpu] = tree.devices(ask_driver=True)
    assert (gpu.name, gpu.memory_bytes, gpu.formats) == ("cuda:0", 24 << 30, ("dense", "int8", "gptq"))


def test_a_sandbox_that_hides_the_drivers_files_still_finds_its_gpu(tree):
    tree.smi("echo '0000000F:01:00.0, GPU-0abc, [N/A], 12.1, NVIDIA GB10'")
    [gpu] = tree.devices()
    assert (gpu.name, gpu.device_class, gpu.pool) == ("cuda:0", "gpu_integrated", "host")
    tree.smi("exit 9")
    assert tree.devices() == (gpu,), "reading asks nvidia-smi once"
    assert tree.devices(ask_driver=True) == ()
    tree.write("dev/nvidia5")
    tree.write("dev/nvidiactl")
    assert list(tree.names()) == ["cuda:0"]


def test_a_stuck_nvidia_smi_does_not_hold_the_probe(tree, monkeypatch):
    tree.nvidia(0)
    tree.smi("exec /bin/sleep 1000")
    monkeypatch.setattr(nvidia, "SMI_TIMEOUT", 0.05)
    assert [device.name for device in tree.devices(ask_driver=True)] == ["cuda:0"]


@pytest.mark.parametrize(
    ("version", "build"),
    [
        ("cuda: Optional[str] = '12.8'\nhip: Optional[str] = None", "cuda"),
        ("cuda = None\nhip = '6.2'", "rocm"),
        ("__all__ = ['cuda']\ncuda: Optional[str] = None\ngit_version = 'abc'", "cpu"),
    ],
)
def test_reading_learns_the_torch_build_and_imports_nothing_heavy(tree, version, build):
    tree.write("site/torch/__init__.py", "raise SystemExit('torch was imported')")
    tree.write("site/torch/version.py", version)
    program = (
        "import sys; from blockmgr.transfer.capabilities import probe, read_machine; probe(trials=False);"
        "print(read_machine().torch_build, [m for m in sys.modules if m.startswith(('nixl', 'cuda.bindings'))])"
    )
    path = os.pathsep.join([str(tree.root / "site"), *sys.path])
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}, text=True)
    assert output == f"{build} []\n"


@pytest.mark.parametrize(
    ("line", "variable", "used"),
    [
        ('"use_pci_p2pdma": true,', None, True),
        ('// "use_pci_p2pdma": true,', None, False),
        ('"use_pci_p2pdma": false,', "true", True),
        ('"use_pci_p2pdma": true,', "false", False),
    ],
)
def test_p2pdma_is_read_from_cufiles_settings(tmp_path, monkeypatch, line, variable, used):
    Tree(tmp_path).write("etc/cufile.json", f'{{\n  // Comments.\n  "properties": {{\n    {line}\n  }}\n}}')
    if variable is not None:
        monkeypatch.setenv("CUFILE_USE_PCIP2PDMA", variable)
    assert read_machine(tmp_path).p2pdma == used
    assert (judge(replace(Machine.with_cuda(), p2pdma=used)).why_not("GDS") is None) == used
