"""`raypower doctor`. On one node, it needs only what the keeper needs."""

from typing import Any

import click

from raypower.cli.connection import connected
from raypower.cli.nodes import cluster_option, finish, refuse_address
from raypower.cli.options import address_option, echo_json, json_option, plain


@click.command()
@cluster_option
@address_option
@json_option
def doctor(cluster: bool, address: str | None, as_json: bool) -> None:
    """Check what raypower can do here, and say how to mend what it cannot.

    It changes nothing. It fails if something is broken, or a cap is left behind.

    \b
    Examples:
      raypower doctor
      raypower doctor --cluster --json
    """
    from raypower.keeper.doctor import examine_node

    nodes: list[Any] = []
    if cluster:
        try:
            with connected(address) as line:
                from raypower.client.api import command
                from raypower.protocol.commands import Doctor

                nodes = list(command(line, Doctor())["nodes"].values())
        except click.ClickException as error:
            nodes = [examine_node() | {"errors": [f"only this node was checked: {error.message}"]}]
    else:
        refuse_address()
    nodes = [{"checks": [], "errors": []} | node for node in nodes or [examine_node()]]
    checks = [check for node in nodes for check in node["checks"]]
    ok = not any(node["errors"] for node in nodes) and all(c["status"] != "fail" for c in checks)
    if as_json:
        echo_json({"ok": ok, "nodes": nodes})
    for node in [] if as_json else nodes:
        click.echo(plain(node["host"]))
        for check in node["checks"]:
            click.echo(plain(f"  {check['status']:4}  {check['name']}: {check['detail']}"))
            if check["remedy"]:
                click.echo(plain(f"        remedy: {check['remedy']}"))
    finish(nodes, ok)
