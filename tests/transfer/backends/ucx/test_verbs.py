"""What only an RDMA adapter shows. `scripts/test --rdma` runs these."""

import contextlib
import ctypes
import os
import resource
from pathlib import Path

import pytest

from blockmgr import UnavailableError, probe
from blockmgr.runtime import limits
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.transport.network import Network
from blockmgr.transfer.trial import attempt
from tests.nodes import ADAPTER
from tests.processes import Child
from tests.transfer.backends.ucx.test_faults import join, works
from tests.transfer.backends.ucx.workers import Worker

pytestmark = pytest.mark.skipif(ADAPTER is None, reason="needs an RDMA adapter; run scripts/test --rdma")

NBYTES, RELEASE_SECONDS = 8 << 20, 15


def sent():
    """At least the bytes that the adapter has sent, and about as many."""
    ports = Path("/sys/class/infiniband", ADAPTER, "ports")
    units = {"counters/port_xmit_data": 4, "hw_counters/sent_pkts": 4096}
    return sum(unit * int(path.read_text()) for name, unit in units.items() for path in ports.glob(f"*/{name}"))


class VerbsWorker(Worker):
    def __init__(self, seed=1, *, in_place=False, locked_bytes=None, log=None):
        async def measure(*_):
            await measured(*_)
            return 0 if in_place else float("inf")

        measured, ClientConnection._measure = ClientConnection._measure, measure
        if log is not None:
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        if locked_bytes is not None:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (locked_bytes, locked_bytes))
            header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(header, no_capabilities) == 0
        super().__init__(seed)

    def pinned(self):
        return limits.pinned_bytes()


@pytest.fixture
def spawn():
    with contextlib.ExitStack() as stack:
        yield lambda tls="^sm", **options: stack.enter_context(Child(VerbsWorker, env={"UCX_TLS": tls}, **options))


def test_an_adapter_is_found_by_itself_and_passes_the_probes_trial():
    network = Network.choose("auto,lo")
    assert network.rdma and probe(trials=False).why_not(network.devices[0]) is None
    assert attempt(network.devices[0]) == {"failure": None}


@pytest.mark.parametrize(
    ("tls", "in_place", "way"),
    [("all", True, "shared memory"), ("^dc,sm,tcp", False, "RDMA, packed"), ("rc,ud", True, "RDMA, read in place")],
)
def test_a_route_says_rdma_when_the_adapter_carried_the_bytes_and_reused_windows_carry_new_ones(
    spawn, tls, in_place, way
):
    asker = spawn(tls, in_place=in_place)
    for seed in (2, 3):
        join(asker, holder := spawn(tls, seed=seed), push=False)
        before = sent()
        assert way in asker.copy()
        assert (sent() - before >= NBYTES) == ("RDMA" in way)
        assert asker.checksums() == holder.checksums("kv")
        asker.remove()


def test_engines_on_one_machine_need_not_agree_on_a_network(spawn):
    asker, holder = spawn("all"), spawn("tcp,sm", seed=2)
    for one, other in ((asker, holder), (holder, asker)):
        join(one, other, push=False)
        assert works(one, other, push=False)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_blocks_that_are_read_in_place_are_released_in_bounded_time(spawn, fault):
    asker, holder = spawn("rc,ud", in_place=True), spawn("rc,ud", seed=2)
    join(asker, holder, push=False)
    assert "in place" in asker.copy()
    asker.keep_copying(push=False)
    getattr(holder, fault)()
    assert asker.outcomes() - {"verified"} <= {"PeerError", "StalledError"} and asker.released(RELEASE_SECONDS)
    if fault == "freeze":
        holder.thaw()
        assert works(asker, holder, push=False)


def test_a_low_limit_on_locked_memory_is_named_and_ucx_says_nothing(tmp_path):
    worker = Child(VerbsWorker, locked_bytes=8 << 20, log=tmp_path / "log")
    with worker, pytest.raises(UnavailableError, match="locked-memory limit is 8 MiB"):
        worker.export()
    assert (tmp_path / "log").read_text() == ""


def test_pinned_memory_does_not_grow_with_the_number_of_peers(spawn):
    hub, pinned = spawn(), []
    for seed in range(8):
        peer = spawn(seed=seed)
        for one, other in ((hub, peer), (peer, hub)):
            join(one, other, push=False)
            assert works(one, other, push=False)
        pinned.append(hub.pinned())
    print([each >> 20 for each in pinned])
    assert 0 < pinned[-1] <= pinned[3] + (4 << 20) < 512 << 20
