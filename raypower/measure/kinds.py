"""The kinds of control, with the reasons for each."""

from enum import Enum
from typing import NamedTuple

from raypower.protocol.blindness import Blindness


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
_SHOW_COLLECTIVES = (
    "for a cap for each GPU, launch them through torch.distributed, outside any CUDA graph"
)

PER_GPU = Control(Kind.PER_GPU, "each GPU's own time is measured")
PER_GROUP = Control(
    Kind.PER_GROUP,
    "the collectives inside its groups cannot be seen, so each group is timed as a whole",
    _SHOW_COLLECTIVES,
)
ONE_HIDDEN_GROUP = Control(
    Kind.UNIFORM, "its GPUs are one group, whose collectives cannot be seen", _SHOW_COLLECTIVES
)
UNSOUND_WORK = Control(
    Kind.UNIFORM, "what its ranks report of their stages, groups and times does not fit together"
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
