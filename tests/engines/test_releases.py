"""Releases that no test here runs: each must have the modules and names that the integration imports."""

import os
import subprocess
from pathlib import Path

import pytest

ENGINES = Path(__file__).parents[2] / ".venv-engines"
PYTHON = ENGINES / "0.32/bin/python"  # The other one puts its own vLLM first.
IMPORT_ALL = """
import importlib, pkgutil, sys
engine, version = sys.argv[1].split("-")
assert importlib.import_module(engine).__version__ == version
package = importlib.import_module(f"blockmgr.integrations.{engine}")
for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
    importlib.import_module(module.name)
"""


@pytest.mark.parametrize("release", ["vllm-0.31.0", "vllm-0.33.0", "vllm-0.35.0", "sglang-0.5.21"])
def test_the_integration_imports(release):
    path = os.pathsep.join([str(ENGINES / "releases" / release), str(ENGINES.parent)])
    env = os.environ | {"PYTHONPATH": path, "VLLM_TARGET_DEVICE": "cpu", "PYTHONDONTWRITEBYTECODE": ""}
    ran = subprocess.run([PYTHON, "-c", IMPORT_ALL, release], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
