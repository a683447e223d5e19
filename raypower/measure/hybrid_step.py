"""Joins what each rank of a hybrid job tells of one step into a layout and each GPU's busy time."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raypower.arrays import Floats
from raypower.measure.layout import Layout
from raypower.protocol.work import Work

# A job keeps its layout, so this many hybrid jobs can run before one has to be built again.
_LAYOUTS_KEPT = 128
# No time in seconds, or count of microbatches, lies outside these.
_LEAST = 1e-9
_MOST = 1e9


class Joined(NamedTuple):
    """`busy_s` is `[gpu]`: its own compute, without any wait.

    `has_own_times` is False if a group hides its collectives.
    That group's members then have exactly the same `busy_s`.
    """

    layout: Layout
    busy_s: Floats
    microbatches: int
    has_own_times: bool


def join(works: Sequence[Work]) -> Joined | None:
    """`works` is by rank. None if a value is impossible, or the ranks contradict each other."""
    counts = {work.microbatches for work in works}
    if len(counts) != 1 or not 1 <= works[0].microbatches < _MOST:
        return None
    layout = _layout(tuple([work.stage for work in works]), tuple([work.leaders for work in works]))
    group_s = np.array([work.group_s for work in works], dtype=float)
    if layout is None or not _are_possible(group_s):
        return None

    group = layout.group
    is_alone = np.bincount(group)[group] == 1
    lacks_own_time = np.array([work.own_s is None for work in works]) & ~is_alone
    is_hidden = np.bincount(group, lacks_own_time)[group] > 0
    given_s = np.array([work.own_s or 0.0 for work in works])
    own_s = np.where(is_alone | is_hidden, 1.0, given_s)
    if not _are_possible(own_s):
        return None

    # The member that computes longest waits for no other, so its time is all its own.
    # Where that member is not known, all tie, and the one that took least has waited least.
    share = own_s / layout.group_maxima(own_s)[group]
    slowest_s = -layout.group_maxima(np.where(share == 1, -group_s, -np.inf))
    return Joined(layout, slowest_s[group] * share, works[0].microbatches, not is_hidden.any())


def _are_possible(times_s: Floats) -> bool:
    return bool(((times_s > _LEAST) & (times_s < _MOST)).all())


@lru_cache(maxsize=_LAYOUTS_KEPT)
def _layout(stages: tuple[int, ...], leaders: tuple[tuple[int, ...], ...]) -> Layout | None:
    """None if a stage or a leader cannot exist, or a group spans stages."""
    ranks = range(len(stages))
    if not all(stage in ranks for stage in stages):
        return None
    if not all(leader in ranks for own in leaders for leader in own):
        return None
    firsts = _first_of_group(leaders)
    if any(stages[first] != stages[rank] for rank, first in enumerate(firsts)):
        return None

    names: dict[int, str] = {}
    groups_in: Counter[int] = Counter()
    for first in sorted(set(firsts)):
        stage = stages[first]
        names[first] = f"{stage}.{groups_in[stage]}"
        groups_in[stage] += 1
    has_pipeline = len(groups_in) > 1
    return Layout(
        stages=stages if has_pipeline else [None] * len(stages),
        groups=[names[first] for first in firsts],
    )


def _first_of_group(leaders: Sequence[Sequence[int]]) -> list[int]:
    """For each rank, the lowest rank that a chain of leaders joins it to."""
    parents = list(range(len(leaders)))

    def root(rank: int) -> int:
        while parents[rank] != rank:
            parents[rank] = parents[parents[rank]]
            rank = parents[rank]
        return rank

    for rank, own in enumerate(leaders):
        for leader in own:
            roots = (root(rank), root(leader))
            parents[max(roots)] = min(roots)
    return [root(rank) for rank in range(len(leaders))]
