"""Starts the agents of nodes that have no worker to do it."""

import threading
from collections.abc import Iterable
from typing import Any

import ray

from raypower import actors
from raypower.agent.actor import start_agent

# An agent takes some seconds to start, and is not called again sooner.
_RETRY_S = 5.0
_MOST_WARNINGS = 5


class AgentStarter:
    """It never waits for an agent. It looks at a call's outcome when the next one is due."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By node key: when the last call was made, and its result to come.
        self._calls: dict[str, tuple[float, Any]] = {}
        self._failures: dict[str, str] = {}

    def start(self, keys: Iterable[str], now_s: float) -> None:
        """`keys` has every node that needs an agent, and has none that beats."""
        with self._lock:
            calls = {key: call for key, call in self._calls.items() if now_s - call[0] < _RETRY_S}
            failures = {}
            for key in keys:
                if key in self._failures:
                    failures[key] = self._failures[key]
                if key in calls:
                    continue
                failure = _failure_of(self._calls[key][1]) if key in self._calls else None
                if failure:
                    failures[key] = failure
                calls[key] = (now_s, start_agent(key).summon.remote())
            self._calls = calls
            self._failures = failures

    def warnings(self) -> list[str]:
        failures = list(self._failures.items())[:_MOST_WARNINGS]
        return [f"node {key[:8]} has no agent: {cause}" for key, cause in failures]


def _failure_of(result: Any) -> str | None:
    """None if the agent started, may still start, or has merely exited since."""
    try:
        ray.get(result, timeout=0)
    except ray.exceptions.RayError as error:
        return actors.cause_of(error) if actors.failed_to_start(error) else None
    return None
