"""How long a step takes, given each GPU's busy time: the longest path through any pipeline.

A path runs every microbatch through one stage. Its warm-up and cool-down cross all the others,
so slowing a light stage lengthens the step too, and the more so with few microbatches.
"""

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
    Stages whose times are within about `crowding` of each other hold each other up, as they have
    no slack left to hide a send or a long microbatch in.
    With `in_lockstep`, a stage's slowest group holds up every replica. That suits a job whose
    replicas wait for each other in each pass, or whose GPUs are listed out of order.
    """

    alternates: bool
    bubble: float
    crowding: float = 0.0
    in_lockstep: bool = False


class Softness(NamedTuple):
    """Jitter makes a step longer when many are nearly last. A soft maximum at these scales prices
    that, in ln(time): among the GPUs of a group, and among the paths.
    """

    in_group: float
    between_paths: float

    def at_least(self, scale: float) -> "Softness":
        return Softness(max(self.in_group, scale), max(self.between_paths, scale))


class Places(NamedTuple):
    """`time_s` is `[replica, stage]`. Each GPU has a `place` in that, and a `weight` there."""

    time_s: Floats
    place: Indices
    weight: Floats

    @classmethod
    def of(cls, layout: Layout, log_busy: Floats, softness: Softness) -> "Places":
        log_group, in_group = _soft_maxima(log_busy, layout.group, softness.in_group)
        # Groups share a place only where the pipelines cannot be told apart.
        place = layout.replica_of_group * layout.stage_count + layout.stage_of_group
        log_place, in_place = _soft_maxima(log_group, place, softness.between_paths)
        time_s = np.exp(log_place).reshape(-1, layout.stage_count)
        return cls(time_s, place[layout.group], in_group * in_place[layout.group])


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
        places = Places.of(self.layout, log_busy, softness)
        log_time, weight = self.weigh_places(places.time_s, softness)
        return log_time, places.weight * weight.ravel()[places.place]

    def weigh_places(self, time_s: Floats, softness: Softness) -> tuple[float, Floats]:
        """The same for the groups' times, as `[replica, stage]`."""
        scale = softness.between_paths
        if self.schedule.in_lockstep and len(time_s) > 1:
            log_slowest, of_group = _soft_maximum(np.log(time_s.T), scale)
            log_slowest_time, weight = self.weigh_places(np.exp(log_slowest)[None], softness)
            return log_slowest_time, weight * of_group.T
        # [replica, stage, kind of path]
        path_s = np.einsum("rs,bks->rbk", time_s, self._paths)
        by_stage, of_kind = _soft_maximum(np.log(path_s), scale)
        by_replica, of_stage = _soft_maximum(by_stage, max(scale, self.schedule.crowding))
        log_time, of_replica = _soft_maximum(by_replica, scale)
        path_weight = of_replica[:, None, None] * of_stage[:, :, None] * of_kind
        return float(log_time), time_s * np.einsum("rbk,bks->rs", path_weight / path_s, self._paths)

    @cached_property
    def _paths(self) -> Floats:
        """`[busiest stage, kind of path, stage]`: how much of a stage's time lies on each path."""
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
        return np.stack(paths, axis=1)


def _soft_maxima(values: Floats, sets: Indices, scale: float) -> tuple[Floats, Floats]:
    """The soft maximum of each set, and each value's weight in its own."""
    maxima = np.full(sets.max() + 1, -np.inf)
    np.maximum.at(maxima, sets, values)
    odds = np.exp((values - maxima[sets]) / scale)
    sums = np.bincount(sets, odds)
    return maxima + scale * np.log(sums), odds / sums[sets]


def _soft_maximum(values: Floats, scale: float) -> tuple[Floats, Floats]:
    """The same along the last axis."""
    maximum = values.max(axis=-1)
    odds = np.exp((values - maximum[..., None]) / scale)
    total = odds.sum(axis=-1)
    return maximum + scale * np.log(total), odds / total[..., None]
