"""How raypower's actors are named, started and ended."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray._private.state import available_resources_per_node

NAMESPACE = "raypower"
COORDINATOR = "coordinator"
# The coordinator keeps its state under this name in Ray's log folder, for the dashboard to serve.
STATE_FILE = "raypower-state.json"
CALL_TIMEOUT_S = 15.0
# After a death, whoever is replacing the actor on purpose goes first.
_GRACE_S = 2.0


def placed_on(node_id: str) -> dict[str, Any]:
    return {
        "num_cpus": 0,
        "label_selector": {"ray.io/node-id": node_id},
        # Otherwise Tune captures it into a trial's placement group, and kills it with that.
        "scheduling_strategy": "DEFAULT",
    }


def get_or_start(
    actor_class: type, name: str, node_id: str, *arguments: Any, max_restarts: int
) -> Any:
    """A handle to the detached actor of this name, started on the given node if it is missing."""
    return (
        ray.remote(actor_class)
        .options(
            name=name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=max_restarts,
            # Ray would record every heartbeat as a task, at a cost to this actor and the head.
            enable_task_events=False,
            **placed_on(node_id),
        )
        .remote(*arguments)
    )


def exit_for_good() -> None:
    """End the calling actor, from any of its threads, and free its name."""
    ray.kill(ray.get_runtime_context().current_actor, no_restart=True)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def allocated_nodes() -> set[str]:
    """The ids of the nodes on which Ray has given a GPU or a CPU to something."""
    free = available_resources_per_node()
    return {
        node["NodeID"]
        for node in live_nodes()
        for kind in ("GPU", "CPU")
        if node["NodeID"] in free
        and free[node["NodeID"]].get(kind, 0) < node["Resources"].get(kind, 0)
    }


def node_index(node_id: str) -> int:
    return sorted(node["NodeID"] for node in live_nodes()).index(node_id)


def cause_of(error: BaseException) -> str:
    """One line. Ray puts a remote error's own message last."""
    last_line = str(error).strip().rpartition("\n")[2]
    cause = f"{type(error).__name__}: {last_line}"
    if failed_to_start(error):
        return f"an actor could not start ({cause}); check that its node has raypower installed"
    return cause


def failed_to_start(error: BaseException) -> bool:
    return isinstance(error, ray.exceptions.RayActorError) and error.actor_init_failed


class Link:
    """Calls one actor, and finds or starts it again after it has died."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._start = start
        self._handle: Any = None

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._call(method, arguments)
        except ray.exceptions.ActorDiedError:
            self._handle = None
            time.sleep(_GRACE_S)
            return self._call(method, arguments)

    def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        if self._handle is None:
            self._handle = self._start()
        return ray.get(getattr(self._handle, method).remote(*arguments), timeout=CALL_TIMEOUT_S)
