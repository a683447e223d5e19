"""`raypower up`, `down` and `budget`."""

from pathlib import Path
from typing import Any

import click

from raypower import quantities
from raypower.cli.connection import connected
from raypower.cli.nodes import forget_option
from raypower.cli.options import Quantity, address_option, echo_json, json_option, mistakes, plain
from raypower.cli.restore import show_restored

_wait_option = click.option(
    "--wait",
    "wait_s",
    type=Quantity(quantities.seconds),
    default="30",
    show_default=True,
    help="How long to wait for the budgets to be in force.",
)


@click.command()
@click.argument("config", type=click.Path(path_type=Path), required=False)
@click.option(
    "--replace", is_flag=True, help="Restart the coordinator on this release. No cap moves."
)
@_wait_option
@address_option
@json_option
def up(
    config: Path | None, replace: bool, wait_s: float, address: str | None, as_json: bool
) -> None:
    """Start a lasting coordinator, with the budgets in CONFIG.

    With no CONFIG, the saved budgets stay, if there are any. It fails if a budget is not in force
    in time; that budget stays, and is met as soon as it can be.

    \b
    Examples:
      raypower up configs/cluster.yaml
      raypower up --replace
    """
    from raypower.config import ClusterConfig, ConfigError, given

    with mistakes(ConfigError):
        settings = given(ClusterConfig.load(config)) if config else None
    with connected(address) as line:
        from raypower.client import api

        answer = api.bring_up(line, settings, replace)
        now = api.await_state(line, api.is_in_force, wait_s)
    _warn([*answer.get("notes", ()), *(now["coordinator"] or {}).get("warnings", ())])
    _show(now["budgets"], now["jobs"], now["coordinator"], as_json, judge=True)


@click.command()
@click.option("--force", is_flag=True, help="Go on even if the caps as found exceed a budget.")
@forget_option
@address_option
@json_option
def down(force: bool, forget: bool, address: str | None, as_json: bool) -> None:
    """End the budgets, restore every node, and end the coordinator.

    Running jobs go on, and only observe.

    \b
    Examples:
      raypower down
      raypower down --force
    """
    with connected(address) as line:
        from raypower.client.api import command
        from raypower.protocol.commands import Restore

        answer = command(line, Restore(force), start=True, end=True, forget=forget)
    show_restored(answer, as_json)


@click.command()
@click.argument("level", required=False)
@click.argument("watts", nargs=-1)
@click.option("--wall", is_flag=True, help="WATTS are at the wall, and include node_overhead_w.")
@_wait_option
@address_option
@json_option
def budget(
    level: str | None,
    watts: tuple[str, ...],
    wall: bool,
    wait_s: float,
    address: str | None,
    as_json: bool,
) -> None:
    """Show the budgets, or set LEVEL's to WATTS.

    LEVEL is cluster, group:NAME, node:NAME or job:NAME. WATTS can be `none`. It fails if the new
    budget is not in force in time, and says by how much it falls short, and why.

    \b
    Examples:
      raypower budget
      raypower budget cluster 30kW
      raypower budget group:rack-a 18 kW --wall
      raypower budget job:llama 4400
    """
    with connected(address) as line:
        from raypower.client import api

        if level and watts:
            limit = None if " ".join(watts).lower() == "none" else " ".join(watts)
            budgets = api.change_budget(line, level, limit, wall, wait_s)
        now = line.state()
        if not watts:
            budgets = api.budgets_of(now, level)
    if level and not budgets and not watts:
        raise click.ClickException(f"no level is named {level!r}; `raypower budget` lists them")
    if level and not budgets:
        click.echo("Saved. It takes effect when the job is under control.", err=True)
    simulated = any(job["simulated"] for job in now["jobs"] if job["budgets"])
    coordinator = now["coordinator"] or {"simulated": False, "warnings": []}
    coordinator["simulated"] |= simulated
    _warn(coordinator["warnings"])
    _show(budgets, now["jobs"], coordinator, as_json, judge=bool(watts))


def _warn(warnings: list[str]) -> None:
    for text in warnings:
        click.echo(plain(f"warning: {text}"), err=True)


def _show(
    budgets: list[Any], jobs: list[Any], coordinator: Any, as_json: bool, judge: bool
) -> None:
    from raypower.cli import render_state, tables

    simulated = bool(coordinator and coordinator["simulated"])
    if as_json:
        echo_json({"simulated": simulated, "budgets": budgets})
    else:
        tables.console().print(render_state.budgets(budgets, jobs, simulated))
    if judge and any(budget["status"] == "pending" for budget in budgets):
        raise click.ClickException("the budget is saved, and not yet in force")
