"""The steps that a hybrid job's ranks send, for the tests that run no probe."""

from typing import NamedTuple

from raypower.protocol.blindness import Blindness
from raypower.protocol.messages import Step
from raypower.protocol.work import Work


class Shape(NamedTuple):
    """The ranks fill the stages in order, and each stage's groups of `tensor` in order.

    With `is_hidden`, the collectives inside the groups cannot be seen.
    """

    loads: tuple[float, ...] = (1.0,)
    tensor: int = 1
    microbatches: int = 32
    is_hidden: bool = False

    def steps(self, number, start_s, paces):
        """By rank. `paces` has the time that each GPU takes for a load of 1."""
        stages = [rank * len(self.loads) // len(paces) for rank in range(len(paces))]
        leaders = [
            rank - (rank - stages.index(stage)) % self.tensor for rank, stage in enumerate(stages)
        ]
        own_s = [pace * self.loads[stage] for pace, stage in zip(paces, stages, strict=True)]
        stages_s = _longest_by(stages, own_s).values()
        step_s = (sum(stages_s) + (self.microbatches - 1) * max(stages_s)) / self.microbatches
        groups_s = _longest_by(leaders, own_s)
        works = [
            Work(
                stage=stage,
                leaders=(leader,),
                microbatches=self.microbatches,
                group_s=groups_s[leader],
                own_s=None if self.is_hidden else time_s / 10,
            )
            for stage, leader, time_s in zip(stages, leaders, own_s, strict=True)
        ]
        blindness = Blindness.GROUPS.value
        return [Step(number, start_s, step_s, (), blindness=blindness, work=work) for work in works]


def _longest_by(keys, times_s):
    longest_s = {}
    for key, time_s in zip(keys, times_s, strict=True):
        longest_s[key] = max(time_s, longest_s.get(key, 0))
    return longest_s
