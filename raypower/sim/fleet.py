"""A scenario's GPUs, drawn at random: they differ in silicon and cooling."""

import numpy as np

from raypower.sim.gpu import GpuModel
from raypower.sim.parts import TYPICAL_INLET_C, TYPICAL_RISE_C
from raypower.sim.scenario import Scenario

# The expected range of 8 normal values, in standard deviations.
_RANGE_OF_8 = 2.847
# Public V100 measurements vary about as much between nodes as within them.
_BETWEEN_NODES = 0.9
# Standard deviations: of the nodes' inlet air, and of the log of each GPU's thermal resistance.
_INLET_SPREAD_C = 2.0
_COOLING_SPREAD = 0.07
# In a scenario with a smaller spread of speeds than this, cooling differs less too.
_USUAL_SPREAD = 0.04
# On a flat curve no plausible difference in power would explain the spread.
_LEAST_ELASTICITY = 0.2


class Fleet(GpuModel):
    """`node` has the index of each GPU's node."""

    def __init__(self, scenario: Scenario, random: np.random.Generator) -> None:
        part = scenario.part
        self.node = np.arange(scenario.gpus) // scenario.gpus_per_node
        spread = part.spread if scenario.spread is None else scenario.spread
        silicon, cooling = random.standard_normal((2, scenario.gpus))
        batch, inlet = random.standard_normal((2, scenario.gpus))[:, self.node]
        differ = min(1.0, spread / _USUAL_SPREAD)
        elasticity = max(_LEAST_ELASTICITY, part.curve.elasticity_at(part.max_w))
        deviation = np.log1p(spread) / _RANGE_OF_8 / elasticity
        super().__init__(
            part,
            inlet_c=TYPICAL_INLET_C + differ * _INLET_SPREAD_C * inlet,
            heating_c_per_w=TYPICAL_RISE_C
            / part.max_w
            * np.exp(differ * _COOLING_SPREAD * cooling),
            appetite=np.exp(deviation * (silicon + _BETWEEN_NODES * batch)),
            reach_w=(scenario.reach or np.inf) * part.max_w,
        )
