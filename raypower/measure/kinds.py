"""The kinds of control, and which of them a job's steps allow."""

from enum import Enum
from typing import NamedTuple

from raypower.protocol.blindness import Blindness

# This many steps in a row must show another kind before the job changes to it.
_CHANGE_STEPS = 5


class Kind(str, Enum):
    """The values are those of `control` in the state."""

    PER_GPU = "per-gpu"
    PER_GROUP = "per-group"
    UNIFORM = "uniform"
    BUDGET_ONLY = "budget-only"


class Control(NamedTuple):
    """A kind, why it applies, and what the job's owner could do to get a better one."""

    kind: Kind
    cause: str
    remedy: str | None = None

    @property
    def reason(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause


_MARK_BY_HAND = (
    "call raypower.mark() where each step's compute begins and ends, and raypower.step() after it"
)

PER_GPU = Control(Kind.PER_GPU, "each GPU's own time is measured")
PER_GROUP = Control(
    Kind.PER_GROUP,
    "the collectives inside its groups cannot be seen, so each group is timed as a whole",
    "for a cap for each GPU, use DTensor's collectives, outside any CUDA graph",
)
BUDGET_ONLY = Control(
    Kind.BUDGET_ONLY,
    "no steps are being seen",
    "if the job is training, call raypower.step() after each step",
)
_UNIFORM = {
    Blindness.ONE_GPU: Control(Kind.UNIFORM, "one GPU has no other to be balanced with"),
    Blindness.PIPELINE: Control(
        Kind.UNIFORM, "it is a pipeline, and the probe could not time its stages"
    ),
    Blindness.GROUPS: Control(
        Kind.UNIFORM,
        "its ranks work in groups, as in tensor, context, expert or pipeline parallelism, "
        "and the probe could not time those groups",
    ),
    Blindness.NO_MODEL: Control(
        Kind.UNIFORM,
        "no model was found that an optimizer trains",
        f"for a cap for each GPU, call raypower.watch(model), or else {_MARK_BY_HAND}",
    ),
    Blindness.NO_PASSES: Control(
        Kind.UNIFORM,
        "the model's passes cannot be seen, as in a CUDA graph or a compiled step",
        "for a cap for each GPU, call raypower.watch() with the module that the loop calls, "
        f"or else {_MARK_BY_HAND}",
    ),
    Blindness.NO_REDUCTION: Control(
        Kind.UNIFORM,
        "no reduction of the gradients over all ranks was seen",
        f"if the job is data-parallel, {_MARK_BY_HAND} for a cap for each GPU",
    ),
    Blindness.UNLIKE_RANKS: Control(
        Kind.UNIFORM, "the ranks pass different numbers of marks, as pipeline stages do"
    ),
    Blindness.PROBE_ERROR: Control(
        Kind.UNIFORM,
        "the probe met an error, and times only the steps",
        "the worker's log has the error",
    ),
}
_UNKNOWN = Control(Kind.UNIFORM, "only the steps can be seen")


def uniform(blindness: str) -> Control:
    """`blindness` is a `Blindness` or its value, which may be one that only a later release has."""
    return next((control for known, control in _UNIFORM.items() if known == blindness), _UNKNOWN)


class Signal:
    """Follows what a job's steps allow. A few odd steps change nothing."""

    def __init__(self) -> None:
        self.control = BUDGET_ONLY
        self._unlike_steps = 0

    def see(self, allowed: Control) -> None:
        is_alike = allowed.kind is self.control.kind
        self._unlike_steps = 0 if is_alike else self._unlike_steps + 1
        if is_alike or self.control is BUDGET_ONLY or self._unlike_steps >= _CHANGE_STEPS:
            self.control = allowed
            self._unlike_steps = 0
