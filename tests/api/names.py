"""The public names that are not Python's: commands, environment variables, metrics and the engines' options."""

import argparse
import ast
import importlib
import tempfile

import torch

from blockmgr import BlockManager, LayoutConfig, PhysicalLayout, env
from blockmgr.cache import metrics as cache_metrics
from blockmgr.cli.main import COMMANDS
from blockmgr.integrations.options import CACHE_OPTIONS
from tests.api import source


def commands():
    """The argparse actions of each command."""
    found = {}
    for name in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"blockmgr.cli.{name}").add_arguments(parser)
        found[name] = [action for action in parser._actions if action.help != argparse.SUPPRESS]
    return found


def variables():
    return [value for value in vars(env).values() if isinstance(value, env.Variable)]


def _in_vllm(module, name):
    """Read and not imported, since these modules need vLLM."""
    return source.definition(f"blockmgr.integrations.vllm.{module}", name)[1]


def metrics():
    """The kind of each metric, by name, and the keys of `stats()`."""
    config = LayoutConfig(num_blocks=1, num_layers=1, outer_dim=1, page_size=1, inner_dim=8, dtype=torch.uint8)
    kv = PhysicalLayout.builder(config).fully_contiguous().allocate_system().build()
    with (
        tempfile.TemporaryDirectory() as directory,
        BlockManager(
            kv, model="m", host_bytes=1 << 12, disk_dir=directory, disk_bytes=1 << 20, registry=directory
        ) as cache,
    ):
        kinds = {
            family.name: f"{family.type} by {', '.join(sorted(family.samples[0].labels))}"
            for family in cache.collector().collect()
        }
        keys = list(cache.stats())
    for table, kind in (("_TOTALS", "counter"), ("_LEVELS", "gauge")):
        names = eval(ast.unparse(_in_vllm("metrics", table).value), dict(vars(cache_metrics)))
        kinds |= {f"vllm:blockmgr_{name}": kind for name in names}
    return kinds, keys


def engine_options():
    """As signatures: what all engines take, and what vLLM's weight receiver takes."""
    fields = [node for node in _in_vllm("receiver", "InitInfo").body if isinstance(node, ast.AnnAssign)]
    init_info = [node.target.id + (f"={ast.unparse(node.value)}" if node.value else "") for node in fields]
    return {
        "cache": f"(*, {', '.join(f'{name}=...' for name in CACHE_OPTIONS)})",
        "init_info": f"(*, {', '.join(init_info)})",
    }
