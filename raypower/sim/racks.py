"""Several simulated jobs under one budget tree, on one virtual clock."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raypower.arrays import Floats
from raypower.budget.allocation import allocate
from raypower.budget.limits import Limit
from raypower.config import Config
from raypower.control.tenant_controller import TenantController
from raypower.sim.cluster import SimulatedCluster
from raypower.sim.links import FixedDelay
from raypower.sim.scenario import Scenario

_ALLOCATE_EVERY_STEPS = 3


@dataclass(frozen=True, eq=False)
class Shared:
    """Both are `[step, job]`. `caps_w` is the sum of a job's caps in force."""

    step_s: Floats
    caps_w: Floats


def run_shared(
    jobs: Sequence[tuple[Scenario, Config]], limits: Sequence[Limit], steps: int
) -> Shared:
    """The jobs' GPUs take their places in the limits one job after another."""
    clusters = [SimulatedCluster(scenario) for scenario, _ in jobs]
    controllers = [TenantController(job[1], c.gpus) for job, c in zip(jobs, clusters, strict=True)]
    sizes = [len(cluster.gpus) for cluster in clusters]
    places = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    nothing_w = np.zeros(sum(sizes))

    def share() -> None:
        demands = [c.demand(own) for c, own in zip(controllers, places, strict=True)]
        shares = allocate(limits, demands, nothing_w, nothing_w, nothing_w).shares
        for controller, own in zip(controllers, shares, strict=True):
            controller.set_shares(own)

    share()
    links = [FixedDelay(controller, 2) for controller in controllers]
    step_s, caps_w = np.empty((2, steps, len(jobs)))
    for step in range(steps):
        if step % _ALLOCATE_EVERY_STEPS == 0:
            share()
        for job, (cluster, link) in enumerate(zip(clusters, links, strict=True)):
            sample, truth = cluster.step(link.caps_w)
            step_s[step, job] = truth.step_s
            caps_w[step, job] = link.caps_w.sum()
            link.carry(sample)
    return Shared(step_s, caps_w)
