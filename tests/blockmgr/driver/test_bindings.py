"""The stand-in and our calls, against the real bindings."""

import contextlib
import inspect
import re
import threading
from pathlib import Path

import pytest
import torch
from cuda.bindings import driver as real

import blockmgr
from blockmgr import LayoutConfig, TransferEngine, UnavailableError, digest
from blockmgr.driver import Driver
from blockmgr.driver.runtime import TorchRuntime
from blockmgr.layouts.memory import allocate_host
from blockmgr.transfer.testing.standin.bindings import Bindings
from blockmgr.transfer.testing.strategies import LayoutSpec
from tests.gpus import standin  # noqa: F401

NAMES = [name for name in vars(Bindings) if name.startswith("cu")]


def has_driver():
    try:
        real.cuDriverGetVersion()
    except RuntimeError:
        return False
    return True


def test_the_stand_in_has_the_functions_that_we_call_and_none_waits_for_the_device():
    root = Path(blockmgr.__file__).parent
    sources = [path for room in ("driver", "layouts", "transfer") for path in (root / room).rglob("*.py")]
    called = {name for path in sources for name in re.findall(r'"(cu[A-Z]\w+)"', path.read_text())}
    assert called == set(NAMES)
    assert not called & {"cuCtxSynchronize", "cuMemFree", "cuMemFreeHost"}


@pytest.mark.parametrize("name", NAMES)
def test_a_function_takes_and_returns_what_the_real_one_does(name):
    function, bindings = getattr(real, name), Bindings(1)
    parameters = list(inspect.signature(getattr(bindings, name)).parameters)
    assert parameters == list(inspect.signature(function).parameters)
    section = function.__doc__.split("Returns\n")[-1].split("See Also")[0]
    bindings.refusals[name] = "UNKNOWN"
    assert len(getattr(bindings, name)(*parameters)) == len(re.findall(r"^\s*(?:CUresult|\w+ : .*)$", section, re.M))


@pytest.mark.parametrize(("version", "refused"), [("12.8.0", True), ("12.9.0", True), ("12.9.1", False)])
def test_bindings_that_hold_the_gil_are_refused(monkeypatch, version, refused):
    monkeypatch.setattr("cuda.bindings.__version__", version)
    with pytest.raises(UnavailableError, match=r">=12\.9\.1") if refused else contextlib.nullcontext():
        assert Driver(TorchRuntime()).cu is real


@pytest.mark.skipif(has_driver(), reason="the other tests call the driver itself")
def test_the_real_bindings_accept_the_arguments_of_every_call(standin, monkeypatch):  # noqa: F811
    """They convert their arguments before they look for the driver, so that must be their only complaint."""
    monkeypatch.setenv("BLOCKMGR_STREAM_FLAGS", "1")
    standin.bindings.cuInit(0)
    assert blockmgr.driver.active().in_use() is None
    config, order = LayoutConfig(3, 1, 1, 1, 1 << 20, torch.uint8), "block outer page head dim"
    kv, pinned, system = (LayoutSpec(config, order, kind).build() for kind in ("device", "pinned", "system"))
    with TransferEngine() as engine:
        engine.copy(pinned, [0], kv, [0]).wait()
        engine.copy(pinned, [0, 2], kv, [2, 0]).wait()
        standin.enqueue(None, (go := threading.Event()).wait)
        engine.copy(system, [0], kv, [0]).stream_wait(standin.stream())
        go.set()
    digest(kv.view(0)[0, 0, 0, 0, :64])
    gpu = blockmgr.driver.active().gpu(0)
    gpu.allocation_end(gpu.memory.take(1).address)
    allocate_host(4096, pinned=True)  # It is unlocked as it is dropped.
    gpu.call("cuStreamSynchronize", gpu.stream("any").handle)

    assert set(standin.bindings.last_arguments) == set(NAMES)
    for name, arguments in standin.bindings.last_arguments.items():
        with pytest.raises(UnavailableError, match="install a current NVIDIA driver"):
            Driver(TorchRuntime()).call(name, *arguments)
    with pytest.raises(TypeError):
        real.cuMemcpyBatchAsync([1], [2], [3], 1, [None], [0], 1, 0)
