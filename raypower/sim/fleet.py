"""Many GPUs' physics: speed follows cap and temperature, and temperature follows draw."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from raypower.arrays import Floats
from raypower.sim.scenario import Scenario

# The expected range of 8 normal values, in standard deviations.
_RANGE_OF_8 = 2.847
# Public V100 measurements vary about as much between nodes as within them.
_BETWEEN_NODES = 0.9
_SPEED_PER_CLOCK = 0.85
_INLET_C, _INLET_SPREAD_C = 27.0, 2.0
_RISE_AT_MAX_C, _COOLING_SPREAD = 42.0, 0.07
_THERMAL_LAG_S = 20.0
# Shares of the highest cap: leaked for each °C, and withheld for each °C over the limit.
_LEAK_PER_C, _THROTTLE_PER_C = 0.0015, 0.04
_LIMIT_C = 87.0
# A GPU that waits in a collective polls, and so draws more than an idle one.
_WAITING_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Running:
    """How each GPU runs while it computes. Speed is 1 for a typical chip at its highest cap."""

    speed: Floats
    draw_w: Floats
    clock_mhz: Floats
    capped: NDArray[np.bool_]
    hot: NDArray[np.bool_]
    held: NDArray[np.bool_]


class Fleet:
    """GPUs that differ in silicon and cooling. No controller is ever shown these values."""

    def __init__(self, scenario: Scenario, random: np.random.Generator) -> None:
        self._part = part = scenario.part
        count = scenario.gpus
        self.node = np.arange(count) // scenario.gpus_per_node
        self.waiting_w = _WAITING_SHARE * part.max_w
        self.outside_limit_w = np.full(count, np.inf)
        self._reach_w = (scenario.reach or np.inf) * part.max_w

        spread = part.spread if scenario.spread is None else scenario.spread
        silicon, cooling = random.standard_normal((2, count))
        batch, inlet = random.standard_normal((2, count))[:, self.node]
        differ = min(1.0, spread / 0.04)
        self._inlet_c = _INLET_C + differ * _INLET_SPREAD_C * inlet
        self.heating_c_per_w: Floats = (
            _RISE_AT_MAX_C / part.max_w * np.exp(differ * _COOLING_SPREAD * cooling)
        )
        # The power that a chip needs for a given speed, over a typical chip's. On a flat curve
        # no plausible difference in power would explain the spread, hence the least elasticity.
        elasticity = max(0.2, part.curve.elasticity_at(part.max_w))
        deviation = np.log1p(spread) / _RANGE_OF_8 / elasticity
        self.appetite = np.exp(deviation * (silicon + _BETWEEN_NODES * batch))

    def run(self, cap_w: Floats, temp_c: Floats) -> Running:
        part, curve = self._part, self._part.curve
        allowed_w = part.max_w * np.maximum(0.3, 1 - _THROTTLE_PER_C * (temp_c - _LIMIT_C))
        limit_w = np.minimum(np.minimum(cap_w, allowed_w), self.outside_limit_w)
        typical_c = _INLET_C + _RISE_AT_MAX_C * limit_w / part.max_w
        leak_w = _LEAK_PER_C * part.max_w * (temp_c - typical_c)
        offered_w = np.maximum(limit_w - leak_w, 0.1 * limit_w) / self.appetite
        used_w = np.minimum(offered_w, self._reach_w)
        speed = curve.speed_at(used_w)
        limited = offered_w < self._reach_w
        return Running(
            speed=speed,
            draw_w=curve.draw_at_w(used_w) * self.appetite + leak_w,
            clock_mhz=part.nominal_mhz * speed ** (1 / _SPEED_PER_CLOCK),
            capped=limited & (limit_w == cap_w),
            hot=limited & (limit_w < np.minimum(cap_w, self.outside_limit_w)),
            held=limited & (limit_w < cap_w) & (limit_w == self.outside_limit_w),
        )

    def steady_c(self, draw_w: Floats) -> Floats:
        return np.asarray(self._inlet_c + self.heating_c_per_w * draw_w)

    def temp_after_c(self, temp_c: Floats, draw_w: Floats, elapsed_s: float) -> Floats:
        steady_c = self.steady_c(draw_w)
        return np.asarray(steady_c + (temp_c - steady_c) * np.exp(-elapsed_s / _THERMAL_LAG_S))

    def settled(self, cap_w: Floats) -> tuple[Running, Floats]:
        """How they run, and their temperatures, after long at these caps with little waiting."""
        temp_c = self.steady_c(0.9 * cap_w)
        for _ in range(25):
            running = self.run(cap_w, temp_c)
            temp_c = temp_c + 0.4 * (self.steady_c(0.96 * running.draw_w) - temp_c)
        return running, temp_c
