"""Who would lose what under another budget. Nothing here changes a limit or a cap."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from raypower.budget.allocation import Demand
from raypower.budget.windows import Cut
from raypower.config import with_changes
from raypower.control.bounds import Bounds
from raypower.coordinator.arbiter import Arbiter
from raypower.coordinator.levels import Level, is_called
from raypower.coordinator.stuck import Cause, Stuck
from raypower.coordinator.tenants import unmanaged
from raypower.coordinator.tenants.training.job import Job
from raypower.coordinator.window_view import explain
from raypower.protocol.ids import LevelName


class Party(TypedDict):
    """The sum of its caps. `job` is None for the GPUs that no job steers."""

    job: str | None
    name: str
    gpus: int
    now_w: float
    after_w: float


class Preview(TypedDict):
    """`limit_w` is the limit that would apply to the level."""

    limit_w: float | None
    parties: list[Party]
    shortfall_w: float
    why: list[str]


def for_levels(
    arbiter: Arbiter, levels: Sequence[Level], name: str, force: bool, now_s: float
) -> Preview:
    """`levels` are the administrator's as they would be, and `name` is the one that changes."""
    tree = arbiter.administration
    assert tree
    named = [level for level in levels if is_called(level, name, tree.members)]
    forced = {device for level in named for device in level.devices} if force else set()
    instead = {}
    for job in arbiter.jobs():
        demand = _forced_demand(job, forced, tree.places)
        if demand:
            instead[job.id] = demand
    before_w, _ = tree.preview(tree.levels, arbiter.tenants(), {}, now_s)
    after_w, stuck = tree.preview(levels, arbiter.tenants(), instead, now_s)
    overs = [
        (sum(after_w[device] for device in level.devices) - level.limit_w, level.devices)
        for level in named
        if level.limit_w is not None
    ]
    over_w, devices = max(overs, default=(0.0, []))
    shortfall_w = max(0.0, round(over_w, 1))
    counts = Counter(stuck.get(device, Stuck(Cause.AT_FLOOR)) for device in devices)
    return {
        "limit_w": min((own.limit_w for own in named if own.limit_w is not None), default=None),
        "parties": _parties(arbiter, before_w, after_w),
        "shortfall_w": shortfall_w,
        "why": explain(counts) if shortfall_w else [],
    }


def for_job(
    arbiter: Arbiter,
    job: Job,
    budget_w: float | None,
    cuts: Sequence[Cut],
    force: bool,
    now_s: float,
) -> Preview:
    """`budget_w` would be its standing budget, and `cuts` the windows that apply."""
    level = str(LevelName("job", job.id))
    limits_w = [cut.limit_w(budget_w) for cut in cuts if cut.window.level == level]
    limit_w = min([*limits_w, budget_w] if budget_w else limits_w, default=None)
    steering = job.steering
    if steering is None:
        why = ["the job is not under control"]
        return {"limit_w": limit_w, "parties": [], "shortfall_w": 0.0, "why": why}
    names = [gpu.id for gpu in steering.gpus]
    if job.is_frozen and not force:
        tree = arbiter.administration
        shown = [*names, *(tree.places if tree else ())]
        kept_w = {name: arbiter.ledger.counted_w(name, lasting=False) for name in shown}
        parties = _parties(arbiter, kept_w, kept_w)
        over_w = max(0.0, sum(kept_w[name] for name in names) - limit_w) if limit_w else 0.0
        why = ["the job is paused"] if over_w else []
        return {"limit_w": limit_w, "parties": parties, "shortfall_w": over_w, "why": why}
    # A window lowers a job's budget, and never raises it.
    own_w = Bounds(with_changes(job.config, budget_w=budget_w), steering.gpus).budget_w
    least_w = max(float(steering.floor_w.sum()), job.config.min_budget_w or 0.0)
    new_w = max(min([own_w, *limits_w]), least_w)
    before_w, after_w = _shares_w(arbiter, job, new_w, now_s)
    parties = _parties(arbiter, before_w, after_w)
    return {"limit_w": limit_w, "parties": parties, "shortfall_w": 0.0, "why": []}


def _shares_w(
    arbiter: Arbiter, job: Job, budget_w: float, now_s: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Each GPU's share before and after the job's budget becomes this."""
    steering = job.steering
    assert steering
    found_w = np.array([gpu.cap_w for gpu in steering.gpus])

    def fitted_w(limit_w: float) -> dict[str, float]:
        bounds = Bounds(job.config.model_copy(update={"budget_w": limit_w}), steering.gpus)
        caps_w = bounds.fit(found_w if job.config.mode == "gpu-red" else bounds.ceiling_w)
        return {gpu.id: float(cap_w) for gpu, cap_w in zip(steering.gpus, caps_w, strict=True)}

    before_w = fitted_w(max(steering.budgets[None].limit_w, float(steering.floor_w.sum())))
    after_w = fitted_w(budget_w)
    if job.is_frozen:
        before_w = {name: arbiter.ledger.counted_w(name, lasting=False) for name in after_w}
        after_w = min(before_w, after_w, key=lambda caps_w: sum(caps_w.values()))
    tree = arbiter.administration
    most_w = np.array(list(after_w.values()))
    demand = steering.demand_between(tree.places, steering.floor_w, most_w) if tree else None
    if tree is None or demand is None:
        return before_w, after_w
    return (
        tree.preview(tree.levels, arbiter.tenants(), {}, now_s)[0],
        tree.preview(tree.levels, arbiter.tenants(), {job.id: demand}, now_s)[0],
    )


def _forced_demand(job: Job, forced: set[str], places: Mapping[str, int]) -> Demand | None:
    """What a paused job would ask for, were these GPUs under a forced limit."""
    if not (job.is_frozen and job.steering and job.attempt):
        return None
    is_forced = [gpu.id in forced for gpu in job.steering.gpus]
    held_w = job.attempt.held_w()
    if not any(is_forced) or len(held_w) != len(is_forced):
        return None
    least_w = np.where(is_forced, np.minimum(job.steering.floor_w, held_w), held_w)
    return job.steering.demand_between(places, least_w, held_w)


def _parties(
    arbiter: Arbiter, before_w: Mapping[str, float], after_w: Mapping[str, float]
) -> list[Party]:
    """`before_w` and `after_w` are shares, by GPU. A job's caps may be well under its share."""

    def party(job_id: str | None, name: str, devices: list[str]) -> Party:
        now_w = sum(arbiter.ledger.counted_w(device, lasting=False) for device in devices)
        share_w = sum(after_w[device] for device in devices)
        gain_w = max(0.0, share_w - sum(before_w[device] for device in devices))
        return {
            "job": job_id,
            "name": name,
            "gpus": len(devices),
            "now_w": float(round(now_w)),
            "after_w": float(round(min(now_w + gain_w, share_w))),
        }

    parties = []
    steered: set[str] = set()
    for job in arbiter.jobs():
        devices = [gpu.id for gpu in job.steering.gpus if gpu.id in after_w] if job.steering else []
        if devices:
            parties.append(party(job.id, job.spec.name, devices))
            steered.update(devices)
    rest = [device for device in after_w if device not in steered]
    return parties + ([party(None, unmanaged.ID, rest)] if rest else [])
