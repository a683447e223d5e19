"""The way from a simulated job to its controller and back, on which samples and caps are late."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from raypower.arrays import Floats
from raypower.budget.ledger import Budget, Ledger, Standing
from raypower.control.values import Decision, Gpu
from raypower.measure.sample import Sample
from raypower.protocol.grants import HEARTBEAT_S, GrantId, Seat
from raypower.sim.sensors import PowerSensors

_SENDER_S = 0.5


class Tuner(Protocol):
    """A `Controller`, or a peer that is compared with it."""

    @property
    def caps_w(self) -> Floats: ...

    def observe(self, sample: Sample) -> Decision | None: ...


class FixedDelay:
    """Every sample arrives at once, and all caps land together, some steps late."""

    def __init__(self, tuner: Tuner, steps: int) -> None:
        self._tuner = tuner
        self._queue = deque([tuner.caps_w] * (steps + 1), maxlen=steps + 1)

    @property
    def caps_w(self) -> Floats:
        return self._queue[0]

    def carry(self, sample: Sample) -> list[Decision]:
        decision = self._tuner.observe(sample)
        self._queue.append(self._tuner.caps_w)
        return [decision] if decision else []


class Heartbeats:
    """Each node beats at its own moment. Raises wait for cuts, in the real ledger's order."""

    def __init__(self, tuner: Tuner, gpus: Sequence[Gpu], budget_w: float | None) -> None:
        self._tuner = tuner
        self.caps_w = tuner.caps_w
        self._nodes: dict[str, dict[Seat, int]] = {}
        for index, gpu in enumerate(gpus):
            self._nodes.setdefault(gpu.node, {})[Seat("job", gpu.id)] = index
        self._ledger = Ledger(epoch=1)
        self._most_w = [gpu.max_w for gpu in gpus]
        if budget_w:
            self._ledger.open("job", Budget(budget_w, [gpu.id for gpu in gpus]))
        for node, seats in self._nodes.items():
            self._ledger.expect(node, {s.device: self._most_w[i] for s, i in seats.items()})
        phases_s = np.random.default_rng(0).uniform(0, HEARTBEAT_S, len(self._nodes))
        self._due = deque(sorted(zip(phases_s.tolist(), self._nodes, strict=True)))
        self._acknowledged: dict[str, GrantId] = {}
        self._heard_s = dict.fromkeys(self._nodes, 0.0)
        self._samples: deque[tuple[float, Sample]] = deque()
        self._now_s = 0.0
        self._beats = 0

    def carry(self, sample: Sample) -> list[Decision]:
        self._now_s += sample.step_s
        self._samples.append((self._now_s + _SENDER_S / 2, sample))
        self.caps_w = self.caps_w.copy()
        decisions = []
        while self._due[0][0] <= self._now_s:
            at_s, node = self._due.popleft()
            self._due.append((at_s + HEARTBEAT_S, node))
            self._on_heard(node, at_s)
            while self._samples and self._samples[0][0] <= min(self._heard_s.values()):
                decisions.append(self._deliver(self._samples.popleft()[1]))
            while self._beat(node):
                pass
        return [decision for decision in decisions if decision]

    def _on_heard(self, node: str, at_s: float) -> None:
        self._heard_s[node] = at_s

    def _deliver(self, sample: Sample) -> Decision | None:
        return self._tuner.observe(sample)

    def _beat(self, node: str) -> bool:
        """Returns whether there was a new grant, after which an agent beats again at once."""
        seats = self._nodes[node]
        wanted_w = self._tuner.caps_w
        self._beats += 1
        now = {s.device: Standing(float(self.caps_w[i]), self._most_w[i]) for s, i in seats.items()}
        self._ledger.on_report(node, self._beats, self._acknowledged.get(node), now)
        grant = self._ledger.grant(node, {s: float(wanted_w[i]) for s, i in seats.items()})
        if grant.id == self._acknowledged.get(node):
            return False
        self._acknowledged[node] = grant.id
        for seat, cap_w in grant.caps_w:
            self.caps_w[seats[seat]] = cap_w
        return True


class SensedHeartbeats(Heartbeats):
    """A sample has the power readings that the nodes last sent, as it does on a real cluster.

    `on_power` is given the readings once a heartbeat, as the coordinator gives them between steps.
    """

    def __init__(
        self,
        tuner: Tuner,
        gpus: Sequence[Gpu],
        sensors: PowerSensors,
        on_power: Callable[[Floats], None],
    ) -> None:
        super().__init__(tuner, gpus, budget_w=None)
        self._sensors = sensors
        self._on_power = on_power
        self._power_w: Floats | None = None

    def _on_heard(self, node: str, at_s: float) -> None:
        super()._on_heard(node, at_s)
        self._power_w = None
        if node == next(iter(self._nodes)):
            self._on_power(self._read_w())

    def _deliver(self, sample: Sample) -> Decision | None:
        return super()._deliver(replace(sample, power_w=self._read_w()))

    def _read_w(self) -> Floats:
        if self._power_w is None:
            self._power_w = self._sensors.read_w(np.array(list(self._heard_s.values())))
        return self._power_w
