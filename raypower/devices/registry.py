"""Finds a device by its id."""

from pathlib import Path

from raypower.devices.interface import Device, DeviceError
from raypower.devices.simulated import SimulatedGpu, is_simulated


def open_device(folder: Path, device_id: str) -> Device:
    """Open a device of the node whose state is in `folder`."""
    if is_simulated(device_id):
        return SimulatedGpu(folder, device_id)
    raise DeviceError(f"no back end knows device {device_id!r}")
