import os
import shutil

import pytest

from blockmgr import ConfigError
from blockmgr.integrations.options import check_budgets, manager_options


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ({"host_byte": 1}, "did you mean 'host_bytes'"),
        ({"diskDir": "x"}, "did you mean 'disk_dir'"),
        ({"disk-bytes": 1}, "did you mean 'disk_bytes'"),
        ({"zzz": 1}, "Its options are control, disk_bytes, disk_dir, "),
        ({"host_bytes": "8 gigs"}, "host_bytes is '8 gigs'"),
        ({"disk_dir": "x"}, "both disk_dir and disk_bytes"),
        ({"disk_bytes": "1GiB"}, "both disk_dir and disk_bytes"),
        ({"registry": 7}, "registry in the flag is 7"),
        ({"weight_version": True}, "weight_version in the flag is True"),
        ({"weight_version": ""}, "1 to 4096 characters"),
        ({"eviction": "fifo"}, "choose adaptive or lru"),
        ({"queue_bytes": 0}, "would drop every store"),
        ({"registry": "rediz://cache"}, "registry's address"),
        ({"disk_dir": "s3://bucket", "disk_bytes": 1}, "disk_dir is a s3:// URL"),
        ({"shared": "s3://bucket"}, "shared is given alone"),
        ({"shared": "nfs://host", "shared_bytes": 1}, "not the address of a store"),
        ({"ttl": "1h"}, "ttl is '1h'"),
        ({"tenant_share": 25}, "tenant_share is 25"),
        ({"tenant_share": 0}, "for no cap"),
        ({"trace": True}, "trace in the flag is True"),
        ({"control": f"{__file__}/sockets"}, "give a directory to write in"),
        (["host_bytes"], "the flag is a list"),
    ],
)
def test_a_wrong_option_is_refused_with_the_way_out(given, told):
    with pytest.raises(ConfigError, match=told):
        manager_options(given, "the flag")


def test_options_are_read_as_people_type_them():
    given = {"host_bytes": "1 kb", "disk_bytes": 2e3, "disk_dir": "~/kv", "registry": None, "theirs": 1}
    assert manager_options(given, "the flag", others=["theirs"]) == {
        "host_bytes": 1000,
        "disk_bytes": 2000,
        "disk_dir": os.path.expanduser("~/kv"),
    }


def test_the_disk_budgets_of_all_ranks_must_fit_the_file_system(tmp_path):
    given = {"disk_dir": f"file://{tmp_path}/not/made/yet", "disk_bytes": shutil.disk_usage(tmp_path).total // 2}
    check_budgets(manager_options(given, "the flag"), 2, "the flag")
    with pytest.raises(ConfigError, match="for 3 here, but the file system"):
        check_budgets(manager_options(given, "the flag"), 3, "the flag")


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/pod/engine", {"pod/memory.max": "4000", "pod/engine/memory.max": "max"}),
        ("0::/seen/from/outside", {"memory.max": "4000"}),
        ("4:memory:/engine\n1:cpu:/\n0::/", {"memory/engine/memory.limit_in_bytes": "4000"}),
    ],
)
def test_the_host_budgets_of_all_ranks_must_fit_the_container(own, limits, tmp_path, monkeypatch):
    for name, text in {"cgroup": own, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("blockmgr.runtime.limits.PROCESS", tmp_path)
    monkeypatch.setattr("blockmgr.runtime.limits.CGROUPS", tmp_path)
    check_budgets({"host_bytes": 1000}, 4, "the flag")
    with pytest.raises(ConfigError, match="5,000 for 5 here, but this machine or its container has 4,000 bytes"):
        check_budgets({"host_bytes": 1000}, 5, "the flag")
