"""Querying the coordinator."""

from typing import Any

import ray

from raypower.cluster import actors, coordinator, view


def state() -> dict[str, Any]:
    """The running and recent jobs, as a plain dict. It starts no cluster and no coordinator.

    If Ray is not initialised, it joins the cluster at `RAY_ADDRESS`, or else the one on this
    machine, and raises `ConnectionError` if there is none.
    """
    if not ray.is_initialized():
        ray.init(address="auto")
    try:
        handle = ray.get_actor(coordinator.NAME, namespace=actors.NAMESPACE)
        found: Any = ray.get(handle.state.remote(), timeout=actors.CALL_TIMEOUT_S)
    except (ValueError, ray.exceptions.ActorDiedError):
        return view.no_coordinator()
    return dict(found)
