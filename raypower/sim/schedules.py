"""Pipeline schedules: the order in which each stage runs its passes."""

from typing import Literal, NamedTuple

ScheduleName = Literal["gpipe", "1f1b", "interleaved", "zero-bubble"]

# An interleaved stage has this many chunks of the model.
_CHUNKS = 2


class Pass(NamedTuple):
    """One microbatch through one chunk of the model. Chunk `c` is on stage `c % stages`.

    A zero-bubble schedule computes the weights' gradients apart from the backward pass.
    """

    kind: Literal["forward", "backward", "weights"]
    chunk: int
    microbatch: int


def chunks_per_stage(schedule: ScheduleName) -> int:
    return _CHUNKS if schedule == "interleaved" else 1


def share_of(one: Pass, schedule: ScheduleName) -> float:
    """Its share of the time that its stage spends on a microbatch."""
    thirds = 2 if one.kind == "backward" and schedule != "zero-bubble" else 1
    return thirds / 3 / chunks_per_stage(schedule)


def order(schedule: ScheduleName, stage: int, stages: int, microbatches: int) -> list[Pass]:
    """An interleaved schedule needs a multiple of `stages` microbatches."""
    chunks = chunks_per_stage(schedule)
    forwards = []
    backwards = []
    # The microbatches go in rounds, each through all of the stage's chunks.
    for first in range(0, microbatches, stages):
        for chunk in range(chunks):
            for microbatch in range(first, min(first + stages, microbatches)):
                forwards.append(Pass("forward", chunk * stages + stage, microbatch))
                backwards.append(
                    Pass("backward", (chunks - 1 - chunk) * stages + stage, microbatch)
                )

    ahead = stages - stage - 1
    if schedule == "interleaved":
        ahead = 2 * ahead + (chunks - 1) * stages
    elif schedule == "gpipe":
        ahead = microbatches
    passes = forwards[:ahead]
    for index, backward in enumerate(backwards):
        passes += forwards[ahead + index : ahead + index + 1]
        passes.append(backward)
        # A later stage puts more of these off, to fill its wait at the step's end.
        if schedule == "zero-bubble" and index >= stage:
            passes.append(Pass("weights", stage, index - stage))
    if schedule == "zero-bubble":
        left = range(max(microbatches - stage, 0), microbatches)
        passes += [Pass("weights", stage, microbatch) for microbatch in left]
    return passes
