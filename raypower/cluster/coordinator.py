"""The coordinator actor, under its first name."""

from raypower.coordinator import actor
from raypower.coordinator.actor import examine_cluster, replace_coordinator, start_coordinator
from raypower.coordinator.history_queries import query_history

__all__ = [
    "Coordinator",
    "examine_cluster",
    "query_history",
    "replace_coordinator",
    "start_coordinator",
]


class Coordinator(actor.Coordinator):
    # Nothing calls it. Ray looks up every method that the sender's class had.
    _summon = actor.Coordinator._start_agents
