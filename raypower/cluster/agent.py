"""The agent actor: one on each node that has a worker."""

import functools
import logging
import socket
import threading
import time
from typing import Any

import ray

from raypower.cluster import actors
from raypower.cluster.coordinator import start_coordinator
from raypower.cluster.messages import Batch, Receipt
from raypower.cluster.node import Node
from raypower.control.ledger import HEARTBEAT_S
from raypower.keeper.client import KeeperError, ask
from raypower.keeper.folder import node_folder
from raypower.keeper.messages import Report, Request

log = logging.getLogger(__name__)

_STARTING_HEARTBEAT_S = 0.25
# An idle actor keeps the autoscaler from removing its node.
_IDLE_EXIT_S = 30.0


class NodeAgent:
    """Beats while its node has workers, and exits soon after the last one's cap is restored."""

    def __init__(self) -> None:
        node_id = ray.get_runtime_context().get_node_id()
        self._node = Node(
            node_id,
            socket.gethostname(),
            functools.partial(_ask_keeper, node_id),
            functools.partial(actors.Link(start_coordinator).call, "heartbeat"),
        )
        threading.Thread(target=self._beat, daemon=True).start()

    def post(self, batch: Batch) -> Receipt:
        return self._node.post(batch)

    def _beat(self) -> None:
        used_s, failing = time.monotonic(), False
        while self._node.has_workers or time.monotonic() - used_s < _IDLE_EXIT_S:
            if self._node.has_workers:
                used_s = time.monotonic()
            try:
                self._node.beat(time.monotonic())
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("raypower: a heartbeat failed, so caps stay as they are: %s", error)
                failing = True
            self._node.urgent.wait(_STARTING_HEARTBEAT_S if self._node.is_starting else HEARTBEAT_S)
        actors.exit_for_good()


def start_agent() -> Any:
    """A handle to the calling node's agent, which is started if it is missing."""
    node_id = ray.get_runtime_context().get_node_id()
    return actors.get_or_start(NodeAgent, f"agent-{node_id}", node_id, max_restarts=0)


def _ask_keeper(node_id: str, request: Request) -> Report:
    try:
        return ask(node_folder(node_id), request)
    except OSError as error:
        raise KeeperError(str(error)) from error
