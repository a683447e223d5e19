"""`raypower demo`."""

from typing import TYPE_CHECKING, Any

import click

from raypower.cli.options import MODES, Choice, echo_json, json_option

if TYPE_CHECKING:
    from raypower.config import Mode


@click.command()
@click.option(
    "--mode",
    type=Choice(MODES[:3]),
    default="gpu-red",
    show_default=True,
    help="Save power at the same speed, gain speed under a budget, or only measure.",
)
@json_option
def demo(mode: "Mode", as_json: bool) -> None:
    """Balance a real training job on simulated GPUs.

    Starts a Ray cluster of 2 nodes × 2 simulated GPUs on loopback, trains a small model with DDP,
    and compares the job before and after its caps moved. It takes 2 minutes, and needs no GPU.

    \b
    Examples:
      raypower demo
      raypower demo --mode gpu-realloc --json
    """
    from raypower.cli import render_results, tables
    from raypower.cli.progress import demo_progress
    from raypower.demo.local_cluster import ClusterError
    from raypower.demo.run import run_demo

    try:
        with demo_progress() as on_state:
            result: dict[str, Any] = run_demo(mode, on_state)
    except ClusterError as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        echo_json(result)
    else:
        tables.console().print(render_results.demo(result))
    if not result["restored"]:
        raise click.ClickException("the simulated caps were not put back as found")
