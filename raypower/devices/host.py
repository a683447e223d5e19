"""All the devices of one machine."""

from typing import Protocol

from raypower.devices.cpu import Cpus
from raypower.devices.interface import Device


class Host(Protocol):
    """The devices that one keeper can reach."""

    cpus: Cpus

    def open(self, device_id: str) -> Device: ...

    def gpu_ids(self) -> list[str]:
        """Every GPU. One that does not tell its id is listed under one that cannot be opened."""

    def rest(self) -> None:
        """Let go of the drivers, until a device is next used."""
