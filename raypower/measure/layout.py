"""Where each GPU of a hybrid job sits: in which stage, which group and which replica."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from raypower.arrays import Floats, Indices


class Layout:
    """`stage` and `group` number each GPU's from 0, with no gaps.

    A GPU with no stage is in stage 0, and one with no group is alone.
    A group lies within a stage, so one name in two stages is two groups.
    Groups are numbered in the order of their first GPUs.
    """

    def __init__(self, stages: Sequence[int | None], groups: Sequence[str | None]) -> None:
        # As they were given, for what users are shown.
        self.stages = tuple(stages)
        self.groups = tuple(groups)
        self.stage: Indices = np.unique([stage or 0 for stage in stages], return_inverse=True)[1]
        numbers: dict[tuple[int, str | int], int] = {}
        keys = (
            (stage, index if group is None else group)
            for index, (stage, group) in enumerate(zip(self.stage.tolist(), groups, strict=True))
        )
        self.group: Indices = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        self.stage_of_group: Indices = np.array([stage for stage, _ in numbers])
        self.stage_count = int(self.stage.max()) + 1
        self.group_count = len(numbers)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self.stages == other.stages and self.groups == other.groups

    @cached_property
    def replica_of_group(self) -> Indices:
        """The first group of each stage is in the first pipeline, and so on, as in any mesh.

        If the stages have unequal numbers of groups, all count as one pipeline.
        """
        replica = np.zeros(self.group_count, dtype=np.intp)
        counts = np.bincount(self.stage_of_group)
        if np.ptp(counts) == 0:
            by_stage = np.argsort(self.stage_of_group, kind="stable")
            replica[by_stage] = np.arange(self.group_count) % counts[0]
        return replica

    def group_means(self, values: Floats) -> Floats:
        """From `[gpu]` to `[group]`."""
        return np.bincount(self.group, values) / np.bincount(self.group)

    def group_maxima(self, values: Floats) -> Floats:
        """From `[gpu]` to `[group]`."""
        maxima = np.full(self.group_count, -np.inf)
        np.maximum.at(maxima, self.group, values)
        return maxima

    def stage_means(self, values: Floats) -> Floats:
        """From `[gpu]` to `[stage]`."""
        return np.bincount(self.stage, values) / np.bincount(self.stage)
