"""How much of a hybrid job's slack can be used, as warm-up and cool-down cross every stage.

The busiest stage sets the pace of every microbatch but one, which passes through all the stages.
So a light stage that takes a second longer still adds a microbatch's share of that to the step.
"""

import numpy as np

from raypower.arrays import Floats
from raypower.measure.gains import Gains
from raypower.measure.layout import Layout
from raypower.measure.window import BusySummary

# About what an H100 gains between 80% of its highest cap and all of it.
_MOST_HASTENING = 0.06
# At its lowest cap a GPU is seldom slower than this.
_MOST_SLACK = 0.5


def estimate_gains(busy: BusySummary, max_slowdown: float, can_hasten: bool) -> Gains:
    speed = _speed_under_budget(busy) if can_hasten else 0.0
    return Gains(_usable_slack(busy, max_slowdown), max_slowdown, speed)


def _step_s(busy_s: Floats, layout: Layout, microbatches: int) -> float:
    """Of the slowest pipeline, without communication."""
    groups_s = layout.group_maxima(busy_s)
    stages_s = np.zeros((layout.replica_of_group.max() + 1, layout.stage_count))
    np.maximum.at(stages_s, (layout.replica_of_group, layout.stage_of_group), groups_s)
    totals_s = stages_s.sum(axis=1) + (microbatches - 1) * stages_s.max(axis=1)
    return float(totals_s.max()) / microbatches


def _usable_slack(busy: BusySummary, max_slowdown: float) -> float:
    """The share by which the mean GPU can be slowed, beyond what one cap for all would do."""
    layout = busy.layout
    stages_s = np.zeros(layout.stage_count)
    np.maximum.at(stages_s, layout.stage, busy.busy_s)
    # Slowing a GPU to its slowest peer is free. The rest of the way is paid for in step time.
    gaps_s = stages_s.max() - stages_s
    step_s = _step_s(busy.busy_s, layout, busy.microbatches)
    whole_cost = float(gaps_s.sum()) / busy.microbatches / step_s
    spent = min(whole_cost, max_slowdown)
    if whole_cost:
        stages_s += gaps_s * spent / whole_cost
    slack = np.clip(stages_s[layout.stage] / busy.busy_s - 1, 0, _MOST_SLACK).mean()
    return max(0.0, float(1 + slack) / (1 + spent) - 1)


def _speed_under_budget(busy: BusySummary) -> float:
    """The GPUs over the mean are hastened, and those under it are slowed by as much in all."""
    excess = np.log(busy.busy_s) - np.log(busy.busy_s).mean()
    hastened = np.clip(excess, 0, _MOST_HASTENING)
    room = np.maximum(-excess, 0)
    if not room.any():
        return 0.0
    slowed = room * hastened.sum() / room.sum()
    before_s = _step_s(busy.busy_s, busy.layout, busy.microbatches)
    after_s = _step_s(busy.busy_s * np.exp(slowed - hastened), busy.layout, busy.microbatches)
    return max(0.0, before_s / after_s - 1)
