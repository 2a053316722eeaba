"""Ctrl-C, fork and exit, with work on the GPU."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from blockmgr import BlockmgrError, LayoutConfig, TransferEngine, TransferHandle, UnavailableError, digest, driver
from blockmgr.transfer.backends.cuda import CudaBackend
from blockmgr.transfer.testing import CudaSleep, Seeded, checksum, fill
from blockmgr.transfer.testing.strategies import LayoutSpec
from tests.interrupting import at_every_step

CONFIG = LayoutConfig(3, 2, 1, 1, 64, torch.uint8)


def layout(storage):
    return LayoutSpec(CONFIG, "block layer outer page head dim", storage).build()


@pytest.fixture
def lent(standin, monkeypatch):
    """The mailboxes and buffers that are out."""
    pool, out = driver.active().gpu(0).pinned, set()
    take, give_back = pool.take, pool.give_back
    monkeypatch.setattr(pool, "take", lambda nbytes: out.add(loan := take(nbytes)) or loan)
    monkeypatch.setattr(pool, "give_back", lambda loan: out.remove(loan) or give_back(loan))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield out
    signal.signal(signal.SIGINT, handler)


def left_as_it_was(standin):
    thread = standin.bindings.thread
    return not thread.contexts and thread.mode.name.endswith("GLOBAL")


def test_ctrl_c_anywhere_in_a_launch_leaves_nothing_held(standin, lent, small_scratch, monkeypatch):
    small_scratch(CONFIG.block_bytes)
    kv, host, jobs, model = layout("device"), layout("pinned"), [], standin.stream()
    begin = CudaBackend.begin
    monkeypatch.setattr(CudaBackend, "begin", lambda backend, job: jobs.append(job) or begin(backend, job))
    fill(host, Seeded(1))
    with TransferEngine() as engine:
        engine.warmup(kv, host)
        for _ in at_every_step(lambda: engine.copy(host, range(3), kv, range(3)).stream_wait(model)):
            while jobs:
                TransferHandle(jobs.pop().completion).wait_released(30)
            assert not lent and left_as_it_was(standin)
    assert checksum(kv) == checksum(host)


def test_ctrl_c_anywhere_in_a_digest_leaves_nothing_running(standin, lent):
    tensor = standin.tensor(torch.arange(64))
    for _ in at_every_step(lambda: digest(tensor)):
        assert not lent and left_as_it_was(standin)
    assert digest(tensor) == digest(torch.arange(64))


def in_a_child(work):
    if not (child := os.fork()):
        status = 1
        try:
            work()
            status = 0
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_takes_no_locked_page_from_its_parent(gpu, engine):
    kv, host, sleep, stream = layout("device"), layout("pinned"), CudaSleep(), gpu.stream()
    fill(host, Seeded(1))
    locked = host.view(0).numpy()
    sleep.launch(0.2, stream)
    handle = engine.copy(host, range(3), kv, range(3), stream=stream)

    def child():
        for call in (lambda: layout("device"), lambda: sleep.launch(0, 0), lambda: handle.stream_wait(0)):
            with pytest.raises(BlockmgrError, match="fork"):
                call()
        # A real driver may leave the pages out of the child altogether.
        assert torch.cuda.is_available() or not locked.any()

    assert in_a_child(child)
    handle.wait()
    assert checksum(kv) == checksum(host)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_so_is_the_child_of_a_process_in_which_only_torch_had_started_cuda(standin):
    def child():
        with pytest.raises(UnavailableError, match="fork"):
            layout("device")

    standin.tensor(torch.zeros(1))
    assert in_a_child(child)


LEAVES_WITH_COPIES_IN_FLIGHT = """
import atexit

# The last to run, and before the interpreter frees anything.
atexit.register(lambda: print([handle.released() for handle in handles]))

import torch
from blockmgr import LayoutConfig, PhysicalLayout, TransferEngine
from blockmgr.transfer import resources
from blockmgr.transfer.testing import CudaSleep
from blockmgr.transfer.testing.standin import StandIn

resources.RELEASE_SECONDS = 120
if not torch.cuda.is_available():
    gpus = StandIn().__enter__()
shaped = PhysicalLayout.builder(LayoutConfig(3, 2, 1, 1, 64, torch.uint8)).fully_contiguous()
kv, hosts = shaped.allocate_device().build(), [shaped.allocate_pinned().build(), shaped.allocate_system().build()]
engine, sleep = TransferEngine(), CudaSleep()
engine.warmup(kv, *hosts)
sleep.launch(1)
handles = [engine.copy(host, [block], kv, [block]) for block, host in enumerate(hosts)]
"""


def test_exit_waits_for_the_gpu_to_let_go_of_the_copies_in_flight(gpu):
    command = [sys.executable, "-c", LEAVES_WITH_COPIES_IN_FLIGHT]
    child = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (child.returncode, child.stdout) == (0, "[True, True]\n"), child.stderr
    assert "Traceback" not in child.stderr
