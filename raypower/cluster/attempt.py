"""The coordinator's side of one group of workers, from their start to their exit."""

from collections import deque
from typing import NamedTuple

import numpy as np

from raypower.cluster.messages import Crew, Orders, Step, Verdict
from raypower.cluster.samples import StepTable, marks_of
from raypower.cluster.sites import Site
from raypower.control import Gpu, Sample
from raypower.control.recent import Recent
from raypower.control.values import Floats
from raypower.keeper.messages import DeviceReport

_LIFELESS_S = 30.0
_NO_MARKS_S = 120.0
_UNLIKE_STEPS = 20
_PHASE_STEPS = 9


class Rank(NamedTuple):
    site: Site
    device_id: str | None


class Attempt:
    """Knows its ranks, joins their steps, and has the verdict on its bid for control."""

    def __init__(self, crew: Crew, recent: Recent, now_s: float) -> None:
        self.id, self.world_size, self.recent = crew.attempt, crew.world_size, recent
        self.ranks: dict[int, Rank] = {}
        self.devices: dict[int, DeviceReport] = {}
        self.found_w: dict[int, float] = {}
        self.step: int | None = None
        self.verdict: Verdict | None = None
        # Why it can never be controlled.
        self.problem: str | None = None
        # Whether an earlier coordinator had it under control.
        self.inherited = False
        self.ended = False
        self.has_steps = False
        self.began_s = self._heard_s = self._stepped_s = now_s
        self._table = StepTable(crew.world_size)
        self._phases: deque[list[Step]] = deque(maxlen=_PHASE_STEPS)
        self._unlike_steps = self._awaited = 0

    def is_live(self, now_s: float) -> bool:
        return not self.ended and now_s - self._heard_s < _LIFELESS_S

    def lacks_marks(self, now_s: float) -> bool:
        return self.is_live(now_s) and now_s - self._stepped_s > _NO_MARKS_S

    def hear(self, site: Site, crew: Crew, now_s: float) -> list[Sample]:
        """Take one node's news. Returns the steps that it completes."""
        self._heard_s = now_s
        complete = []
        for member in crew.members:
            if member.rank not in self.ranks:
                self.ranks[member.rank] = Rank(site, member.device)
            if not self.ended or member.ended:
                self.devices[member.rank] = site.device(member.device)
            if member.problem and not self.problem:
                self.problem = f"rank {member.rank}: {member.problem}"
            self.ended |= member.ended
            if member.steps:
                self.has_steps, self._stepped_s = True, now_s
            for step in member.steps:
                if parts := self._table.add(member.rank, step):
                    complete.append(parts)
        return [self._sample(parts) for parts in complete]

    def owner(self, turn: int) -> str:
        return f"{self.id}#{turn}"

    def orders(self, turn: int, wants_control: bool, borrow: bool) -> Orders:
        holds = wants_control and not self.ended and (not self.verdict or self.verdict.controlled)
        return Orders(
            owner=self.owner(turn) if holds else None, borrow=borrow, verdict=self.verdict
        )

    def held_gpus(self, owner: str) -> list[Gpu] | None:
        """None until every rank's device is held for this owner."""
        if len(self.ranks) < self.world_size:
            return None
        # Every heartbeat asks. Going on from the last rank awaited keeps that linear.
        for _ in range(self.world_size):
            hold = self.devices[self._awaited].hold
            if not (hold and hold.owner == owner):
                return None
            self._awaited = (self._awaited + 1) % self.world_size
        gpus = []
        for index in range(self.world_size):
            (site, name), hold = self.ranks[index], self.devices[index].hold
            if not (name and hold and hold.owner == owner):
                return None
            gpus.append(
                Gpu(
                    id=name,
                    node=site.key,
                    min_w=hold.floor_w,
                    max_w=hold.ceiling_w,
                    cap_w=hold.found_w,
                )
            )
        self.found_w = {index: gpu.cap_w for index, gpu in enumerate(gpus)}
        return gpus

    def held_w(self) -> Floats:
        holds = (self.devices[index].hold for index in range(self.world_size))
        return np.array([hold.high_w for hold in holds if hold])

    def phases_s(self) -> Floats | None:
        """`[rank, phase]`: medians of the forward pass, the backward pass and the last wait."""
        # For a large job, fewer steps keep a query quick.
        steps = list(self._phases)[-max(1, 8192 // self.world_size) :]
        if not steps:
            return None
        flat = [phase_s for parts in steps for part in parts for phase_s in part.phases_s]
        phases_s = np.array(flat, dtype=float).reshape(len(steps), self.world_size, -1)
        return np.asarray(phases_s[0] if len(steps) == 1 else np.median(phases_s, axis=0))

    def _sample(self, parts: list[Step]) -> Sample:
        self.step = parts[0].number
        self._phases.append(parts)
        marks_s = marks_of(parts)
        self._unlike_steps = 0 if marks_s.size else self._unlike_steps + 1
        if self._unlike_steps == _UNLIKE_STEPS:
            self.problem = self.problem or (
                "the ranks pass different numbers of marks, as pipeline stages do; "
                "raypower can balance only ranks that run the same model"
            )
        sensors = [self.devices[index].telemetry for index in range(self.world_size)]
        readings = [(s.power_w, s.clock_mhz, s.temp_c) for s in sensors]
        power_w, clock_mhz, temp_c = np.array(readings, dtype=float).T
        sample = Sample(
            step=self.step,
            step_s=float(np.median([part.step_s for part in parts])),
            marks_s=marks_s,
            cap_w=np.array([part.cap_w for part in parts], dtype=float),
            power_w=power_w,
            clock_mhz=clock_mhz,
            temp_c=temp_c,
            throttle=[("external",) if s.enforced_w else s.throttle for s in sensors],
        )
        self.recent.add(sample)
        return sample
