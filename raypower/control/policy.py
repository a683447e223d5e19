"""What a controller asks of a policy.

To add one, implement `Policy` and list it in `controller.POLICIES`. Then add its name to the
`policy` setting in `config/job.py`, and to the `--policy` option in `cli/simulate.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from raypower.arrays import Floats
from raypower.control.bounds import Bounds
from raypower.control.values import Gpu
from raypower.measure.phase import Phase
from raypower.measure.reading import Reading


class Situation(NamedTuple):
    """The controller's state at a step. The caps in force can lag `tuned_w`, the ones wanted."""

    phase: Phase
    tuned_w: Floats
    baseline_w: Floats
    bounds: Bounds


class Move(NamedTuple):
    """New tuned caps, and why."""

    caps_w: Floats
    reason: str


class BaselineRequest(NamedTuple):
    """A request for some steps at the baseline's caps, and why."""

    steps: int
    reason: str


class Policy(Protocol):
    """It changes nothing but itself. The controller acts on what it returns."""

    def observe(self, reading: Reading, situation: Situation) -> Move | BaselineRequest | None:
        """Take one step."""

    def on_new_bounds(self) -> None:
        """A budget, a floor or a ceiling has changed."""

    def resume(self) -> None:
        """The first caps will not be the baseline's, but those of an earlier controller."""

    def wish_w(self, bounds: Bounds) -> Floats | None:
        """The next caps if the bounds were these, or None if it cannot tell."""


def describe_change(gpus: Sequence[Gpu], change_w: Floats) -> str:
    """For the end of a move's reason: the GPUs that gain and lose most, and the sum."""
    ends = dict.fromkeys((int(change_w.argmax()), int(change_w.argmin())))
    named = ", ".join(f"{gpus[index].id} {round(change_w[index]):+d} W" for index in ends)
    return f"{named}, {round(change_w.sum()):+d} W in all"
