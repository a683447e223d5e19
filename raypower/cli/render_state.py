"""The coordinator's state, for a terminal."""

from collections import Counter
from collections.abc import Mapping

from rich.console import Group, RenderableType
from rich.text import Text

from raypower import times
from raypower.cli.options import plain
from raypower.cli.render_gpus import gpu_tables
from raypower.cli.tables import milliseconds, number, table
from raypower.client.window_terms import warnings_of
from raypower.measure.causes import WORDS
from raypower.measure.kinds import Kind
from raypower.protocol.ids import LevelName
from raypower.protocol.state import CURRENT_DRAW_S
from raypower.report.fields import Fields
from raypower.report.summary import describe_changes, describe_saving

_DECISIONS_SHOWN = _STRAGGLERS_SHOWN = _LOANS_SHOWN = _ENDED_SHOWN = 3
_BUDGETS_SHOWN = 32
_ENDED = ("finished", "failed", "stopped")


def status(state: Fields) -> RenderableType:
    coordinator = state["coordinator"]
    if coordinator is None:
        return "No raypower coordinator is running. One starts with the first attached job."
    parts = _warnings(coordinator["warnings"])
    wide = [b for b in state["budgets"] if b["level"] != "node" or b["status"] == "pending"]
    if wide:
        parts += [budgets(wide, state["jobs"], coordinator["simulated"]), ""]
    # An earlier coordinator has no windows.
    if state.get("windows"):
        parts += [windows(state["windows"], state["jobs"]), ""]
    ended = [job for job in state["jobs"] if job["phase"] in _ENDED][-_ENDED_SHOWN:]
    running = [job for job in state["jobs"] if job["phase"] not in _ENDED]
    return Group(*parts, *([_job(job) for job in ended + running] or ["No jobs."]))


def budgets(levels: list[Fields], jobs: list[Fields], simulated: bool) -> RenderableType:
    if not levels:
        return "No budgets are in force. `raypower up CONFIG` sets an administrator's."
    rows = table("level", "GPUs", "limit W", "at the wall", "caps W", "draw W", "status")
    names = _job_names(jobs)
    notes = []
    for level in levels:
        watts = (number(level[key]) for key in ("limit_w", "wall_limit_w", "caps_w"))
        title = _name(level, names)
        rows.add_row(title, str(level["gpus"]), *watts, _draw(level), _standing(level))
        notes += [f"{title}: {plain(why)}" for why in level["why"]]
        # With no limit, nobody's watts are at another's cost.
        loans = [] if level["limit_w"] is None else level["loans"][:_LOANS_SHOWN]
        notes += [f"{title}: {_loan(loan, names)}" for loan in loans]
    return Group(*(["Budgets, on simulated GPUs"] if simulated else []), rows, *notes)


def windows(listed: list[Fields], jobs: list[Fields]) -> RenderableType:
    names = _job_names(jobs)
    lines: list[RenderableType] = []
    for window in listed:
        kind, name = LevelName.parse(window["level"])
        level = f"job:{names.get(name, name)}" if kind == "job" else window["level"]
        title = f"window {window['id']}, {window['phase']}" if window["id"] else "the window"
        lines.append(plain(f"{title}: {level} {_terms(window)}"))
        lines.append(f"  from  {times.show(window['from_s'])}")
        until_s = window["until_s"]
        lines.append(f"  until {'it is cancelled' if until_s is None else times.show(until_s)}")
        lines += _warnings(warnings_of(window))
    return Group(*lines)


def dry_run(preview: Fields, jobs: list[Fields], simulated: bool) -> RenderableType:
    names = _job_names(jobs)
    rows = table("who", "GPUs", "caps now W", "after W", "change W")
    for party in preview["parties"]:
        who = names.get(party["job"], party["name"]) if party["job"] else "(idle or unmanaged)"
        watts = (number(party["now_w"]), number(party["after_w"]))
        change = f"{party['after_w'] - party['now_w']:+.0f}"
        rows.add_row(plain(who), str(party["gpus"]), *watts, change)
    limit = "no limit" if preview["limit_w"] is None else f"a limit of {preview['limit_w']:.0f} W"
    where = ", on simulated GPUs" if simulated else ""
    title = f"Dry run with {limit}{where}. Nothing has changed."
    return Group(title, rows, *_warnings(warnings_of(preview)))


def _terms(window: Fields) -> str:
    terms = f"at {window['limit_w']:.0f} W"
    if window["wall_limit_w"]:
        terms += f" ({window['wall_limit_w']:.0f} W at the wall)"
    if window["ramp_s"]:
        terms += f", with ramps of {times.show_span(window['ramp_s'])}"
    return terms + (", paused jobs included" if window["force"] else "")


def _job_names(jobs: list[Fields]) -> dict[str, str]:
    """By id. A name that several running jobs have gets the id too."""
    running = Counter(job["name"] for job in jobs if job["phase"] not in _ENDED)
    return {
        job["id"]: f"{job['name']} ({job['id']})" if running[job["name"]] > 1 else job["name"]
        for job in jobs
    }


def _name(level: Fields, job_names: Mapping[str, str]) -> str:
    if level["level"] == "job":
        return plain(f"job:{job_names.get(level['name'], level['name'])}")
    if level["level"] == "node":
        return plain(f"node:{level['name'][:8]} ({level['host']})")
    return plain(level["level"] + (f":{level['name']}" if level["name"] else ""))


def _draw(level: Fields) -> str:
    # An older coordinator gives no age.
    age_s = level.get("power_age_s") or 0.0
    age = f" ({times.show_span(round(age_s))} old)" if age_s > CURRENT_DRAW_S else ""
    return number(level["power_w"]) + age


def _standing(level: Fields) -> str:
    return str(level["status"]) + (
        f", {level['shortfall_w']:.0f} W over" if level["shortfall_w"] else ""
    )


def _loan(loan: Fields, job_names: Mapping[str, str]) -> str:
    """A party that is no job is a node, by its id, or one of `others`, `cpus` and `gpus`."""
    lender = job_names.get(loan["from"], loan["from"][:8])
    borrower = job_names.get(loan["to"], loan["to"][:8])
    return plain(f"{lender} lends {loan['watts']:.0f} W to {borrower}")


def _job(job: Fields) -> RenderableType:
    title = f"{plain(job['name'])} ({job['id']}): {job['mode']}, {job['phase']}"
    lines: list[RenderableType] = [
        Text(title + (", on simulated GPUs" if job["simulated"] else ""), style="bold"),
        *_warnings(job["warnings"]),
    ]
    if job["summary"]:
        return Group(*lines, plain(job["summary"]), plain(f"record: {job['record']}"), "")
    # A coordinator of the first release has neither of these fields.
    if job.get("waiting"):
        waiting = job["waiting"]
        lines.append(plain(f"waiting for {waiting['waited_s']:.0f} s: {waiting['reason']}"))
    if job.get("control"):
        lines.append(plain(f"control: {job['control']}, as {job['control_reason']}"))
    if job["step_s"] is not None:
        lines.append(_pace(job))
    if job["restarts"]:
        lines.append(f"worker restarts: {job['restarts']}")
    for own in job["budgets"][:_BUDGETS_SHOWN]:
        name = _name(own, {}) if own["level"] == "node" else "job"
        lines.append(
            f"{name} budget {own['limit_w']:g} W: {'; '.join([_standing(own), *own['why']])}"
        )
    lines += gpu_tables(job)
    if job["diagnosis"]:
        lines.append(job["diagnosis"]["summary"])
        for one in job["diagnosis"]["stragglers"][:_STRAGGLERS_SHOWN]:
            cause = WORDS.get(one["cause"], one["cause"])
            lines.append(f"  rank {one['rank']} {cause}: {'; '.join(one['evidence'])}")
    # An older coordinator has no saving.
    if job.get("saving"):
        lines.append(f"energy against the baseline: {describe_saving(job['saving'])}")
    proof = job["proof"]
    if proof:
        lines.append(
            f"proof, {proof['pairs']} pairs of blocks: {describe_changes(proof) or 'too few'}"
        )
    lines += [
        f"step {d['step']}: {plain(d['reason'])}" for d in job["decisions"][-_DECISIONS_SHOWN:]
    ]
    return Group(*lines, "")


def _pace(job: Fields) -> str:
    parts = [f"step {job['step']}, {milliseconds(job['step_s'])} ms"]
    if job.get("control") not in (Kind.UNIFORM.value, Kind.PER_GROUP.value):
        straggler = "none stands out" if job["straggler"] is None else f"rank {job['straggler']}"
        parts.append(f"straggler: {straggler}")
    # An older coordinator's diagnosis does not have this field.
    heavy_stage = (job["diagnosis"] or {}).get("heavy_stage")
    if heavy_stage is not None:
        parts.append(f"heavy stage: {heavy_stage}")
    return "; ".join(parts)


def _warnings(texts: list[str]) -> list[RenderableType]:
    return [Text(f"warning: {plain(text)}", style="yellow") for text in texts]
