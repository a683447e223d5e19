"""See the package's docstring."""

from raypower.coordinator.actor import (
    Coordinator,
    examine_cluster,
    replace_coordinator,
    start_coordinator,
)

__all__ = ["Coordinator", "examine_cluster", "replace_coordinator", "start_coordinator"]
