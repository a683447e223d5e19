"""`raypower report`."""

from pathlib import Path

import click

from raypower import quantities
from raypower.cli.options import Quantity, echo_json, json_option, mistakes, plain


@click.command()
@click.argument("record", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=Path, help="Default: the record's name, as .html, here.")
@click.option("--price", type=Quantity(quantities.number), help="What a kWh costs.")
@click.option("--currency", default="", help="Shown beside the money saved.")
@json_option
def report(
    record: Path, output: Path | None, price: float | None, currency: str, as_json: bool
) -> None:
    """Turn a run's RECORD into one HTML page, and print its verdict.

    A job leaves its record in its Ray Train storage, as raypower/ID.jsonl.

    \b
    Examples:
      raypower report ~/ray_results/llama/raypower/3f9c2a71b0de.jsonl --price 0.12
      raypower simulate --record run.jsonl && raypower report run.jsonl
    """
    from raypower.report import page
    from raypower.report.record import RecordError, read_record
    from raypower.report.summary import summarise

    with mistakes(RecordError, OSError):
        run = read_record(record)
        output = output or Path(f"{record.stem}.html")
        if output.exists() and output.samefile(record):
            raise click.UsageError("the page would overwrite the record; give another --output")
        output.write_text(page.render(run, price, currency), encoding="utf-8")
    summary = summarise(run, price)
    if run.unread:
        damage = f"lines of the record that are cut short or damaged, and left out: {run.unread}"
        summary["warnings"] = [*summary["warnings"], damage]
        click.echo(f"warning: {damage}", err=True)
    if as_json:
        echo_json(summary | {"page": str(output)})
    else:
        click.echo(plain(summary["verdict"]))
        click.echo(plain(f"Wrote {output}"), err=True)
