"""Nothing needs a home directory, as under `sudo -u` or `docker run -u`."""

import os
import subprocess
import sys

import pytest

# A name that is too long fails every look-up as a forbidden directory does, and for root too.
HOMES = {"unreadable": "/" + "x" * 300, "missing": "/no/such/home", "unset": None}

PROGRAM = """
import importlib.util, sys
import blockmgr
from blockmgr.driver.nvrtc import compile_for
from blockmgr.transfer.backends.cuda.launch import COPY_PROGRAM
from tests.blockmgr.cache.rig import get, make_cache, make_kv, prompt, put, until

options = {"registry": sys.argv[1] + "/registry", "weight_version": "v"}
with make_cache(make_kv(), disk=4, path=sys.argv[1], **options) as owner:
    assert put(owner, keys := owner.keys(prompt(1, 3))) == get(owner, keys) == 3
    with make_cache(make_kv(), host=4, **options) as reader:
        until(lambda: reader.match(keys) == 3)
        assert get(reader, keys) == 3
if sys.argv[2] == "all":
    found = blockmgr.probe()
    assert not any(map(found.why_not, ("cpu", "POSIX", "UCX"))), found
    assert not importlib.util.find_spec("nvidia.cu13") or compile_for(COPY_PROGRAM, 90)
"""


@pytest.mark.parametrize(
    ("home", "extent"),
    [("unreadable", "cache"), *(pytest.param(home, "all", marks=pytest.mark.sweep) for home in HOMES)],
)
def test_everything_works_without_a_home(tmp_path, home, extent):
    variables = {name: value for name, value in {**os.environ, "HOME": HOMES[home]}.items() if value is not None}
    command = [sys.executable, "-c", PROGRAM, tmp_path, extent]
    child = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=280)
    assert (child.returncode, child.stdout) == (0, ""), child.stderr
