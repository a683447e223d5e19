"""An energy result, for a terminal."""

from collections.abc import Callable, Iterator
from datetime import datetime

from rich.console import Group, RenderableType
from rich.table import Table

from raypower import times
from raypower.cli import tables
from raypower.cli.options import plain
from raypower.report.fields import Fields
from raypower.report.history.retention import QUARTER_S
from raypower.report.wording import describe_money

# More than these would scroll the total away.
_MOST_ROWS = 50
_MOST_SAMPLES = 200
# Under the energy, only the latest few windows are shown.
_MOST_BESIDE = 5
# A window is looked at once a second, so a shorter gap is none.
_NOTABLE_GAP_S = 1.0
_NAME_WIDTH = 32
# To fit a narrow terminal, rich would break numbers across lines. Long lines read better.
_LEAST_WIDTH = 200
_FOR_ALL = "--csv or --json has them all"

Column = Callable[[Fields], str]


def show(result: Fields, listed: str) -> None:
    """`listed` is `rows`, `windows`, `changes` or `levels`."""
    since = _when(result["since_s"], "the start of the history")
    parts: list[RenderableType] = [f"From {since} until {_when(result['until_s'], 'now')}", ""]
    if listed == "rows":
        parts += _energy(result)
        begun = [window for window in result["windows"] if window["status"] != "scheduled"]
        if begun:
            parts += ["", *_windows_in_brief(begun)]
    elif not result[listed]:
        parts.append(f"No {listed} are recorded in this range.")
    elif listed == "levels":
        parts += _levels(result["levels"])
    else:
        parts += {"windows": _windows, "changes": _changes}[listed](result[listed])
    console = tables.console()
    console.width = max(console.width, _LEAST_WIDTH)
    console.print(Group(*parts), crop=False)


def _energy(result: Fields) -> Iterator[RenderableType]:
    if not result["rows"]:
        yield "No energy is recorded in this range."
        return
    if result["simulated"]:
        yield "These GPUs are simulated."
    yield from _rows(result, result["rows"], total=result)
    yield from _notes(result)
    if result["simulated_rows"]:
        yield ""
        yield "These GPUs are simulated, and are not in the total above."
        yield from _rows(result, result["simulated_rows"], total=None)


def _rows(result: Fields, rows: list[Fields], total: Fields | None) -> Iterator[RenderableType]:
    heads = _heads(result["by"])
    amounts = _amounts(result, rows if total is None else [*rows, total])
    table = _table(heads, amounts)
    shown = rows[-_MOST_SAMPLES:] if result["by"] == "day" else rows[:_MOST_ROWS]
    for row in shown:
        table.add_row(*(column(row) for column in (heads | amounts).values()))
    if total:
        table.add_section()
        blanks = [""] * (len(heads) - 1)
        table.add_row("Total", *blanks, *(column(total) for column in amounts.values()))
    yield table
    if len(shown) < len(rows):
        which = "latest" if result["by"] == "day" else "largest"
        rest_kwh = sum(row["energy_kwh"] for row in rows) - sum(row["energy_kwh"] for row in shown)
        counted = ", which the total includes" if total else ""
        yield (
            f"These are the {len(shown)} {which} of {len(rows):,} rows. "
            f"The others have {_figure(rest_kwh)} kWh{counted}; {_FOR_ALL}."
        )


def _heads(by: str) -> dict[str, Column]:
    if by != "job":
        return {by.capitalize(): lambda row: _name(row[by], f"(no {by})")}
    return {
        "Job": lambda row: _name(row["job"]),
        "Name": lambda row: _name(row["name"]),
        "Team": lambda row: _name(row["team"]),
    }


def _amounts(result: Fields, rows: list[Fields]) -> dict[str, Column]:
    """A column that would say nothing in any row is left out."""
    columns: dict[str, Column] = {
        "kWh": lambda row: _if_read(row, "energy_kwh"),
        "GPU-hours": lambda row: _figure(row["gpu_hours"]),
    }
    if any(row["estimated_share"] for row in rows):
        columns["Estimated"] = lambda row: _percent(row["estimated_share"])
    if any(row["unread_gpu_hours"] for row in rows):
        columns["Unread GPU-hours"] = lambda row: _figure(row["unread_gpu_hours"])
    if any(row["saved_kwh"] is not None for row in rows):
        columns["Saved kWh (95%)"] = _saving
    if result["price"] is not None:
        columns[plain(f"Cost {result['currency']}").strip()] = lambda row: _if_read(row, "cost")
    if result["co2_g_per_kwh"] is not None:
        columns["kg CO2"] = lambda row: _if_read(row, "co2_kg")
    return columns


def _notes(result: Fields) -> Iterator[str]:
    if result["since_s"] is None or result["since_s"] < result["recorded_since_s"]:
        yield f"Nothing is recorded from before {times.show(result['recorded_since_s'])}."
    if result["co2_g_per_kwh"] is not None:
        yield f"CO2 is at {result['co2_g_per_kwh']:g} grams a kWh."
    if result["unread_gpu_hours"]:
        hours = _figure(result["unread_gpu_hours"])
        yield f"The total is too low: the energy of {hours} GPU-hours could not be read."
    if result["saved_kwh"] is not None and (result["saving_coverage"] or 0) < 0.995:
        share = _percent(result["saving_coverage"])
        yield f"The saving is of the jobs that measured one, which used {share} of the energy."
    if result["resolution_s"] >= QUARTER_S:
        width = times.show_span(result["resolution_s"])
        yield f"At the ends of the range, energy is prorated from totals over {width}."


def _saving(row: Fields) -> str:
    if row["saved_kwh"] is None:
        return "-"
    best = "inconclusive" if row["saving_inconclusive"] else _figure(row["saved_kwh"])
    return f"{best} ({_figure(row['saved_low_kwh'])} to {_figure(row['saved_high_kwh'])})"


def _windows_in_brief(windows: list[Fields]) -> Iterator[RenderableType]:
    for window in windows[-_MOST_BESIDE:]:
        yield f"{_title(window)}, from {times.show(window['from_s'])}: {_result(window)}"
    which = f"all {len(windows):,}" if len(windows) > _MOST_BESIDE else "the details"
    yield f"--show windows has {which}, and --show changes every change of budget."


def _windows(windows: list[Fields]) -> Iterator[RenderableType]:
    for window in windows:
        if window is not windows[0]:
            yield ""
        yield _title(window)
        for label, value in _window_lines(window).items():
            yield f"  {label:16}{value}"


def _title(window: Fields) -> str:
    labels = [window["status"], *(["simulated GPUs"] if window["simulated"] else [])]
    return plain(f"Budget window {window['id']} on {window['level']} ({', '.join(labels)})")


def _result(window: Fields) -> str:
    """What the draw did, and then what the caps guaranteed."""
    draw = "the draw was not measured"
    if window["over_s"] is not None:
        draw = f"the draw was over the limit for {_seconds(window['over_s'])}"
        if _unseen_s(window) >= _NOTABLE_GAP_S:
            draw += f", and not measured for {_seconds(_unseen_s(window))}"
    if window["time_to_comply_s"] is None:
        return f"{draw}; the caps were never known to fit it"
    return f"{draw}; the time to comply was {_seconds(window['time_to_comply_s'])}"


def _unseen_s(window: Fields) -> float:
    return float(window["unmeasured_s"] + window["unwatched_s"])


def _window_lines(window: Fields) -> dict[str, str]:
    wall = f", of {_watts(window['wall_limit_w'])} W at the wall" if window["wall_limit_w"] else ""
    terms = {
        "Limit": _watts(window["limit_w"], " W for the GPUs") + wall,
        "From": times.show(window["from_s"]),
        "Until": _when(window["until_s"], "it is cancelled"),
        "Ramp": times.show_span(window["ramp_s"]) if window["ramp_s"] else "none",
    }
    if window["status"] == "scheduled":
        return terms
    is_partial = window["over_s"] is not None and _unseen_s(window) >= _NOTABLE_GAP_S
    in_part = ", in the time that was measured" if is_partial else ""
    return terms | {
        "Time to comply": _seconds(
            window["time_to_comply_s"], "the caps were never known to fit the limit"
        ),
        "Over the limit": _seconds(window["over_s"], "unknown") + in_part,
        "Not in force": _seconds(window["not_in_force_s"]),
        "Unmeasured": _seconds(window["unmeasured_s"]),
        "Unwatched": _seconds(window["unwatched_s"]),
        "Mean draw": _watts(window["mean_w"], " W") + in_part,
        "Peak draw": _watts(window["peak_w"], " W") + in_part,
    }


def _changes(changes: list[Fields]) -> Iterator[RenderableType]:
    yield "Changes of budget"
    for change in changes:
        what = f"{change['level']}: {change['change']} ({change['cause']})"
        yield plain(f"  {times.show(change['time_s'])}  {what}")


def _levels(samples: list[Fields]) -> Iterator[RenderableType]:
    heads: dict[str, Column] = {"From": lambda row: _minute(row["from_s"]), "Level": _level}
    amounts: dict[str, Column] = {
        "Limit W": _limit,
        "Caps W": lambda row: _watts(row["caps_w"]),
        "Draw W": lambda row: _watts(row["power_w"]),
        "Peak W": lambda row: _watts(row["peak_w"]),
        "Unmeasured": lambda row: _seconds(row["unmeasured_s"]),
    }
    table = _table(heads, amounts)
    for sample in samples[-_MOST_SAMPLES:]:
        table.add_row(*(column(sample) for column in (heads | amounts).values()))
    yield table
    width = times.show_span(samples[0]["until_s"] - samples[0]["from_s"])
    yield f"Each row has the means over {width}. A limit is the mean while there was one."
    if len(samples) > _MOST_SAMPLES:
        yield f"These are the latest {_MOST_SAMPLES} of {len(samples):,} rows; {_FOR_ALL}."


def _limit(sample: Fields) -> str:
    if sample["limit_w"] is None:
        return "none"
    is_brief = sample["sampled_s"] - sample["limited_s"] >= _NOTABLE_GAP_S
    return _watts(sample["limit_w"]) + (f" for {sample['limited_s']:.0f} s" if is_brief else "")


def _level(sample: Fields) -> str:
    name = f"node:{sample['host']}" if sample["host"] else sample["level"]
    return plain(f"{name} (simulated)" if sample["simulated"] else name)


def _table(heads: dict[str, Column], amounts: dict[str, Column]) -> Table:
    table = tables.table(*heads, *amounts)
    for column in table.columns[: len(heads)]:
        column.justify = "left"
        column.max_width = _NAME_WIDTH
    for column in table.columns[len(heads) :]:
        column.no_wrap = True
    return table


def _if_read(row: Fields, key: str) -> str:
    is_unknown = row["unread_gpu_hours"] and not row["energy_kwh"]
    return "unknown" if is_unknown else _figure(row[key])


def _figure(value: float) -> str:
    """Every amount is written as money is, so that a small one does not read as zero."""
    return describe_money(value)


def _percent(share: float | None) -> str:
    if share is None:
        return "-"
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _watts(value_w: float | None, unit: str = "") -> str:
    return "unknown" if value_w is None else f"{value_w:,.0f}{unit}"


def _seconds(value_s: float | None, otherwise: str = "") -> str:
    return otherwise if value_s is None else f"{value_s:,.1f} s"


def _name(name: str | None, otherwise: str = "-") -> str:
    return otherwise if name is None else plain(name)


def _when(time_s: float | None, otherwise: str) -> str:
    return otherwise if time_s is None else times.show(time_s)


def _minute(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s):%Y-%m-%d %H:%M}"
