import json
import os
import subprocess
import sys
from dataclasses import replace

from blockmgr.cli.main import main
from blockmgr.cli.probe import show
from blockmgr.cli.terminal import console
from blockmgr.transfer.capabilities import probe
from blockmgr.transfer.capabilities.machine import Machine
from blockmgr.transfer.capabilities.rules import judge
from tests.api.output import assert_promised


def test_the_real_probe_moves_bytes_quietly_and_leaves_nothing(tmp_path):
    # A UCX device that does not exist makes one real trial fail, beside the ones that work.
    variables = os.environ | {"UCX_TLS": "tcp", "BLOCKMGR_NET_DEVICE": "absent0", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "blockmgr", "probe", "--json", "--mask", "gpu_discrete"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    assert_promised("probe", report | {"rdma": []})  # Its rows are like those of the backends.
    rows = {row["name"]: (row["status"], row["tried"]) for row in report["devices"] + report["backends"]}
    assert rows["cpu"] == rows["POSIX"] == ("runnable", True)
    assert rows["UCX"] == ("failed", True)
    assert (done.stderr, list(tmp_path.iterdir())) == ("", [])


def test_ucx_passes_its_trial_on_loopback():
    [ucx] = [row for row in probe("cpu, gpu_discrete").backends if row.name == "UCX"]
    assert (ucx.status, ucx.tried) == ("runnable", True)


def test_the_table_shows_sizes_reasons_and_names_as_they_are(capsys):
    show(judge(replace(Machine.with_cuda(sm=86), torch_build="cpu", cpu_model="[bold]CPU")), console())
    output = capsys.readouterr().out
    for expected in ("[bold]CPU", "80.0 GiB", "sm_86", "missing runtime", "torch is a CPU build", "reading"):
        assert expected in output


def test_an_empty_mask_on_the_command_line_wins_over_the_environment(monkeypatch, capsys):
    monkeypatch.setenv("BLOCKMGR_DEVICE_MASK", "cpus")
    assert main(["probe", "--no-trials"]) == 1
    assert "'cpus', which is not a device class" in capsys.readouterr().err
    assert main(["probe", "--no-trials", "--json", "--mask", ""]) == 0
    assert json.loads(capsys.readouterr().out)["mask"] == []


def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "blockmgr", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "probe" in done.stdout
    assert "torch" not in done.stderr
