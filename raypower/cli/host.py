"""`raypower keeper`, `restore` and `doctor`. On one node, they need only what the keeper needs."""

import grp
from pathlib import Path
from typing import Any

import click

from raypower.cli.connection import connected
from raypower.cli.options import WATTS, address_option, echo_json, json_option, mistakes, plain

_FOLDER = click.Path(path_type=Path, file_okay=False)
_cluster_option = click.option("--cluster", is_flag=True, help="Every node of the Ray cluster.")


@click.command()
@click.option("--group", help="The Unix group, by name or number, that may use it besides root.")
@click.option("--min-cap", "min_cap_w", type=WATTS, help="No cap goes under this.")
@click.option("--max-cap", "max_cap_w", type=WATTS, help="Nor over this. Default: the cap found.")
@click.option("--device", "devices", multiple=True, help="A GPU that it may cap. Default: all.")
@click.option("--cpus", is_flag=True, help="It may also lower the CPUs' limits, for cpu-slosh.")
@click.option("--rack", help="This host's group in the budget tree, if Ray has no label for it.")
@click.option("--socket", "path", type=Path, help="Default: /run/raypower/keeper.sock.")
@click.option("--state-dir", type=_FOLDER, help="For its journal. Default: /var/lib/raypower.")
def keeper(
    group: str | None,
    min_cap_w: float | None,
    max_cap_w: float | None,
    devices: tuple[str, ...],
    cpus: bool,
    rack: str | None,
    path: Path | None,
    state_dir: Path | None,
) -> None:
    """Write this host's caps for Ray, so that Ray needs no privilege.

    Run it as root, as a service. `raypower doctor` lists the GPUs' ids.

    \b
    Examples:
      sudo raypower keeper --group ray
      sudo raypower keeper --group 100 --min-cap 400W --rack rack-a --cpus
    """
    from raypower.devices.registry import Hardware
    from raypower.keeper import folder
    from raypower.keeper.journal import JournalError
    from raypower.keeper.launch import run_service
    from raypower.keeper.rules import Rules

    if min_cap_w and max_cap_w and min_cap_w > max_cap_w:
        raise click.UsageError(f"--min-cap {min_cap_w:g} is above --max-cap {max_cap_w:g}")
    if devices and (unknown := set(devices) - set(known := Hardware().gpu_ids())):
        click.echo(f"warning: no GPU is {min(unknown)!r}; there are: {', '.join(known)}", err=True)
    rules = Rules(
        min_cap_w=min_cap_w,
        max_cap_w=max_cap_w,
        devices=devices or None,
        cpus=cpus,
        above_found=False,
        group=rack,
    )
    state_dir = (state_dir or folder.SERVICE_FOLDER).absolute()
    with mistakes(OSError, JournalError):
        try:
            run_service(
                state_dir,
                path or folder.service_socket() or folder.SERVICE_SOCKET,
                _gid(group),
                rules,
            )
        except BlockingIOError:
            raise click.ClickException(f"another keeper already runs in {state_dir}") from None


@click.command()
@_cluster_option
@click.option("--force", is_flag=True, help="Go on even if that exceeds an administrator's budget.")
@click.option(
    "--state-dir", type=_FOLDER, help="The one that this host's keeper service was given."
)
@address_option
@json_option
def restore(
    cluster: bool, force: bool, state_dir: Path | None, address: str | None, as_json: bool
) -> None:
    """The off switch: put caps back as found, and keep running jobs off them.

    On one node it needs no Ray, and no running keeper.

    \b
    Examples:
      sudo raypower restore
      raypower restore --cluster --force
    """
    if cluster:
        with connected(address) as line:
            from raypower.cluster.client import command

            nodes = list(command(line, "restore", {"force": force}, start=True)["nodes"].values())
    else:
        from raypower.keeper.restore import restore_node

        _refuse_address()
        nodes = [restore_node(force, state_dir)]
    show_restored(nodes, as_json)


@click.command()
@_cluster_option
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
                from raypower.cluster.client import command

                nodes = list(command(line, "doctor", {}, start=True)["nodes"].values())
        except click.ClickException as error:
            nodes = [examine_node() | {"errors": [f"only this node was checked: {error.message}"]}]
    else:
        _refuse_address()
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
    _finish(nodes, ok)


def show_restored(nodes: list[Any], as_json: bool) -> None:
    nodes = [{"devices": [], "warnings": []} | node for node in nodes]
    devices = [(node["host"], device) for node in nodes for device in node["devices"]]
    ok = not any(node["errors"] for node in nodes) and all(d["done"] for _, d in devices)
    if as_json:
        echo_json({"restored": ok, "nodes": nodes})
    elif ok and not devices:
        click.echo("No cap is held, so there is nothing to restore.")
    for host, device in [] if as_json else devices:
        label = " (simulated)" if device["id"].startswith("sim-") else ""
        click.echo(plain(f"{host}: {device['id']}{label}: {device['outcome']}"))
    _finish(nodes, ok)


def _finish(nodes: list[Any], ok: bool) -> None:
    for node in nodes:
        for text in (*node.get("warnings", ()), *node["errors"]):
            click.echo(plain(f"{node['host']}: {text}"), err=True)
    if not ok:
        raise SystemExit(1)


def _refuse_address() -> None:
    source = click.get_current_context().get_parameter_source("address")
    if source == click.core.ParameterSource.COMMANDLINE:
        raise click.UsageError("--address is for --cluster; without that, this acts on this node")


def _gid(group: str | None) -> int | None:
    if group is None or group.isdecimal():
        return None if group is None else int(group)
    try:
        return grp.getgrnam(group).gr_gid
    except KeyError:
        raise click.UsageError(f"this host has no group {group!r}") from None
