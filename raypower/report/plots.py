"""The report's pictures, as PNG files. Each stays readable from 2 GPUs to thousands."""

import io
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from raypower.arrays import Floats
from raypower.report.record import Findings, Point, Record

_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    # A name with dollar signs in it is not a formula.
    "text.parse_math": False,
}
LAST = "#c2410c"
OTHERS = "#2563eb"
_MOST_LINES = 16
_MOST_POINTS = 1200
_MOST_LABELS = 32
_MOST_BUDGETS = 9
_SERIES = {
    "cap_w": "Cap, W",
    "power_w": "Draw, W",
    "clock_mhz": "Clock, MHz",
    "temp_c": "Temperature, °C",
}

Leads = Sequence[tuple[int, Sequence[float | None]]]


def png(height: float, draw: Callable[[Figure], object]) -> bytes:
    with _quietly():
        figure = Figure(figsize=(9.5, height), layout="constrained")
        image = io.BytesIO()
        draw(figure)
        figure.savefig(image, format="png", dpi=140)
    return image.getvalue()


def leads(panels: Mapping[str, Leads], x_label: str) -> bytes:
    """Each panel's first rank is its straggler."""

    def draw(figure: Figure) -> None:
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, ranks) in zip(row, panels.items(), strict=True):
            for place, (rank, lead_s) in reversed(list(enumerate(ranks))):
                label = {0: f"rank {rank}, least lead", 1: "other ranks"}.get(place)
                style = {"color": OTHERS, "alpha": 0.45} if place else {"color": LAST, "lw": 2}
                axes.plot(np.array(lead_s, dtype=float) * 1e3, label=label, **style)
            axes.set(title=title, xlabel=x_label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()
        row[0].set_ylabel("lead, ms")

    return png(3, draw)


def over_time(record: Record, straggler: int | None) -> bytes:
    # After a resize, only the last size's GPUs can be followed.
    points = [p for p in record.points if len(p.cap_w) == len(record.points[-1].cap_w)]
    points = points[:: 1 + len(points) // _MOST_POINTS]
    minutes = _minutes(points, record)
    series = {
        title: v for key, title in _SERIES.items() if not np.isnan(v := _table(points, key)).all()
    }

    def draw(figure: Figure) -> None:
        column = figure.subplots(len(series) + 1, 1, sharex=True, squeeze=False)[:, 0]
        for axes, (title, values) in zip(column, series.items(), strict=False):
            _fleet(axes, minutes, values, straggler)
            axes.set_title(title)
        if series:
            figure.legend(
                *column[0].get_legend_handles_labels(), loc="outside upper right", ncols=4
            )
        column[-1].set(title="Step time, ms", xlabel="minutes")
        steps_ms = np.array([point.step_s for point in points], dtype=float) * 1e3
        timed = ~np.isnan(steps_ms)
        if timed.any():
            column[-1].plot(minutes[timed], steps_ms[timed], color="#111827", lw=1)
            low, high = np.percentile(steps_ms[timed], [0, 98])
            column[-1].set(ylim=(0.99 * low, 1.01 * high))

    return png(1.6 * (len(series) + 1) + 0.5, draw)


def node_map(record: Record) -> bytes | None:
    """None for a job that has neither leads nor tuned caps."""
    nodes: dict[str, list[int]] = {}
    for rank, gpu in enumerate(record.gpus):
        nodes.setdefault(gpu.node, []).append(rank)
    points = [point for point in record.points if len(point.cap_w) == len(record.gpus)]
    marked = [point for point in points if point.lead_s]
    untuned = list(itertools.takewhile(lambda point: not point.tuned, marked))
    tuned = [point for point in points if point.tuned]
    panels = []
    if marked:
        lead_ms = _table((untuned or marked)[-1:], "lead_s")[0] * 1e3
        panels.append(("Lead before any move, ms", lead_ms, "Blues"))
    if tuned:
        panels.append(("Tuned cap, W", _table(tuned[-1:], "cap_w")[0], "Oranges"))
    if not panels:
        return None
    slots = max(map(len, nodes.values()))
    few = len(nodes) <= _MOST_LABELS
    hosts = [record.gpus[ranks[0]].host for ranks in nodes.values()]
    names = hosts if len(set(hosts)) == len(hosts) else [node[:8] for node in nodes]

    def draw(figure: Figure) -> None:
        shape = (1, len(panels)) if few else (len(panels), 1)
        all_axes = figure.subplots(*shape, squeeze=False).flat
        for axes, (title, values, colours) in zip(all_axes, panels, strict=True):
            grid = np.full((len(nodes), slots), np.nan)
            for row, ranks in enumerate(nodes.values()):
                grid[row, : len(ranks)] = values[ranks]
            figure.colorbar(
                axes.imshow(
                    grid if few else grid.T, aspect="auto", cmap=colours, interpolation="nearest"
                )
            )
            axes.set(title=title, xlabel="GPU" if few else "node", ylabel="" if few else "GPU")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            if few:
                axes.set_yticks(range(len(names)), [name[:24] for name in names])

    return png(1.3 + 0.22 * len(nodes) if few else 2.1 * len(panels), draw)


def budgets(record: Record) -> bytes | None:
    # For each budget, its use by the number of the findings that have it.
    histories: dict[str, dict[int, Any]] = {}
    for number, findings in enumerate(record.findings):
        for use in findings.budgets:
            name = use.level if use.level in ("job", "cluster") else f"{use.level} {use.name}"
            histories.setdefault(name, {})[number] = use
    limited = [(n, uses) for n, uses in histories.items() if any(u.limit_w for u in uses.values())]
    shown = limited[:_MOST_BUDGETS]
    rows = -(-len(shown) // 3)
    columns = min(3, len(shown))

    def draw(figure: Figure) -> None:
        for place, (name, history) in enumerate(shown, 1):
            axes = figure.add_subplot(rows, columns, place)
            minutes = _minutes(record.findings, record)
            for key, label, colour in (
                ("limit_w", "limit", "#111827"),
                ("caps_w", "caps", LAST),
                ("power_w", "draw", OTHERS),
            ):
                # Where there was no value, the line breaks.
                values = [getattr(history.get(n), key, None) for n in range(len(minutes))]
                watts = np.array(values, dtype=float)
                axes.plot(
                    minutes,
                    watts / 1e3,
                    "--" if label == "limit" else "-",
                    color=colour,
                    label=label,
                    drawstyle="steps-post",
                )
            axes.set(title=f"{name[:40]}, kW", xlabel="minutes")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=3)

    return png(2.3 * rows + 0.3, draw) if shown else None


def _fleet(axes: Axes, minutes: Floats, values: Floats, straggler: int | None) -> None:
    if values.shape[1] <= _MOST_LINES:
        axes.plot(minutes, values, color=OTHERS, alpha=0.45, lw=1)[0].set_label("each GPU")
    else:
        low, tenth, middle, ninetieth, high = np.nanpercentile(values, [0, 10, 50, 90, 100], axis=1)
        axes.fill_between(minutes, low, high, color=OTHERS, alpha=0.12, lw=0, label="all GPUs")
        axes.fill_between(
            minutes, tenth, ninetieth, color=OTHERS, alpha=0.25, lw=0, label="middle 80%"
        )
        axes.plot(minutes, middle, color=OTHERS, lw=1, label="median")
    if straggler is not None and straggler < values.shape[1]:
        axes.plot(
            minutes,
            values[:, straggler],
            color=LAST,
            lw=1.5,
            label=f"rank {straggler}, the straggler",
        )


def _table(points: Sequence[Point], key: str) -> Floats:
    """`[point, gpu]`"""
    return np.array([getattr(p, key) or [None] * len(p.cap_w) for p in points], dtype=float)


def _minutes(lines: Sequence[Point | Findings], record: Record) -> Floats:
    return np.array([(line.time_s - record.points[0].time_s) / 60 for line in lines])


@contextmanager
def _quietly() -> Iterator[None]:
    """Missing readings, and glyphs that the font lacks, are no news to the reader."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
