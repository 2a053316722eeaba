"""Every kernel compiles for the GPUs that engines run on. NVRTC needs no GPU."""

import importlib.metadata
import re
import subprocess

import pytest
import torch
from cuda.bindings import nvrtc

from blockmgr import DeviceError, UnavailableError
from blockmgr.driver.nvrtc import Program, compile_for
from blockmgr.transfer.backends.cuda.launch import COPY_PROGRAM, KERNELS
from blockmgr.transfer.testing.sleep import SLEEP_PROGRAM

ENTRIES = {COPY_PROGRAM: [b"copy_blocks"], SLEEP_PROGRAM: [b"spin", b"measure_ticks"]}


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_every_kernel_compiles_once_for_each_architecture(arch):
    assert {program.source for program in ENTRIES} == set(KERNELS.glob("*.cu"))
    for program, names in ENTRIES.items():
        image = compile_for(program, arch)
        assert image.startswith(b"\x7fELF")
        assert all(b".text." + name + b"\0" in image for name in names)
        assert compile_for(program, arch) is image


def test_the_copy_kernels_machine_code_spends_little_on_each_16_bytes_of_whole_lines(tmp_path):
    (image := tmp_path / "copy.cubin").write_bytes(compile_for(COPY_PROGRAM, 90))
    tool = next(file for file in importlib.metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm").locate()
    code, labels, loops = [], {}, []
    for line in subprocess.check_output([tool, "--print-code", image], text=True).splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif instruction := re.search(r"\*/\s+(.*);", line):
            code.append(instruction[1])
            if (jump := re.search(r"BRA.*(\.L\w+)", line)) and jump[1] in labels:
                loops.append(code[labels[jump[1]] :])

    loop = min((one for one in loops if sum(bool(re.match(r"LDG\S*\.128", step)) for step in one) == 8), key=len)
    assert len(loop) / 8 <= 45
    assert sum(step.startswith("IMAD.WIDE") for step in loop) >= 8 * 8, "this loop does not digest"
    assert not [step for step in loop if "LDL" in step or "STL" in step]
    assert max(map(int, re.findall(r"\bR(\d+)", " ".join(code)))) < 64


def test_a_gpu_newer_than_nvrtc_gets_ptx_with_wide_loads_and_no_local_arrays():
    ptx = compile_for(COPY_PROGRAM, 990)
    assert ptx.endswith(b"\0")
    assert b".entry copy_blocks" in ptx
    assert min(ptx.count(b"ld.global.cs.v4"), ptx.count(b"st.global.cs.v4")) >= 8
    assert b".target sm_90\n" in ptx
    assert b".local" not in ptx


def test_a_gpu_older_than_nvrtc_is_refused():
    with pytest.raises(UnavailableError, match="sm_30"):
        compile_for(SLEEP_PROGRAM, 30)


def test_code_that_the_driver_is_too_old_to_load_is_refused():
    major = nvrtc.nvrtcVersion()[1]
    assert compile_for(SLEEP_PROGRAM, 90, 1000 * major).startswith(b"\x7fELF")
    with pytest.raises(UnavailableError, match=rf"cuda-bindings=={major - 1}\.\*"):
        compile_for(SLEEP_PROGRAM, 90, 1000 * major - 910)


def test_a_compile_error_carries_the_log(tmp_path):
    (source := tmp_path / "wrong.cu").write_text("int value = missing;")
    with pytest.raises(DeviceError, match='"missing" is undefined'):
        compile_for(Program(source), 90)


def test_bindings_that_cannot_load_torchs_nvrtc_name_those_that_can(monkeypatch, tmp_path):
    def missing():
        raise RuntimeError('Failure finding "libnvrtc.so.13"')

    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", missing)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(UnavailableError, match=r"libnvrtc.so.13.*pip install 'cuda-bindings==12\.\*'"):
        compile_for(Program(tmp_path / "any.cu"), 90)
