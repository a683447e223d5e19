"""The coordinator actor: one per cluster, on the head node."""

import threading
import time
from typing import Any

import ray

from raypower.cluster import actors, view
from raypower.cluster.arbiter import Arbiter
from raypower.cluster.messages import Heartbeat, JobSpec, Outcome, Reply

NAME = "coordinator"
_IDLE_EXIT_S = 300.0


class Coordinator:
    """Exits when no driver and no agent has called for some minutes. Queries don't count."""

    def __init__(self) -> None:
        # Its start time is an epoch above that of every coordinator before it.
        self._arbiter = Arbiter(epoch=time.time_ns() // 1000)
        self._used_s = time.monotonic()
        threading.Thread(target=self._exit_when_idle, daemon=True).start()

    def state(self) -> dict[str, Any]:
        return view.describe(self._arbiter.jobs(), time.monotonic())

    def announce(self, spec: JobSpec, outcome: Outcome | None) -> list[str]:
        self._used_s = time.monotonic()
        return self._arbiter.announce(spec, outcome, self._used_s)

    def heartbeat(self, heartbeat: Heartbeat) -> Reply:
        self._used_s = time.monotonic()
        return self._arbiter.heartbeat(heartbeat, self._used_s)

    def _exit_when_idle(self) -> None:
        while (left_s := self._used_s + _IDLE_EXIT_S - time.monotonic()) > 0:
            time.sleep(left_s)
        actors.exit_for_good()


def start_coordinator() -> Any:
    """A handle to the coordinator, which is started if it is missing."""
    try:
        return ray.get_actor(NAME, namespace=actors.NAMESPACE)
    except ValueError:
        alive = [node for node in ray.nodes() if node["Alive"]]
        head = max(alive, key=lambda node: "node:__internal_head__" in node["Resources"])
        return actors.get_or_start(Coordinator, NAME, head["NodeID"], max_restarts=-1)
