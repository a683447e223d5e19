"""All that the rest of raypower may know about a device."""

from dataclasses import dataclass
from typing import Protocol


class DeviceError(Exception):
    """A device is missing, or refused a read or a write."""


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    """A device's sensors. A reading that is missing is None, never zero."""

    power_w: float | None = None
    clock_mhz: float | None = None
    temp_c: float | None = None


class Device(Protocol):
    """Every method raises `DeviceError` when it fails."""

    def range_w(self) -> tuple[float, float]:
        """The lowest and the highest cap that it accepts."""

    def cap_w(self) -> float: ...

    def set_cap_w(self, cap_w: float) -> None: ...

    def telemetry(self) -> Telemetry: ...
