"""A wheel and a git URL both install, and the result runs outside the checkout.

Nothing is downloaded: each install gets a new environment that borrows the dependencies of the one running the tests.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = ("blockmgr", "layouts", "transfer")


def call(*command, cwd):
    variables = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's sources as a repository of their own, with nothing that was built."""
    copy = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, copy)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "--no-verify", "--message", "Snapshot")):
        call("git", *command, cwd=copy)
    return copy


def install_and_bench(requirement, directory):
    venv.create(directory / "env", symlinks=True)
    python = directory / "env/bin/python"
    [site] = (directory / "env/lib").glob("python*/site-packages")
    # A directory added this way lends its packages but not its own .pth files, so an editable blockmgr stays unseen.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--ignore-installed")
    call(python, "-m", "pip", "--disable-pip-version-check", "install", *options, requirement, cwd=directory)

    where = call(python, "-c", "import blockmgr; print(blockmgr.__file__)", cwd=directory)
    assert Path(where.strip()).is_relative_to(site)
    words = ("bench", "host", "latency", "--quick", "--shape", "SmolLM2-135M", "--json")
    report = json.loads(call(directory / "env/bin/blockmgr", *words, cwd=directory))
    assert {comparison["suite"] for comparison in report["comparisons"]} == {"host", "latency"}


def test_a_wheel_built_from_the_sdist_holds_every_source_and_runs(repository, tmp_path):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository, cwd=tmp_path)
    [wheel] = tmp_path.glob("*-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    tracked = set(call("git", "ls-files", *SOURCES, cwd=repository).splitlines())
    sources = tracked - {"blockmgr/layouts", "blockmgr/transfer"}
    expected = {name if name.startswith("blockmgr/") else f"blockmgr/{name}" for name in sources}
    assert packed == expected | {"blockmgr/transfer/kernels/_host.abi3.so"}
    install_and_bench(wheel, tmp_path)


@pytest.mark.sweep
def test_a_git_url_installs_and_runs(repository, tmp_path):
    install_and_bench(f"git+{repository.as_uri()}", tmp_path)
