"""Which GPU a worker computes on."""

from typing import Any

import torch

from raypower.devices import amd, nvidia


def gpu_id(device: torch.device) -> str:
    """By UUID or PCI address: the order of torch's devices is not that of the vendor's library."""
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        address = (properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id)
        return amd.gpu_id(*address)
    return f"{nvidia.PREFIX}{properties.uuid}"
