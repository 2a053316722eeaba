import pytest

from blockmgr.runtime import limits
from blockmgr.transfer.kernels.host import HostKernel
from tests.nodes import Node

V1 = {"cpu,cpuacct/job/cpu.cfs_period_us": 100_000}


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROCESS", tmp_path)
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    return Node(tmp_path)


@pytest.mark.parametrize(
    ("own", "files", "threads"),
    [
        ("0::/pod/engine", {"pod/cpu.max": "250000 100000", "pod/engine/cpu.max": "max 100000"}, 3),
        ("0::/seen/from/outside", {"cpu.max": "10000 100000"}, 1),
        ("2:cpu,cpuacct:/job\n1:cpuset:/", V1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": 200_000}, 2),
        ("2:cpu,cpuacct:/job", V1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": -1}, 6),
    ],
)
def test_copies_take_no_more_threads_than_the_cgroups_quota(node, monkeypatch, own, files, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(6))
    for name, text in {"cgroup": own, **files}.items():
        node.write(name, text)
    assert HostKernel().threads == threads


@pytest.mark.parametrize(
    ("capabilities", "users", "limit"),
    [("a80425fb", "0 0 4294967295", 65536), ("4000", "0 0 4294967295", None), ("4000", "0 1000 1", 65536)],
    ids=["a default container", "IPC_LOCK", "a rootless container"],
)
def test_only_a_real_capability_lifts_the_limit_on_locked_memory(node, monkeypatch, capabilities, users, limit):
    monkeypatch.setattr("resource.getrlimit", lambda _: (65536, 65536))
    node.write("status", f"Name:\tpython\nCapEff:\t{capabilities}")
    node.write("uid_map", users)
    assert limits.locked_bytes() == limit
