"""Counts each GPU's energy, for whoever used it."""

from collections.abc import Callable, Sequence

from raypower.coordinator.nodes import NodeState
from raypower.protocol.messages import WorkerGroup


class Metering:
    def __init__(self, wall_clock: Callable[[], float]) -> None:
        self._wall_clock = wall_clock

    def on_report(self, node: NodeState, groups: Sequence[WorkerGroup], is_member: bool) -> None:
        pass
