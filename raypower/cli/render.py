"""Tables for a terminal. Whatever a user named stays plain text."""

from collections import Counter
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

_DECISIONS_SHOWN = 3

Fields = dict[str, Any]


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def status(state: Fields) -> RenderableType:
    if state["coordinator"] is None:
        return "No raypower coordinator is running. One starts with the first attached job."
    if not state["jobs"]:
        return "No jobs."
    return Group(*(_job(job) for job in state["jobs"]))


def demo_result(result: Fields) -> RenderableType:
    before, after = result["before"], result["after"]
    table = _table("rank", "node", "cap W", "draw W", "clock MHz", "lead ms")
    node_change_w: Counter[str] = Counter()
    for old, new in zip(before["gpus"], after["gpus"], strict=True):
        node_change_w[old["node"][:6]] += new["cap_w"] - old["cap_w"]
        table.add_row(
            str(old["rank"]),
            old["node"][:6],
            *(f"{old[k]:.0f} → {new[k]:.0f}" for k in ("cap_w", "power_w", "clock_mhz")),
            f"{old['lead_s'] * 1e3:.1f} → {new['lead_s'] * 1e3:4.1f}",
        )
    budget = f", within a budget of {result['budget_w']:g} W" if result["budget_w"] else ""
    return Group(
        Text(f"{result['mode']} on simulated GPUs{budget}: before → after", style="bold"),
        f"At equal caps, their clocks spread by {result['clock_spread']:.1%}.",
        table,
        f"power  {result['power_change']:+.1%}  "
        f"({before['power_w']:.0f} → {after['power_w']:.0f} W, simulated)",
        f"speed  {result['throughput_change']:+.1%}  "
        f"({before['step_s'] * 1e3:.1f} → {after['step_s'] * 1e3:.1f} ms a step, simulated)",
        "caps   " + ", ".join(f"{w:+.0f} W on node {node}" for node, w in node_change_w.items()),
        "Caps are back as found." if result["restored"] else "Caps are NOT back as found.",
    )


def _job(job: Fields) -> RenderableType:
    title = f"{_plain(job['name'])} ({job['id']}): {job['mode']}, {job['phase']}"
    lines: list[RenderableType] = [
        Text(title + (", on simulated GPUs" if job["simulated"] else ""), style="bold")
    ]
    if job["step_s"] is not None:
        straggler = "none stands out" if job["straggler"] is None else f"rank {job['straggler']}"
        lines.append(f"step {job['step']}, {job['step_s'] * 1e3:.1f} ms; straggler: {straggler}")
    if job["restarts"]:
        lines.append(f"worker restarts: {job['restarts']}")
    lines += [_budget(budget) for budget in job["budgets"]]
    lines += [Text(f"warning: {_plain(text)}", style="yellow") for text in job["warnings"]]
    if job["gpus"]:
        lines.append(_gpus(job))
    lines += [
        f"step {d['step']}: {_plain(d['reason'])}" for d in job["decisions"][-_DECISIONS_SHOWN:]
    ]
    return Group(*lines, "")


def _budget(budget: Fields) -> str:
    level = f"node {budget['node'][:6]}" if budget["node"] else budget["level"]
    short = f", {budget['shortfall_w']:.0f} W over" if budget["shortfall_w"] else ""
    return f"{level} budget {budget['limit_w']:g} W: {budget['status']}{short}"


def _gpus(job: Fields) -> Table:
    table = _table("rank", "node", "GPU", "cap W", "draw W", "clock MHz", "temp °C", "lead ms")
    for gpu in job["gpus"]:
        table.add_row(
            str(gpu["rank"]),
            gpu["node"][:6],
            _plain(gpu["id"] or "-"),
            *(_number(gpu[key]) for key in ("cap_w", "power_w", "clock_mhz", "temp_c")),
            _number(gpu["lead_s"], scale=1e3, digits=1),
            style="bold" if gpu["rank"] == job["straggler"] else None,
        )
    return table


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def _number(value: float | None, *, scale: float = 1, digits: int = 0) -> str:
    return "-" if value is None else f"{value * scale:.{digits}f}"


def _plain(text: str) -> str:
    """With control characters spelt out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
