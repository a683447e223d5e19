"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from raypower.cli.render import console
from raypower.demo.run import GPUS_PER_NODE, NODES, STEPS

_LINE_EVERY_STEPS = 50


@contextmanager
def demo_progress() -> Iterator[Callable[[dict[str, Any]], None]]:
    stderr = console(stderr=True)
    stderr.print(f"Starting a local Ray cluster: {NODES} nodes × {GPUS_PER_NODE} simulated GPUs")
    columns = (BarColumn(bar_width=12), TimeElapsedColumn(), TextColumn("{task.description}"))
    shown = None
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task("starting Ray", total=STEPS)

        def show(job: dict[str, Any]) -> None:
            nonlocal shown
            step = job["step"] or 0
            caps = " ".join(f"{gpu['cap_w']:.0f}" for gpu in job["gpus"] if gpu["cap_w"])
            line = f"step {step}/{STEPS}, {job['phase']}"
            line += f", simulated caps {caps} W" if caps else ""
            bar.update(task, completed=step, description=line)
            if bar.disable and shown != (shown := (job["phase"], step // _LINE_EVERY_STEPS)):
                stderr.print(line)

        yield show
