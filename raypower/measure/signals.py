"""What one step's parts show of a job's GPUs, and what the job's steps have been showing."""

from typing import NamedTuple

from raypower.arrays import Floats
from raypower.measure import kinds
from raypower.measure.hybrid_step import Joined, join
from raypower.measure.layout import Layout
from raypower.measure.step_table import marks_of
from raypower.protocol.blindness import Blindness
from raypower.protocol.messages import Step

# This many steps in a row must show another signal before the job changes to it.
_CHANGE_STEPS = 5


class Signal(NamedTuple):
    """The control that steps allow. It has a `layout` if that goes by busy times."""

    control: kinds.Control
    layout: Layout | None = None

    @property
    def is_uniform(self) -> bool:
        return self.control.kind is kinds.Kind.UNIFORM

    def is_like(self, other: "Signal") -> bool:
        """Whether one policy can take the steps of both."""
        return self.control.kind is other.control.kind and self.layout == other.layout


class StepContents(NamedTuple):
    """`joined` is there if the signal has a layout. `marks_s` is then empty."""

    signal: Signal
    marks_s: Floats
    joined: Joined | None = None


def contents_of(parts: list[Step]) -> StepContents:
    """`parts` is by rank."""
    marks_s = marks_of(parts)
    if len(parts) == 1:
        return StepContents(Signal(kinds.uniform(Blindness.ONE_GPU)), marks_s)
    works = [part.work for part in parts if part.work]
    if len(works) == len(parts):
        return _hybrid_contents(join(works), marks_s[:, :0])
    if marks_s.size:
        return StepContents(Signal(kinds.PER_GPU), marks_s)
    # A part with `work` has a blindness only for the sake of older coordinators.
    reasons = (part.blindness for part in parts if part.blindness and not part.work)
    return StepContents(Signal(kinds.uniform(next(reasons, Blindness.UNLIKE_RANKS))), marks_s)


def _hybrid_contents(joined: Joined | None, no_marks_s: Floats) -> StepContents:
    if joined is None:
        return StepContents(Signal(kinds.UNSOUND_WORK), no_marks_s)
    if joined.has_own_times:
        return StepContents(Signal(kinds.PER_GPU, joined.layout), no_marks_s, joined)
    if joined.layout.group_count == 1:
        return StepContents(Signal(kinds.ONE_HIDDEN_GROUP), no_marks_s)
    return StepContents(Signal(kinds.PER_GROUP, joined.layout), no_marks_s, joined)


class SteadySignal:
    """Follows the signal of a job's steps. A few odd steps change nothing."""

    def __init__(self) -> None:
        self.current = Signal(kinds.BUDGET_ONLY)
        self._unlike_steps = 0

    def see(self, signal: Signal) -> None:
        is_alike = signal.is_like(self.current)
        is_first = self.current.control is kinds.BUDGET_ONLY
        self._unlike_steps = 0 if is_alike else self._unlike_steps + 1
        if is_alike or is_first or self._unlike_steps >= _CHANGE_STEPS:
            self.current = signal
            self._unlike_steps = 0
