"""Which way bytes take beside GPUs and adapters, and what an adapter asks of windows. The stand-in has the GPUs."""

import dataclasses
import os
from unittest import mock

import pytest
import torch

from blockmgr import PeerError
from blockmgr.driver import Gpu
from blockmgr.transfer.backends.ucx import service_of
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.transport import agent, locality, window
from blockmgr.transfer.backends.ucx.transport.network import Network
from blockmgr.transfer.backends.ucx.transport.registration import DescriptorLists, Registrations
from blockmgr.transfer.testing import Seeded, fill
from blockmgr.transfer.testing.strategies import LayoutSpec
from blockmgr.transfer.trial import attempt
from tests.gpus import standin  # noqa: F401
from tests.oracle import contents
from tests.transfer.backends.ucx.conftest import as_over_rdma, started
from tests.transfer.backends.ucx.test_scale import distinct, many_connections  # noqa: F401
from tests.transfer.backends.ucx.test_tensors import noise
from tests.transfer.backends.ucx.workers import CONFIG, blocks_of, peer_of, read_of

FOUR = dataclasses.replace(CONFIG, num_blocks=4)


def way(owner, reader, src_kind, dst_kind):
    src, dst = (LayoutSpec(FOUR, "block outer page head dim", kind).build() for kind in (src_kind, dst_kind))
    fill(src, Seeded(3))
    route = reader.copy(reader.attach(owner.export(src)), [1, 2], dst, [3, 0]).wait().route
    assert torch.equal(contents(dst)[[3, 0]], contents(src)[[1, 2]])
    return route.why.partition(", over ")[2].partition(" in runs")[0]


def test_gpus_on_one_machine_need_no_setting_and_go_by_the_host_where_cuda_ipc_fails(standin, caplog):  # noqa: F811
    with started("all") as owner, started("all") as reader:
        assert way(owner, reader, "device", "device") == "CUDA IPC, read in place"
        assert way(owner, reader, "device", "system") == way(owner, reader, "system", "device")
        theirs, ours = standin.tensor(values := noise(4, 1 << 16)), standin.tensor(torch.zeros_like(values))
        export = service_of(owner.peers).share_tensors([theirs])
        with mock.patch.object(DescriptorLists, "of", autospec=True, side_effect=DescriptorLists.of) as posted:
            peer_of(reader, owner).read(export.id, read_of((theirs, ours)), device=0).wait()
        assert torch.equal(ours, values) and sum(call.args[1].nbytes for call in posted.call_args_list) > ours.nbytes
        standin.nixl.reaches_gpus = False
        assert way(owner, reader, "device", "device") == "shared memory, packed"
        assert "neither CUDA IPC nor GPUDirect" in caplog.text
        standin.nixl.reaches_gpus = True
        assert way(owner, reader, "device", "device") == "CUDA IPC, read in place"


@pytest.mark.parametrize(("has_gpudirect", "said"), [(True, "RDMA, read in place"), (False, "RDMA, packed")])
def test_an_adapter_reads_a_gpu_in_place_only_with_gpudirect(standin, monkeypatch, has_gpudirect, said):  # noqa: F811
    monkeypatch.setattr(ClientConnection, "_measure", mock.AsyncMock(return_value=4096))
    standin.nixl.reaches_gpus = has_gpudirect
    with as_over_rdma(), started("all") as owner, started("all") as reader:
        for kinds in (("device", "device"), ("device", "system"), ("system", "device")):
            assert way(owner, reader, *kinds) == said


@pytest.mark.parametrize("has_gpudirect", [True, False])
def test_the_probes_trial_of_gpudirect_passes_where_the_adapter_reads_the_gpu(standin, has_gpudirect):  # noqa: F811
    standin.nixl.reaches_gpus = has_gpudirect
    with as_over_rdma(one_machine=True):
        failure = attempt("GPUDirect:0")["failure"]
    assert failure is None if has_gpudirect else "cannot reach the memory" in failure


def test_a_route_does_not_say_rdma_where_nvlink_joins_machines(standin, monkeypatch, tmp_path):  # noqa: F811
    (tmp_path / "channel0").touch()
    monkeypatch.setattr(locality, "_IMEX_CHANNELS", tmp_path)
    with as_over_rdma(), started("all") as owner, started("all") as reader:
        assert way(owner, reader, "device", "device") == "CUDA IPC or the adapter, as UCX chooses, read in place"


def test_the_adapter_is_chosen_for_the_current_gpu_though_another_has_a_context_too(standin, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Gpu, "bus_id", property(lambda gpu: f"bus {gpu.index}"))
    monkeypatch.setattr(Network, "choose", choose := mock.Mock(return_value=Network.choose("lo")))
    for used, current in ((1, 0), (0, 1), (0, 0)):
        standin.zeros(1, used)
        monkeypatch.setattr(standin, "current_device", lambda current=current: current)
        started("all").close()
    assert [call.args[1] for call in choose.call_args_list] == ["bus 1", "bus 1", "bus 0"]


def test_ucx_is_told_to_read_by_cuda_ipc_without_nvlink_and_never_through_the_host(monkeypatch):
    def start(plugin, params, start=agent.Agent):
        told.extend([*params["engine_config"].split(","), f"RMA_PPLN_ENABLE={os.environ['UCX_RMA_PPLN_ENABLE']}"])
        return start(plugin, params)

    told = []
    monkeypatch.setenv("UCX_RMA_PPLN_ENABLE", "y")
    monkeypatch.setattr(agent, "Agent", start)
    started("all").close()
    assert {"CUDA_IPC_ENABLE_GET_ZCOPY=on", "RMA_PPLN_ENABLE=n"} <= set(told)


def test_ucx_emulates_nothing(monkeypatch):
    monkeypatch.setenv("UCX_TCP_PUT_ENABLE", "n")  # As it has no way of its own to a GPU, it then has none to a window.
    monkeypatch.setenv("UCX_PROTO_EMULATION_ENABLE", "y")
    with started("tcp") as owner, started("tcp") as reader, pytest.raises(PeerError):
        way(owner, reader, "system", "system")


@pytest.fixture
def pinned(monkeypatch):
    """The sizes of what an adapter has registered, by address. It would not notice other pages being put there."""

    def add(self, starts, ends, *args, add=Registrations.add):
        memory = add(self, starts, ends, *args)
        now[self, memory.serial] = int(starts[0]), int((ends - starts).sum())
        return memory

    def remove(self, memory, remove=Registrations.remove):
        now.pop((self, memory.serial), None)
        remove(self, memory)

    def replace_pages(address, *args, replace=window.replace_pages):
        replaced.extend(start for start, _ in now.values() if start == address)
        replace(address, *args)

    now, replaced = {}, []
    monkeypatch.setattr(Registrations, "add", add)
    monkeypatch.setattr(Registrations, "remove", remove)
    monkeypatch.setattr(window, "replace_pages", replace_pages)
    yield now
    assert not replaced


@pytest.mark.parametrize("mapped", [True, False], ids=["shared", "the file is refused"])
def test_beside_an_adapter_one_machine_still_shares_memory(pinned, monkeypatch, mapped):
    if not mapped:
        monkeypatch.setattr("blockmgr.transfer.backends.ucx.memfd.attach", lambda *_, **__: None)
    with as_over_rdma(one_machine=True), started("all") as owner, started("all") as reader:
        assert way(owner, reader, "system", "system") == ("shared memory, packed" if mapped else "RDMA, packed")


def test_windows_pin_no_more_for_twelve_peers_than_for_four(pinned, distinct):  # noqa: F811
    src, totals = blocks_of(FOUR, seed=1), []
    with as_over_rdma(), started("all") as owner, started("all") as reader:
        with many_connections(reader, owner.export(blocks_of(FOUR)), 12) as remotes:
            for remote in remotes:
                assert reader.copy(src, [0], remote, [0]).wait().verified
                totals.append(sum(nbytes for _, nbytes in pinned.values() if nbytes >= window.MIN_WINDOW_BYTES))
        assert max(totals) == totals[3] <= 256 << 20


def test_a_layout_that_would_go_over_the_limit_on_locked_memory_is_packed(caplog):
    with as_over_rdma(), started("all") as owner, started("all") as reader:
        with mock.patch("blockmgr.runtime.limits.locked_bytes", lambda: 256 << 20):
            assert way(owner, reader, "system", "system") == "RDMA, packed"
        assert "ulimit -l" in caplog.text
