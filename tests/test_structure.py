"""The rules of the source tree that import-linter's layers do not hold."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import grimp
import pytest

from blockmgr.transfer.backends.registry import BACKENDS

ROOT = Path(__file__).parent.parent
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for top in ("blockmgr", "transfer", "layouts")
    for path in (ROOT / top).rglob("*.py")
    if not str(path.relative_to(ROOT)).startswith(("blockmgr/transfer/", "blockmgr/layouts/"))
}


def test_no_module_imports_itself_by_any_way_round():
    """Imports inside functions and for type checking count."""
    graph = grimp.build_graph("blockmgr", cache_dir=None)
    assert {each.target.partition(":")[0] for each in BACKENDS.values()} <= graph.modules
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()


def test_the_runtime_imports_neither_torch_nor_nixl():
    program = """
import importlib, pkgutil, sys, blockmgr.runtime as runtime
for module in pkgutil.walk_packages(runtime.__path__, "blockmgr.runtime."):
    importlib.import_module(module.name)
print("blockmgr.runtime.timers" in sys.modules, [name for name in sys.modules if name.startswith(("torch", "nixl"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True []\n"


def test_no_class_name_is_used_twice():
    homes = defaultdict(list)
    for path, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path)
    assert homes["WorkerPool"] == ["blockmgr/runtime/threads.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


@pytest.mark.parametrize(
    ("mechanism", "home"),
    [
        (r"\bThread\(|\bthreading\.Timer\(|PoolExecutor\(", "threads.py"),
        (r"register_at_fork", "forks.py"),
        (r"\b(signal|_raw)\.signal\(", "signals.py"),
    ],
)
def test_each_mechanism_is_in_one_place(mechanism, home):
    programs = ("blockmgr/bench/", "blockmgr/soak/", "blockmgr/cli/", "transfer/testing/")
    users = [path for path, source in SOURCES.items() if re.search(mechanism, source) and not path.startswith(programs)]
    assert users == [f"blockmgr/runtime/{home}"]
