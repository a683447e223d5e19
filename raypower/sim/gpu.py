"""One GPU's physics: clock follows cap and temperature, and temperature follows draw.

The constants describe a generic 700 W part. They are plausible, and fitted to no measurement.
"""

import math
from dataclasses import dataclass

MIN_CAP_W = 200.0
MAX_CAP_W = 700.0
NOMINAL_MHZ = 1750.0
# A GPU that waits in a collective polls, and so draws more than an idle one.
WAITING_W = 180.0

_NOMINAL_DYNAMIC_W = 580.0
_POWER_PER_CLOCK_EXPONENT = 2.5
_LEAKAGE_AT_60_C_W = 100.0
_LEAKAGE_DOUBLES_C = 35.0
_HEATING_C_PER_W = 0.06
# Far quicker than a real heat sink, so that a demo settles in seconds.
_THERMAL_LAG_S = 3.0

_NODE_INLETS_C = (22.0, 35.0, 26.0, 29.0)
_CHIP_APPETITES = (0.96, 0.98, 1.0, 1.1, 1.02, 0.97, 1.01)


@dataclass(frozen=True)
class GpuModel:
    """What makes one GPU differ from the next. No controller is ever shown this.

    `appetite` is the power that its silicon needs for a given clock, over a typical chip's.
    """

    inlet_c: float
    appetite: float

    @classmethod
    def at(cls, node: int, slot: int) -> "GpuModel":
        """The GPU in one slot of the simulated fleet, where nodes differ in cooling."""
        return cls(
            inlet_c=_NODE_INLETS_C[node % len(_NODE_INLETS_C)],
            appetite=_CHIP_APPETITES[(2 * node + slot) % len(_CHIP_APPETITES)],
        )

    def clock_mhz(self, cap_w: float, temp_c: float) -> float:
        """The clock at which it draws its whole cap. Heat leaks watts that the clock then lacks."""
        leakage_w = _LEAKAGE_AT_60_C_W * math.pow(2, (temp_c - 60) / _LEAKAGE_DOUBLES_C)
        dynamic_w = max(cap_w - leakage_w, 0.05 * cap_w)
        load = dynamic_w / (_NOMINAL_DYNAMIC_W * self.appetite)
        return NOMINAL_MHZ * math.pow(load, 1 / _POWER_PER_CLOCK_EXPONENT)

    def compute_s(self, work_s: float, cap_w: float, temp_c: float) -> float:
        """How long it takes for work that takes `work_s` at the nominal clock."""
        return work_s * NOMINAL_MHZ / self.clock_mhz(cap_w, temp_c)

    def temp_after_c(self, temp_c: float, draw_w: float, elapsed_s: float) -> float:
        steady_c = self.inlet_c + _HEATING_C_PER_W * draw_w
        return steady_c + (temp_c - steady_c) * math.exp(-elapsed_s / _THERMAL_LAG_S)
