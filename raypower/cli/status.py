"""`raypower status`."""

import json
import time
from contextlib import suppress

import click

from raypower.cli.connection import address_option, connected

_WATCH_PERIOD_S = 2.0


@click.command()
@address_option
@click.option("--watch", is_flag=True, help="Refresh every 2 s, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print the state as one line of JSON.")
def status(address: str | None, watch: bool, as_json: bool) -> None:
    """Show the jobs, their GPUs' caps and leads, and the latest decisions.

    \b
    Examples:
      raypower status --watch
      raypower status --address head.example.com:6379 --json
    """
    from raypower.cli import render

    console = render.console()
    with connected(address), suppress(KeyboardInterrupt):
        from raypower.cluster.client import state

        while True:
            now = state()
            if as_json:
                click.echo(json.dumps(now))
            else:
                if watch and console.is_terminal:
                    console.clear()
                console.print(render.status(now))
            if not watch:
                return
            time.sleep(_WATCH_PERIOD_S)
