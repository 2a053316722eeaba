"""What the commands share of their output."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from blockmgr.errors import ConfigError

_PIPE_WIDTH = 160
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def console(*, stderr: bool = False) -> Console:
    """A console that takes text as text, never as markup, and does not squeeze what goes to a pipe into 80 columns."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def table(title: str, *headings: str) -> Table:
    """A table whose cells wrap and are never cut short."""
    columns = (Column(heading, overflow="fold") for heading in headings)
    return Table(*columns, title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)


def check_plot_path(path: Path | None) -> None:
    if path and path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ConfigError(f"cannot tell the plot's format from {path}; end it in {', '.join(_PLOT_SUFFIXES)}")
    if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        raise ConfigError(f"cannot write the plot to {path}; name a file in a directory that exists and is writable")
