import contextlib
import os
import select
import socket
import struct
from types import SimpleNamespace

import psutil
import pytest

from blockmgr import TransferEngine
from blockmgr.bench import namespaces
from blockmgr.errors import ConfigError, PeerError, UnavailableError
from blockmgr.transfer.backends.ucx import service_of
from blockmgr.transfer.backends.ucx.transport.locality import Locality
from blockmgr.transfer.backends.ucx.transport.network import Network
from tests.nodes import Node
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


@pytest.fixture
def node(tmp_path, monkeypatch):
    for name in ("UCX_TLS", "UCX_NET_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return Node(tmp_path)


def test_an_adapter_carries_the_bytes_and_its_interface_the_messages(node, monkeypatch):
    node.adapter("mlx5_0", "pci0000:00/0000:01:00.0", interface="lo")
    node.adapter("mlx5_1", "pci0000:00/0000:02:00.0")
    node.adapter("mlx5_2", "pci0000:00/0000:03:00.0", state="1: DOWN")
    node.adapter("rxe0", None, link="Ethernet", interface="lo")
    for given, device in {"mlx5_0": "mlx5_0:1", "mlx5_1:1, lo": "mlx5_1:1", "rxe0": "rxe0:1"}.items():
        assert Network.choose(given, root=node.root) == Network((device,), "127.0.0.1", rdma=True)
    for given, why in {"mlx5_1": "no IP address", "mlx5_2,lo": "link is down", "mlx5_0:2": "choose from"}.items():
        with pytest.raises(ConfigError, match=why):
            Network.choose(given, root=node.root)
    monkeypatch.setenv("BLOCKMGR_NET_DEVICE", "mlx5_0")
    assert Network.choose(None, root=node.root).rdma and not Network.choose("lo", root=node.root).rdma


def test_auto_takes_the_gpus_own_adapter_unless_the_engine_has_named_one(node, monkeypatch):
    def chosen(gpu):
        return Network.choose("auto,lo", gpu, node.root).devices

    expected = node.eight_gpus()
    assert {gpu: chosen(gpu) for gpu in expected} == {gpu: (port,) for gpu, port in expected.items()}
    first = min(expected)
    for listed, port in {"all": "mlx5_0:1", "mlx5_5:1": "mlx5_5:1", "^mlx5_0:1": "mlx5_1:1", "lo": "lo"}.items():
        monkeypatch.setenv("UCX_NET_DEVICES", listed)
        assert chosen(first) == (port,)
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx9_9:1")
    with pytest.raises(ConfigError, match="UCX_NET_DEVICES is 'mlx9_9:1'"):
        chosen(first)


def test_auto_without_an_adapter_takes_the_interface_of_the_default_route(node, monkeypatch):
    addresses = {"lo": "127.0.0.1", "docker0": "127.0.0.2", "eth0": "127.0.0.3"}
    found = {name: [SimpleNamespace(family=socket.AF_INET, address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(found, SimpleNamespace(isup=True)))
    node.write("proc/net/route", "Iface\tDestination\ndocker0\t000011AC\neth0\t00000000\n")
    assert Network.choose("auto", root=node.root) == Network(("eth0",), "127.0.0.3", rdma=False)
    node.adapter("mlx5_0", "pci0000:00/0000:01:00.0")
    assert Network.choose("auto", root=node.root) == Network(("mlx5_0:1",), "127.0.0.3", rdma=True)


@pytest.mark.parametrize(
    ("transports", "given"),
    [
        ("", "^sm,self,tcp"),
        ("^dc,sm,tcp", "^dc,sm,tcp,self"),
        ("rc_x,ud:aux,cma,cuda", "rc_x,ud:aux,cuda"),
        ("^ib", None),
        ("ud,tcp", None),
    ],
)
def test_an_adapter_counts_if_ucx_may_use_verbs_and_is_then_the_only_way(node, monkeypatch, transports, given):
    node.adapter("mlx5_0", "pci0000:00/0000:01:00.0", interface="lo")
    monkeypatch.setenv("UCX_TLS", transports)
    network = Network.choose("mlx5_0", root=node.root)
    assert (network.rdma, network.devices) == ((True, ("mlx5_0:1",)) if given else (False, ("lo",)))
    assert network.variables().get("UCX_TLS") == given


@pytest.mark.parametrize(
    ("transports", "reach"),
    [("", "CMA"), ("sm,tcp", "CMA"), ("^cuda", "CMA"), ("tcp", "TCP"), ("^cma", "TCP"), ("posix,tcp", "TCP")],
)
def test_memory_is_read_only_where_ucx_will_not_use_tcp(monkeypatch, transports, reach):
    monkeypatch.setenv("UCX_TLS", transports)
    locality = Locality(Network.choose("lo"))
    assert locality.reach(locality.describe()) == reach
    assert locality.reach(locality.describe()._replace(token=os.urandom(16))) == "TCP"


def test_peers_that_loopback_keeps_apart_are_told_so():
    with contextlib.ExitStack() as stack:
        try:
            here, there = stack.enter_context(namespaces.joined_namespaces())
        except UnavailableError as error:
            pytest.skip(str(error))
        shy, listening = (
            stack.enter_context(Child(Worker, net_device=device, namespace=name, env={"UCX_TLS": "tcp"}))
            for device, name in (("lo", here), ("auto", there))
        )
        listening.attach(shy.export())
        with pytest.raises(PeerError, match=f"{socket.gethostname()}' listens only on its own loopback.*auto"):
            listening.copy()
        shy.attach(listening.export())
        with pytest.raises(PeerError, match=f"uses only loopback.* at {namespaces.ADDRESSES[1]}.*auto"):
            shy.copy()


def test_a_low_limit_on_locked_memory_is_named_before_ucx_starts(monkeypatch):
    monkeypatch.setattr(Network, "choose", lambda *_: Network(("mlx5_0:1",), "127.0.0.1", rdma=True))
    monkeypatch.setattr("blockmgr.runtime.limits.locked_bytes", lambda: 8 << 20)
    with pytest.raises(UnavailableError, match=r"locked-memory limit is 8 MiB.*ulimit -l"):
        TransferEngine(require=["UCX"])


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
