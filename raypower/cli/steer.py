"""`raypower mode`, `pause` and `resume`."""

import click

from raypower.cli.connection import connected
from raypower.cli.options import MODES, Choice, address_option, echo_json, json_option, plain

_WAIT_S = 30.0


@click.command()
@click.argument("job")
@click.argument("new_mode", metavar="MODE", type=Choice(MODES))
@address_option
@json_option
def mode(job: str, new_mode: str, address: str | None, as_json: bool) -> None:
    """Change a running job's mode, with no restart.

    JOB is a name or an id. MODE is gpu-red, gpu-realloc, cpu-slosh, or observe, which gives the
    caps back, and so ends the job's own budgets and windows.

    \b
    Examples:
      raypower mode llama gpu-red
      raypower mode llama observe
    """
    with connected(address) as line:
        from raypower.client.api import change_mode

        now, ended = change_mode(line, job, new_mode, _WAIT_S)
    for text in ended:
        click.echo(plain(f"warning: {text}"), err=True)
    if not now:
        raise click.ClickException("the change is saved, and the coordinator has since gone")
    if as_json:
        echo_json(now)
    else:
        label = ", on simulated GPUs" if now["simulated"] else ""
        click.echo(f"{plain(now['name'])} ({now['id']}): {now['mode']}, {now['phase']}{label}")
    if new_mode != "observe" and now["phase"] in ("starting", "observing"):
        awaited = now["waiting"]["reason"] if now.get("waiting") else "it has no control yet"
        raise click.ClickException(plain("; ".join(now["warnings"]) or awaited))


@click.command()
@click.argument("job")
@address_option
@json_option
def pause(job: str, address: str | None, as_json: bool) -> None:
    """Freeze a running job's caps where they are.

    \b
    Examples:
      raypower pause llama
    """
    _tell(job, True, address, as_json)


@click.command()
@click.argument("job")
@address_option
@json_option
def resume(job: str, address: str | None, as_json: bool) -> None:
    """Let a paused job's caps move again.

    \b
    Examples:
      raypower resume llama
    """
    _tell(job, False, address, as_json)


def _tell(job: str, pauses: bool, address: str | None, as_json: bool) -> None:
    with connected(address) as line:
        from raypower.client.api import command
        from raypower.protocol.commands import Pause, Resume

        job_id = command(line, Pause(job) if pauses else Resume(job))["job"]
    if as_json:
        echo_json({"id": job_id, "paused": pauses})
    else:
        click.echo(plain(f"Job {job} is {'paused' if pauses else 'resumed'}."))
