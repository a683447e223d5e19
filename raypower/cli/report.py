"""`raypower report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click

from raypower import quantities
from raypower.cli.options import Quantity, echo_json, json_option, mistakes, plain
from raypower.report.fields import Fields


class _Tariff(NamedTuple):
    price_per_kwh: float | None
    currency: str


@click.command()
@click.argument("record", type=click.Path(path_type=Path), nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    type=Path,
    help="The page, or for several records their folder. Default: NAME.html, here.",
)
@click.option("--price", type=Quantity(quantities.number), help="What a kWh costs.")
@click.option("--currency", default="", help="Shown beside amounts of money.")
@json_option
def report(
    record: tuple[Path, ...], output: Path | None, price: float | None, currency: str, as_json: bool
) -> None:
    """Turn each run's RECORD into one HTML page, and print its verdict.

    A job leaves its record in its Ray Train storage, as raypower/ID.jsonl.
    A folder stands for all the records under it.

    \b
    Examples:
      raypower report ~/ray_results/llama/raypower/3f9c2a71b0de.jsonl --price 0.12
      raypower report ~/ray_results --output pages
      raypower simulate --record run.jsonl && raypower report run.jsonl
    """
    tariff = _Tariff(price, currency)
    if len(record) == 1 and not record[0].is_dir():
        _report_one(record[0], output, tariff, as_json)
    else:
        _report_many(record, output or Path(), tariff, as_json)


def _report_one(record: Path, output: Path | None, tariff: _Tariff, as_json: bool) -> None:
    from raypower.report.record import RecordError

    output = output or Path(f"{record.stem}.html")
    with mistakes(RecordError, OSError):
        if output.is_dir():
            output /= f"{record.stem}.html"
        summary = _write_page(record, output, tariff, [record])
    if as_json:
        echo_json(summary)
    else:
        click.echo(plain(summary["verdict"]))
        click.echo(plain(f"Wrote {output}"), err=True)


def _report_many(paths: Sequence[Path], folder: Path, tariff: _Tariff, as_json: bool) -> None:
    """A record that cannot be read is named, and fails the command once the others are done."""
    from raypower.report.page import describe_start
    from raypower.report.record import WHERE, RecordError
    from raypower.report.record_files import find_records, page_names

    with mistakes(OSError):
        records, passed_over = find_records(paths)
        if not records:
            places = ", ".join(map(str, paths))
            raise click.ClickException(plain(f"there is no run record under {places}; {WHERE}"))
        if folder.is_file() or (folder.suffix == ".html" and not folder.is_dir()):
            raise click.UsageError("each record gets its own page, so --output should be a folder")
        folder.mkdir(parents=True, exist_ok=True)
    for path in passed_over:
        click.echo(plain(f"note: {path} is not a run record, and is passed over"), err=True)
    reports = []
    failures = []
    for record, name in zip(records, page_names(records), strict=True):
        try:
            summary = _write_page(record, folder / name, tariff, records)
        except (RecordError, OSError, click.UsageError) as error:
            failures.append({"record": str(record), "error": str(error)})
            click.echo(plain(f"Error: {error}"), err=True)
            continue
        reports.append(summary | {"record": str(record)})
        if not as_json:
            click.echo(plain(f"{summary['name']}, {describe_start(summary)}: {summary['page']}"))
            click.echo(plain(f"  {summary['verdict']}"))
    if as_json:
        echo_json({"reports": reports, "failures": failures})
    if failures:
        raise click.ClickException(f"{len(failures)} of {len(records)} records have no page")


def _write_page(record: Path, output: Path, tariff: _Tariff, records: Sequence[Path]) -> Fields:
    """Returns the run's summary. None of `records` is written over."""
    from raypower.report import page
    from raypower.report.record import read_record
    from raypower.report.summary import summarise

    run = read_record(record)
    if output.exists() and any(other.exists() and output.samefile(other) for other in records):
        raise click.UsageError("the page would overwrite the record; give another --output")
    output.write_text(page.render(run, *tariff), encoding="utf-8")
    summary = summarise(run, tariff.price_per_kwh)
    if run.unread:
        damage = f"lines of the record that are cut short or damaged, and left out: {run.unread}"
        summary["warnings"] = [*summary["warnings"], damage]
        click.echo(plain(f"warning: {record}: {damage}"), err=True)
    return summary | {"page": str(output)}
