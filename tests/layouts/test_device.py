"""Device and page-locked storage."""

# ruff: noqa: F811
import gc
import os

import pytest
import torch

from blockmgr import LayoutConfig, LayoutError, PhysicalLayout, UnavailableError, probe
from blockmgr.driver import numa
from blockmgr.layouts.memory import allocate_host
from blockmgr.transfer.testing import Sequential, checksum, fill
from tests.gpus import gpu, standin  # noqa: F401

CONFIG = LayoutConfig(5, 3, 2, 3, 70, torch.float16, 2)


def shaped():
    return PhysicalLayout.builder(CONFIG).fully_contiguous()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_error_has_the_probes_reason():
    why = probe(trials=False).why_not("cuda:0")
    with pytest.raises(UnavailableError) as caught:
        shaped().allocate_device().build()
    assert why in str(caught.value)
    pinned = shaped().allocate_pinned().build()
    assert not pinned.page_locked
    assert why in repr(pinned)


def test_a_masked_or_missing_gpu_is_refused(gpu, monkeypatch):
    with pytest.raises(UnavailableError, match="there is no cuda:99; choose from cuda:0"):
        shaped().allocate_device(99).build()
    monkeypatch.setenv("BLOCKMGR_DEVICE_MASK", "gpu_discrete")
    with pytest.raises(UnavailableError, match="is masked"):
        shaped().allocate_device().build()
    assert not shaped().allocate_pinned().build().page_locked


@pytest.mark.parametrize("index", [-1, "cuda:0", True, 0.0])
def test_a_device_is_an_index(index):
    for allocate in (shaped().allocate_device, shaped().allocate_pinned):
        with pytest.raises(LayoutError, match="pass a GPU's index"):
            allocate(index).build()


def test_device_memory_starts_zeroed_and_fills_like_the_hosts(gpu):
    last = gpu.count() - 1
    there, here = shaped().allocate_device(last).build(), shaped().allocate_system().build()
    assert (there.kind, there.device) == ("device", last)
    assert checksum(there) == checksum(here)
    for layout in (there, here):
        fill(layout, Sequential(), [1, 3])
    assert checksum(there) == checksum(here)


def test_wrap_tells_page_locked_memory_from_pageable(gpu):
    for pinned in (True, False):
        tensor = allocate_host(CONFIG.nbytes, pinned=pinned).tensor.view(CONFIG.dtype).view(5, 3, 2, 3, 70)
        assert shaped().wrap(tensor).build().page_locked == pinned


def test_wrap_knows_memory_that_torch_pinned_and_makes_no_context_of_its_own(standin, monkeypatch):
    def wrapped(memory):
        return shaped().wrap(memory.view(CONFIG.dtype).view(5, 3, 2, 3, 70)).build()

    assert not wrapped(torch.zeros(CONFIG.nbytes, dtype=torch.uint8)).page_locked
    assert not standin.bindings.active
    # As after `pin_memory=True` on a rank that uses the second GPU, and has put no tensor on it yet.
    monkeypatch.setattr(standin, "started", lambda: False)
    standin.bindings.active.add(1)
    assert wrapped(torch.from_numpy(standin.bindings.memory.allocate(CONFIG.nbytes, None))).page_locked
    assert standin.bindings.active == {1}


def test_pinned_memory_is_registered_at_its_exact_size_until_it_is_dropped(standin):
    layout = shaped().allocate_pinned().build()
    address, view = layout.view(0).data_ptr(), layout.view(1)
    assert standin.bindings.last_arguments["cuMemHostRegister"][:2] == (address, CONFIG.nbytes)
    del layout
    gc.collect()
    assert standin.bindings.memory.find(address)
    del view
    gc.collect()
    assert not standin.bindings.memory.find(address)


def test_memory_that_the_driver_will_not_lock_says_so(standin):
    standin.bindings.refusals["cuMemHostRegister"] = "NOT_SUPPORTED"
    assert "not page-locked: cuMemHostRegister failed with CUDA_ERROR_NOT_SUPPORTED" in repr(
        shaped().allocate_pinned().build()
    )


@pytest.mark.parametrize(("node", "placed"), [("0\n", True), ("-1\n", False)])
def test_pinned_memory_prefers_its_gpus_numa_node(standin, tmp_path, monkeypatch, node, placed):
    trial = allocate_host(4096)
    if not (os.path.exists("/proc/self/numa_maps") and numa.prefer(trial.address, 4096, 0)):
        pytest.skip("needs a kernel that allows mbind")
    (tmp_path / "0000:f1:00.0").mkdir()
    (tmp_path / "0000:f1:00.0/numa_node").write_text(node)
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path)
    layout = shaped().allocate_pinned(1).build()
    with open("/proc/self/numa_maps") as maps:
        assert (f"{layout.view(0).data_ptr():x} prefer:0" in maps.read()) == placed
