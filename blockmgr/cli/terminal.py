"""The look that the commands share."""

from __future__ import annotations

import sys

from rich import box
from rich.console import Console
from rich.table import Column, Table

_PIPE_WIDTH = 160


def console(*, stderr: bool = False) -> Console:
    """A console that takes text as text, never as markup, and does not squeeze what goes to a pipe into 80 columns."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def table(title: str, *headings: str) -> Table:
    """A table whose cells wrap and are never cut short."""
    columns = (Column(heading, overflow="fold") for heading in headings)
    return Table(*columns, title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
