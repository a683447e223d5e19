"""A run's report, as one HTML file that needs nothing else."""

import base64
from importlib import resources

import jinja2

from raypower.measure.causes import WORDS
from raypower.report import plots
from raypower.report.record import Record
from raypower.report.stage_plot import by_stage
from raypower.report.summary import describe_energy, first_findings, summarise

_MOST_CHANGES = 200


def render(record: Record, price_per_kwh: float | None = None, currency: str = "") -> str:
    summary = summarise(record, price_per_kwh)
    source = resources.files("raypower.report").joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(source).render(
        run=summary,
        record=record,
        words=WORDS,
        describe_energy=describe_energy,
        price=price_per_kwh,
        currency=currency,
        changes=record.changes[-_MOST_CHANGES:],
        pictures={
            title: base64.b64encode(image).decode()
            for title, image in _pictures(record).items()
            if image
        },
    )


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
