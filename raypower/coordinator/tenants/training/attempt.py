"""The coordinator's side of one group of workers, from their start to their exit."""

import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raypower.arrays import Floats
from raypower.control import Gpu, Sample
from raypower.coordinator.nodes import NodeState
from raypower.measure import kinds
from raypower.measure.lateness import MeasuredStep
from raypower.measure.signals import Signal, SteadySignal, contents_of
from raypower.measure.step_table import StepTable
from raypower.measure.window import StepWindow
from raypower.protocol.keeper import DeviceReport
from raypower.protocol.messages import Step, Verdict, WorkerGroup

# Workers that no node has told of for this long are taken for dead.
_LIFELESS_S = 30.0
# Steps have stopped after this long without one, or after this many steps' time if that is longer.
_NO_STEPS_S = 120.0
_NO_STEPS = 3
# A phase's time is the median of this many steps.
_PHASE_STEPS = 9


class Rank(NamedTuple):
    node: NodeState
    device_id: str | None


class Attempt:
    """Knows its ranks, joins their steps, and has the verdict that its workers are given."""

    def __init__(self, group: WorkerGroup, window: StepWindow, now_s: float) -> None:
        self.id = group.attempt
        self.world_size = group.world_size
        self.window = window
        self.ranks: dict[int, Rank] = {}
        # The nodes of its ranks, by key.
        self.nodes: dict[str, NodeState] = {}
        self.devices: dict[int, DeviceReport] = {}
        self.found_w: dict[int, float] = {}
        self.step: int | None = None
        self.verdict: Verdict | None = None
        # What was left of `max_slowdown`, if it ended under control.
        self.unspent_slowdown: float | None = None
        # Why its steps cannot be used for tuning.
        self.problem: str | None = None
        # Whether an earlier coordinator had it under control.
        self.inherited = False
        self.ended = False
        self.has_steps = False
        self._first_heard_s = now_s
        self._heard_s = now_s
        self._stepped_s = now_s
        # For each node: the number of its last heartbeat with news, and the ranks in that.
        self._last_heard: dict[str, tuple[int, list[int]]] = {}
        self._table = StepTable(group.world_size)
        self._phases: deque[list[Step]] = deque(maxlen=_PHASE_STEPS)
        self._awaited = 0
        self._step_s = 0.0
        self._signal = SteadySignal()
        self._problem_s = -math.inf

    def is_live(self, now_s: float) -> bool:
        return not self.ended and now_s - self._heard_s < _LIFELESS_S

    def lacks_steps(self) -> bool:
        """Whether it has gone on for long with none, when it was last heard."""
        return self._heard_s - self._stepped_s > max(_NO_STEPS_S, _NO_STEPS * self._step_s)

    @property
    def control(self) -> kinds.Control:
        """The best that its steps allow. A long evaluation or checkpoint does not change that."""
        has_lost_probe = self._problem_s >= self._stepped_s
        return kinds.BUDGET_ONLY if has_lost_probe else self.signal.control

    @property
    def signal(self) -> Signal:
        return self._signal.current

    @property
    def is_uniform(self) -> bool:
        return self.signal.is_uniform

    @property
    def has_all_ranks(self) -> bool:
        return len(self.ranks) == self.world_size

    @property
    def awaits_nodes(self) -> bool:
        """Whether a keeper has yet to be heard, or a worker that is not yet taken for dead."""
        if any(node.heard_s == -math.inf for node in self.nodes.values()):
            return True
        return not self.has_all_ranks and self._heard_s - self._first_heard_s < _LIFELESS_S

    @property
    def is_simulated(self) -> bool:
        return any(node.is_simulated for node in self.nodes.values())

    def ranks_just_heard(self, node: NodeState) -> list[int]:
        """The ranks that the node's latest heartbeat told of."""
        number, ranks = self._last_heard.get(node.key, (None, []))
        return ranks if number == node.number else []

    def on_workers(self, node: NodeState, group: WorkerGroup, now_s: float) -> list[MeasuredStep]:
        """Take one node's news. Returns the steps that it completes."""
        self._heard_s = now_s
        self._last_heard[node.key] = (node.number, [member.rank for member in group.members])
        complete = []
        for member in group.members:
            is_new = member.rank not in self.ranks
            if is_new:
                self.ranks[member.rank] = Rank(node, member.device)
                self.nodes[node.key] = node
            if is_new or member.ended or not self.ended:
                self.devices[member.rank] = node.device(member.device)
            if member.problem and not self.problem:
                self.problem = f"rank {member.rank}: {member.problem}"
                self._problem_s = now_s
            self.ended |= member.ended
            if member.steps:
                self.has_steps = True
                self._stepped_s = now_s
            for step in member.steps:
                parts = self._table.add(member.rank, step)
                if parts:
                    complete.append(parts)
        return list(filter(None, map(self._measure, complete)))

    def held_gpus(self, owner: str) -> list[Gpu] | None:
        """None until every rank's device is held for this owner."""
        if not self.has_all_ranks:
            return None
        # Every heartbeat asks. Going on from the last rank awaited keeps that linear.
        for _ in range(self.world_size):
            hold = self.devices[self._awaited].hold
            if not (hold and hold.owner == owner):
                return None
            self._awaited = (self._awaited + 1) % self.world_size
        gpus = []
        for index in range(self.world_size):
            (node, name), hold = self.ranks[index], self.devices[index].hold
            if not (name and hold and hold.owner == owner):
                return None
            gpus.append(
                Gpu(
                    id=name,
                    node=node.key,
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

    def sensed(self) -> Sample:
        """The latest caps and sensors, with no step."""
        caps_w = [self.devices[index].cap_w for index in range(self.world_size)]
        return self._with_sensors(math.nan, np.empty((self.world_size, 0)), caps_w)

    def _measure(self, parts: list[Step]) -> MeasuredStep | None:
        """None for a step that lacks the marks or the busy times that the job's others have."""
        self.step = parts[0].number
        self._step_s = float(np.median([part.step_s for part in parts]))
        signal, marks_s, joined = contents_of(parts)
        self._signal.see(signal)
        if self.is_uniform and self.world_size > 1:
            marks_s = marks_s[:, :0]
            joined = None
        elif not signal.is_like(self.signal):
            return None
        self._phases.append(parts)
        sample = self._with_sensors(self._step_s, marks_s, [part.cap_w for part in parts])
        if joined:
            sample = replace(sample, busy_s=joined.busy_s, microbatches=joined.microbatches)
        step = MeasuredStep(sample, joined.layout if joined else None)
        self.window.add(step)
        return step

    def _with_sensors(self, step_s: float, marks_s: Floats, caps_w: list[float | None]) -> Sample:
        sensors = [self.devices[index].telemetry for index in range(self.world_size)]
        readings = [(s.power_w, s.clock_mhz, s.temp_c) for s in sensors]
        power_w, clock_mhz, temp_c = np.array(readings, dtype=float).T
        return Sample(
            step=self.step or 0,
            step_s=step_s,
            marks_s=marks_s,
            cap_w=np.array(caps_w, dtype=float),
            power_w=power_w,
            clock_mhz=clock_mhz,
            temp_c=temp_c,
            throttle=[("external",) if s.enforced_w else s.throttle for s in sensors],
        )
