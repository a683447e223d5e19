"""The picture of a hybrid job: each GPU's busy time and cap, by stage and group."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from raypower.arrays import Flags, Floats
from raypower.measure.layout import Layout
from raypower.report.plots import LAST, OTHERS, png
from raypower.report.record import Record

_HEAVY = "#fde68a"
# A stage's groups stand side by side, over this share of the distance to the next stage.
_STAGE_WIDTH = 0.7
_MOST_LARGE_DOTS = 64
_MOST_TICKS = 8


class _Panel(NamedTuple):
    title: str
    values: Floats
    is_time: bool


def by_stage(record: Record, stragglers: Collection[int], heavy_stage: int | None) -> bytes | None:
    """None for a job with no busy times. With no pipeline, the picture goes by group."""
    panels = _panels(record)
    if not panels:
        return None
    layout = Layout([gpu.stage for gpu in record.gpus], [gpu.group for gpu in record.gpus])
    is_slow = np.isin(np.arange(len(record.gpus)), list(stragglers))

    def draw(figure: Figure) -> None:
        row = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, panel in zip(row, panels, strict=True):
            if panel.is_time and axes is not row[0]:
                axes.sharey(row[0])
            _draw_gpus(axes, layout, panel.values, is_slow)
            if heavy_stage in layout.stages and heavy_stage is not None:
                span = (heavy_stage - 0.5, heavy_stage + 0.5)
                axes.axvspan(*span, color=_HEAVY, alpha=0.5, lw=0, zorder=0, label="heavy stage")
            axes.set_title(panel.title)
        figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)

    return png(3.2, draw)


def _panels(record: Record) -> list[_Panel]:
    timed = [point for point in record.points if len(point.busy_s or ()) == len(record.gpus) > 0]
    untuned = list(itertools.takewhile(lambda point: not point.tuned, timed))
    tuned = [point for point in timed if point.tuned]
    panels = []
    for title, points in (("before any move", untuned), ("when tuned", tuned)):
        if points:
            busy_ms = np.array(points[-1].busy_s, dtype=float) * 1e3
            panels.append(_Panel(f"Busy {title}, ms", busy_ms, is_time=True))
    if tuned:
        panels.append(_Panel("Tuned cap, W", np.array(tuned[-1].cap_w, dtype=float), is_time=False))
    return panels


def _draw_gpus(axes: Axes, layout: Layout, values: Floats, is_slow: Flags) -> None:
    places = _places(layout)
    size = 22 if len(values) <= _MOST_LARGE_DOTS else 5
    axes.scatter(
        places[~is_slow], values[~is_slow], size, color=OTHERS, alpha=0.55, lw=0, label="each GPU"
    )
    if is_slow.any():
        axes.scatter(places[is_slow], values[is_slow], 26, color=LAST, lw=0, label="slow GPU")
    axes.set_xlabel("stage" if layout.stage_count > 1 else "group")
    axes.set_xlim(round(places.min()) - 0.5, round(places.max()) + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(_MOST_TICKS, integer=True))


def _places(layout: Layout) -> Floats:
    """Where each GPU goes along the axis. The members of a group share a place."""
    if layout.stage_count == 1:
        return layout.group.astype(float)
    replicas = layout.replica_of_group
    offsets = _STAGE_WIDTH * ((replicas + 0.5) / (replicas.max() + 1) - 0.5)
    stages = np.array([stage or 0 for stage in layout.stages], dtype=float)
    return np.asarray(stages + offsets[layout.group])
