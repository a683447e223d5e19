"""Starts a coordinator with a short patience, and only queries it."""

import json
import time

import ray

import raypower
from raypower import actors
from raypower.coordinator.actor import Coordinator

ray.init()
node = ray.get_runtime_context().get_node_id()
actors.get_or_start(Coordinator, "coordinator", node, "", 3.0, max_restarts=-1)
seen = [raypower.state()["coordinator"] is not None]
while seen[-1] and len(seen) < 60:
    time.sleep(0.5)
    seen.append(raypower.state()["coordinator"] is not None)
print("RESULT", json.dumps({"at first": seen[0], "later": seen[-1]}))
