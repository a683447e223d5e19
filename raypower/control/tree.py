"""The budget tree: shares the limits of the cluster, its racks and its nodes among jobs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from raypower.control.limits import Limit, Limits, Places
from raypower.control.values import Floats

_HALVINGS = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class Demand:
    """One job's GPUs. `wish_w` is what it would do with no tree, and `most_w` all it may use."""

    gpus: Places
    floor_w: Floats
    wish_w: Floats
    most_w: Floats
    priority: int = 0
    guaranteed_w: float = 0.0


@dataclass(frozen=True, eq=False)
class Allocation:
    """`caps_w` fits every limit that can be fitted; it is final for the GPUs of no job.

    `shares` has, for each job, its part of each limit that it is under, by its own GPUs' places.
    """

    caps_w: Floats
    shares: list[list[Limit]]


def allocate(
    limits: Sequence[Limit],
    jobs: Sequence[Demand],
    least_w: Floats,
    owed_w: Floats,
    spare_w: Floats,
) -> Allocation:
    """Hands the watts out in order of need.

    A GPU of no job has `least_w` whatever happens. It rises to `owed_w` before any job gets more
    than its guarantee, and to `spare_w` after every job has all that it can use.
    """
    nested = Limits(limits, len(least_w))
    caps_w = least_w.copy()
    for job in jobs:
        caps_w[job.gpus] = job.floor_w
    others = np.ones(len(caps_w), dtype=bool)
    for job in jobs:
        others[job.gpus] = False
    priorities = sorted({job.priority for job in jobs}, reverse=True)
    tiers = [[job for job in jobs if job.priority == priority] for priority in priorities]

    for tier in tiers:
        caps_w = _raise_each(nested, caps_w, _spread(caps_w, tier, map(_guarantee_w, tier)))
    caps_w = _raise_each(nested, caps_w, np.where(others, owed_w, 0))
    for tier in tiers:
        caps_w = _raise_in_step(nested, caps_w, tier)
    for tier in tiers:
        caps_w = _raise_each(nested, caps_w, _spread(caps_w, tier, (job.most_w for job in tier)))
    caps_w = _raise_each(nested, caps_w, np.where(others, spare_w, 0))
    return Allocation(caps_w, _shares(limits, jobs, caps_w))


def _guarantee_w(job: Demand) -> Floats:
    """The job's guaranteed watts, in the shape of its wish."""
    low, high = 0.0, float((job.most_w / job.wish_w).max())
    if job.guaranteed_w <= job.floor_w.sum():
        return job.floor_w
    for _ in range(2 * _HALVINGS):
        middle = (low + high) / 2
        enough = np.clip(middle * job.wish_w, job.floor_w, job.most_w).sum() >= job.guaranteed_w
        low, high = (low, middle) if enough else (middle, high)
    return np.clip(high * job.wish_w, job.floor_w, job.most_w)


def _spread(caps_w: Floats, jobs: Sequence[Demand], values_w: Iterable[Floats]) -> Floats:
    spread_w = np.zeros(len(caps_w))
    for job, own_w in zip(jobs, values_w, strict=True):
        spread_w[job.gpus] = own_w
    return spread_w


def _raise_each(limits: Limits, caps_w: Floats, wanted_w: Floats) -> Floats:
    """Every GPU rises, the lowest first, until one of its own limits is full."""
    wanted_w = np.maximum(wanted_w, caps_w)
    # A power of two, so that halving lands on whole watts exactly.
    top_w = float(2 ** np.ceil(np.log2(wanted_w.max(initial=1))))
    return limits.fill(lambda pace: np.clip(top_w * (1 - pace), caps_w, wanted_w), 0.0, 1.0)


def _raise_in_step(limits: Limits, caps_w: Floats, jobs: Sequence[Demand]) -> Floats:
    """Jobs rise together, each in the shape of its wish, to the same share of their ceilings.

    One full limit stops a whole job: its other GPUs would only wait for those under that limit.
    """
    owner = _spread(caps_w, jobs, (np.full(1, n + 1) for n in range(len(jobs)))).astype(int)
    wish_w = np.maximum(_spread(caps_w, jobs, (job.wish_w for job in jobs)), caps_w)
    shape_w = _spread(caps_w, jobs, (j.wish_w * j.most_w.sum() / j.wish_w.sum() for j in jobs))
    allowed_w = [np.maximum(layer.limit_w, layer.sums_w(caps_w)) + 1e-9 for layer in limits.layers]

    def blocked(tried_w: Floats) -> Places:
        over = np.zeros(len(tried_w), dtype=bool)
        for layer, most_w in zip(limits.layers, allowed_w, strict=True):
            over |= (layer.sums_w(tried_w) > most_w)[layer.group]
        return np.flatnonzero(over & (tried_w > caps_w))

    low = 0.0
    while len(blocked(wish_w)):
        high = float((wish_w[shape_w > 0] / shape_w[shape_w > 0]).max()) + 1e-9
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            fits = not len(blocked(np.clip(middle * shape_w, caps_w, wish_w)))
            low, high = (middle, high) if fits else (low, middle)
        stopped = np.isin(owner, owner[blocked(np.clip(high * shape_w, caps_w, wish_w))])
        caps_w = np.clip(low * shape_w, caps_w, wish_w)
        wish_w = np.where(stopped, caps_w, wish_w)
    return wish_w


def _shares(limits: Sequence[Limit], jobs: Sequence[Demand], caps_w: Floats) -> list[list[Limit]]:
    """What is left of a limit goes to its jobs too, as room to move watts between their GPUs."""
    owner, place = np.full((2, len(caps_w)), -1)
    for number, job in enumerate(jobs):
        owner[job.gpus], place[job.gpus] = number, np.arange(len(job.gpus))
    shares: list[list[Limit]] = [[] for _ in jobs]
    for gpus, limit_w in limits:
        members = np.asarray(gpus, dtype=np.intp)
        left_w = max(0.0, limit_w - float(caps_w[members].sum()))
        members = members[owner[members] >= 0]
        for number in set(owner[members].tolist()):
            own = members[owner[members] == number]
            share_w = float(caps_w[own].sum()) + left_w * len(own) / len(members)
            shares[number].append(Limit(place[own], share_w))
    return shares
