"""Waits for a named job to make a decision, as a driver that cannot import raypower."""

import json
import sys
import time
from contextlib import suppress

import ray

sys.modules["raypower"] = None
ray.init()
for _ in range(240):
    with suppress(ValueError):
        state = ray.get(ray.get_actor("coordinator", namespace="raypower").state.remote())
        if any(job["name"] == sys.argv[1] and job["step"] for job in state["jobs"]):
            break
    time.sleep(0.5)
print("RESULT", json.dumps(state))
