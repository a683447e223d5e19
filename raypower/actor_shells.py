"""The classes that Ray is given for the two actors. Each passes its calls to the real one.

Every process that calls an actor loads its class, and may have another release of raypower.
A class that is defined inside a function is pickled whole, and so needs no module of this release.
The real class is found by its first name, so a node runs whichever release it has.
"""

from pkgutil import resolve_name
from typing import Any


def coordinator_shell() -> type:
    class Coordinator:
        def __init__(self, starter: str) -> None:
            self._actor = resolve_name("raypower.cluster.coordinator:Coordinator")(starter)

        def state(self) -> Any:
            return self._actor.state()

        def heartbeat(self, packed: bytes) -> Any:
            return self._actor.heartbeat(packed)

        def announce(self, packed: bytes) -> Any:
            return self._actor.announce(packed)

        def command(self, request: dict[str, Any]) -> Any:
            return self._actor.command(request)

    return Coordinator


def agent_shell() -> type:
    class NodeAgent:
        def __init__(self, key: str) -> None:
            start_coordinator = resolve_name("raypower.cluster.coordinator:start_coordinator")
            self._actor = resolve_name("raypower.cluster.agent:NodeAgent")(key, start_coordinator)

        def post(self, batch: bytes) -> Any:
            return self._actor.post(batch)

        def summon(self) -> None:
            self._actor.summon()

    return NodeAgent
