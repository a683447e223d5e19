"""A device's sensor readings."""

from dataclasses import dataclass
from typing import Literal

# What holds a GPU's clock down: its cap, its temperature, or its board or chassis.
Throttle = Literal["power", "thermal", "external"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Telemetry:
    """A device's sensors. A reading that is missing is None, never zero.

    `energy_j` never decreases while one keeper reads it. `enforced_w` is set only when something
    outside, such as a BMC, holds the device under its cap.
    """

    power_w: float | None = None
    energy_j: float | None = None
    clock_mhz: float | None = None
    nominal_mhz: float | None = None
    temp_c: float | None = None
    enforced_w: float | None = None
    throttle: tuple[Throttle, ...] | None = None
