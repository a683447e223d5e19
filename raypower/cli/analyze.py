"""`raypower analyze`."""

from pathlib import Path

import click

from raypower.cli.options import echo_json, json_option, mistakes


@click.command()
@click.argument("traces", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--plot", type=Path, help="Draw the lead through a step, into this PNG file.")
@json_option
def analyze(traces: tuple[Path, ...], plot: Path | None, as_json: bool) -> None:
    """Find the straggler in PyTorch profiler TRACES. It needs no Ray.

    Give one .json or .json.gz file for each rank, or their folder. A file may have 2 GiB unpacked.

    \b
    Examples:
      raypower analyze traces/ --plot lead.png
      raypower analyze rank0.json.gz rank1.json.gz --json
    """
    from raypower.report.traces import analysis
    from raypower.report.traces.files import TraceError

    if plot and plot.suffix.lower() != ".png":
        raise click.UsageError(f"--plot draws a PNG file; name it {plot.stem}.png")
    with mistakes(TraceError, OSError):
        found = analysis.analyze(traces)
        if plot and found.leads_s:
            from raypower.report import plots

            plot.write_bytes(plots.leads({"Lead through a step": found.leads_s}, "kernel"))
        elif plot:
            click.echo("There are no leads to plot.", err=True)
    if as_json:
        echo_json(found.result)
    else:
        from raypower.cli import render_results, tables

        tables.console().print(render_results.analysis(found.result))
