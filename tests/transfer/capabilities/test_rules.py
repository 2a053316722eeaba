"""The probe's verdicts on described machines."""

import json
from dataclasses import FrozenInstanceError, replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import ConfigError
from blockmgr.transfer import capabilities
from blockmgr.transfer.capabilities import DeviceClass, Status
from blockmgr.transfer.capabilities.machine import Accelerator, Machine

GIB = 1 << 30
INTEL_GPU = Accelerator("intel", "Arc 140V", DeviceClass.GPU_INTEGRATED, memory_bytes=16 * GIB, kernel_driver="xe")
INTEL_NPU = Accelerator("intel", "AI Boost", DeviceClass.NPU, kernel_driver="intel_vpu")
RTX_3090 = Accelerator("nvidia", "RTX 3090", memory_bytes=24 * GIB, kernel_driver="nvidia", sm=86, cuda_index=0)
LAPTOP = Machine(memory_bytes=32 * GIB, accelerators=(RTX_3090, INTEL_GPU, INTEL_NPU), torch_build="cuda")


@pytest.fixture(autouse=True)
def no_mask(monkeypatch):
    monkeypatch.delenv("BLOCKMGR_DEVICE_MASK", raising=False)


def probe(mask=None, machine=None):
    with mock.patch.object(capabilities, "read_machine", lambda **_: machine):
        return capabilities.probe(mask, trials=False)


def rows(machine, mask=None):
    found = probe(mask, machine)
    return {row.name: row for row in (*found.devices, *found.backends)}


def test_an_absent_gpu_has_no_row_but_has_a_reason():
    found = probe(machine=Machine())
    assert list(rows(Machine())) == ["cpu", "POSIX", "UCX", "GDS"]
    assert "no NVIDIA GPU" in found.why_not("cuda:0")
    assert [found.why_not(name) for name in ("cpu", "POSIX", "UCX")] == [None] * 3


def test_a_gpu_past_the_last_is_told_which_there_are():
    assert "cuda:0, cuda:1" in probe(machine=Machine.with_cuda(2)).why_not("cuda:2")


def test_a_cpu_build_of_torch_beside_a_gpu_is_a_missing_runtime_not_a_broken_device():
    gpu = rows(replace(LAPTOP, torch_build="cpu"))["cuda:0"]
    assert gpu.status is Status.MISSING_RUNTIME
    assert (gpu.why, gpu.memory_bytes) == ("torch is a CPU build", 24 * GIB)
    assert "install a CUDA build of torch" in gpu.fix


def test_a_gpu_without_its_kernel_driver_says_so_when_cuda_is_asked_for():
    machine = Machine(accelerators=(replace(RTX_3090, kernel_driver="nouveau", cuda_index=None),))
    assert "nouveau; install the NVIDIA driver" in probe(machine=machine).why_not("cuda:0")


@pytest.mark.parametrize(
    ("machine", "name", "advice"),
    [
        (Machine(packages=frozenset()), "POSIX", "pip install nixl"),
        (Machine(packages=frozenset()), "UCX", "pip install nixl"),
        (replace(LAPTOP, packages=frozenset({"nixl"})), "cuda:0", "pip install cuda-bindings"),
        (Machine.with_cuda(), "GDS", "modprobe nvidia-fs"),
        (replace(Machine.with_cuda(gds=True), torch_build="cpu"), "GDS", "CUDA build of torch"),
        (LAPTOP, "npu:0", "pip install openvino"),
        (LAPTOP, "gpu:0", "XPU build of torch"),
        (Machine(accelerators=(replace(INTEL_NPU, kernel_driver=None),)), "npu:0", "intel_vpu"),
    ],
)
def test_what_is_missing_is_named(machine, name, advice):
    assert rows(machine)[name].status is Status.MISSING_RUNTIME
    assert advice in probe(machine=machine).why_not(name)


def test_gds_runs_with_a_gpu_and_its_module():
    assert probe(machine=Machine.with_cuda(gds=True)).why_not("GDS") is None


def test_rows_say_how_they_know():
    found = rows(replace(LAPTOP, trials={"cuda:0": "it fell off the bus", "POSIX": None}))
    assert (found["POSIX"].status, found["POSIX"].tried) == (Status.RUNNABLE, True)
    assert (found["UCX"].status, found["UCX"].tried) == (Status.RUNNABLE, False)
    assert (found["cuda:0"].status, found["cuda:0"].tried) == (Status.FAILED, True)
    assert "it fell off the bus" in found["GDS"].why


def test_rows_say_whether_only_exported_graphs_run():
    with_openvino = replace(LAPTOP, packages=LAPTOP.packages | {"openvino"})
    devices = probe(machine=with_openvino).devices
    assert all(device.runnable for device in devices)
    assert [device.name for device in devices if device.exported_graphs_only] == ["gpu:0", "npu:0"]
    assert not rows(replace(with_openvino, torch_build="xpu"))["gpu:0"].exported_graphs_only


def test_only_a_discrete_gpu_has_a_pool_of_its_own():
    found = probe(machine=LAPTOP)
    assert [(device.name, device.pool, device.memory_bytes) for device in found.devices] == [
        ("cpu", "host", 32 * GIB),
        ("cuda:0", "cuda:0", 24 * GIB),
        ("gpu:0", "host", 0),
        ("npu:0", "host", 0),
    ]
    assert found.pools == {"host": 32 * GIB, "cuda:0": 24 * GIB}


@pytest.mark.parametrize(
    ("sm", "formats"),
    [
        (70, {"gptq"}),
        (86, {"int8", "gptq"}),
        (89, {"int8", "fp8", "gptq"}),
        (90, {"int8", "fp8", "gptq"}),
        (120, {"fp8", "nvfp4", "gptq"}),
    ],
)
def test_weight_formats_follow_the_compute_capability(sm, formats):
    assert set(rows(Machine.with_cuda(sm=sm))["cuda:0"].formats) == {"dense"} | formats


def test_weight_formats_follow_the_cpu():
    assert rows(Machine(arch="x86_64"))["cpu"].formats == ("dense", "int8", "gptq")
    assert rows(Machine(arch="riscv64"))["cpu"].formats == ("dense",)


def test_a_masked_gpu_keeps_its_row_and_its_size():
    found = rows(LAPTOP, "gpu_discrete, cpu")
    assert (found["cuda:0"].status, found["cuda:0"].memory_bytes) == (Status.MASKED, 24 * GIB)
    assert found["cpu"].status is found["GDS"].status is Status.MASKED
    assert found["npu:0"].status is not Status.MASKED


@pytest.mark.parametrize(
    ("explicit", "masked"),
    [(None, ["cpu", "cuda:0"]), ("", []), ([], []), ("npu", ["npu:0"]), ([DeviceClass.CPU], ["cpu"])],
)
def test_the_mask_comes_from_the_environment_and_an_explicit_one_wins(monkeypatch, explicit, masked):
    monkeypatch.setenv("BLOCKMGR_DEVICE_MASK", " GPU_discrete, cpu,")
    assert [d.name for d in probe(explicit, LAPTOP).devices if d.status is Status.MASKED] == masked


def test_a_misspelt_mask_is_refused_unless_it_is_overridden(monkeypatch):
    monkeypatch.setenv("BLOCKMGR_DEVICE_MASK", "gpu")
    with pytest.raises(ConfigError, match=r"BLOCKMGR_DEVICE_MASK names 'gpu'.*gpu_discrete"):
        probe(machine=LAPTOP)
    with pytest.raises(ConfigError, match="the mask is 3"):
        probe(3, LAPTOP)
    assert probe("", LAPTOP).mask == frozenset()


def test_the_json_is_what_was_promised():
    promised = json.loads(Path(__file__).with_name("golden").joinpath("probe-v1.json").read_bytes())
    found = probe("npu", replace(LAPTOP, trials={"cpu": None, "UCX": "it broke"})).to_dict()
    for row in (*found["devices"], *found["backends"]):
        row.update({prose: row[prose] and "…" for prose in ("driver", "route", "why", "fix")})
    for row in found["devices"]:  # Added since.
        assert row.pop("adapter") is None
    assert {name: found[name] for name in promised} == promised


def test_a_failure_of_gds_costs_its_own_row_of_a_frozen_record():
    before = probe(machine=Machine.with_cuda(gds=True))
    after = probe(machine=replace(Machine.with_cuda(gds=True), trials={"GDS": "it hung"}))
    assert after.why_not("GDS").startswith("it hung; ")
    assert before.why_not("GDS") is after.why_not("UCX") is None
    assert len({before, after, probe(machine=Machine.with_cuda(gds=True))}) == 2
    with pytest.raises(FrozenInstanceError):
        before.devices = ()


accelerators = st.builds(
    Accelerator,
    vendor=st.sampled_from(["nvidia", "amd", "intel", "arm"]),
    model=st.just("a model"),
    device_class=st.sampled_from([DeviceClass.GPU_DISCRETE, DeviceClass.GPU_INTEGRATED, DeviceClass.NPU]),
    memory_bytes=st.sampled_from([None, GIB]),
    kernel_driver=st.sampled_from([None, "nvidia", "amdgpu", "amdxdna", "xe", "intel_vpu"]),
)
machines = st.builds(
    Machine,
    accelerators=st.lists(accelerators, max_size=4).flatmap(
        lambda some: st.sampled_from([(*some,), (RTX_3090, *some)])
    ),
    torch_build=st.sampled_from(["cpu", "cuda", "rocm", "xpu"]),
    packages=st.frozensets(st.sampled_from(["nixl", "cuda.bindings", "openvino", "onnxruntime", "voe"])),
    nvidia_fs=st.booleans(),
    trials=st.dictionaries(st.sampled_from(["cpu", "cuda:0", "UCX", "GDS"]), st.sampled_from([None, "it broke"])),
)


@given(machines, st.frozensets(st.sampled_from(DeviceClass)))
def test_every_row_of_any_machine_explains_itself(machine, mask):
    found = probe(mask, machine)
    assert len(rows(machine, mask)) == len(machine.accelerators) + 4
    for row in rows(machine, mask).values():
        assert bool(row.driver) == bool(row.route) == row.runnable == (found.why_not(row.name) is None)
        assert bool(row.why) == bool(row.fix) != row.runnable
        assert row.status is not Status.FAILED or machine.trials[row.name]
    for device in found.devices:
        assert "dense" in device.formats
        assert device.pool in found.pools
        assert device.device_class not in mask or device.status is Status.MASKED
    assert json.loads(json.dumps(found.to_dict())) == found.to_dict()
