"""For the commands that act on this node, or with `--cluster` on every one."""

from typing import Any

import click

from raypower.cli.options import plain

cluster_option = click.option("--cluster", is_flag=True, help="Every node of the Ray cluster.")

forget_option = click.option(
    "--forget-departed",
    "forget",
    is_flag=True,
    help="Stop naming the hosts that left Ray with lowered caps.",
)


def finish(nodes: list[Any], ok: bool) -> None:
    for node in nodes:
        for text in (*node.get("warnings", ()), *node["errors"]):
            click.echo(plain(f"{node['host']}: {text}"), err=True)
    if not ok:
        raise SystemExit(1)


def refuse_address() -> None:
    source = click.get_current_context().get_parameter_source("address")
    if source == click.core.ParameterSource.COMMANDLINE:
        raise click.UsageError("--address is for --cluster; without that, this acts on this node")
