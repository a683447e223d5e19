"""What one rank of a hybrid job tells of its place and its compute, in place of marks."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class Work:
    """One rank's part in one step. No time here includes a wait for another group or stage.

    `stage` is its place in the pipeline. If it runs several chunks of the model, that is the first.
    `leaders` has the lowest rank of each process group that it waits for inside a layer.
    Ranks that share a leader are one group, and so are those that a chain of leaders joins.
    `microbatches` counts those of one run of the pipeline's schedule, or else the step's passes.

    `group_s` is the time of its stage's passes, with the waits inside its group.
    In a pipeline it estimates the whole step's. Otherwise it covers the same part of every step.
    `own_s` is its own compute in some stretches, which are the same for its whole group.
    It is None if the group's collectives are hidden.
    """

    stage: int
    leaders: tuple[int, ...]
    microbatches: int
    group_s: float
    own_s: float | None
