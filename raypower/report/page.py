"""A run's report, as one HTML file that needs nothing else."""

import base64
import functools
from importlib import resources

import jinja2

from raypower import times
from raypower.measure.causes import WORDS
from raypower.report import plots
from raypower.report.fields import Fields
from raypower.report.record import Record
from raypower.report.stage_plot import by_stage
from raypower.report.summary import first_findings, summarise
from raypower.report.wording import J_PER_KWH, describe_energy, describe_money

_MOST_CHANGES = 200


def render(record: Record, price_per_kwh: float | None = None, currency: str = "") -> str:
    summary = summarise(record, price_per_kwh)
    return _template().render(
        run=summary,
        record=record,
        words=WORDS,
        describe_energy=describe_energy,
        describe_money=describe_money,
        j_per_kwh=J_PER_KWH,
        started=describe_start(summary),
        lasted=_describe_length(record),
        diagnosed=first_findings(record),
        price=price_per_kwh,
        currency=currency,
        changes=record.changes[-_MOST_CHANGES:],
        pictures={
            title: base64.b64encode(image).decode()
            for title, image in _pictures(record).items()
            if image
        },
    )


def describe_start(summary: Fields) -> str:
    """In the reader's zone, which it names."""
    try:
        return times.show(summary["started_s"])
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


@functools.cache
def _template() -> jinja2.Template:
    source = resources.files("raypower.report").joinpath("page.html").read_text("utf-8")
    return jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)


def _describe_length(record: Record) -> str | None:
    last = record.end or (record.points[-1] if record.points else None)
    length_s = last.time_s - record.header.time_s if last else 0.0
    return times.show_span(length_s) if length_s > 0 else None


def _pictures(record: Record) -> dict[str, bytes | None]:
    if not record.points:
        return {}
    first = first_findings(record)
    last = record.findings[-1] if record.findings else None
    diagnosis = first.diagnosis if first and first.diagnosis else {"stragglers": []}
    slow_ranks = [straggler["rank"] for straggler in diagnosis["stragglers"]]
    panels = {}
    if first and first.leads_s and not first.tuned:
        panels["Before any move"] = first.leads_s
    if last and last.leads_s and (last.tuned or not panels):
        panels["At the end"] = last.leads_s
    return {
        "Lead through a step": plots.leads(panels, "mark") if panels else None,
        "Stages and groups": by_stage(record, slow_ranks, diagnosis.get("heavy_stage")),
        "Over the run": plots.over_time(record, slow_ranks[0] if slow_ranks else None),
        "Nodes and their GPUs": plots.node_map(record),
        "Budgets and their use": plots.budgets(record),
    }
