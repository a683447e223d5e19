"""All that the rest of raypower may know about a device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

from raypower.protocol.telemetry import Telemetry

T = TypeVar("T")
Unit = Literal["W", "MHz"]

# No GPU comes near this. A reading above it is a sentinel, or comes from a mismatched library.
MOST_W = 10_000.0


class DeviceError(Exception):
    """A device is missing, or a read or a write of it failed."""


class NoCpuControl(DeviceError):
    """The host has no CPU limit through which watts can be freed."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause = cause
        self.remedy = remedy


class Refusal(DeviceError):
    """A failure that trying again will not mend."""


class Sharing(NamedTuple):
    """Why a GPU's cap would bind other devices too, and the command that ends that, if any."""

    cause: str
    undo: str | None = None

    def __str__(self) -> str:
        return self.cause


class Device(Protocol):
    """A GPU. Every method raises `DeviceError` when it fails."""

    def range_w(self) -> tuple[float, float]:
        """The lowest and the highest cap that it accepts."""

    def cap_w(self) -> float: ...

    def set_cap_w(self, cap_w: float) -> None: ...

    def enforced_w(self) -> float | None:
        """The cap in force, if that is lower than `cap_w`."""

    def shared(self) -> Sharing | None:
        """None if its cap binds no other device."""

    def users(self) -> list[int]:
        """The pids that compute on it, as far as the driver tells."""

    def telemetry(self) -> Telemetry: ...


class Setting(Protocol):
    """A setting that the keeper changes and puts back: a GPU's cap, or a CPU's limit."""

    @property
    def unit(self) -> Unit: ...

    def read(self) -> float: ...

    def write(self, value: float) -> None: ...


@dataclass(frozen=True)
class Cap:
    """A GPU's cap, as a `Setting`."""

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
