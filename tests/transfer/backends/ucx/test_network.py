import os
import select
import socket
import struct

import psutil
import pytest

from blockmgr import TransferEngine
from blockmgr.errors import ConfigError
from blockmgr.transfer.backends.ucx import service_of
from blockmgr.transfer.backends.ucx.transport.network import Locality, Network
from tests.processes import Child
from tests.transfer.backends.ucx.conftest import started
from tests.transfer.backends.ucx.workers import Worker, blocks_of


def test_nothing_listens_beyond_loopback_unless_a_device_is_chosen():
    with Child(Worker, env={"BLOCKMGR_NET_DEVICE": "", "UCX_NET_DEVICES": "all"}) as worker:
        worker.export()
        listening = [c.laddr.ip for c in psutil.Process(worker.pid).net_connections() if c.status == "LISTEN"]
    assert len(listening) >= 2 and set(listening) == {"127.0.0.1"}


@pytest.mark.parametrize("device", ["no-such-device", "lo,no-such-device", "", 3])
def test_an_unknown_device_is_refused_with_the_choices(device):
    with pytest.raises(ConfigError, match=r"choose from.*lo"):
        TransferEngine(net_device=device, require=["UCX"])


def test_an_rdma_adapter_carries_the_bytes_and_its_interface_the_messages(tmp_path, monkeypatch):
    monkeypatch.delenv("UCX_TLS", raising=False)
    (tmp_path / "mlx5_0/device/net/lo").mkdir(parents=True)
    (tmp_path / "mlx5_1").mkdir()
    assert Network.choose("mlx5_0", tmp_path) == Network(("mlx5_0:1",), "127.0.0.1", rdma=True)
    assert Network.choose("mlx5_1:2, lo", tmp_path) == Network(("mlx5_1:2",), "127.0.0.1", rdma=True)
    with pytest.raises(ConfigError, match="no IP address"):
        Network.choose("mlx5_1", tmp_path)
    monkeypatch.setenv("BLOCKMGR_NET_DEVICE", "mlx5_0")
    assert Network.choose(None, tmp_path).rdma and not Network.choose("lo", tmp_path).rdma


@pytest.mark.parametrize(
    ("transports", "reach"),
    [("", "CMA"), ("sm,tcp", "CMA"), ("^cuda", "CMA"), ("tcp", "TCP"), ("^cma", "TCP"), ("posix,tcp", "TCP")],
)
def test_memory_is_read_only_where_ucx_will_not_use_tcp(monkeypatch, transports, reach):
    monkeypatch.setenv("UCX_TLS", transports)
    locality = Locality(Network.choose("lo"))
    assert locality.reach(locality.describe()) == reach
    assert locality.reach(locality.describe()._replace(token=os.urandom(16))) == "TCP"


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", struct.pack("<I", 1) + b"\xc1", b"\5\0\0\0\x93\1\xa1x\0"])
def test_a_client_that_is_no_engine_is_hung_up_on(owner, reader, junk):
    host, _, port = service_of(owner.peers).endpoint.partition(":")
    with socket.create_connection((host, int(port)), timeout=60) as stranger:
        stranger.sendall(junk)
        assert stranger.recv(1) == b""
    assert reader.copy(reader.attach(owner.export(blocks_of())), [0], blocks_of(), [0]).wait().verified


def test_the_etcd_of_the_programs_own_agents_is_left_alone(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as etcd:
        monkeypatch.setenv("NIXL_ETCD_ENDPOINTS", url := f"http://127.0.0.1:{etcd.getsockname()[1]}")
        with started("all"):
            assert os.environ["NIXL_ETCD_ENDPOINTS"] == url
        assert not select.select([etcd], [], [], 0)[0]
