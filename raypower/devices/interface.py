"""All that the rest of raypower may know about a device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar

if TYPE_CHECKING:
    from raypower.devices.cpu import Cpus

T = TypeVar("T")
Throttle = Literal["power", "thermal", "external"]
Unit = Literal["W", "MHz"]

# No GPU comes near this. A reading above it is a sentinel, or comes from a mismatched library.
MOST_W = 10_000.0


class DeviceError(Exception):
    """A device is missing, or a read or a write of it failed."""


class Refusal(DeviceError):
    """A failure that trying again will not mend."""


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


class Device(Protocol):
    """A GPU. Every method raises `DeviceError` when it fails."""

    def range_w(self) -> tuple[float, float]:
        """The lowest and the highest cap that it accepts."""

    def cap_w(self) -> float: ...

    def set_cap_w(self, cap_w: float) -> None: ...

    def enforced_w(self) -> float | None:
        """The cap in force, if that is lower than `cap_w`."""

    def shared(self) -> str | None:
        """Why its cap would also bind other devices, if it would."""

    def users(self) -> list[int]:
        """The pids that compute on it, as far as the driver tells."""

    def telemetry(self) -> Telemetry: ...


class Host(Protocol):
    """The devices that one keeper can reach."""

    cpus: "Cpus"

    def open(self, device_id: str) -> Device: ...

    def gpu_ids(self) -> list[str]:
        """Every GPU. One that does not tell its id is listed under one that cannot be opened."""

    def rest(self) -> None:
        """Let go of the drivers, until a device is next used."""


class Limit(Protocol):
    """A setting that the keeper changes and puts back: a GPU's cap, or a CPU's limit."""

    @property
    def unit(self) -> Unit: ...

    def read(self) -> float: ...

    def write(self, value: float) -> None: ...


@dataclass(frozen=True)
class Cap:
    """A GPU's cap, as a `Limit`."""

    device: Device
    unit: Unit = "W"

    def read(self) -> float:
        return self.device.cap_w()

    def write(self, value: float) -> None:
        self.device.set_cap_w(value)


def if_readable(read: Callable[[], T]) -> T | None:
    """One sensor's failure must not cost the others."""
    try:
        return read()
    except DeviceError:
        return None


def plausible(value: object, below: float, scale: float = 1.0) -> float | None:
    """A vendor's reading times `scale`, unless it is "N/A", a zero left unfilled, or a sentinel."""
    try:
        number = float(value) * scale  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return round(number, 6) if math.isfinite(number) and 0 < number < below else None


def is_simulated(device_id: str) -> bool:
    return device_id.startswith("sim-")
