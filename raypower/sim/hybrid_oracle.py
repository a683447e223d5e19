"""The best fixed caps for a hybrid job, by descent along the model's own critical paths."""

from typing import NamedTuple

import numpy as np

from raypower.arrays import Floats
from raypower.control.bounds import Bounds
from raypower.control.hybrid.planner import largest
from raypower.sim.cluster import SimulatedCluster

# How far a round moves ln(cap), and the softness of its maxima, from the first to the last.
_STRIDES = np.geomspace(0.03, 0.002, 300)
_SOFTNESS = np.geomspace(0.006, 0.0003, len(_STRIDES))
_MOMENTUM = 0.3
# Pipelines that are laid out in a round, and for a result.
_ROUND_DRAWS = 96
_RESULT_DRAWS = 1024
_NUDGE = 0.01
_LEVEL_RANGE = 40.0
_SETTLING_ROUNDS = 8


class Expected(NamedTuple):
    step_s: float
    energy_j: float
    temp_c: Floats


class HybridOracle:
    """`base_w` are the caps that a slowdown is counted from."""

    def __init__(self, cluster: SimulatedCluster, bounds: Bounds, base_w: Floats) -> None:
        assert cluster.hybrid
        self._cluster = cluster
        self._job = cluster.hybrid
        self._bounds = bounds
        self._base_w = base_w
        self._random = np.random.default_rng(1)
        self._round_draws = self._draw(_ROUND_DRAWS)
        self._result_draws = self._draw(_RESULT_DRAWS)

    def fastest_w(self) -> Floats:
        return self._descend(None)

    def thriftiest_w(self, max_slowdown: float) -> Floats:
        caps_w = self._descend(max_slowdown)
        # The descent kept the bound on fewer draws, so its cuts are scaled a little.
        scale = self._largest_scale(caps_w, 1.1, max_slowdown)
        nearby_w = (self._scaled_w(caps_w, own) for own in (scale, min(scale, 1.0), 0.0))
        return min(nearby_w, key=lambda own_w: self.expect(own_w).energy_j)

    def common_cap_w(self, max_slowdown: float) -> Floats:
        """The lowest cap for all that keeps the bound."""
        floor_w = self._bounds.floor_w
        return self._scaled_w(floor_w, self._largest_scale(floor_w, 1.0, max_slowdown))

    def expect(self, caps_w: Floats) -> Expected:
        """The means of a step, once the temperatures have settled."""
        temp_c = self._settled(caps_w).temp_c
        return self._run(caps_w, temp_c, self._result_draws)

    def _largest_scale(self, caps_w: Floats, most: float, max_slowdown: float) -> float:
        """By which the cuts from the base to these caps can be multiplied, within the bound."""
        allowed_s = self.expect(self._base_w).step_s * (1 + max_slowdown)
        return largest(
            lambda scale: self.expect(self._scaled_w(caps_w, scale)).step_s <= allowed_s, 0.0, most
        )

    def _scaled_w(self, caps_w: Floats, scale: float) -> Floats:
        return self._bounds.fit(self._base_w * (caps_w / self._base_w) ** scale)

    def _draw(self, pipelines: int) -> tuple[Floats, Floats]:
        steps = max(pipelines // self._job.replicas, pipelines // 16)
        noise = self._random.standard_normal((steps, len(self._base_w)))
        return noise, self._job.lengths(self._random, steps)

    def _run(self, caps_w: Floats, temp_c: Floats, draws: tuple[Floats, Floats]) -> Expected:
        fleet = self._cluster.fleet
        line, power_w = self._cluster.lay_out(fleet.run(caps_w, temp_c), 0 * caps_w, *draws)
        energy_j = float((line.step_s * power_w.sum(axis=-1)).mean())
        temp_c = (temp_c + fleet.steady_c(power_w.mean(axis=0))) / 2
        return Expected(float(line.step_s.mean()), energy_j, temp_c)

    def _settled(self, caps_w: Floats) -> Expected:
        expected = Expected(0.0, 0.0, self._cluster.fleet.settled(caps_w)[1])
        for _ in range(_SETTLING_ROUNDS):
            expected = self._run(caps_w, expected.temp_c, self._round_draws)
        return expected

    def _descend(self, max_slowdown: float | None) -> Floats:
        caps_w = self._base_w
        now = self._settled(caps_w)
        allowed_s = None if max_slowdown is None else now.step_s * (1 + max_slowdown)
        gain_s = np.zeros(len(caps_w))
        for stride, softness in zip(_STRIDES, _SOFTNESS, strict=True):
            now = self._run(caps_w, now.temp_c, self._round_draws)
            saved_s, cost_s = self._margins_s(caps_w, now, softness)
            gain_s = _MOMENTUM * gain_s + (1 - _MOMENTUM) * saved_s
            if allowed_s is None:
                worth = np.log(gain_s / caps_w + 1e-20) + _LEVEL_RANGE / 2
                caps_w = self._stepped_w(caps_w, worth, stride, gain_s, np.inf)
            else:
                worth = np.log(gain_s / cost_s + 1e-12)
                caps_w = self._stepped_w(
                    caps_w, worth, stride, gain_s, (allowed_s - now.step_s) / 2
                )
        return caps_w

    def _margins_s(self, caps_w: Floats, now: Expected, softness: float) -> tuple[Floats, Floats]:
        """For a rise in each ln(cap): the time saved, and the energy taken as time spent idle."""
        cluster = self._cluster
        waiting_w = cluster.fleet.part.waiting_w
        lower, higher = (
            cluster.fleet.run(caps_w * (1 + nudge), now.temp_c) for nudge in (-_NUDGE, _NUDGE)
        )
        noise, lengths = self._draw(_ROUND_DRAWS)
        compute_s = cluster.work_s / np.sqrt(lower.speed * higher.speed)
        jittered_s = compute_s * np.exp(cluster.scenario.jitter * noise)
        slope = np.log(higher.speed / lower.speed) / (2 * _NUDGE)
        low_j, high_j = (
            (run.draw_w - waiting_w) * cluster.work_s / run.speed for run in (lower, higher)
        )
        cost_s = np.maximum(high_j - low_j, 1e-9) / (2 * _NUDGE) / (waiting_w * len(caps_w))
        return self._job.weights(jittered_s, lengths, softness) * np.maximum(slope, 0), cost_s

    def _stepped_w(
        self, caps_w: Floats, worth: Floats, stride: float, gain_s: Floats, room_s: float
    ) -> Floats:
        """Raise the caps that are worth more than one level, and cut the rest."""
        bounds = self._bounds

        def caps_at_w(level: Floats | float) -> Floats:
            moved_w = caps_w * np.exp(stride * np.tanh(worth - level))
            return np.clip(moved_w, bounds.floor_w, bounds.ceiling_w)

        def fits(level: float) -> bool:
            return float(gain_s @ np.log(caps_w / caps_at_w(level))) <= room_s

        level = largest(fits, -_LEVEL_RANGE, 0.0)
        return bounds.fit(bounds.limits.fill(caps_at_w, level, _LEVEL_RANGE))
