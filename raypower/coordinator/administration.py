"""An administrator's budgets at work: who is counted, who may be capped, and who gets what."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from raypower.arrays import Floats
from raypower.budget.allocation import Demand, allocate
from raypower.budget.ledger import Budget, Ledger
from raypower.budget.limits import Limit
from raypower.config import ClusterConfig
from raypower.coordinator.levels import Level, caps_others, levels_of
from raypower.coordinator.nodes import Site
from raypower.coordinator.store import Member
from raypower.coordinator.tenants.training.job import Job
from raypower.protocol.grants import Seat
from raypower.protocol.ids import CLUSTER, SIMULATED
from raypower.protocol.keeper import Hold

# Shares are left as they are until something that they rest on has moved by this much.
_REALLOCATE_THRESHOLD = 0.01
# An idle node's agent is not started for a smaller raise.
_WORTH_W = 10.0
# A summoned agent that has not answered by then is not waited for.
_SUMMONS_S = 30.0
# Seldom enough for the autoscaler to find a node idle in between.
_VISIT_S, _RETRY_S = 900.0, 30.0
_NOT_OPTED = "have no raypower job in control, and their nodes are not in cap_others_on"


@dataclass
class Plan:
    """`stuck` says why a GPU's cap cannot be lowered, and `least_w` how low each can go."""

    least_w: dict[str, float] = field(default_factory=dict)
    stuck: dict[str, str] = field(default_factory=dict)
    idle_w: dict[str, float] = field(default_factory=dict)
    job_of: dict[str, str] = field(default_factory=dict)


class Administration:
    """Counts every GPU of its members. It caps a job's, and others only where it was told to."""

    def __init__(
        self,
        config: ClusterConfig,
        members: Mapping[str, Member],
        sites: Mapping[str, Site],
        ledger: Ledger,
        stale_s: float,
    ) -> None:
        """Nodes that were last heard before `stale_s` are asked again."""
        self.config, self.members, self._sites, self._ledger = config, members, sites, ledger
        self.levels = levels_of(config, members)
        self.plan = Plan()
        self._places = {device: place for place, device in enumerate(self.levels[0].devices)}
        self._limits = [
            Limit(np.array([self._places[d] for d in level.devices], dtype=np.intp), level.limit_w)
            for level in self.levels
            if level.limit_w is not None
        ]
        self._opted = {node for node, m in members.items() if caps_others(config, node, m)}
        self._basis: tuple[object, Floats] | None = None
        self._summoned_s: dict[str, float] = {}
        self._stale_s, self._alive = stale_s, set(members)
        seen_by: dict[str, list[str]] = {}
        for node, member in members.items():
            ledger.expect(node, member.most_w)
            for device in member.most_w:
                seen_by.setdefault(device, []).append(node)
        self._shared = {device: nodes for device, nodes in seen_by.items() if len(nodes) > 1}
        for level in self.levels:
            if level.limit_w is not None:
                ledger.open(level.key, Budget(level.limit_w, level.devices, lasting=True))

    def close(self) -> None:
        for level in self.levels:
            self._ledger.close(level.key)

    def shortfall_w(self, level: Level) -> float:
        return 0.0 if level.limit_w is None else self._ledger.shortfall_w(level.key)

    def wanted_w(self, site: Site) -> dict[Seat, float]:
        return {
            Seat(CLUSTER, name): self.plan.idle_w[name]
            for name, device in site.devices.items()
            if name in self.plan.idle_w and device.hold and device.hold.owner == CLUSTER
        }

    def to_adopt(self, site: Site) -> list[str]:
        """Those to hold for the cluster. One that an earlier Ray node held is taken over."""
        if site.budget_id != self._ledger.budget_id or site.key not in self.members:
            return []
        return [
            name
            for name, device in site.devices.items()
            if (device.hold.orphan if device.hold else site.key in self._opted and device.range_w)
            and not any(other.holds_for_cluster(name) for other in self._fellows(site, name))
            and name in self._places
            and (CLUSTER, name) not in site.refused
        ]

    def needs_agent(self, node: str) -> bool:
        site = self._sites.get(node)
        if site is None or not site.is_listed or not self._ledger.is_settled(node):
            return True
        if not self._ledger.was_told_budget_id(node) or self.to_adopt(site):
            return True
        if site.heard_s < self._stale_s or self._is_outdated(site):
            return True
        if node not in self.members or self.members[node].unread:
            return True
        if any(map(site.is_unread, site.devices)):
            return True
        held = ((site.device(seat.device).hold, w) for seat, w in self.wanted_w(site).items())
        return any(hold and abs(hold.high_w - wanted_w) >= 1 for hold, wanted_w in held)

    def to_summon(self, live: Sequence[str], now_s: float) -> list[str]:
        """Idle nodes are visited now and then too, as another writer may have moved their caps."""
        self._alive, self._stale_s = set(live), max(self._stale_s, now_s - _VISIT_S)
        short = any(map(self.shortfall_w, self.levels))
        for site in self._sites.values():
            if site.refused and now_s - site.refused_s > (_RETRY_S if short else _VISIT_S):
                site.forget_refusals()
        needed = [node for node in live if self.needs_agent(node)]
        self._summoned_s = {node: self._summoned_s.get(node, now_s) for node in needed}
        return needed

    def _fellows(self, site: Site, device: str) -> list[Site]:
        """The other live Ray nodes that see this GPU of a shared host."""
        nodes = self._shared.get(device, ())
        return [
            self._sites[n] for n in nodes if n != site.key and n in self._alive and n in self._sites
        ]

    def _is_outdated(self, site: Site) -> bool:
        """The ledger counts a shared GPU at the higher report, so the older must be renewed."""
        return any(
            other.heard_s >= site.heard_s and other.device(name).cap_w != device.cap_w
            for name, device in site.devices.items()
            for other in self._fellows(site, name)
        )

    def share_out(self, jobs: Sequence[Job], live: Sequence[str], now_s: float) -> None:
        """Give each job its shares, and the other GPUs their caps."""
        plan, alive = Plan(), set(live)
        movable = [(job, job.steering) for job in jobs if job.steering and not job.is_frozen]
        demands: list[tuple[Job, Demand]] = []
        for job in jobs:
            if job.attempt and not job.attempt.ended:
                names = [rank.device_id for rank in job.attempt.ranks.values() if rank.device_id]
                plan.job_of |= dict.fromkeys(names, job.spec.id)
        for job, steering in movable:
            places = [self._places.get(gpu.id, -1) for gpu in steering.gpus]
            if min(places) >= 0:
                demands.append((job, steering.controller.demand(np.array(places))))
            elif not self.governs(steering.gpus[0].node):
                self._give(job, (), now_s)
        watts = self._others_w(plan, alive, now_s)
        for _, demand in demands:
            watts[:, demand.gpus] = demand.floor_w, demand.wish_w, demand.most_w
            for place, floor_w, most_w in zip(
                demand.gpus, demand.floor_w, demand.most_w, strict=True
            ):
                if floor_w < most_w:
                    plan.stuck.pop(self.levels[0].devices[place], None)
        plan.least_w = dict(zip(self._places, watts[0].tolist(), strict=True))
        idle = list(plan.idle_w)
        cast = ([(id(job.steering), d.priority, d.guaranteed_w) for job, d in demands], idle)
        if self._is_as_before(cast, watts) and all(
            j.steering and j.steering.controller.has_shares for j, _ in demands
        ):
            plan.idle_w, self.plan = self.plan.idle_w, plan
            return
        allocation = allocate(self._limits, [demand for _, demand in demands], *watts)
        for name, now_w in plan.idle_w.items():
            place = self._places[name]
            cap_w = max(math.floor(allocation.caps_w[place] + 1e-6), watts[0, place])
            if not (0 < cap_w - now_w < _WORTH_W and cap_w < watts[2, place]):
                plan.idle_w[name] = float(cap_w)
        self.plan, self._basis = plan, (cast, watts)
        for (job, _), shares in zip(demands, allocation.shares, strict=True):
            self._give(job, shares, now_s)

    def governs(self, node: str) -> bool:
        """Budgets are for real GPUs or for simulated ones, never both."""
        return node.endswith(SIMULATED) == (self.config.devices == "simulated")

    def _give(self, job: Job, shares: Sequence[Limit], now_s: float) -> None:
        assert job.steering
        controller = job.steering.controller
        if shares or not controller.has_shares or controller.shares:
            opens = not controller.has_shares
            controller.set_shares(shares)
            job.settle(job.opening() if opens else "its share of the budgets has changed", now_s)

    def _is_as_before(self, cast: object, watts: Floats) -> bool:
        if self._basis is None or self._basis[0] != cast:
            return False
        before_w = self._basis[1]
        return bool(
            (watts[0] == before_w[0]).all()
            and np.allclose(watts, before_w, rtol=_REALLOCATE_THRESHOLD)
        )

    def _others_w(self, plan: Plan, alive: set[str], now_s: float) -> Floats:
        """Rows of least, owed and spare watts for every GPU, as if no job could move any."""
        watts = np.tile([self._ledger.counted_w(name) for name in self._places], (3, 1))
        for node, member in self.members.items():
            site = self._sites.get(node) or Site(node, member.host)
            unheard_s = now_s - max(self._summoned_s.get(node, now_s), site.heard_s)
            answers = node in alive and unheard_s < _SUMMONS_S and site.is_listed
            for name in member.most_w:
                hold, place = site.device(name).hold, self._places[name]
                if name in plan.idle_w:
                    continue
                if why := self._why_stuck(site, name, hold, answers):
                    plan.stuck[name] = why
                    continue
                assert hold
                plan.stuck.pop(name, None)
                plan.idle_w[name] = hold.high_w
                if node in self._opted:
                    least_w = max(hold.floor_w, self.config.others_min_cap_w or 0.0)
                    watts[:, place] = min(least_w, hold.ceiling_w), 0.0, hold.ceiling_w
                else:
                    watts[:, place] = hold.high_w, hold.ceiling_w, hold.ceiling_w
                    plan.stuck[name] = _NOT_OPTED
        return watts.reshape(3, -1)

    def _why_stuck(self, site: Site, name: str, hold: Hold | None, answers: bool) -> str | None:
        if not answers:
            return f"are on node {site.key[:8]} ({site.host}), which does not answer"
        if site.budget_id != self._ledger.budget_id:
            return f"are on node {site.key[:8]}, which `restore` took out; run `raypower up` again"
        if hold is None:
            refusal = site.refused.get((CLUSTER, name))
            opted = "are about to be capped" if site.key in self._opted else _NOT_OPTED
            return f"cannot be capped: {refusal}" if refusal else opted
        if site.is_unread(name):
            return f"cannot be read, and count at their highest caps, on {site.host}"
        if hold.lost:
            return "were changed by another writer; `raypower up` takes the idle ones back"
        return (
            None
            if hold.owner == CLUSTER
            else "are held by a job that is paused, starting or silent"
        )
