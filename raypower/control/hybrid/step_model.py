"""How long a step takes, given each GPU's busy time: the longest path through any pipeline.

A path runs every microbatch through one stage. Its warm-up and cool-down cross all the others,
so slowing a light stage lengthens the step too, and the more so with few microbatches.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raypower.arrays import Floats, Indices
from raypower.measure.layout import Layout

# The forward pass's share of a microbatch's time.
_FORWARD_SHARE = 1 / 3


class Schedule(NamedTuple):
    """What the model needs to know of a pipeline's schedule.

    `alternates` is true of 1F1B, and false of GPipe, which runs all forward passes first.
    `bubble` scales the warm-up and cool-down. Interleaved and zero-bubble schedules have less.
    """

    alternates: bool
    bubble: float


class Softness(NamedTuple):
    """Jitter makes a step longer when many are nearly last. A soft maximum at these scales prices
    that, in ln(time): among the GPUs of a group, and among the paths.
    """

    in_group: float
    between_paths: float

    def at_least(self, scale: float) -> "Softness":
        return Softness(max(self.in_group, scale), max(self.between_paths, scale))


@dataclass(frozen=True, eq=False)
class StepModel:
    layout: Layout
    microbatches: int
    schedule: Schedule

    def log_time(self, log_busy: Floats, softness: Softness) -> float:
        """The ln of the step's time, without whatever follows the last backward pass."""
        return self.weigh(log_busy, softness)[0]

    def weigh(self, log_busy: Floats, softness: Softness) -> tuple[float, Floats]:
        """`log_time`, and its derivative by each GPU's ln(busy time). Those sum to 1."""
        layout = self.layout
        log_group, in_group = _soft_maxima(log_busy, layout.group, softness.in_group)
        # Groups share a place only where the pipelines cannot be told apart.
        place = layout.replica_of_group * layout.stage_count + layout.stage_of_group
        log_stage, in_place = _soft_maxima(log_group, place, softness.between_paths)

        stage_s = np.exp(log_stage).reshape(-1, layout.stage_count)
        path_s = stage_s @ self._paths.T
        longest_s = float(path_s.max())
        odds = (path_s / longest_s) ** (1 / softness.between_paths)
        log_time = math.log(longest_s) + softness.between_paths * math.log(odds.sum())

        place_weight = (stage_s * ((odds / odds.sum() / path_s) @ self._paths)).ravel()
        return log_time, in_group * (in_place * place_weight[place])[layout.group]

    @cached_property
    def _paths(self) -> Floats:
        """`[path, stage]`: how much of each stage's busy time lies on each path."""
        stages = self.layout.stage_count
        microbatches = self.microbatches
        own = np.eye(stages)
        earlier = np.tri(stages, k=-1)
        later = earlier.T
        # In microbatches. This path goes to the last stage and back once.
        crossings = [earlier + later]
        if self.schedule.alternates:
            # A stage runs some forward passes while it waits for its first backward pass.
            ahead = np.minimum(later.sum(axis=1), microbatches - 1)[:, None]
            once = earlier + later - _FORWARD_SHARE * ahead * own
            # If it has more to run after that, it waits again for its last backward pass.
            twice = earlier + 2 * later - ahead * own
            crossings = [earlier, once, np.where(ahead < microbatches - 1, twice, once)]
        paths = [own + self.schedule.bubble * crossing / microbatches for crossing in crossings]
        return np.asarray(np.unique(np.concatenate(paths), axis=0))


def _soft_maxima(values: Floats, sets: Indices, scale: float) -> tuple[Floats, Floats]:
    """The soft maximum of each set, and each value's weight in its own."""
    maxima = np.full(sets.max() + 1, -np.inf)
    np.maximum.at(maxima, sets, values)
    odds = np.exp((values - maxima[sets]) / scale)
    sums = np.bincount(sets, odds)
    return maxima + scale * np.log(sums), odds / sums[sets]
