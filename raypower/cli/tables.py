"""Tables for a terminal. Whatever a user named stays plain text."""

import sys

from rich import box
from rich.console import Console
from rich.table import Table

_PIPE_WIDTH = 160


def console(*, stderr: bool = False) -> Console:
    file = sys.stderr if stderr else sys.stdout
    width = None if file.isatty() else _PIPE_WIDTH
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def table(*headings: str) -> Table:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        made.add_column(heading, justify="right", overflow="fold")
    return made


def number(value: float | None, *, scale: float = 1, digits: int = 0) -> str:
    return "-" if value is None else f"{value * scale:.{digits}f}"


def milliseconds(value_s: float | None) -> str:
    return number(value_s, scale=1e3, digits=1)
